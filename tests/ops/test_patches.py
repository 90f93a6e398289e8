import pytest
import torch
from torch.nn import functional as F

from fastrpn.ops.patches import gather_patches


def unfolded(maps, cells):
    columns = torch.cat([F.unfold(m, 3, padding=1) for m in maps], 2).transpose(1, 2)
    return columns[torch.arange(len(cells))[:, None], cells].unflatten(-1, (-1, 3, 3))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_patches_and_their_gradients_equal_unfold(body, layout):
    maps = [
        torch.randn(2, 37, *size, device=body).contiguous(memory_format=layout) for size in [(5, 6), (3, 2), (1, 1)]
    ]
    maps = [m.requires_grad_() for m in maps]
    cells = torch.tensor([[0, 5, 5, 14, 29, 30, 35, 36], [36, 24, 1, 1, 2, 33, 31, 17]], device=body)
    ours, theirs = gather_patches(maps, cells), unfolded(maps, cells)
    assert torch.equal(ours, theirs)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(torch.autograd.grad(ours, maps, upstream), torch.autograd.grad(theirs, maps, upstream))


def test_bfloat16_gradients(device):
    maps = [torch.randn(2, 8, 6, 6, device=device).bfloat16().requires_grad_()]
    cells = torch.randint(36, (2, 9), device=device)
    ours, theirs = gather_patches(maps, cells), unfolded(maps, cells)
    assert torch.equal(ours, theirs)
    assert torch.equal(torch.autograd.grad(ours.sum(), maps)[0], torch.autograd.grad(theirs.sum(), maps)[0])


def test_second_derivatives():
    maps, cells = torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True), torch.tensor([[0, 4, 4]])
    assert torch.autograd.gradgradcheck(lambda m: gather_patches([m], cells) ** 2, maps)
