"""Proposers from torchvision's detectors: a builder's name for its published weights, or a state dict."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection, get_model, list_models
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from fastrpn.adapters.detector import accelerate
from fastrpn.errors import InputError
from fastrpn.images import scale_for
from fastrpn.proposer.predictor import Proposer
from fastrpn.rpn.selection import PaddedProposals

BUILDERS = [name for name in list_models(detection) if "rcnn" in name]
_PARTS = ("backbone.", "rpn.")


class DetectorNetwork(nn.Module):
    """A detector's backbone and RPN, called as a `ProposalNetwork` is."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        accelerate(detector, convolutions=True)
        self.transform, self.backbone, self.rpn = detector.transform, detector.backbone, detector.rpn
        self.rpn.score_thresh = 0.0

    def forward(self, images: Tensor, sizes: Tensor) -> PaddedProposals:
        batch = self.transform.batch_images(list(self.transform.normalize(images)), self.transform.size_divisible)
        return self.rpn.propose_padded(batch, self.backbone(batch.contiguous(memory_format=torch.channels_last)), sizes)


class DetectorProposer(Proposer):
    """Without a `size`, it resizes as the detector does."""

    def _scale(self, image_size: tuple[int, int], size: int | None, tile: int | None) -> float:
        if size is not None:
            return scale_for(image_size, size, tile)
        transform = self.network.transform
        return min(transform.min_size[-1] / min(image_size), transform.max_size / max(image_size))


def from_builder(name: str) -> Proposer:
    try:
        detector = get_model(name, weights="DEFAULT")
    except OSError as error:
        raise InputError(
            f"Could not download the weights of {name} ({error}). Give a saved state dict instead."
        ) from None
    return DetectorProposer(DetectorNetwork(detector))


def _on_resnet(name: str) -> nn.Module:
    return detection.FasterRCNN(resnet_fpn_backbone(backbone_name=name, weights=None), num_classes=2)


def _known_detectors() -> Iterator[Callable[[], nn.Module]]:
    for name in ("fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2", "fasterrcnn_mobilenet_v3_large_fpn"):
        yield partial(get_model, name, weights=None, weights_backbone=None)
    for name in ("resnet18", "resnet34", "resnet101", "resnet152", "resnext50_32x4d", "resnext101_32x8d"):
        yield partial(_on_resnet, name)


def _shapes(state: Mapping[str, Tensor], prefix: str) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items() if key.startswith(prefix) and value.dim()}


def from_state_dict(path: Path, saved: Any) -> Proposer:
    """Find the architecture that the weights fit. They may be nested as torchvision's training script saves them."""
    for key in ("model", "state_dict", "model_state_dict"):
        saved = saved[key] if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping) else saved
    named = saved.items() if isinstance(saved, Mapping) else ()
    state = {
        re.sub(r"^((module|model|_orig_mod)\.)+", "", key): value for key, value in named if isinstance(value, Tensor)
    }
    state = {key: value for key, value in state.items() if key.startswith(_PARTS)}
    for build in _known_detectors() if "rpn.head.cls_logits.weight" in state else ():
        with torch.device("meta"):
            expected = build().state_dict()
        same_norm = any(".fpn." in key and "running" in key for key in expected) == any(
            ".fpn." in key and "running" in key for key in state
        )
        if same_norm and _shapes(expected, "backbone.body.") == _shapes(state, "backbone.body."):
            with torch.random.fork_rng(devices=[]):
                network = DetectorNetwork(build())
            try:
                network.load_state_dict(state)
            except RuntimeError as error:
                raise InputError(f"{path} does not fit its backbone's standard detector: {error}") from None
            return DetectorProposer(network)
    raise InputError(
        f"{path} is neither a fastrpn checkpoint nor the state dict of a torchvision Faster R-CNN on a ResNet or "
        "MobileNetV3 FPN. For another detector, build it and call fastrpn.propose(model, images)."
    )
