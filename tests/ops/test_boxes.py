"""The box functions' CPU shortcuts, against torchvision and against the plain bodies that gradients go through."""

import pytest
import torch
import torchvision
from reference import random_boxes
from torch.autograd import forward_ad
from torchvision.models.detection import _utils

from fastrpn import BoxCoder, InputError, Matcher, ops
from fastrpn.ops.boxes import clip_boxes_

EXACT = {"atol": 0, "rtol": 0, "equal_nan": True}
ODD = [[0, 0, 0, 0], [9, 9, 1, 1], [torch.nan, 0, 5, 5], [0, 0, 5, torch.nan], [0, 0, torch.inf, 9]]


def boxes(count, dtype=torch.float32):
    return torch.cat([torch.tensor(ODD), random_boxes(count, 200, 300)])[:count].to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("counts", [(0, 7), (7, 0), (1, 1), (9, 8), (150, 2500), (9000, 23)])
def test_iou_equals_torchvisions(counts, dtype):
    a, b = (boxes(count, dtype) for count in counts)
    torch.testing.assert_close(ops.box_iou(a, b), torchvision.ops.box_iou(a, b), **EXACT)
    torch.testing.assert_close(ops.box_area(a), torchvision.ops.box_area(a), **EXACT)


@pytest.mark.parametrize("batches", [((3,), (3,)), ((), (3,)), ((2, 3), ()), ((1,), (3,)), ((2, 1), (3,))])
def test_iou_broadcasts(batches):
    a, b = (torch.rand(*batch, count, 8)[..., ::2].cumsum(-1) for batch, count in zip(batches, (6, 9), strict=True))
    whole = torch.broadcast_shapes(*batches)
    pairs = zip(*(some.expand(*whole, -1, 4).flatten(0, -3) for some in (a, b)), strict=True)
    expected = torch.stack([torchvision.ops.box_iou(*pair) for pair in pairs]).view(*whole, 6, 9)
    torch.testing.assert_close(ops.box_iou(a, b), expected, **EXACT)


def test_iou_refuses_other_shapes():
    with pytest.raises(InputError, match=r"\[3, 5\]"):
        ops.box_iou(torch.ones(3, 5), torch.ones(3, 4))


def test_a_large_result_outlives_the_next_call():
    a, b = random_boxes(3000, 200, 300), random_boxes(3000, 200, 300)
    first = ops.box_iou(a, b)[-1]
    ops.box_iou(b, a)
    assert torch.equal(first, torchvision.ops.box_iou(a[-1:], b)[0])


CODER = BoxCoder((10, 9, 5, 4))
FUNCTIONS = {
    "iou": ops.box_iou,
    "encode": CODER.encode,
    "encode against one": lambda a, b: CODER.encode(a, b[-1]),
    "decode": lambda a, b: CODER.decode(a / 9 - 9, b),
    "clip": lambda a, b: clip_boxes_(a.view(2, -1, 4) - 50, torch.tensor([[90, 140], [60, 30]])),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_same_with_and_without_a_graph(name, dtype):
    function, a, b = FUNCTIONS[name], boxes(70, dtype), boxes(70, dtype).flip(0)
    attached = function(a.clone().requires_grad_(), b)
    assert attached.grad_fn is not None
    torch.testing.assert_close(function(a, b), attached, **EXACT)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(function(forward_ad.make_dual(a, torch.ones_like(a)), b)).tangent is not None


@pytest.mark.parametrize("name", ["encode", "decode"])
@pytest.mark.parametrize("count", [0, 32_768, 100_003])
def test_coder_on_any_number_of_boxes(name, count):
    function, a, b = FUNCTIONS[name], boxes(count), boxes(count).flip(0)
    torch.testing.assert_close(function(a, b), function(a.clone().requires_grad_(), b), **EXACT)


@pytest.mark.parametrize("rule", [False, True])
@pytest.mark.parametrize("shape", [(1, 5), (7, 300), (30, 9000), (3, 6, 50)])
def test_matcher_on_a_matrix(body, shape, rule):
    iou = (torch.rand(shape) ** 9 * 20).round() / 20 + 0.01  # with many ties
    expected = torch.stack([_utils.Matcher(0.7, 0.3, rule)(some) for some in iou.view(-1, *shape[-2:])])
    assert torch.equal(Matcher(0.7, 0.3, rule)(iou.to(body)).cpu(), expected.view(*shape[:-2], -1))


@pytest.mark.parametrize("clobber", [False, True])
def test_matcher_on_nan_and_on_a_box_that_overlaps_nothing(body, clobber):
    iou = torch.tensor([[0.9, torch.nan, 0.1, 0.0], [0.0, 0.0, 0.0, 0.0], [0.1, 0.1, 0.2, 0.0]], device=body)
    assert Matcher(0.7, 0.3, True, clobber)(iou).tolist() == [0, -2, -1 if clobber else 2, -1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inputs_can_still_be_resized(name):
    a, b = boxes(70), boxes(70)
    FUNCTIONS[name](a, b)
    assert a.resize_(999, 4).shape == b.resize_(999, 4).shape


def test_iou_in_torchscript():
    torch.testing.assert_close(torch.jit.script(ops.box_iou)(a := boxes(9), a), ops.box_iou(a, a), **EXACT)
