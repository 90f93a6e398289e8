"""`RPNHead` under a caller's own loss, against torchvision's head."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torchvision.models.detection import rpn as tv

from fastrpn import RPNHead
from fastrpn.rpn.outputs import ConvOutputs


def pair(depth=1, dtype=torch.float64):
    ours, theirs = RPNHead(64, 3, depth).to(dtype), tv.RPNHead(64, 3, depth).to(dtype)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    theirs.load_state_dict(ours.state_dict())
    sizes = (41, 54), (21, 28), (1, 2)
    return ours, theirs, [torch.randn(3, 64, *size, dtype=dtype, requires_grad=True) for size in sizes]


def sampled(logits, deltas):
    """Corner anchors of each level; many of the first image, one of the second, and none of the third."""
    scores, offsets = (some.double() for some in tv.concat_box_prediction_layers(logits, deltas))
    each = len(scores) // 3
    index = torch.tensor([0, 1, 41 * 54 * 3 - 1, 41 * 54 * 3, each - 1, *range(5, each, 97), each + 700])
    return scores[index].sigmoid().sum() + offsets[index[::2]].square().sum()


def changed_in_place(logits, deltas):
    return sampled([level.mul_(2) for level in logits], [level.add_(1) for level in deltas])


LOSSES = {
    "sampled": sampled,
    "every anchor": lambda logits, deltas: sum(level.square().mean() for level in (*logits, *deltas)),
    "one level's logits": lambda logits, deltas: logits[1][0, 2, 3, 4],
    "one level's deltas": lambda logits, deltas: deltas[2].sum(),
    "zero": lambda logits, deltas: 0 * sampled(logits, deltas),
    "changed in place": changed_in_place,
}


def gradients(head, maps, loss=sampled, **options):
    inputs = [tensor for tensor in (*maps, *head.parameters()) if tensor.requires_grad]
    return torch.autograd.grad(loss(*head(maps)), inputs, allow_unused=True, **options)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_gradients_equal_torchvisions(loss, depth):
    ours, theirs, maps = pair(depth)
    torch.testing.assert_close(ours(maps), theirs(maps), check_stride=True)
    torch.testing.assert_close(gradients(ours, maps, loss), gradients(theirs, maps, loss))


def test_a_sampled_loss_never_runs_the_dense_head(monkeypatch):
    ours, theirs, maps = pair(dtype=torch.float32)
    expected = gradients(theirs, maps)
    monkeypatch.delattr(ConvOutputs, "hidden_maps")
    monkeypatch.setattr(ours.conv, "_call_impl", None)
    torch.testing.assert_close(gradients(ours, maps), expected, atol=1e-4, rtol=1e-4)


def test_autocast():
    ours, theirs, maps = pair(dtype=torch.float32)
    with torch.autocast("cpu"):
        outputs = ours(maps)
    assert {level.dtype for some in outputs for level in some} == {torch.bfloat16}
    found = torch.autograd.grad(sampled(*outputs), [*maps, *ours.parameters()])
    for one, expected in zip(found, gradients(theirs, maps), strict=True):
        assert one.dtype == torch.float32 and (one - expected).norm() <= 0.1 * expected.norm()


def test_frozen_layers_and_a_map_given_twice():
    ours, theirs, maps = pair()
    maps = [maps[0], maps[0], maps[1].detach()]
    for head in (ours, theirs):
        head.conv.requires_grad_(False)
    torch.testing.assert_close(gradients(ours, maps), gradients(theirs, maps))


def test_hooks_on_tensors_fire_once():
    ours, _, maps = pair()
    seen = []
    for tensor in (maps[0], ours.cls_logits.weight):
        tensor.register_hook(lambda gradient: seen.append(gradient.shape))
    sampled(*ours(maps)).backward()
    assert sorted(seen) == sorted([maps[0].shape, ours.cls_logits.weight.shape])


def test_second_derivatives():
    ours, theirs, maps = pair()
    found = []
    for head in (ours, theirs):
        penalty = gradients(head, maps, create_graph=True)[0].square().sum()
        found.append(torch.autograd.grad(penalty, [maps[0], *head.parameters()]))
    torch.testing.assert_close(*found)


def test_batched_gradients():
    ours, theirs, maps = pair()
    found = [
        torch.autograd.grad(head(maps)[0][1][0, 0, 0, :2], maps[1], torch.eye(2).double(), is_grads_batched=True)
        for head in (ours, theirs)
    ]
    torch.testing.assert_close(*found)


def test_activation_checkpointing():
    ours, theirs, maps = pair()
    loss = sampled(*checkpoint(ours, maps, use_reentrant=False))
    torch.testing.assert_close(torch.autograd.grad(loss, [*maps, *ours.parameters()]), gradients(theirs, maps))


def test_nan_reaches_the_weights():
    ours, _, maps = pair()
    (ours(maps)[0][0][1, 1, 5, 5] * torch.nan).backward()
    assert ours.conv[0][0].weight.grad.isnan().any()
