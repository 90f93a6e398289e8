"""Validation images that are also training images, whatever they are called."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastrpn.data.dataset import Sample
from fastrpn.errors import InputError
from fastrpn.images import load_preview

MOST_DECODED = 5000
"""With more images than this, only identical files are looked for."""

_SIDE = 24


def find_duplicates(
    train: Sequence[Sample], val: Sequence[Sample], unreadable: Callable[[Sample, InputError], None] | None = None
) -> list[tuple[Sample, Sample]]:
    """Pairs of a validation image and a training image that is the same file, or a resized or re-encoded copy.

    `unreadable` hears of each image that fails to decode on the way.
    """
    twins, everyone = _same_bytes(train, val), list(dict.fromkeys([*train, *val]))
    if train and val and len(everyone) <= MOST_DECODED:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoded = dict(zip(everyone, pool.map(_thumbnail, everyone), strict=True))
        thumbnails = {}
        for sample, result in decoded.items():
            if not isinstance(result, InputError):
                thumbnails[sample] = result
            elif unreadable is not None:
                unreadable(sample, result)
        twins = _same_picture(train, val, thumbnails) | twins
    return [(sample, twins[sample]) for sample in val if sample in twins]


def describe_duplicates(pairs: Sequence[tuple[Sample, Sample]], scored: int) -> list[str]:
    """The note to show beside a score on `scored` images; none if there are no pairs."""
    if not pairs:
        return []
    return [
        f"{len(pairs):,} of the {scored:,} scored images {'is' if len(pairs) == 1 else 'are'} also among the training "
        f"images ({pairs[0][0].file_name} is {pairs[0][1].file_name}), so a model trained on them scores too high."
    ]


def _same_bytes(train: Sequence[Sample], val: Sequence[Sample]) -> dict[Sample, Sample]:
    lengths = {}
    for sample in (*train, *val):
        with suppress(OSError):
            lengths[sample] = sample.path.stat().st_size
    shared = ({lengths.get(sample) for sample in train} & {lengths.get(sample) for sample in val}) - {None}
    digests = {sample: _digest(sample.path) for sample, length in lengths.items() if length in shared}
    originals = {digests[sample]: sample for sample in reversed(train) if digests.get(sample)}
    return {sample: originals[digests[sample]] for sample in val if digests.get(sample) in originals}


def _digest(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return b""


def _same_picture(
    train: Sequence[Sample], val: Sequence[Sample], thumbnails: dict[Sample, np.ndarray]
) -> dict[Sample, Sample]:
    """Thumbnails that differ nowhere by much, and overall by little beside their own contrast."""
    train, val = ([sample for sample in some if sample in thumbnails] for some in (train, val))
    if not train or not val:
        return {}
    known, asked = (np.stack([thumbnails[sample] for sample in some]) for some in (train, val))
    nearest = ((known**2).sum(axis=1) - 2 * (asked @ known.T)).argmin(axis=1)
    difference, contrast = known[nearest] - asked, asked.reshape(len(val), -1, 3).std(axis=1).mean(axis=1)
    alike = (np.abs(difference).max(axis=1) <= 10) & (np.sqrt((difference**2).mean(axis=1)) < 0.05 * contrast)
    return {val[at]: train[nearest[at]] for at in np.flatnonzero(alike)}


def _thumbnail(sample: Sample) -> np.ndarray | InputError:
    try:
        small = load_preview(sample.path, 3 * _SIDE).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    except InputError as error:
        return error
    return np.asarray(small, np.float32).ravel() - 128
