"""The classic layers against their written rules, and each fault of the original with its right value."""

import copy
import math

import numpy as np
import pytest
import torch
from reference import EVERY_ANCHOR, random_boxes
from torch.nn import functional as F

from fastrpn import DivergedError, InputError, classic


def inclusive_iou(a, b):
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + 1) for i in (0, 1))
    areas = sum((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (a, b))
    return width * height / (areas - width * height)


def truth(*counts, size=(300, 400)):
    rows = [F.pad(F.pad(random_boxes(n, *size, 40), (0, 1), value=2), (0, 0, 0, 8 - n)) for n in counts]
    return torch.stack(rows)


def anchor_targets(gt_boxes, sizes, **settings):
    layer = classic.AnchorTargetLayer(16, (4, 8), (0.5, 1, 2), **{"batch_size": EVERY_ANCHOR, **settings})
    return layer((torch.zeros(len(sizes), 12, 19, 25), gt_boxes, torch.tensor([[*size, 1.0] for size in sizes]), None))


def test_anchor_table():
    anchors = classic.generate_anchors()
    assert anchors[[0, 4, 8]].tolist() == [[-84, -40, 99, 55], [-120, -120, 135, 135], [-168, -344, 183, 359]]


def test_transforms():
    box, other = torch.tensor([[[0.0, 0, 15, 15]]]), torch.tensor([[[8.0, 0, 39, 7]]])
    assert classic.bbox_transform_inv(box, torch.zeros(1, 1, 8), 1).tolist() == [[[0, 0, 16, 16] * 2]]
    deltas = classic.bbox_transform_batch(box[0], other)
    assert deltas.flatten().tolist() == pytest.approx([1, -0.25, math.log(2), math.log(0.5)])
    assert torch.equal(classic.bbox_transform(box[0], other[0]), deltas[0])


def test_decoding_is_capped_only_against_overflow():
    boxes = classic.bbox_transform_inv(torch.tensor([[[0.0, 0, 15, 15]]]), torch.tensor([[[0, 0, 6.0, 55000]]]), 1)
    assert boxes.isfinite().all()
    assert (boxes[0, 0, 2] - boxes[0, 0, 0]).item() == pytest.approx(16 * math.exp(6))


@pytest.mark.parametrize("clip", [classic.clip_boxes, classic.clip_boxes_batch])
def test_clipping_is_per_image_and_in_place(clip):
    boxes = torch.tensor([[-5.0, 10, 500, 300]]).repeat(2, 3, 1)
    assert clip(boxes, torch.tensor([[100.0, 200, 1], [400, 50, 1]]), 2) is boxes
    assert boxes[:, 2].tolist() == [[0, 10, 199, 99], [0, 10, 49, 300]]


def test_overlaps():
    boxes, gt = random_boxes(5, 300, 400, 100), truth(3)
    expected = torch.tensor([[inclusive_iou(a, b) for b in gt[0, :3].tolist()] for a in boxes.tolist()])
    torch.testing.assert_close(classic.bbox_overlaps(boxes, gt[0, :3, :4]), expected)
    batched = classic.bbox_overlaps_batch(F.pad(boxes, (1, 0, 0, 1))[None], gt)
    torch.testing.assert_close(batched[0], F.pad(F.pad(expected, (0, 5)), (0, 0, 0, 1), value=-1))


def test_nms_counts_pixels():
    dets = torch.cat([random_boxes(80, 20, 20).round(), torch.rand(80, 1)], 1)
    kept = []
    for index in dets[:, 4].argsort(descending=True).tolist():
        if all(inclusive_iou(dets[index].tolist(), dets[other].tolist()) <= 0.33 for other in kept):
            kept.append(index)
    assert classic.nms(dets, 0.33).tolist() == classic.nms(dets.numpy(), 0.33).tolist() == kept
    assert classic.nms(torch.zeros(0), 0.5).tolist() == []


def test_smooth_l1():
    prediction, ones = torch.tensor([[0.05, 2.0], [1.0, 1.0]]), torch.ones(2, 2)
    loss = classic.smooth_l1_loss(prediction, 0 * ones, torch.tensor([[1.0, 1], [0, 1]]), 0.5 * ones, 3)
    assert loss.item() == pytest.approx(0.5 * (4.5 * 0.05**2 + 2 - 1 / 18 + 1 - 1 / 18) / 2)


def test_each_image_has_its_own_border_and_weights():
    gt, sizes = truth(3, 2, size=(150, 200)), [(300, 400), (170, 210)]
    together = anchor_targets(gt, sizes)
    for image, size in enumerate(sizes):
        alone = anchor_targets(gt[image : image + 1], [size])
        torch.testing.assert_close([part[image] for part in together], [part[0] for part in alone])
    assert together[3].sum((1, 2, 3)).tolist() == pytest.approx([4, 4])


@pytest.mark.parametrize("border", [0, 20])
def test_inside_rule(border):
    labels = anchor_targets(truth(0), [(200.9, 296)], allowed_border=border)[0].view(6, 19, 25)
    for a, y, x in np.ndindex(6, 19, 25):
        x1, y1, x2, y2 = classic.generate_anchors(scales=(4, 8))[a] + 16 * np.array([x, y, x, y])
        inside = min(x1, y1) >= -border and x2 < 296 + border and y2 < 200 + border
        assert labels[a, y, x] == (0 if inside else -1)


def test_sampling_and_positive_weight():
    labels, _, inside, outside = anchor_targets(truth(5), [(300, 400)], batch_size=16, positive_weight=0.3)
    assert (labels == 1).sum() == (labels == 0).sum() == 8
    assert (inside * outside).sum().item() == pytest.approx(4 * 0.3)
    assert outside.sum().item() == pytest.approx(4)


@pytest.mark.parametrize("settings", [{}, {"positive_weight": 0.3}, {"batch_size": EVERY_ANCHOR}])
def test_sparse_losses_equal_the_dense_recipe(settings):
    rpn = classic.RPN(16, (4, 8), **settings).double()
    features, info = (
        torch.randn(2, 16, 19, 25).double().requires_grad_(),
        torch.tensor([[300, 400, 1.0], [170, 210, 1]]),
    )
    gt = truth(3, 2, size=(150, 200)).double()
    torch.manual_seed(1)
    ours = rpn(features, info, gt, None)[1:]
    torch.manual_seed(1)
    labels, *weighted = rpn.RPN_anchor_target((features, gt, info, None))
    hidden = rpn.RPN_Conv(features).relu()
    loss_cls = F.cross_entropy(rpn.RPN_cls_score(hidden).view(2, 2, -1), labels.view(2, -1).long(), ignore_index=-1)
    theirs = loss_cls, classic.smooth_l1_loss(rpn.RPN_bbox_pred(hidden), *weighted, sigma=3, dim=[1, 2, 3])
    inputs = [features, *rpn.parameters()]
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)
    torch.testing.assert_close(
        torch.autograd.grad(sum(ours), inputs), torch.autograd.grad(sum(theirs), inputs), atol=1e-12, rtol=0
    )
    assert copy.deepcopy(rpn).rpn_loss_cls == 0


@pytest.mark.parametrize("size", [(96, 96), (102, 1000)])
def test_image_without_a_whole_anchor(size):
    rpn, features = classic.RPN(4), torch.randn(1, 4, size[0] // 16, size[1] // 16)
    rois, loss_cls, loss_box = rpn(features, torch.tensor([[*size, 1.0]]), truth(1, size=size), None)
    (loss_cls + loss_box).backward()
    assert rois.shape == (1, 2000, 5) and loss_cls == loss_box == 0
    assert all(parameter.grad is not None for parameter in rpn.parameters())


def test_min_size_acts_before_the_top_k():
    layer = classic.ProposalLayer(16, (1, 4), (1,), pre_nms=10, nms_thresh=1, min_size={"TEST": 16})
    probabilities = torch.tensor([0.1, 0.8, 0.9, 0.2]).view(1, 4, 1, 1).expand(1, 4, 8, 8)
    inputs = probabilities, torch.zeros(1, 8, 8, 8), torch.tensor([[128, 128, 2.0]])
    for mode, large in (("TRAIN", False), ("TEST", True)):
        rois = layer((*inputs, mode))[0]
        assert ((rois[:10, 3:] - rois[:10, 1:3] + 1 >= 32) == large).all()
        assert not rois[10:].any()


def test_checkpoints():
    source, rpn = classic.RPN(4), classic.RPN(4)
    detector = {"RCNN_base.0.weight": torch.zeros(1)} | {
        f"module.RCNN_rpn.{k}": v for k, v in source.state_dict().items()
    }
    rpn.load_state_dict({"epoch": 3, "model": detector})
    torch.testing.assert_close(rpn.state_dict(), source.state_dict())
    with pytest.raises(RuntimeError, match="has 12 anchors a cell but this head has 9"):
        rpn.load_state_dict(classic.RPN(4, (4, 8, 16, 32)).state_dict())


def test_bad_input():
    rpn, features, info = classic.RPN(4), torch.randn(1, 4, 19, 25), torch.tensor([[300, 400, 1.0]])
    with pytest.raises(InputError, match=r"Image 0 .*\[53.0, 89.0, 7.0, 226.0\]"):
        rpn(features, info, torch.tensor([[[53.0, 89, 7, 226, 1]]]), None)
    with pytest.raises(DivergedError):
        rpn(features * torch.nan, info, truth(1), None)


def test_hooked_layers_are_called():
    rpn, inputs = classic.RPN(16).eval(), (torch.randn(1, 16, 19, 25), torch.tensor([[300, 400, 1.0]]))
    rpn.RPN_bbox_pred.register_forward_hook(lambda *args: args[2] * 0)
    with pytest.warns(UserWarning, match="head"):
        rois = rpn(*inputs)[0]
    assert torch.equal(rois, rois.round())


class TestProposalTargets:
    def test_rules(self, device):
        gt = truth(6, 1)
        near = gt[:, :1, :4] + torch.randn(2, 60, 4) * 3
        rois = F.pad(torch.cat([near, random_boxes(600, 300, 400).view(2, 300, 4), torch.zeros(2, 50, 4)], 1), (1, 0))
        outputs = classic.ProposalTargetLayer(3)(rois.to(device), gt.to(device), None)
        for image, (boxes, classes, targets, inside, outside) in enumerate(
            zip(*(o.cpu() for o in outputs), strict=True)
        ):
            iou = classic.bbox_overlaps(boxes[:, 1:], gt[image])
            assert (boxes[:, 0] == image).all() and len(boxes.unique(dim=0)) == 128 and boxes[:, 1:].any(1).all()
            assert classes.tolist() == [2] * 32 + [0] * 96 == (2 * (iou.amax(1) >= 0.5)).tolist()
            expected = classic.bbox_transform(boxes[:, 1:], gt[image, iou.argmax(1)]) / torch.tensor(
                [0.1, 0.1, 0.2, 0.2]
            )
            torch.testing.assert_close(targets, expected * inside)
            assert torch.equal(inside, outside) and torch.equal(inside[:, 0], classes / 2)

    def test_no_background_fills_with_foreground(self):
        rois, classes, *_ = classic.ProposalTargetLayer(3)(torch.zeros(1, 4, 5), truth(3), None)
        assert (classes == 2).all() and len(rois[0].unique(dim=0)) == 3

    @pytest.mark.parametrize("lowest", [0.0, 0.1])
    def test_image_without_boxes(self, lowest):
        proposals = F.pad(random_boxes(10, 300, 400), (1, 0))[None]
        rois, *rest = classic.ProposalTargetLayer(3, bg_thresh_lo=lowest)(proposals, truth(0), None)
        assert rois.shape == (1, 128, 5) and len(rois[0].unique(dim=0)) == 10
        assert not any(part.any() for part in rest)


def test_hooked_proposal_and_target_layers_are_called():
    rpn, seen = classic.RPN(16, (4, 8)).double(), []
    inputs = torch.randn(1, 16, 19, 25).double(), torch.tensor([[300, 400, 1.0]]), truth(3).double(), None
    torch.manual_seed(1)
    expected = rpn(*inputs)
    for layer in (rpn.RPN_proposal, rpn.RPN_anchor_target):
        layer.register_forward_hook(lambda layer, *_: seen.append(layer))
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="RPN_"):
        torch.testing.assert_close(rpn(*inputs), expected)
    assert len(seen) == 2
