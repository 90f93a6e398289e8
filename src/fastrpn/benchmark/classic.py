"""The classic RPN at 600x1000 against a straightforward dense version in torch and torchvision."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection import _utils

from fastrpn import classic
from fastrpn.benchmark.rpn import inference, random_boxes, step
from fastrpn.benchmark.timing import Case, Setup

_CODER = _utils.BoxCoder((1, 1, 1, 1), 70)


def _rows(maps: Tensor, columns: int) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(len(maps), -1, columns).float()


def _anchors(like: Tensor) -> Tensor:
    """With continuous corners."""
    y, x = torch.meshgrid(*(16 * torch.arange(side) for side in like.shape[2:]), indexing="ij")
    templates = torch.from_numpy(classic.generate_anchors()).float() + torch.tensor([0, 0, 1, 1])
    return (torch.stack([x, y, x, y], dim=-1).view(-1, 1, 4) + templates).view(-1, 4).to(like.device)


def dense_proposals(probabilities: Tensor, deltas: Tensor, info: Tensor, before: int, after: int) -> Tensor:
    anchors, rois = _anchors(deltas), info.new_zeros(len(info), after, 5)
    for image, (scores, offsets) in enumerate(
        zip(_rows(probabilities[:, 9:], 1)[..., 0], _rows(deltas, 4), strict=True)
    ):
        boxes = torchvision.ops.clip_boxes_to_image(
            _CODER.decode_single(offsets, anchors), (info[image, :2] - 1).tolist()
        )
        scores, best = scores.topk(before)
        boxes = boxes[best]
        keep = torchvision.ops.nms(boxes + boxes.new_tensor([0, 0, 1, 1]), scores, 0.7)[:after]
        rois[image, :, 0], rois[image, : len(keep), 1:] = image, boxes[keep]
    return rois


def _dense_head(rpn: Any, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hidden = rpn.RPN_Conv(features).relu()
    scores = rpn.RPN_cls_score(hidden).unflatten(1, (2, -1))
    return scores, scores.detach().softmax(1).flatten(1, 2), rpn.RPN_bbox_pred(hidden)


def _dense_inference(rpn: Any, features: Tensor, info: Tensor) -> Tensor:
    return dense_proposals(*_dense_head(rpn, features)[1:], info, 6000, 300)


def _dense_losses(rpn: Any, features: Tensor, info: Tensor, truth: Tensor) -> list[Tensor]:
    scores, probabilities, deltas = _dense_head(rpn, features)
    dense_proposals(probabilities, deltas.detach(), info, 12000, 2000)
    anchors, logits, losses = _anchors(deltas), _rows(scores[:, 1] - scores[:, 0], 1)[..., 0], []
    for image, offsets in enumerate(_rows(deltas, 4)):
        (inside,) = torch.where((anchors[:, :2] >= 0).all(1) & (anchors[:, 2:] <= info[image, :2].flip(0)).all(1))
        boxes = truth[image, :, :4] + truth.new_tensor([0, 0, 1, 1])
        matched = _utils.Matcher(0.7, 0.3, True)(torchvision.ops.box_iou(boxes, anchors[inside]))
        (positive,), (negative,) = _utils.BalancedPositiveNegativeSampler(256, 0.5)([matched.clamp(max=0) + 1])
        positive, used = positive.bool(), (positive | negative).bool()
        targets = _CODER.encode_single(boxes[matched[positive]], anchors[inside[positive]])
        losses.append(F.binary_cross_entropy_with_logits(logits[image, inside[used]], positive[used].float()))
        losses.append(F.smooth_l1_loss(offsets[inside[positive]], targets, beta=1 / 9, reduction="sum") / used.sum())
    return losses


def _our_losses(rpn: Any, *inputs: Tensor) -> list[Tensor]:
    return list(rpn(*inputs)[1:])


def classic_cases(setup: Setup) -> Iterator[Case]:
    setup, batch = replace(setup, height=600, width=1000), setup.batch or 1
    info = torch.tensor([[600, 1000, 1.0]] * batch, device=setup.device)
    truth = F.pad(random_boxes(10 * batch, setup), (0, 1), value=1).view(batch, 10, 5)
    for channels in (512, 1024):
        rpn = classic.RPN(channels).to(setup.device).eval()
        features = torch.randn(batch, channels, 38, 63, device=setup.device).relu().requires_grad_()
        if channels == 512:
            outputs = [output.detach() for output in _dense_head(rpn, features)[1:]]
            peer = partial(dense_proposals, outputs[0], outputs[1], info, 6000, 300)
            yield Case("Classic proposal layer", peer, partial(rpn.RPN_proposal, (*outputs, info, "TEST")))
        inputs = rpn, features, info
        yield Case(
            f"Classic inference, {channels} channels",
            inference(setup, _dense_inference, *inputs),
            inference(setup, *inputs),
        )
        steps = [
            step(setup, partial(losses, *inputs, truth), rpn.train(), features)
            for losses in (_dense_losses, _our_losses)
        ]
        yield Case(f"Classic training step, {channels} channels", steps[0], steps[1])
