"""The minibatch of anchors that the loss is computed on."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrpn.errors import InputError
from fastrpn.ops.constants import constant
from fastrpn.ops.matching import IGNORED, NEGATIVE, POSITIVE
from fastrpn.ops.ranking import smaller, top_k


class Sample(NamedTuple):
    """[B, S] each: positives first, then negatives, then unused places."""

    indices: Tensor  # into the labels; 0 on unused places
    labels: Tensor  # 1, 0, or -1 on unused places


class BalancedSampler:
    """Draws positives up to `positive_fraction` of the budget and negatives for the rest, from torch's generator."""

    def __init__(self, batch_size_per_image: int = 256, positive_fraction: float = 0.5) -> None:
        if batch_size_per_image < 1 or not 0 <= positive_fraction <= 1:
            raise InputError(
                "The sampler needs a budget of at least 1 and a positive fraction from 0 to 1; "
                f"got {batch_size_per_image} and {positive_fraction}."
            )
        self.batch_size_per_image = batch_size_per_image
        self.positive_fraction = positive_fraction

    @property
    def most_positives(self) -> int:
        return int(self.batch_size_per_image * self.positive_fraction)

    def __call__(self, labels: Tensor) -> Sample:
        """Sample from labels [B, N], or [N] for one image, in which 1 is positive and 0 negative."""
        if labels.dim() == 1:
            return Sample(*(field[0] for field in self(labels[None])))
        return self.fill(*self.shuffle(labels))

    def shuffle(self, labels: Tensor) -> tuple[Tensor, ...]:
        """A budget's worth of the positives and of the negatives, in random order: [B, S] each, padded with -1."""
        batch, anchors = labels.shape
        size = smaller(self.batch_size_per_image, anchors)
        # The anchors with the highest random numbers are a uniform draw, and every shape stays fixed.
        kinds = constant(((POSITIVE,), (NEGATIVE,)), labels.dtype, labels.device)
        noise = torch.rand(batch, 1, anchors, dtype=torch.float32, device=labels.device)
        keys = torch.where(labels[:, None] == kinds, noise, torch.nan).flatten(0, 1)
        return top_k(keys, [anchors], [size], False).view(batch, 2, size).unbind(1)

    def fill(self, positives: Tensor, negatives: Tensor) -> Sample:
        """Spend the budget on two queues of indices [B, S], each padded with -1."""
        place = torch.arange(positives.shape[1], device=positives.device)
        positive = (positives >= 0) & (place < self.most_positives)
        rest = negatives.gather(1, (place - positive.sum(1, keepdim=True)).clamp(min=0))
        index = torch.where(positive, positives, rest)
        return Sample(index.clamp(min=0), torch.where(index < 0, IGNORED, positive))
