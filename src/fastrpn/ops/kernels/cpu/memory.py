"""Memory for the kernels' large outputs, whose first touch can cost more than computing them.

NumPy asks the system for huge pages, which torch does not. The C library returns large blocks to the system at
once, so the last few are kept here for the next call instead.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64
_LARGE = 32 << 20
_MOST_KEPT = 512 << 20
_spare: deque[np.ndarray] = deque()  # its appends and pops are atomic; a lock could deadlock in a finaliser


def _keep(block: np.ndarray) -> None:
    if len(block) + sum(map(len, _spare.copy())) <= _MOST_KEPT:
        _spare.append(block)


def _reuse(size: int) -> np.ndarray | None:
    """The smallest spare block that is large enough. If there is none, all are outgrown and go."""
    blocks = []
    with suppress(IndexError):
        while True:
            blocks.append(_spare.pop())
    chosen = min((block for block in blocks if len(block) >= size), key=len, default=None)
    if chosen is not None:
        _spare.extend(block for block in blocks if block is not chosen)
    return chosen


def _lease(size: int, zero: bool) -> np.ndarray:
    """Bytes that start on a cache line."""
    used = _reuse(size + _CACHE_LINE) if size >= _LARGE else None
    block = (np.zeros if zero else np.empty)(size + _CACHE_LINE, np.uint8) if used is None else used
    start = -block.__array_interface__["data"][0] % _CACHE_LINE
    lease = np.frombuffer(block.data, np.uint8, size, start)  # every view of it keeps it alive
    if size >= _LARGE:
        weakref.finalize(lease, _keep, block).atexit = False  # at exit the lease may still be in use
    if zero and used is not None:
        torch.from_numpy(lease).zero_()
    return lease


def allocate(shape: Sequence[int], dtype: torch.dtype = torch.float32, zero: bool = False) -> Tensor:
    """A contiguous tensor that starts on a cache line."""
    count = math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(_lease(count * dtype.itemsize, zero)).view(dtype).view(*shape)


def new_array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, reusing kept blocks."""
    size = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if size < _LARGE else _lease(size, False).view(dtype).reshape(shape)


def array_of(tensor: Tensor) -> np.ndarray:
    """A caller's tensor as a contiguous array. After `Tensor.numpy`, the caller could never `resize_` it again."""
    return np.from_dlpack(tensor.resolve_neg().contiguous())


def release() -> None:
    """Give the kept blocks back to the system."""
    _spare.clear()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, into memory from `allocate`."""
    return tensor if tensor.dtype == dtype else allocate(tensor.shape, dtype).copy_(tensor)
