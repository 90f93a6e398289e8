"""The proposal layer."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrpn.classic.anchors import RATIOS, SCALES, AnchoredLayer
from fastrpn.classic.functions import CODER
from fastrpn.errors import InputError
from fastrpn.ops.grid import AnchorGrid
from fastrpn.rpn.outputs import flatten_levels
from fastrpn.rpn.selection import Selector

MODES = ("TRAIN", "TEST")


def _per_mode(name: str, given: float | Mapping[str, float] | None, train: float, test: float) -> dict[str, Any]:
    chosen = {} if given is None else given if isinstance(given, Mapping) else dict.fromkeys(MODES, given)
    kind, word = (Integral, "count") if isinstance(train, int) else (Real, "number")
    if not all(mode in MODES and isinstance(value, kind) and value >= 0 for mode, value in chosen.items()):
        raise InputError(f'{name} must be a {word} from 0, or a dict of them under "TRAIN" and "TEST"; got {given!r}.')
    return {"TRAIN": train, "TEST": test} | {mode: type(train)(value) for mode, value in chosen.items()}


class ProposalLayer(AnchoredLayer):
    """Turns class probabilities and deltas into rois [B, post_nms, 5]: the image's index, then the box.

    Each setting is one value for both modes, or a dict under "TRAIN" and "TEST".

    Args:
        pre_nms: candidates per image (12,000 in training, 6,000 in test); 0 keeps all.
        post_nms: rois per image (2,000; 300). Rows past the last proposal have a zero box.
        nms_thresh: NMS suppresses above this IoU (0.7).
        min_size: boxes with a side under this, times the resize factor, go before the top-k (0).
    """

    def __init__(
        self,
        feat_stride: int = 16,
        scales: Sequence[float] = SCALES,
        ratios: Sequence[float] = RATIOS,
        *,
        pre_nms: int | Mapping[str, int] | None = None,
        post_nms: int | Mapping[str, int] | None = None,
        nms_thresh: float | Mapping[str, float] | None = None,
        min_size: float | Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(feat_stride, scales, ratios)
        self.pre_nms = _per_mode("pre_nms", pre_nms, 12000, 6000)
        self.post_nms = _per_mode("post_nms", post_nms, 2000, 300)
        self.nms_thresh = _per_mode("nms_thresh", nms_thresh, 0.7, 0.7)
        self.min_size = _per_mode("min_size", min_size, 0.0, 0.0)

    def forward(self, inputs: tuple[Tensor, Tensor, Tensor, str]) -> Tensor:
        """`inputs` is cls_prob [B, 2A, H, W], bbox_pred [B, 4A, H, W], im_info [B, 3] and "TRAIN" or "TEST"."""
        cls_prob, bbox_pred, im_info, mode = inputs
        grid, per_cell = self.grid(bbox_pred, im_info), len(self.templates)
        if cls_prob.shape[1] != 2 * per_cell or bbox_pred.shape[1] != 4 * per_cell:
            raise InputError(
                f"These scales and ratios make {per_cell} anchors a cell, which need {2 * per_cell} class and "
                f"{4 * per_cell} delta channels; got {cls_prob.shape[1]} and {bbox_pred.shape[1]}."
            )
        # Only the order of the scores matters, so probabilities serve as logits.
        return self.select(grid, flatten_levels([cls_prob.detach()[:, per_cell:]], [bbox_pred.detach()]), im_info, mode)

    def select(self, grid: AnchorGrid, outputs: Tensor, im_info: Tensor, mode: str) -> Tensor:
        """The rois for outputs [B, N, 5] in the engine's layout."""
        if mode not in MODES:
            raise InputError(f'The mode must be "TRAIN" or "TEST"; got {mode!r}.')
        (batch, anchors, _), info, rows = outputs.shape, im_info.detach().to(outputs), self.post_nms[mode]
        selector = Selector(self.pre_nms[mode] or anchors, rows, self.nms_thresh[mode], min_size=0, pixel_offset=1)
        if self.min_size[mode]:
            every = torch.arange(anchors, device=outputs.device).expand(batch, -1)
            boxes, _ = selector.decode(grid, outputs, every, CODER, info[:, :2])
            large = (boxes[..., 2:] - boxes[..., :2] + 1).amin(-1) >= self.min_size[mode] * info[:, 2:3]
            outputs = torch.where(large[..., None], outputs, torch.nan)
        boxes = selector(grid, outputs, CODER, info[:, :2]).boxes
        return with_image_index(F.pad(boxes, (0, 0, 0, rows - boxes.shape[1])))


def with_image_index(boxes: Tensor) -> Tensor:
    """Boxes [B, R, 4] as rois [B, R, 5]."""
    image = torch.arange(boxes.shape[0], dtype=boxes.dtype, device=boxes.device)
    return torch.cat([image[:, None, None].expand(-1, boxes.shape[1], 1), boxes], dim=2)
