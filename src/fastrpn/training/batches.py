"""The batch of each step, as a function of the seed and the step alone, which is what makes resuming exact."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastrpn.data import Sample
from fastrpn.data.augmentation import AUGMENTATIONS, Source, colour_change, make_view, resize_bytes
from fastrpn.errors import InputError
from fastrpn.images import load_image, scale_for
from fastrpn.proposer.backbone import DEEPEST_STRIDE
from fastrpn.training.settings import Settings

_CACHE_BYTES = 2 << 30  # a set that fits is decoded once


class Batch(NamedTuple):
    """Arrays rather than tensors, which would each take a file descriptor between processes."""

    images: Tensor  # [B, H, W, 3] uint8
    colours: np.ndarray  # [B, 3, 4]
    targets: list[dict[str, np.ndarray]]


def canvas_for(samples: Sequence[Sample], size: int, tile: int | None) -> tuple[int, int]:
    """The height and width of all training views: those of the typical image or tile at the training scale."""
    sides = [
        np.minimum(np.multiply(s.size, scale_for(s.size, size, tile)), size)
        for s in samples[:: 1 + len(samples) // 5000]
    ]
    height, width = (np.ceil(np.median(sides, axis=0) / DEEPEST_STRIDE - 1e-6) * DEEPEST_STRIDE).astype(int).tolist()
    return height, width


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class Batches(Dataset[Batch | InputError]):
    """Indexed by step. Each process of a distributed run has its own share of the samples."""

    def __init__(self, samples: Sequence[Sample], settings: Settings, rank: int = 0, processes: int = 1) -> None:
        self.canvas = canvas_for(samples, settings.size, settings.tile)
        self.samples, self.settings, self.rank = samples[rank % len(samples) :: processes], settings, rank
        self.augmentation = AUGMENTATIONS[settings.augment]
        self.cache: list[Source] = []
        if sum(3 * np.prod(self._kept_size(sample)) for sample in self.samples) <= _CACHE_BYTES:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                self.cache = list(pool.map(self._read, self.samples))

    def _scale(self, sample: Sample) -> float:
        return scale_for(sample.size, self.settings.size, self.settings.tile)

    def _kept_size(self, sample: Sample) -> list[int]:
        """No view needs more detail than this."""
        shrink = min(1.0, self._scale(sample) * self.augmentation.zoom)
        return [max(1, round(side * shrink)) for side in sample.size]

    def _read(self, sample: Sample) -> Source:
        image, (height, width) = load_image(sample.path), self._kept_size(sample)
        if tuple(image.shape[1:]) != tuple(sample.size):
            raise InputError(f"{sample.path} is {list(image.shape[1:])} pixels but labelled as {list(sample.size)}.")
        factor = torch.tensor([width / sample.size[1], height / sample.size[0]] * 2)
        scale = self._scale(sample) * max(sample.size) / max(height, width)
        return Source(resize_bytes(image, height, width), sample.boxes * factor, sample.ignore_boxes * factor, scale)

    def _source(self, index: int) -> Source:
        return self.cache[index] if self.cache else self._read(self.samples[index])

    def __getitem__(self, step: int) -> Batch | InputError:
        """An error is returned, so that it reaches the user without a worker's traceback."""
        count, size, seed = len(self.samples), self.settings.batch, (self.settings.seed, self.rank)
        rng, views = np.random.default_rng([*seed, 1, step]), []
        try:
            for place in range(step * size, (step + 1) * size):
                first = self._source(_epoch_order(count, *seed, 0, place // count)[place % count])
                views.append(
                    make_view(
                        first, lambda: self._source(int(rng.integers(count))), self.canvas, self.augmentation, rng
                    )
                )
        except InputError as error:
            return error
        colours = np.stack([colour_change(self.augmentation.colour, rng) for _ in views])
        targets = [{key: boxes.numpy() for key, boxes in target.items()} for _, target in views]
        return Batch(torch.stack([image for image, _ in views]), colours, targets)
