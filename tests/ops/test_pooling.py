import torch
from reference import random_boxes
from torch.nn import functional as F

from fastrpn.ops.pooling import sample_boxes


def test_samples_and_gradients_equal_grid_sample(device):
    strides, side = (4, 8), 5
    maps = [
        torch.randn(2, 3, 64 // s, 96 // s, dtype=torch.float64, device=device, requires_grad=True) for s in strides
    ]
    boxes = (random_boxes(40, 84, 116, 8).view(2, 20, 4) - 10).to(device, torch.float64)
    ours = sample_boxes(maps, [16, 24, 4, 4, 8, 12, 8, 8], boxes, side, cells_across=4)

    steps = torch.linspace(0, 1, side, device=device).double()
    unit = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).view(-1, 2)
    points = boxes[:, :, None, :2] + unit * (boxes[..., 2:] - boxes[..., :2])[:, :, None]
    fine, coarse = (
        F.grid_sample(m, 2 * points / s / points.new_tensor([m.shape[3] - 1, m.shape[2] - 1]) - 1, align_corners=True)
        for m, s in zip(maps, strides, strict=True)
    )
    large = (boxes[..., 2:] - boxes[..., :2]).prod(-1).sqrt() >= 4 * 8
    expected = torch.where(large[:, None, :, None], coarse, fine).permute(0, 2, 3, 1).flatten(2)
    assert 0 < large.sum() < 40
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values.square().sum(), maps) for values in (ours, expected)))
