"""The batch of each step, as a function of the seed and the step alone, which is what makes resuming exact."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2.functional import to_dtype

from fastrpn.data import Sample
from fastrpn.data.augmentation import AUGMENTATIONS, Source, colour_change, make_view, resize_pixels
from fastrpn.errors import InputError
from fastrpn.images import load_image, scale_for
from fastrpn.proposer.backbone import DEEPEST_STRIDE
from fastrpn.training.settings import Settings

_CACHE_BYTES = 2 << 30  # of decoded images, kept in a run that will see them again
_MOST_SKIPPED = 20


class Batch(NamedTuple):
    """Arrays rather than tensors, which would each take a file descriptor between processes."""

    images: Tensor  # [B, H, W, 3], uint8 unless a source has more than 8 bits
    colours: np.ndarray  # [B, 3, 4]
    targets: list[dict[str, np.ndarray]]
    errors: list[str]  # of the images that could not be read, and were replaced by others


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
        self.cache = self._read_ahead() if settings.steps * settings.batch > len(self.samples) else {}

    def _read_ahead(self) -> dict[Sample, Source | str]:
        """As many of the images as fit the cache."""
        cache: dict[Sample, Source | str] = {}
        distinct, room, threads = list(dict.fromkeys(self.samples)), _CACHE_BYTES, torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(distinct), 2 * threads):
                some = distinct[start : start + 2 * threads]
                for sample, source in zip(some, pool.map(self._read, some), strict=True):
                    room -= 0 if isinstance(source, str) else source.image.nbytes
                    if room < 0:
                        return cache
                    cache[sample] = source
        return cache

    def _scale(self, sample: Sample) -> float:
        return scale_for(sample.size, self.settings.size, self.settings.tile)

    def _kept_size(self, sample: Sample) -> list[int]:
        """No view needs more detail than this."""
        shrink = min(1.0, self._scale(sample) * self.augmentation.zoom)
        return [max(1, round(side * shrink)) for side in sample.size]

    def _read(self, sample: Sample) -> Source | str:
        """A source, or the reason that there is none."""
        try:
            image, (height, width) = load_image(sample.path), self._kept_size(sample)
        except InputError as error:
            return str(error)
        if tuple(image.shape[1:]) != tuple(sample.size):
            return f"{sample.path} is {list(image.shape[1:])} pixels but labelled as {list(sample.size)}"
        factor = torch.tensor([width / sample.size[1], height / sample.size[0]] * 2)
        scale = self._scale(sample) * max(sample.size) / max(height, width)
        return Source(resize_pixels(image, height, width), sample.boxes * factor, sample.ignore_boxes * factor, scale)

    def _source(self, index: int, errors: list[str]) -> Source:
        """This image or, so that one damaged file does not end a long run, the next that can be read."""
        for step in range(min(len(self.samples), _MOST_SKIPPED)):
            sample = self.samples[(index + step) % len(self.samples)]
            source = self.cache.get(sample) or self._read(sample)
            if not isinstance(source, str):
                return source
            errors.append(source)
        raise InputError(f"{step + 1} training image(s) in a row cannot be read. {errors[-1]}")

    def __getitem__(self, step: int) -> Batch | InputError:
        """An error is returned, so that it reaches the user without a worker's traceback."""
        count, size, seed = len(self.samples), self.settings.batch, (self.settings.seed, self.rank)
        rng, views, peaks = np.random.default_rng([*seed, 1, step]), [], []
        errors: list[str] = []

        def another() -> Source:
            return self._source(int(rng.integers(count)), errors)

        try:
            for place in range(step * size, (step + 1) * size):
                first = self._source(_epoch_order(count, *seed, 0, place // count)[place % count], errors)
                views.append(make_view(first, another, self.canvas, self.augmentation, rng))
                peaks.append(float(first.image.amax()) if first.image.is_floating_point() else 1.0)
        except InputError as error:
            return error
        colours = np.stack([colour_change(self.augmentation.colour, rng, peak) for peak in peaks])
        targets = [{key: boxes.numpy() for key, boxes in target.items()} for _, target in views]
        dtype = torch.float32 if any(image.is_floating_point() for image, _ in views) else torch.uint8
        return Batch(torch.stack([to_dtype(image, dtype, scale=True) for image, _ in views]), colours, targets, errors)
