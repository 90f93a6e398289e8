"""Features at a grid of points in each box."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrpn.ops.boxes import box_area, widen
from fastrpn.ops.constants import constant
from fastrpn.ops.dispatch import exporting_to_onnx
from fastrpn.ops.grid import level_rows


def sample_boxes(maps: list[Tensor], levels: list[int], boxes: Tensor, side: int, cells_across: float) -> Tensor:
    """Bilinear samples [B, R, side * side * C] spread over boxes [B, R, 4], edges included; zero off the map.

    `levels` is as in `AnchorGrid`. Each box reads the coarsest map on which it spans at least `cells_across` cells.
    """
    table = constant(level_rows(levels), torch.int64, boxes.device)
    level = (box_area(boxes)[..., None] >= (cells_across * table[1:, 3]) ** 2).sum(-1)
    first, height, width, stride_y, stride_x = table[level][..., None, None].unbind(2)
    steps, pair = torch.linspace(0, 1, side, device=boxes.device)[:, None], torch.arange(2, device=boxes.device)

    def taps(axis: int, stride: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """The two cells [B, R, side, 2] around each point along one axis, and their weights."""
        low, high = boxes[..., axis, None, None], boxes[..., axis + 2, None, None]
        place = (low + (high - low) * steps) / stride
        cell = place.floor().long() + pair
        on_map = (cell >= 0) & (cell < size)
        return cell * on_map, (1 - (place - cell).abs()) * on_map

    (x, x_weight), (y, y_weight) = taps(0, stride_x, width), taps(1, stride_y, height)
    rows = widen(torch.cat([level_map.flatten(2).transpose(1, 2) for level_map in maps], dim=1))
    first = first + torch.arange(rows.shape[0], device=rows.device)[:, None, None, None] * rows.shape[1]
    index = ((first + y * width)[:, :, :, None, :, None] + x[:, :, None, :, None, :]).reshape(-1, 4)
    weights = (y_weight[:, :, :, None, :, None] * x_weight[:, :, None, :, None, :]).reshape(-1, 4).to(rows.dtype)
    if exporting_to_onnx():  # where a bag would become a loop
        samples = (F.embedding(index, rows.flatten(0, 1)) * weights[..., None]).sum(1)
    else:
        samples = F.embedding_bag(index, rows.flatten(0, 1), per_sample_weights=weights, mode="sum")
    return samples.view(*boxes.shape[:2], side * side * rows.shape[2])
