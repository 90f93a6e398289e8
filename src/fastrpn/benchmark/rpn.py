"""An accelerated RPN, its matching and NMS against torchvision's."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import rpn as stock_rpn
from torchvision.models.detection.image_list import ImageList

from fastrpn import ops
from fastrpn.adapters.detector import accelerate
from fastrpn.benchmark.timing import Case, Setup
from fastrpn.standard import FPN_SIZES, FPN_STRIDES, RATIOS


def random_boxes(count: int, setup: Setup) -> Tensor:
    """Boxes inside the image, with sides spread evenly on a log scale from 16 pixels to half the image."""
    extent = torch.tensor([setup.width, setup.height])
    sizes = 16 * (extent.min() / 32) ** (torch.rand(count, 1) + 0.1 * torch.randn(count, 2)).clamp(0, 1)
    corners = torch.rand(count, 2) * (extent - sizes)
    return torch.cat([corners, corners + sizes], dim=1).to(setup.device)


def standard_rpn(channels: int, per_cell: int = 3, depth: int = 1) -> Any:
    """torchvision's RPN as its Faster R-CNN builds it, with `per_cell` / 3 sizes a level."""
    sizes = [[size * 2 ** (3 * step / per_cell) for step in range(per_cell // 3)] for (size,) in FPN_SIZES]
    parts = stock_rpn.AnchorGenerator(sizes, RATIOS), stock_rpn.RPNHead(channels, per_cell, depth)
    budget = {"training": 2000, "testing": 1000}
    return stock_rpn.RegionProposalNetwork(*parts, 0.7, 0.3, 256, 0.5, budget, budget, 0.7)


def rpn_inputs(setup: Setup, batch: int, boxes: int = 0, channels_last: bool = False) -> tuple[Any, ...]:
    height, width = setup.height, setup.width
    images = ImageList(torch.empty(batch, 0, height, width, device=setup.device), [(height, width)] * batch)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    features = {
        str(stride): torch.randn(batch, setup.channels, -(-height // stride), -(-width // stride), device=setup.device)
        .to(torch.bfloat16 if setup.bfloat16 else torch.float32, memory_format=layout)
        .requires_grad_()
        for stride in FPN_STRIDES
    }
    return images, features, [{"boxes": random_boxes(boxes, setup)} for _ in range(batch)]


def inference(setup: Setup, function: Callable[..., Any], *inputs: Any) -> Callable[[], object]:
    def run() -> object:
        with torch.inference_mode(), setup.autocast():
            return function(*inputs)

    return run


def step(
    setup: Setup, losses: Callable[[], Iterable[Tensor]], module: nn.Module, *leaves: Tensor
) -> Callable[[], object]:
    """A forward and backward pass, to the module's parameters and the leaves."""
    wanted = [*(parameter for parameter in module.parameters() if parameter.requires_grad), *leaves]

    def run() -> object:
        with setup.autocast():
            first, *others = losses()
        return torch.autograd.grad(sum(others, first), wanted)

    return run


def rpn_step(setup: Setup, rpn: nn.Module, inputs: tuple[Any, ...], **options: bool) -> Callable[[], object]:
    return step(setup, lambda: rpn(*inputs, **options)[1].values(), rpn, *inputs[1].values())


def network_cases(setup: Setup) -> Iterator[Case]:
    stock = standard_rpn(setup.channels).to(setup.device)
    pair = stock, accelerate(copy.deepcopy(stock))
    for name, channels_last in (("Inference", False), ("Inference, channels-last", True)):
        inputs = rpn_inputs(setup, setup.batch or 1, channels_last=channels_last)
        yield Case(name, inference(setup, pair[0].eval(), *inputs), inference(setup, pair[1].eval(), *inputs))
    for boxes in (500, 10):
        inputs = rpn_inputs(setup, setup.batch or 2, boxes)
        peer, ours = (rpn_step(setup, rpn.train(), inputs) for rpn in pair)
        yield Case(f"Training step, {boxes} boxes an image", peer, ours, memory=True)
    yield Case("`loss` and its backward pass", peer, rpn_step(setup, pair[1], inputs, proposals=False))


def matching_cases(setup: Setup) -> Iterator[Case]:
    rpn = accelerate(standard_rpn(setup.channels).to(setup.device))
    for boxes in (10, 100, 500):
        images, features, targets = rpn_inputs(setup, setup.batch or 1, boxes)
        anchors = rpn.anchor_generator(images, [level.float() for level in features.values()])
        peer = partial(rpn.assign_targets_to_anchors, anchors, targets)
        yield Case(f"Matching, {boxes} boxes", peer, partial(rpn.match, images, features, targets))


def clustered_boxes(count: int, setup: Setup) -> tuple[Tensor, Tensor]:
    """Boxes and scores like a network's: about five candidates around each object."""
    objects = random_boxes(max(1, count // 5), setup)
    boxes = objects[torch.randint(len(objects), (count,))]
    boxes = boxes + 0.08 * torch.randn_like(boxes) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes, torch.rand(count, device=setup.device)


def nms_cases(setup: Setup) -> Iterator[Case]:
    for count, limit in ((20, None), (1500, None), (15000, None), (7000, 300)):
        inputs = (*clustered_boxes(count, setup), 0.7)
        name = f"NMS, {count:,} boxes" + (f", best {limit}" if limit else "")
        yield Case(name, partial(torchvision.ops.nms, *inputs), partial(ops.nms, *inputs, limit))
