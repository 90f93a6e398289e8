"""Patches of all levels in one launch, one program per patch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrpn.ops.kernels.cuda.grid import level_table, locate
from fastrpn.ops.patches import map_shapes

_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _move(
    maps, table, cells, patches, count,
    LEVELS: tl.constexpr, CHANNELS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each row of `table` is a level's first cell, height, width and four strides."""
    patch, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    level, y, x, row = locate(table, tl.load(cells + patch).to(tl.int32), LEVELS, 7)
    channel, y, x = place // 9, y + place // 3 % 3 - 1, x + place % 3 - 1
    on_map = (channel < CHANNELS) & (y >= 0) & (y < tl.load(row + 1)) & (x >= 0) & (x < tl.load(row + 2))
    offset = (
        patch // count * tl.load(row + 3) + channel * tl.load(row + 4) + y * tl.load(row + 5) + x * tl.load(row + 6)
    )
    values = patches + patch * (CHANNELS * 9) + place
    for at in tl.static_range(LEVELS):
        if level == at:
            if ADD:
                tl.atomic_add(maps[at] + offset, tl.load(values, on_map), on_map, sem="relaxed")
            else:
                tl.store(values, tl.load(maps[at] + offset, on_map, 0.0), channel < CHANNELS)


def _run(maps: list[Tensor], cells: Tensor, patches: Tensor, add: bool) -> None:
    table = level_table([value for level in maps for value in (*level.shape[2:], *level.stride())], cells.device, 6)
    count, channels = patches.shape[1:3]
    _move[(cells.numel(), -(-channels * 9 // _BLOCK))](
        tuple(maps), table, cells.contiguous(), patches, count, len(maps), channels, add, _BLOCK
    )


def read_patches(features: list[Tensor], cells: Tensor) -> Tensor:
    patches = features[0].new_empty(*cells.shape, features[0].shape[1], 3, 3)
    _run(features, cells, patches, False)
    return patches


def add_patches(patches: Tensor, cells: Tensor, sizes: list[int], channels_last: list[bool]) -> list[Tensor]:
    if torch.are_deterministic_algorithms_enabled():  # atomic additions come in any order
        return NotImplemented
    maps = [patches.new_empty_strided(*layout) for layout in map_shapes(patches, sizes, channels_last)]
    torch._foreach_zero_(maps)
    _run(maps, cells, patches.contiguous(), True)
    return maps
