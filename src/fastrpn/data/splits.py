"""Which images to train on and which to score. Both answers depend on the data set alone."""

import hashlib

from fastrpn.data.dataset import Dataset, Sample
from fastrpn.data.layout import split_named
from fastrpn.errors import InputError

HELD_OUT_SHARE = 0.15
MOST_HELD_OUT = 2000
_SEED = "0"  # fixed, so that every run and every later score agree on the held-out images


def training_split(dataset: Dataset) -> tuple[list[Sample], list[Sample], list[str]]:
    """Training images, validation images, and notes on how they were chosen.

    A set without a validation split gets a seeded one, which is empty only if a single image has boxes.
    """
    if "train" not in dataset and "all" not in dataset:
        raise InputError(
            f"{dataset.source}: there is no train split, only {' and '.join(dataset)}. "
            "Give the folder that holds every split, or rename this one to train on it."
        )
    train, val, notes = _divide(dataset)
    if not any(sample.box_count for sample in train):
        raise InputError(f"{dataset.source}: none of the {len(train):,} training images has a box")
    return train, val, notes


def scoring_split(dataset: Dataset, split: str | None = None) -> tuple[str, list[Sample], list[str]]:
    """The name of the split to score, its images, and notes on how they were chosen.

    By default that is what `training_split` validates on; "all" is every image.
    """
    if split == "all":
        return "all", dataset.samples(), []
    train, val, notes = _divide(dataset)
    choices = {
        name: samples for name, samples in (("val", val), ("test", dataset.get("test")), ("train", train)) if samples
    }
    name = (split_named(split) or split) if split else next(iter(choices))
    if name not in choices:
        raise InputError(f"{dataset.source}: there is no {split} split; choose from {', '.join(choices)}, all")
    if split is None and name != "val":
        return name, choices[name], [f"There are no validation images, so the {name} images are scored."]
    return name, choices[name], [] if name == "test" else notes


def _divide(dataset: Dataset) -> tuple[list[Sample], list[Sample], list[str]]:
    train = dataset.get("train") or dataset.get("all") or []
    val = dataset.get("val", [])
    notes = []
    for name in ("val", "test"):
        reserved = {sample.path for sample in dataset.get(name, ())}
        rest = [sample for sample in train if sample.path not in reserved] if reserved else train
        if train and not rest:
            notes.append(f"The {name} split lists every training image, so it is no test of unseen images.")
            val = [] if name == "val" else val
        elif len(rest) < len(train):
            notes.append(f"Training images that {name} also lists, and are not trained on: {len(train) - len(rest):,}.")
            train = rest
    if val or not train:
        return train, val, notes

    held_out = _hold_out(train)
    val = [sample for sample in train if sample in held_out]
    if val:
        notes.append(
            f"There is no validation split, so a seeded {len(val):,} of the {len(train):,} images are held out as one: "
            "the same images in every run."
        )
    else:
        notes.append("There is no validation split, and too few images with boxes to hold one out.")
    return [sample for sample in train if sample not in held_out], val, notes


def _hold_out(samples: list[Sample]) -> set[Sample]:
    """Drawn by a hash of the name, so that the choice survives moving or reordering the set."""

    def draw(sample: Sample) -> bytes:
        return hashlib.sha256(f"{_SEED}:{sample.file_name}".encode(errors="replace")).digest()

    shuffled = sorted(samples, key=draw)
    labelled = [sample for sample in shuffled if sample.box_count]
    empty = [sample for sample in shuffled if not sample.box_count]
    if len(labelled) < 2:
        return set()
    share = min(HELD_OUT_SHARE, MOST_HELD_OUT / len(samples))
    return {*labelled[: max(1, round(share * len(labelled)))], *empty[: round(share * len(empty))]}
