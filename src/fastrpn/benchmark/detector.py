"""Whole torchvision detectors, stock and accelerated."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torchvision.models import detection

from fastrpn.adapters.detector import accelerate
from fastrpn.benchmark.rpn import inference, random_boxes, step
from fastrpn.benchmark.timing import Case, Setup


def untrained_detector(name: str, images: list[torch.Tensor], setup: Setup) -> Any:
    """A detector whose batch norm has seen the images once, so that its activations have a realistic scale."""
    sides = {"min_size": min(setup.height, setup.width), "max_size": max(setup.height, setup.width)}
    model = getattr(detection, name)(weights=None, weights_backbone=None, **sides).to(setup.device)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform(images)[0].tensors)
    return model.eval()


def _losses(model: Any, *inputs: Any) -> Any:
    return model(*inputs).values()


def detector_cases(setup: Setup) -> Iterator[Case]:
    images = list(torch.rand(setup.batch or 1, 3, setup.height, setup.width, device=setup.device))
    labels = torch.ones(10, dtype=torch.int64, device=setup.device)
    targets = [{"boxes": random_boxes(10, setup), "labels": labels} for _ in images]
    for name in ("fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2"):
        stock = untrained_detector(name, images, setup)
        fast, peer = accelerate(copy.deepcopy(stock)), inference(setup, stock, images)
        yield Case(f"`{name}`, inference", peer, inference(setup, fast, images))
        fastest = accelerate(copy.deepcopy(stock), convolutions=True)
        yield Case(f"`{name}`, with `convolutions`", peer, inference(setup, fastest, images))
        steps = [step(setup, partial(_losses, model.train(), images, targets), model) for model in (stock, fast)]
        yield Case(f"`{name}`, training step", steps[0], steps[1])
