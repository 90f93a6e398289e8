"""The labelling rule, and one pass over an IoU matrix that applies it."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrpn.ops.kernels.cpu.jit import helper, kernel
from fastrpn.ops.kernels.cpu.memory import array_of
from fastrpn.ops.kernels.cpu.simd import claim, pointer_to
from fastrpn.ops.kernels.cpu.threads import WORTH_A_THREAD, share
from fastrpn.ops.labelling import IGNORED, NEGATIVE, POSITIVE

_RUN = 4096  # anchors per task
_ROWS = 4  # read at once, which keeps more requests to memory in flight


@helper
def label(best: float, recruited: bool, low: float, high: float, clobber: bool) -> int:
    weak = best < low
    return POSITIVE if (best >= high) | (recruited & ~(weak & clobber)) else NEGATIVE if weak else IGNORED


@helper
def _offer_rows(iou: Any, first: int, start: int, tops: Any, best: Any, owner: Any, recruited: Any) -> None:
    """Offer a few boxes, from `first`, to the anchors from `start`. The last box fills in for missing ones."""
    for at in range(len(best)):
        held, holder, tied = best[at], owner[at], recruited[at]
        for step in range(_ROWS):
            box = min(first + step, len(iou) - 1)
            value = pointer_to(iou)[box * iou.shape[1] + start + at]
            better = ~(value <= held) & (held == held)  # the first NaN wins, as in torch
            held, holder = value if better else held, np.int32(box) if better else holder
            tied = np.int32(1) if value == tops[box] else tied
        best[at], owner[at], recruited[at] = held, holder, tied


@kernel
def _match(iou: Any, tops: Any, thresholds: Any, clobber: bool, matches: Any, counter: Any) -> None:
    """An anchor whose IoU with a box equals that box's entry in `tops` is recruited."""
    batch, boxes, anchors = iou.shape
    runs, low, high = -(-anchors // _RUN), thresholds[0], thresholds[1]
    while True:
        task = claim(counter)
        if task >= batch * runs:
            return
        image, start = task // runs, task % runs * _RUN
        found = matches[image, start : start + _RUN]
        best, owner = np.full(len(found), -np.inf, iou.dtype), np.zeros(len(found), np.int32)
        recruited = np.zeros(len(found), np.int32)
        for box in range(0, boxes, _ROWS):
            _offer_rows(iou[image], box, start, tops[image], best, owner, recruited)
        for at in range(len(found)):
            kind = label(best[at], recruited[at] != 0, low, high, clobber)
            found[at] = owner[at] if kind == POSITIVE else kind - 1


def match_matrix(iou: Tensor, low: float, high: float, best_anchor: bool, clobber: bool) -> Tensor:
    values = array_of(iou).reshape(-1, *iou.shape[-2:])
    tops = iou.amax(-1).numpy().reshape(len(values), -1) if best_anchor else np.zeros(values.shape[:2], values.dtype)
    matches = np.empty((len(values), values.shape[2]), np.int64)
    rule = np.where(tops > 0, tops, np.nan), np.array([low, high], values.dtype), clobber
    share(functools.partial(_match, values, *rule, matches), values.size // WORTH_A_THREAD)
    return torch.from_numpy(matches.reshape(*iou.shape[:-2], -1))
