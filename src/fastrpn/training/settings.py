"""What a training run can be asked for. No torch here, so that the command line can show the defaults."""

from dataclasses import dataclass

from fastrpn.errors import InputError
from fastrpn.standard import FPN_SIZES, FPN_STRIDES

RECIPES = ("refined", "paper")
AUGMENTS = ("none", "light", "strong")
LEVELS = {"fpn": FPN_STRIDES, "fpn8": FPN_STRIDES[1:], "single": (16,)}
ANCHORS = ("auto", "standard", "fitted")


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result, besides its data."""

    recipe: str = "refined"
    backbone: str = "resnet18"
    pretrained: bool = True
    levels: str = "fpn"
    channels: int = 64
    anchors: str = "auto"
    size: int = 384
    tile: int | None = None
    steps: int = 700
    batch: int = 4
    lr: float | None = None  # by default the recipe's
    backbone_lr: float = 0.2  # a pretrained backbone's share of `lr`; 0 freezes it
    augment: str = "light"
    seed: int = 0

    def __post_init__(self) -> None:
        choices = {"recipe": RECIPES, "levels": tuple(LEVELS), "anchors": ANCHORS, "augment": AUGMENTS}
        for name, valid in choices.items():
            if getattr(self, name) not in valid:
                raise InputError(f"Unknown {name} {getattr(self, name)!r}; choose from {', '.join(valid)}.")
        for name in ("channels", "steps", "batch", "lr"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"{name} must be positive; got {getattr(self, name)}.")
        if not self.backbone_lr >= 0:
            raise InputError(f"backbone_lr cannot be negative; got {self.backbone_lr}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed must be from 0 to 2^32 - 1; got {self.seed}.")

    def standard_anchors(self) -> tuple[tuple[int, ...], tuple[tuple[float, ...], ...]]:
        """The strides, and the paper's anchor sizes for them."""
        strides = LEVELS[self.levels]
        return strides, ((128, 256, 512),) if len(strides) == 1 else FPN_SIZES[-len(strides) :]
