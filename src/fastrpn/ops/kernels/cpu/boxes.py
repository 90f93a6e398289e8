"""Box arithmetic in one pass over memory, with the plain bodies' order of operations and torch's exp and log."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrpn.ops.boxes import wide
from fastrpn.ops.kernels.cpu.jit import helper, kernel
from fastrpn.ops.kernels.cpu.memory import array_of, new_array
from fastrpn.ops.kernels.cpu.simd import claim, pointer_to
from fastrpn.ops.kernels.cpu.threads import WORTH_A_THREAD, share

_RUN = 1024  # columns of IoU per task: their boxes stay in the first-level cache
_PAIRS = 1 << 16  # per task
_CODED = 1 << 17  # coordinates per task
OFFSET, CAP = 4, 5  # places in a coder's settings, after its four weights


@helper
def _iou_row(box: Any, x1: Any, y1: Any, x2: Any, y2: Any, row: Any) -> None:
    left, top, right, bottom, zero = box[0], box[1], box[2], box[3], row.dtype.type(0)
    area = (right - left) * (bottom - top)
    for at in range(len(row)):
        width, height = min(right, x2[at]) - max(left, x1[at]), min(bottom, y2[at]) - max(top, y1[at])
        shared = (zero if width < 0 else width) * (zero if height < 0 else height)
        row[at] = shared / (area + (x2[at] - x1[at]) * (y2[at] - y1[at]) - shared)


@kernel
def _fill_iou(first: Any, second: Any, iou: Any, counter: Any) -> None:
    batch, rows, columns = iou.shape
    rows_a_task, corners = _PAIRS // min(columns, _RUN), np.empty((4, _RUN), iou.dtype)
    across, down = -(-columns // _RUN), -(-rows // rows_a_task)
    while True:
        task = claim(counter)
        if task >= batch * down * across:
            return
        image, top, left = task // (down * across), task % down * rows_a_task, task // down % across * _RUN
        right = min(columns, left + _RUN)
        for column in range(left, right):
            for corner in range(4):
                corners[corner, column - left] = second[image % len(second), column, corner]
        for row in range(top, min(rows, top + rows_a_task)):
            box = first[image % len(first), row]
            _iou_row(box, corners[0], corners[1], corners[2], corners[3], iou[image, row, left:right])


def iou_matrix(first: Tensor, second: Tensor) -> Tensor:
    a, b = array_of(first), array_of(second)
    batches = a.shape[:-2], b.shape[:-2]
    if a.dtype != b.dtype or not a.size or not b.size or (all(batches) and batches[0] != batches[1]):
        return NotImplemented
    iou = new_array((*max(batches), a.shape[-2], b.shape[-2]), a.dtype)
    arrays = [array.reshape(-1, *array.shape[-2:]) for array in (a, b, iou)]
    share(functools.partial(_fill_iou, *arrays), iou.size // WORTH_A_THREAD)
    return torch.from_numpy(iou)


# The kernels below index through pointers: an array's test for negative indices would keep LLVM from vectorising.


@helper
def _centre_and_size(boxes: Any, at: int, offset: float) -> tuple[float, float]:
    low = pointer_to(boxes)[at]
    size = pointer_to(boxes)[at + 2] + offset - low
    return low + np.float32(0.5) * size, size


@kernel
def _size_ratios(boxes: Any, anchors: Any, settings: Any, ratios: Any) -> None:
    offset = settings[OFFSET]
    for box in range(len(ratios)):
        for axis in range(2):
            at = 4 * box + axis
            size, anchor_size = _centre_and_size(boxes, at, offset)[1], _centre_and_size(anchors, at, offset)[1]
            pointer_to(ratios)[2 * box + axis] = size / anchor_size


@kernel
def _encode(boxes: Any, anchors: Any, settings: Any, log_ratios: Any, deltas: Any) -> None:
    weights, offset = (settings[0], settings[1], settings[2], settings[3]), settings[OFFSET]
    for box in range(len(log_ratios)):
        for axis in range(2):
            at = 4 * box + axis
            centre, size = _centre_and_size(anchors, at, offset)
            pointer_to(deltas)[at] = (_centre_and_size(boxes, at, offset)[0] - centre) / size * weights[axis]
            pointer_to(deltas)[at + 2] = pointer_to(log_ratios)[2 * box + axis] * weights[axis + 2]


@kernel
def _unweight(deltas: Any, settings: Any, log_scales: Any, plain: Any) -> None:
    """Reading all four deltas, not just the sizes, keeps LLVM from using gathers, which are slow out of cache."""
    weights, cap = (settings[0], settings[1], settings[2], settings[3]), settings[CAP]
    for box in range(len(log_scales)):
        for axis in range(2):
            at = 4 * box + axis
            shift, scale = pointer_to(deltas)[at] / weights[axis], pointer_to(deltas)[at + 2] / weights[axis + 2]
            pointer_to(plain)[at], pointer_to(plain)[at + 2] = shift, scale
            pointer_to(log_scales)[2 * box + axis] = cap if scale > cap else scale


@kernel
def _decode(anchors: Any, settings: Any, scales: Any, boxes: Any) -> None:
    """`boxes` comes holding the unweighted deltas."""
    offset = settings[OFFSET]
    for box in range(len(scales)):
        for axis in range(2):
            at = 4 * box + axis
            centre, size = _centre_and_size(anchors, at, offset)
            centre += pointer_to(boxes)[at] * size
            half = np.float32(0.5) * (pointer_to(scales)[2 * box + axis] * size)
            pointer_to(boxes)[at], pointer_to(boxes)[at + 2] = centre - half, centre + half


@kernel
def _clip(boxes: Any, sizes: Any) -> None:
    zero, pairs = boxes.dtype.type(0), boxes.shape[1] * 2
    for image in range(len(boxes)):
        limits = sizes[image, 1], sizes[image, 0]
        corners = pointer_to(boxes[image])
        for pair in range(pairs):
            for axis in range(2):
                value = zero if corners[2 * pair + axis] < zero else corners[2 * pair + axis]
                corners[2 * pair + axis] = limits[axis] if value > limits[axis] else value


def _code(run: Callable[..., None], first: Tensor, second: Tensor, *settings: float) -> Tensor:
    """`run(first, second, settings, room for two sizes a box, result)` on flat runs of boxes that stay in cache."""
    if first.dtype != second.dtype or first.shape[-1:] != (4,) or second.shape[-1:] != (4,):
        return NotImplemented
    a, b = map(array_of, (first, second) if first.shape == second.shape else torch.broadcast_tensors(first, second))
    result, values, starts = new_array(a.shape, a.dtype), np.array(settings, a.dtype), itertools.count(0, _CODED)

    def work(_: np.ndarray) -> None:
        while (start := next(starts)) < a.size:
            one, other, target = (array.ravel()[start : start + _CODED] for array in (a, b, result))
            run(one, other, values, np.empty((len(one) // 4, 2), a.dtype), target)

    share(work, a.size // _CODED)
    return torch.from_numpy(result)


def _encode_run(boxes: Any, anchors: Any, settings: Any, ratios: Any, deltas: Any) -> None:
    _size_ratios(boxes, anchors, settings, ratios)
    torch.from_numpy(ratios).log_()
    _encode(boxes, anchors, settings, ratios, deltas)


def _decode_run(deltas: Any, anchors: Any, settings: Any, scales: Any, boxes: Any) -> None:
    _unweight(deltas, settings, scales, boxes)
    torch.from_numpy(scales).exp_()
    _decode(anchors, settings, scales, boxes)


def encode_boxes(boxes: Tensor, anchors: Tensor, weights: Sequence[float], offset: float) -> Tensor:
    return _code(_encode_run, boxes, anchors, *weights, offset) if len(weights) == 4 else NotImplemented


def decode_boxes(
    deltas: Tensor, anchors: Tensor, weights: Sequence[float], offset: float, max_log_scale: float
) -> Tensor:
    return _code(_decode_run, deltas, anchors, *weights, offset, max_log_scale) if len(weights) == 4 else NotImplemented


def clip_boxes_(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    fits = boxes.shape[2:] == (4,) and image_sizes.shape == (len(boxes), 2)
    if not fits or wide(boxes.dtype) != boxes.dtype or not boxes.is_contiguous() or boxes.is_neg():
        return NotImplemented
    _clip(array_of(boxes), array_of(image_sizes.to(boxes.dtype)))
    torch.autograd.graph.increment_version(boxes)
    return boxes
