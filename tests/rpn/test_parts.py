import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import SIZES, batch, random_boxes
from torchvision.models.detection import _utils
from torchvision.models.detection import rpn as tv

from fastrpn import AnchorGenerator, BalancedSampler, BoxCoder, InputError, RPNHead, ops


@given(seed=st.integers(0, 2**31), weights=st.tuples(*[st.floats(0.5, 10)] * 4))
def test_coder_equals_torchvision_and_inverts_itself(seed, weights):
    torch.manual_seed(seed)
    boxes, anchors = random_boxes(20, 300, 400, 5), random_boxes(20, 300, 400, 5)
    ours, theirs = BoxCoder(weights), _utils.BoxCoder(weights)
    deltas, wild = ours.encode(boxes, anchors), torch.randn(20, 4) * 5
    torch.testing.assert_close(deltas, theirs.encode_single(boxes, anchors))
    torch.testing.assert_close(ours.decode(wild, anchors), theirs.decode_single(wild, anchors))
    torch.testing.assert_close(ours.decode(deltas, anchors), boxes, atol=1e-3, rtol=0)


def test_deltas_are_centre_and_size_not_corners():
    deltas = BoxCoder().encode(torch.tensor([[10.0, 0, 30, 10]]), torch.tensor([[0.0, 0, 10, 10]]))
    assert deltas[0].tolist() == pytest.approx([1.5, 0, 0.693147, 0])


def test_huge_delta_stays_finite():
    assert BoxCoder().decode(torch.full((1, 4), 55000.0), torch.tensor([[0.0, 0, 16, 16]])).isfinite().all()


def test_clipping_keeps_the_order_of_corners():
    assert ops.clip_boxes_to_image(torch.tensor([[-1.0, 2, 90, 80]]), (40, 50)).tolist() == [[0, 2, 50, 40]]


def test_anchors_equal_torchvisions(body):
    images, features, _ = batch(128, 192, device=body)
    sizes, ratios = tuple((s, s * 1.3) for (s,) in SIZES), (0.3, 1.0, 2.5)
    expected = tv.AnchorGenerator(sizes, ratios)(images, list(features.values()))
    torch.testing.assert_close(AnchorGenerator(sizes, ratios)(images, features), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("image", "cells", "stride"), [((800, 1344), (13, 21), 64), ((600, 1000), (37, 62), 16), ((224, 448), (16, 32), 14)]
)
def test_true_stride(image, cells, stride):
    (anchors,) = AnchorGenerator((32,), (1.0,))(torch.zeros(1, 3, *image), torch.zeros(1, 1, *cells))
    assert (anchors[cells[1] + 1] - anchors[0]).tolist() == [stride] * 4


def test_anchors_survive_half_precision():
    generator = AnchorGenerator((777,))
    assert torch.equal(generator.templates.clone(), generator.bfloat16().float().templates)


@pytest.mark.parametrize("arguments", [(((32, 64), (128,)),), ((32, 64), ((1.0,),)), ((32,), (1.0,), (4, 8)), ((0,),)])
def test_inconsistent_anchors(arguments):
    with pytest.raises(InputError):
        AnchorGenerator(*arguments)


def test_head_flattens_to_anchor_order():
    outputs = RPNHead(8, 3, conv_depth=2)([torch.randn(2, 8, 5, 7), torch.randn(2, 8, 3, 4)])
    (logits, deltas), expected = RPNHead.flatten(*outputs), tv.concat_box_prediction_layers(*outputs)
    assert torch.equal(logits.reshape(-1, 1), expected[0]) and torch.equal(deltas.reshape(-1, 4), expected[1])


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(300, 3000, (128, 128)), (5, 3000, (5, 251)), (300, 7, (128, 7)), (0, 0, (0, 0))],
)
def test_sampler_counts(body, positives, negatives, expected):
    labels = torch.tensor([1] * positives + [0] * negatives + [-1] * 50, device=body)
    labels = labels[torch.randperm(len(labels))]
    index, kinds = BalancedSampler()(labels)
    used = kinds >= 0
    assert ((kinds == 1).sum(), (kinds == 0).sum()) == expected
    assert torch.equal(labels[index[used]], kinds[used]) and len(index[used].unique()) == used.sum()


def test_sampler_is_uniform_and_seeded(device):
    labels, draws = torch.tensor([1] * 40 + [0] * 2000, device=device), 2000
    index = BalancedSampler(32)(labels.expand(draws, -1)).indices
    for counts in index.flatten().bincount(minlength=2040).split([40, 2000]):
        chance, freedom = 16 / len(counts), len(counts) - 1
        chi_square = ((counts - draws * chance) ** 2 / (draws * chance * (1 - chance))).sum()
        assert abs(chi_square - freedom) < 4 * (2 * freedom) ** 0.5
    torch.manual_seed(0)
    assert torch.equal(BalancedSampler(32)(labels.expand(draws, -1)).indices, index)


@pytest.mark.parametrize("depth", [0, 1, 2])
@torch.no_grad()
def test_head_without_a_graph_equals_torchvisions(depth):
    head, theirs, maps = RPNHead(16, 3, depth), tv.RPNHead(16, 3, depth), list(batch()[1].values())
    for parameter in head.parameters():
        parameter.normal_(std=0.1)
    theirs.load_state_dict(head.state_dict())
    torch.testing.assert_close(head(maps), theirs(maps), check_stride=True)
    torch.testing.assert_close(torch.jit.script(head)(maps), theirs(maps))
    with torch.autocast("cpu"):
        torch.testing.assert_close(head(maps), theirs(maps), atol=0.05, rtol=0)
    assert RPNHead.flatten(*head([level[:0] for level in maps]))[1].shape == (0, 3 * 1024, 4)
    head.cls_logits.register_forward_hook(lambda module, inputs, output: -output)
    torch.testing.assert_close(head(maps)[0][0], -theirs(maps)[0][0])
    head.cls_logits = torch.nn.Conv2d(16, 6, 1)
    assert head(maps)[0][0].shape[1] == 6
