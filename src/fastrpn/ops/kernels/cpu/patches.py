"""Copies patches out of feature maps, or adds them back in. Threads split the channels, so no two write one place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrpn.ops.boxes import wide
from fastrpn.ops.grid import level_rows
from fastrpn.ops.kernels.cpu.grid import locate
from fastrpn.ops.kernels.cpu.jit import kernel
from fastrpn.ops.kernels.cpu.memory import allocate
from fastrpn.ops.kernels.cpu.simd import advance, claim, pointer_like, pointer_to
from fastrpn.ops.kernels.cpu.threads import WORTH_A_THREAD, share
from fastrpn.ops.patches import map_shapes

_CHANNELS = 32  # per task


@kernel
def _move(rows: Any, cells: Any, patches: Any, add_to_maps: bool, counter: Any) -> None:
    """Each of `rows` is a level's first cell, height, width, address and four strides."""
    batch, count, channels = patches.shape[:3]
    while True:
        block, image = divmod(claim(counter), batch)
        if block * _CHANNELS >= channels:
            return
        for at in range(count):
            level, y, x = locate(rows, cells[image, at])
            row, top, left = rows[level], y - 1, x - 1
            data = advance(pointer_like(row[3], patches), image * row[4] + top * row[6] + left * row[7])
            patch, (step, down, across) = pointer_to(patches[image, at]), (row[5], row[6], row[7])
            lines = top >= 0, True, top + 2 < row[1]
            columns = left >= 0, True, left + 2 < row[2]
            for channel in range(block * _CHANNELS, min(channels, (block + 1) * _CHANNELS)):
                for dy in range(3):
                    for dx in range(3):
                        if lines[dy] and columns[dx]:
                            on_map, in_patch = channel * step + dy * down + dx * across, 9 * channel + 3 * dy + dx
                            if add_to_maps:
                                data[on_map] += patch[in_patch]
                            else:
                                patch[in_patch] = data[on_map]


def _run(maps: list[Tensor], cells: Tensor, patches: Tensor, add_to_maps: bool) -> None:
    flat = [value for level in maps for value in (*level.shape[2:], level.data_ptr(), *level.stride())]
    rows, index = np.array(level_rows(flat, 7), np.int64), cells.contiguous().numpy()
    values = (patches.view(torch.int16) if patches.itemsize == 2 else patches).numpy()
    if values.size:
        share(lambda counter: _move(rows, index, values, add_to_maps, counter), values.size // WORTH_A_THREAD)


def read_patches(features: list[Tensor], cells: Tensor) -> Tensor:
    patches = allocate((*cells.shape, features[0].shape[1], 3, 3), features[0].dtype, zero=True)
    _run([feature.to(patches.dtype) for feature in features], cells, patches, False)
    return patches


def add_patches(patches: Tensor, cells: Tensor, sizes: list[int], channels_last: list[bool]) -> list[Tensor]:
    layouts, exact = map_shapes(patches, sizes, channels_last), wide(patches.dtype)
    maps = [allocate(shape, exact, zero=True).as_strided(shape, strides) for shape, strides in layouts]
    _run(maps, cells, patches.detach().to(exact).contiguous(), True)
    if patches.dtype == exact:
        return maps
    return [allocate(level.shape, patches.dtype).as_strided(level.shape, level.stride()).copy_(level) for level in maps]
