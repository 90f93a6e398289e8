"""A tiny learnable data set, bright rectangles on noise, and settings that train on it in seconds."""

import numpy as np
from PIL import Image

QUICK = {"backbone": "test_resnet", "pretrained": False, "size": 96, "channels": 16, "batch": 2, "device": "cpu"}


def quick_arguments(**changes):
    options = {name: value for name, value in (QUICK | changes).items() if name != "pretrained"}
    return ["--no-pretrained", *(word for name, value in options.items() for word in (f"--{name}", str(value)))]


def write_shapes(root, train=12, val=5, empty=lambda index: False):
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for folder in ("images", "labels"):
            (root / folder / split).mkdir(parents=True)
        for index in range(count):
            pixels, rows = rng.integers(0, 90, (96, 128, 3), np.uint8), []
            for left in () if split == "train" and empty(index) else (0, 64):
                width, height = rng.integers(24, 56, 2)
                x, y = left + rng.integers(64 - width), rng.integers(96 - height)
                pixels[y : y + height, x : x + width] = rng.integers(150, 256, 3)
                rows.append(f"0 {(x + width / 2) / 128} {(y + height / 2) / 96} {width / 128} {height / 96}\n")
            Image.fromarray(pixels).save(root / "images" / split / f"{split}{index:02}.png")
            (root / "labels" / split / f"{split}{index:02}.txt").write_text("".join(rows))
    return root
