"""Training views of the samples: random scale, place, flip and colour, and mosaics of four."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import to_dtype

from fastrpn.ops.boxes import box_area

_VISIBLE = 0.4  # an object cut to less than this share of its box becomes an ignore region
_GREY = 114


class Augmentation(NamedTuple):
    zoom: float  # the scale is drawn from 1 / zoom to zoom, on a log scale
    stretch: float  # likewise the change of aspect ratio
    colour: float  # the strength of changes to brightness, contrast, saturation and tint
    mosaic: float  # the share of views made of four images
    flip: bool = True


AUGMENTATIONS = {
    "none": Augmentation(1.0, 1.0, 0.0, 0.0, flip=False),
    "light": Augmentation(1.3, 1.1, 0.15, 0.0),
    "strong": Augmentation(2.0, 1.25, 0.35, 0.5),
}


class Source(NamedTuple):
    """An image [3, H, W] in uint8 or float32, its boxes, and the factor that brings it to the training scale."""

    image: Tensor
    boxes: Tensor
    ignore_boxes: Tensor
    scale: float


def resize_pixels(image: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def _log_uniform(spread: float, rng: np.random.Generator) -> float:
    return float(spread ** rng.uniform(-1, 1))


def _paste(source: Source, target: Tensor, settings: Augmentation, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw a random part of the source into `target`; return its boxes and ignore regions there."""
    zoom, stretch = source.scale * _log_uniform(settings.zoom, rng), _log_uniform(settings.stretch, rng) ** 0.5
    full, room = np.array(source.image.shape[1:]), np.array(target.shape[1:])
    scale = np.array([zoom * stretch, zoom / stretch])
    taken = np.clip(np.round(room / scale), 1, full).astype(int)
    drawn = np.clip(np.round(taken * scale), 1, room).astype(int)
    (top, left), (y, x) = rng.integers(full - taken + 1), rng.integers(room - drawn + 1) * (settings.zoom > 1)
    patch = resize_pixels(source.image[:, top : top + taken[0], left : left + taken[1]], *drawn.tolist())
    patch = to_dtype(patch, target.dtype, scale=True)
    flipped = settings.flip and rng.random() < 0.5
    target[:, y : y + drawn[0], x : x + drawn[1]] = patch.flip(2) if flipped else patch

    def corners(row: float, column: float) -> Tensor:
        return torch.tensor([column, row] * 2, dtype=torch.float32)

    whole = (torch.cat([source.boxes, source.ignore_boxes]) - corners(top, left)) * corners(*(drawn / taken))
    boxes = torch.minimum(whole.clamp(min=0), corners(*drawn))
    is_object = (torch.arange(len(boxes)) < len(source.boxes)) & (box_area(boxes) >= _VISIBLE * box_area(whole))
    present = (boxes[:, 2:] - boxes[:, :2]).amin(1) >= 0.5
    if flipped:
        boxes[:, 0::2] = float(drawn[1]) - boxes[:, 0::2].flip(1)
    boxes += corners(y, x)
    return boxes[present & is_object], boxes[present & ~is_object]


def colour_change(strength: float, rng: np.random.Generator, peak: float = 1.0) -> Tensor:
    """A random affine map [3, 4] of RGB from 0 to `peak`, which in a 12-bit image is only a sixteenth."""
    brightness, contrast, saturation = 1 + strength * rng.uniform(-1, 1, 3) * (1, 1, 2)
    mix = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    mix += strength / 4 * rng.uniform(-1, 1, (3, 3))
    return torch.from_numpy(
        brightness * np.hstack([contrast * mix, np.full((3, 1), (1 - contrast) * peak / 2)])
    ).float()


def recolour(images: Tensor, changes: Tensor) -> Tensor:
    """Images [B, H, W, 3] as float32 [B, 3, H, W], each under its `colour_change`, on their device."""
    white = 1 if images.is_floating_point() else 255
    pixels = torch.baddbmm(changes[:, None, :, 3], images.flatten(1, 2).float(), changes[..., :3].mT / white)
    return pixels.clamp_(0, 1).view(images.shape).permute(0, 3, 1, 2)


def make_view(
    first: Source,
    another: Callable[[], Source],
    canvas: Sequence[int],
    settings: Augmentation,
    rng: np.random.Generator,
) -> tuple[Tensor, dict[str, Tensor]]:
    """An image [H, W, 3] of the canvas's size and the first source's type, and its target."""
    height, width = canvas
    view, panes = torch.full((height, width, 3), _GREY, dtype=torch.uint8), [(0, 0, width, height)]
    view = to_dtype(view, first.image.dtype, scale=True)
    if rng.random() < settings.mosaic:
        y, x = (np.array(canvas) * rng.uniform(0.3, 0.7, 2)).astype(int).tolist()
        panes = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    parts = []
    for at, (x1, y1, x2, y2) in enumerate(panes):
        source = another() if at else first
        source = source._replace(scale=source.scale * 0.75) if len(panes) > 1 else source  # so that more fits a pane
        placed = _paste(source, view[y1:y2, x1:x2].permute(2, 0, 1), settings, rng)
        parts.append([boxes + torch.tensor([x1, y1, x1, y1]) for boxes in placed])
    boxes, ignore_boxes = map(torch.cat, zip(*parts, strict=True))
    return view, {"boxes": boxes, "ignore_boxes": ignore_boxes}
