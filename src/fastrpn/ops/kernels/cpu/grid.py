"""Anchors by index."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrpn.ops.grid import level_rows
from fastrpn.ops.kernels.cpu.jit import helper, kernel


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
    real = templates.dtype.type
    for at in range(len(index)):
        cell, shape = divmod(index[at], templates.shape[1])
        level, y, x = locate(rows, cell)
        for corner in (0, 2):
            anchors[at, corner] = real(x * rows[level, 4]) + templates[level, shape, corner]
            anchors[at, corner + 1] = real(y * rows[level, 3]) + templates[level, shape, corner + 1]


def anchors_at(templates: Tensor, levels: list[int], index: Tensor) -> Tensor:
    shapes = templates.contiguous().numpy()
    anchors = np.empty((*index.shape, 4), shapes.dtype)
    _fill(shapes, np.array(level_rows(levels), np.int64), index.numpy().ravel(), anchors.reshape(-1, 4))
    return torch.from_numpy(anchors)
