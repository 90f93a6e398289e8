"""Validation images that are also training images, whatever they are called."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from fastrpn.data.dataset import Sample
from fastrpn.errors import InputError
from fastrpn.images import load_preview

MOST_DECODED = 5000
"""With more images than this, only identical files are looked for."""

_SIDE = 24


def find_duplicates(train: Sequence[Sample], val: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """Pairs of a validation image and a training image that is the same file, or a resized or re-encoded copy."""
    twins = _same_bytes(train, val)
    if train and val and len(train) + len(val) <= MOST_DECODED:
        twins = _same_picture(train, val) | twins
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


def _same_picture(train: Sequence[Sample], val: Sequence[Sample]) -> dict[Sample, Sample]:
    """Thumbnails that differ nowhere by much, and overall by little beside their own contrast."""
    known = np.stack([_thumbnail(sample.path) for sample in train])
    squares = (known**2).sum(axis=1)
    twins = {}
    for sample in val:
        thumbnail = _thumbnail(sample.path)
        nearest = int(np.nan_to_num(squares - 2 * known @ thumbnail, nan=np.inf).argmin())
        difference = known[nearest] - thumbnail
        contrast = thumbnail.reshape(-1, 3).std(axis=0).mean()
        if np.abs(difference).max() <= 10 and np.sqrt((difference**2).mean()) < 0.05 * contrast:
            twins[sample] = train[nearest]
    return twins


def _thumbnail(path: Path) -> np.ndarray:
    try:
        small = load_preview(path, 3 * _SIDE).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    except InputError:  # it equals nothing; whoever needs its pixels reports it
        return np.full(3 * _SIDE**2, np.nan, np.float32)
    return np.asarray(small, np.float32).ravel() - 128
