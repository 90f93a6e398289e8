"""Matching for the whole batch in two launches: each box's best IoU, then each anchor's label.

A program holds a run of neighbouring anchors in registers and skips the boxes that miss their common hull.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrpn.ops.grid import AnchorGrid
from fastrpn.ops.kernels.cuda.grid import EXACT, anchor, exact_iou, level_table, load_box, shared_area
from fastrpn.ops.matching import IGNORE_COVER

_BLOCK = 128


@triton.jit(do_not_specialize=["anchors", "most_boxes", "most_regions"])
def _match(
    templates, table, boxes, counts, regions, bounds, box_best, labels, owners, anchors, most_boxes, most_regions,
    low, high, cover, BOUNDED: tl.constexpr, RECRUIT: tl.constexpr, CLOBBER: tl.constexpr,
    LEVELS: tl.constexpr, PER_CELL: tl.constexpr, BLOCK: tl.constexpr, LABEL: tl.constexpr,
):  # fmt: skip
    image, index = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x1, y1, x2, y2 = anchor(templates, table, tl.minimum(index, anchors - 1), LEVELS, PER_CELL)
    inside = index < anchors
    if BOUNDED:
        left, top, right, bottom = load_box(bounds + image * 4, True)
        inside = inside & (x1 >= left) & (y1 >= top) & (x2 < right) & (y2 < bottom)
    hull_x1, hull_y1, hull_x2, hull_y2 = tl.min(x1), tl.min(y1), tl.max(x2), tl.max(y2)

    count = tl.minimum(tl.load(counts + image).to(tl.int32), most_boxes)
    best, owner = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    recruited = index < 0
    for number in range(count):
        at = image * most_boxes + number
        left, top, right, bottom = load_box(boxes + at * 4, True)
        if (left < hull_x2) & (right > hull_x1) & (top < hull_y2) & (bottom > hull_y1):
            iou = exact_iou(x1, y1, x2, y2, left, top, right, bottom)
            iou = tl.where(inside & (iou > 0), iou, 0.0)
            if LABEL:
                owner, best = tl.where(iou > best, number, owner), tl.maximum(best, iou)
                recruited = recruited | ((iou > 0) & (iou.to(tl.int32, bitcast=True) == tl.load(box_best + at)))
            else:  # positive floats order as their bits do
                tl.atomic_max(box_best + at, tl.max(iou).to(tl.int32, bitcast=True), sem="relaxed")

    if LABEL:
        negative, positive = (best < low) | (count <= 0), (best >= high) & (count > 0)
        if RECRUIT:
            positive = positive | (recruited & ~negative if CLOBBER else recruited)
        for number in range(most_regions):
            left, top, right, bottom = load_box(regions + (image * most_regions + number) * 4, True)
            covered = shared_area(x1, y1, x2, y2, left, top, right, bottom) > cover * ((x2 - x1) * (y2 - y1))
            negative = negative & ~covered
        label = tl.where(positive & inside, 1, tl.where(negative & inside, 0, -1))
        tl.store(labels + image * anchors + index, label, index < anchors)
        tl.store(owners + image * anchors + index, owner, index < anchors)


def match_grid(
    templates: Tensor, levels: list[int], boxes: Tensor, counts: Tensor, regions: Tensor | None, bounds: Tensor | None,
    low: float, high: float, best_anchor: bool, clobber: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if templates.dtype != torch.float32:
        return NotImplemented
    batch, anchors = len(boxes), sum(AnchorGrid(templates, levels).counts())
    labels, owners = (boxes.new_empty(batch, anchors, dtype=dtype) for dtype in (torch.int8, torch.int64))
    box_best = boxes.new_zeros(boxes.shape[:2], dtype=torch.int32)
    given = [boxes if tensor is None else tensor.contiguous() for tensor in (boxes, counts, regions, bounds)]
    sizes = anchors, boxes.shape[1], 0 if regions is None else regions.shape[1]
    arguments = (
        *(templates.contiguous(), level_table(levels, boxes.device), *given, box_best, labels, owners, *sizes),
        *(low, high, IGNORE_COVER, bounds is not None, best_anchor, clobber, *templates.shape[:2], _BLOCK),
    )
    for label in (False, True) if best_anchor else (True,):
        _match[(-(-anchors // _BLOCK), batch)](*arguments, label, num_warps=1, **EXACT)
    return labels, owners
