"""Anchors by index."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrpn.ops.grid import level_rows
from fastrpn.ops.kernels.cpu.jit import helper, kernel
from fastrpn.ops.kernels.cpu.simd import advance, pointer_to


@helper
def locate(rows: Any, cell: int) -> tuple[int, int, int]:
    """Level, y and x of a flat cell index, by `level_rows`."""
    level = len(rows) - 1
    while level and cell < rows[level, 0]:
        level -= 1
    y, x = divmod(cell - rows[level, 0], rows[level, 2])
    return level, y, x


@kernel
def _fill(templates: Any, rows: Any, index: Any, anchors: Any) -> None:
    real, per_cell = templates.dtype.type, templates.shape[1]
    first, shapes, shifts = -(1 << 62), pointer_to(templates), (real(0), real(0))
    for at in range(len(index)):
        if not first <= index[at] < first + per_cell:  # neighbours often share a cell, and dividing is slow
            cell = index[at] // per_cell
            level, y, x = locate(rows, cell)
            first, shapes = cell * per_cell, advance(pointer_to(templates), 4 * level * per_cell)
            shifts = real(x * rows[level, 4]), real(y * rows[level, 3])
        for corner in range(4):
            pointer_to(anchors)[4 * at + corner] = shifts[corner % 2] + shapes[4 * (index[at] - first) + corner]


def anchors_at(templates: Tensor, levels: list[int], index: Tensor) -> Tensor:
    shapes = templates.contiguous().numpy()
    anchors = np.empty((*index.shape, 4), shapes.dtype)
    _fill(shapes, np.array(level_rows(levels), np.int64), index.numpy().ravel(), anchors.reshape(-1, 4))
    return torch.from_numpy(anchors)
