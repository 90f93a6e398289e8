"""A second look at the best proposals only, which costs little and moves them much closer to their objects."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastrpn.ops.boxes import box_area, clip_boxes, intersection, paired_iou, pick, widen
from fastrpn.ops.constants import constant
from fastrpn.ops.grid import drop_unfit
from fastrpn.ops.matching import IGNORE_COVER
from fastrpn.ops.pooling import sample_boxes
from fastrpn.rpn.coder import BoxCoder
from fastrpn.rpn.engine import Engine
from fastrpn.rpn.inputs import Images, Pyramid, sizes_of
from fastrpn.rpn.quality import quality_losses
from fastrpn.rpn.selection import PaddedProposals
from fastrpn.rpn.targets import GroundTruth

_CODER = BoxCoder((5.0, 5.0, 2.5, 2.5))


class Refiner(nn.Module):
    """Reads `side` x `side` features in each box, grown by `margin` a side, and predicts a better box and its IoU."""

    def __init__(self, in_channels: int, hidden: int = 256, side: int = 5, margin: float = 0.15, cells_across: float = 4, boxes: int = 256, trained: int = 128, positive_iou: float = 0.4, weight: float = 1.0) -> None:
        super().__init__()
        self.side, self.margin, self.cells_across, self.boxes, self.trained, self.positive_iou = side, margin, cells_across, boxes, trained, positive_iou
        self.weight, self.first_nms, self.mix, self.decay = weight, 0.75, 0.5, 1.0
        self.layers = nn.Sequential(
            nn.Linear(side * side * in_channels, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.predictor = nn.Linear(hidden, 5)
        nn.init.normal_(self.predictor.weight, std=0.001)
        nn.init.zeros_(self.predictor.bias)

    def forward(self, maps: list[Tensor], levels: list[int], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, R] and moved boxes [B, R, 4]."""
        spare = self.margin * (boxes[..., 2:] - boxes[..., :2])
        samples = sample_boxes(maps, levels, boxes + torch.cat([-spare, spare], dim=-1), self.side, self.cells_across)
        outputs = widen(self.predictor(self.layers(samples.to(self.predictor.weight.dtype))))
        return outputs[..., 0], _CODER.decode(outputs[..., 1:], boxes)


class RefiningEngine(Engine):
    """The engine, then the refiner on its best proposals."""

    def __init__(self, refiner: Refiner, images: Images, features: Pyramid, *parts: Any) -> None:
        super().__init__(*parts)
        self.refiner, self.images, self.maps = refiner, images, features.maps

    def _first_pass(self, image_sizes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores, and which rows are real."""
        selector = replace(self.selector, post_nms_top_n=count, nms_thresh=self.refiner.first_nms, score_thresh=0)
        boxes, scores, counts = selector(self.grid, self.head.everywhere(), self.coder, image_sizes)
        return boxes, scores, torch.arange(scores.shape[1], device=scores.device) < counts[:, None]

    def _refine(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        return self.refiner(self.maps, self.grid.levels[: 4 * len(self.maps)], boxes)

    @torch.no_grad()
    def propose(self, image_sizes: Tensor) -> PaddedProposals:
        best, selector = self.refiner.boxes, self.selector
        boxes, scores, real = self._first_pass(image_sizes, 2 * selector.post_nms_top_n + best)
        logits, moved = self._refine(boxes[:, :best])
        moved = clip_boxes(moved, image_sizes)
        rescored = scores[:, :best] ** (1 - self.refiner.mix) * logits.sigmoid() ** self.refiner.mix
        if self.refiner.decay:
            iou = paired_iou(moved[:, :, None], moved[:, None]).nan_to_num(0) * (rescored[:, :, None] < rescored[:, None])
            worst = iou.amax(2)
            rescored = rescored * torch.exp(-self.refiner.decay * (iou**2 - worst[:, None] ** 2).amax(2).clamp(min=0))
        boxes, scores = torch.cat([moved, boxes[:, best:]], dim=1), torch.cat([rescored, scores[:, best:] * getattr(self.refiner, "tail", 0.5)], dim=1)
        return selector.suppress(boxes, drop_unfit(boxes, scores, real, selector.min_size, selector.score_thresh), [scores.shape[1]])

    def losses(self, truth: GroundTruth) -> dict[str, Tensor]:
        losses = super().losses(truth)
        boxes, _, real = self._first_pass(constant(sizes_of(self.images), torch.float32, truth.boxes.device), self.refiner.trained)
        present = torch.arange(truth.boxes.shape[1], device=boxes.device) < truth.counts[:, None]
        iou, nearest = (paired_iou(boxes[:, :, None], truth.boxes[:, None]).nan_to_num(0) * present[:, None]).max(2)
        positive = real & (iou >= self.refiner.positive_iou)
        if truth.ignore_boxes is not None:
            covered = intersection(boxes[:, :, None], truth.ignore_boxes[:, None]) > IGNORE_COVER * box_area(boxes)[..., None]
            real = real & (positive | ~covered.any(2))
        score_loss, box_loss = quality_losses(*self._refine(boxes), pick(truth.boxes, nearest), positive, real, focus=2)
        return {**losses, "loss_refined_score": self.refiner.weight * score_loss, "loss_refined_box": self.refiner.weight * 2 * box_loss}
