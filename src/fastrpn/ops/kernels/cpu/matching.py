"""Matching without a boxes-by-anchors matrix: each box visits only the cells where its IoU can matter.

The anchors of one template on one level are a *sheet*. For a box, a sheet and a least IoU of interest, the cells
that can reach it form a rectangle, often empty. IoU itself is computed in torchvision's order of operations,
since the best-anchor rule compares it for equality.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrpn.ops.grid import AnchorGrid, level_rows
from fastrpn.ops.kernels.cpu.jit import helper, kernel
from fastrpn.ops.kernels.cpu.labelling import label
from fastrpn.ops.labelling import IGNORED, NEGATIVE, POSITIVE
from fastrpn.ops.matching import IGNORE_COVER

_SLACK = 0.99  # keeps the bounds on the safe side of rounding
# Columns of the table of sheets. The last four are the cells that take part.
FIRST, ROW_STEP, CELL_STEP, STRIDE_Y, STRIDE_X, LEFT, RIGHT, TOP, BOTTOM = range(9)


@helper
def _area(box: Any) -> Any:
    return (box[2] - box[0]) * (box[3] - box[1])


@helper
def _most_shared(box: Any, template: Any) -> tuple[float, float]:
    width, height = min(box[2] - box[0], template[2] - template[0]), min(box[3] - box[1], template[3] - template[1])
    return np.float64(width), np.float64(height)


@helper
def _span(box: Any, template: Any, axis: int, shared: float, stride: int, start: int, end: int) -> tuple[int, int]:
    """The cells among [start, end) whose anchors share at least this length with the box."""
    first = (box[axis] + shared - template[axis + 2]) / max(stride, 1e-9)
    last = (box[axis + 2] - shared - template[axis]) / max(stride, 1e-9)
    return int(min(max(first, start), end)), int(min(max(last + 2, start), end))


@helper
def _window(box: Any, template: Any, sheet: Any, shared: float) -> tuple[int, int, int, int]:
    """The cells whose anchors can share this much area with the box."""
    width, height = _most_shared(box, template)
    shared *= _SLACK
    if not (width > 0 and height > 0 and width * height >= shared):
        return 0, 0, 0, 0
    across = _span(box, template, np.int64(0), shared / height, sheet[STRIDE_X], sheet[LEFT], sheet[RIGHT])
    return across + _span(box, template, np.int64(1), shared / width, sheet[STRIDE_Y], sheet[TOP], sheet[BOTTOM])


@helper
def _measure(box: Any, template: Any, sheet: Any, y: int, x: int) -> tuple[int, Any, Any]:
    """An anchor's flat index, the area it shares with the box, and its own area."""
    real = box.dtype.type
    x1, x2 = real(x * sheet[STRIDE_X]) + template[0], real(x * sheet[STRIDE_X]) + template[2]
    y1, y2 = real(y * sheet[STRIDE_Y]) + template[1], real(y * sheet[STRIDE_Y]) + template[3]
    width, height = min(box[2], x2) - max(box[0], x1), min(box[3], y2) - max(box[1], y1)
    index = sheet[FIRST] + y * sheet[ROW_STEP] + x * sheet[CELL_STEP]
    return index, max(width, real(0)) * max(height, real(0)), (x2 - x1) * (y2 - y1)


@helper
def _visit(box: Any, number: int, template: Any, sheet: Any, least: float, tie: float, found: Any) -> float:
    """Offer a box to the anchors that can reach IoU `least`, mark those at exactly `tie`; return its best IoU."""
    best, owner, recruited = found
    area, top_iou = _area(box), 0.0
    left, right, top, bottom = _window(box, template, sheet, least * (area + _area(template)) / (1 + least))
    for y in range(top, bottom):
        for x in range(left, right):
            index, shared, anchor_area = _measure(box, template, sheet, y, x)
            iou = shared / (area + anchor_area - shared)
            if iou > best[index] or (iou == best[index] and number < owner[index]):
                best[index], owner[index] = iou, number
            if iou == tie:
                recruited[index] = POSITIVE
            if iou > top_iou:
                top_iou = np.float64(iou)
    return top_iou


@helper
def _offer(boxes: Any, templates: Any, sheets: Any, low: float, recruit: bool, found: Any, scratch: Any) -> None:
    """Give every anchor that will be positive or between the thresholds its best IoU and box."""
    ceilings, weakest = scratch[0], scratch[1]
    for number in range(len(boxes)):
        box, likeliest = boxes[number], 0
        for at in range(len(sheets)):
            width, height = _most_shared(box, templates[at])
            ceilings[at] = width * height / (_area(box) + _area(templates[at]) - width * height)
            likeliest = at if ceilings[at] > ceilings[likeliest] else likeliest
        top_iou = 0.0 if recruit else low
        for turn in range(len(sheets)):  # the likeliest sheet first, so that the rest can mostly be skipped
            at = (likeliest + turn) % len(sheets)
            ceilings[at] = _visit(box, number, templates[at], sheets[at], min(low, top_iou), -1.0, found)
            top_iou = max(top_iou, ceilings[at])
        for at in range(len(sheets)):
            if recruit and ceilings[at] == top_iou > 0:
                _visit(box, number, templates[at], sheets[at], top_iou, top_iou, found)
                weakest[at] = min(weakest[at], top_iou)
    # An anchor recruited under `low` regresses to its own best box, which may have skipped it above.
    for at in range(len(sheets)):
        if weakest[at] < low:
            for number in range(len(boxes)):
                _visit(boxes[number], number, templates[at], sheets[at], weakest[at], -1.0, found)


@helper
def _confine(sheet: Any, template: Any, bounds: Any, labels: Any) -> None:
    """Shrink a sheet to the anchors within bounds, and label the rest as ignored."""
    real, width, height = template.dtype.type, sheet[RIGHT], sheet[BOTTOM]
    for axis, stride, start, end in ((0, STRIDE_X, LEFT, RIGHT), (1, STRIDE_Y, TOP, BOTTOM)):
        while sheet[start] < sheet[end] and real(sheet[start] * sheet[stride]) + template[axis] < bounds[axis]:
            sheet[start] += 1
        while (
            sheet[start] < sheet[end]
            and real((sheet[end] - 1) * sheet[stride]) + template[axis + 2] >= bounds[axis + 2]
        ):
            sheet[end] -= 1
    for y in range(height):
        for x in range(width):
            if not (sheet[TOP] <= y < sheet[BOTTOM] and sheet[LEFT] <= x < sheet[RIGHT]):
                labels[sheet[FIRST] + y * sheet[ROW_STEP] + x * sheet[CELL_STEP]] = IGNORED


@kernel
def _match(
    templates: Any,
    sheets: Any,
    boxes: Any,
    regions: Any,
    bounds: Any,
    thresholds: Any,
    recruit: bool,
    clobber: bool,
    labels: Any,
    found: Any,
    scratch: Any,
) -> None:
    """Label one image's anchors. `labels` and `found` start as zeros, and `bounds` may be empty."""
    low, high = thresholds[0], thresholds[1]
    if len(bounds):
        for at in range(len(sheets)):
            _confine(sheets[at], templates[at], bounds, labels)
    if len(boxes):
        _offer(boxes, templates, sheets, np.float64(low), recruit, found, scratch)
        best, _, recruited = found
        for index in range(len(labels)):
            labels[index] |= label(best[index], recruited[index] == POSITIVE, low, high, clobber)
    for number in range(len(regions)):
        for at in range(len(sheets)):
            region, template, sheet = regions[number], templates[at], sheets[at]
            left, right, top, bottom = _window(region, template, sheet, IGNORE_COVER * _area(template))
            for y in range(top, bottom):
                for x in range(left, right):
                    index, shared, area = _measure(region, template, sheet, y, x)
                    if shared > IGNORE_COVER * area and labels[index] == NEGATIVE:
                        labels[index] = IGNORED


def match_grid(
    templates: Tensor,
    levels: list[int],
    boxes: Tensor,
    counts: Tensor,
    regions: Tensor | None,
    bounds: Tensor | None,
    low: float,
    high: float,
    best_anchor: bool,
    clobber: bool,
) -> tuple[Tensor, Tensor]:
    per_cell, shape = templates.shape[1], (len(boxes), sum(AnchorGrid(templates, levels).counts()))
    shapes = templates.contiguous().numpy().reshape(-1, 4)
    sheets = [
        (start * per_cell + at, width * per_cell, per_cell, stride_y, stride_x, 0, width, 0, height)
        for start, height, width, stride_y, stride_x in level_rows(levels)
        for at in range(per_cell)
    ]
    labels, owners = np.zeros(shape, np.int8), np.zeros(shape, np.int64)
    for image, (own, count) in enumerate(zip(boxes.contiguous().numpy(), counts.tolist(), strict=True)):
        _match(
            shapes,
            np.array(sheets, np.int64),
            np.nan_to_num(own[: max(count, 0)]),
            own[:0] if regions is None else np.nan_to_num(regions[image].contiguous().numpy()),
            shapes[0, :0] if bounds is None else bounds[image].contiguous().numpy(),
            np.array([low, high], shapes.dtype),
            best_anchor,
            clobber,
            labels[image],
            (np.zeros(shape[1], shapes.dtype), owners[image], np.zeros(shape[1], np.int8)),
            np.full((2, len(sheets)), np.inf),
        )
    return torch.from_numpy(labels), torch.from_numpy(owners)
