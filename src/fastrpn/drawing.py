"""Boxes drawn on an image."""

from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

from fastrpn.images import ImageSource, load_image, to_pil

PALETTE = ("#ffd60a", "#00e5ff", "#ff5c8a", "#7dff6b", "#ff9f1c", "#b79cff", "#4dabff", "#2ef2c0", "#ff7bf0", "#ffffff")
_INK = (16, 18, 24)


def draw_boxes(
    image: ImageSource,
    boxes: Tensor,
    scores: Tensor | None = None,
    *,
    color: str | None = None,
    max_labels: int = 20,
) -> Image.Image:
    """A copy of `image` with `boxes` [N, 4] (xyxy, in its pixels, best first) drawn on it.

    Each box has its own colour unless `color` is given. With `scores`, the first `max_labels` boxes
    carry theirs where no better label is in the way, and the rest are drawn thinner.
    """
    picture = to_pil(load_image(image))
    corners = boxes.detach().float().reshape(-1, 4).round().tolist()
    colors = [ImageColor.getrgb(color or PALETTE[rank % len(PALETTE)]) for rank in range(len(corners))]
    stroke = max(1, round(max(picture.size) / (300 if len(corners) <= max_labels else 450)))
    draw = ImageDraw.Draw(picture, "RGBA")

    for rank, (x1, y1, x2, y2) in reversed(list(enumerate(corners))):  # the best ends up on top
        width = stroke if scores is None or rank < max_labels else max(1, stroke // 2)
        x2, y2 = max(x1, x2 - 1), max(y1, y2 - 1)
        draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline=(*_INK, 90), width=width + 2)  # shows on any ground
        draw.rectangle((x1, y1, x2, y2), outline=colors[rank], width=width)

    if scores is not None:
        size = max(10, round(max(picture.size) / 52))
        font = ImageFont.load_default(size)
        taken: list[tuple[float, float, float, float]] = []
        for (x1, y1, _, _), score, fill in zip(corners, scores[:max_labels].tolist(), colors, strict=False):
            text = f"{score:.2f}"
            width, height = round(draw.textlength(text, font) + 0.6 * size), round(1.3 * size)
            left, top = max(0, min(x1, picture.width - width)), y1 - height if y1 >= height else max(0, y1)
            right, bottom = left + width, top + height
            if not any(left < r and a < right and top < b and t < bottom for a, t, r, b in taken):
                taken.append((left, top, right, bottom))
                draw.rounded_rectangle(taken[-1], size // 5, fill, corners=(True, True, False, False))
                draw.text((left + width / 2, top + height / 2), text, _INK, font, anchor="mm")
    return picture
