"""The proposer against the same network from timm and torchvision, and the bundled model against a detector."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from fastrpn.benchmark.detector import untrained_detector
from fastrpn.benchmark.rpn import inference, random_boxes, standard_rpn, step
from fastrpn.benchmark.timing import Case, Setup
from fastrpn.proposer.loading import load
from fastrpn.proposer.network import Architecture, ProposalNetwork
from fastrpn.proposer.predictor import Proposer
from fastrpn.training.recipes import freeze_statistics
from fastrpn.training.settings import Settings


class Assembled(nn.Module):
    """A `ProposalNetwork`'s weights in timm's backbone and torchvision's FPN and RPN."""

    def __init__(self, network: ProposalNetwork) -> None:
        super().__init__()
        self.body = timm.create_model(network.architecture.backbone, features_only=True)
        self.fpn = FeaturePyramidNetwork(network.backbone.channels, network.architecture.channels, LastLevelMaxPool())
        self.rpn, self.mean, self.std = standard_rpn(network.architecture.channels), network.mean, network.std
        self.body.load_state_dict(network.backbone.body.state_dict())
        self.rpn.load_state_dict(network.rpn.state_dict())
        self.fpn.load_state_dict(dict(zip(self.fpn.state_dict(), network.neck.state_dict().values(), strict=True)))

    def forward(self, images: Tensor, targets: Any = None) -> Any:
        features = self.fpn(OrderedDict(enumerate(self.body((images - self.mean) / self.std)[1:])))
        return self.rpn(ImageList(images, [images.shape[2:]] * len(images)), features, targets)


def proposer_cases(setup: Setup) -> Iterator[Case]:
    shape, device = (setup.height, setup.width), setup.device
    network = ProposalNetwork(Architecture(channels=setup.channels, size=max(shape))).to(device).eval()
    peer, image = Assembled(network).to(device).eval(), torch.rand(3, *shape, device=device)
    yield Case(
        "Image to proposals", inference(setup, peer, image[None]), inference(setup, Proposer.of(network), image, 1000)
    )

    images = torch.rand(setup.batch or 2, 3, *shape, device=device)
    sizes, targets = (
        torch.tensor([shape] * len(images), device=device),
        [{"boxes": random_boxes(10, setup)} for _ in images],
    )
    for model in (peer, network):
        freeze_statistics(model.train())
    theirs = step(setup, lambda: peer(images, targets)[1].values(), peer)
    yield Case(
        "Proposer's training step", theirs, step(setup, lambda: network(images, sizes, targets).values(), network)
    )


def _detector_proposals(detector: Any, image: Tensor) -> Any:
    images, _ = detector.transform([image / 255])
    return detector.rpn(images, detector.backbone(images.tensors))


def bundled_cases(setup: Setup) -> Iterator[Case]:
    """On a 480x640 image, the usual size in COCO, which each model resizes in its own way."""
    image = torch.randint(256, (480, 640, 3), dtype=torch.uint8, device=setup.device).permute(2, 0, 1)
    detector = untrained_detector("fasterrcnn_resnet50_fpn", [image / 255], Setup(setup.device))
    peer = inference(setup, _detector_proposals, detector, image)
    yield Case(
        "Bundled model against `fasterrcnn_resnet50_fpn`", peer, inference(setup, load(device=setup.device), image)
    )


def recipe_cases(setup: Setup) -> Iterator[Case]:
    """What the refined recipe's second head costs: the peer is the same default network without it."""
    image = torch.randint(256, (480, 640, 3), dtype=torch.uint8, device=setup.device).permute(2, 0, 1)
    networks = (ProposalNetwork(Architecture(refine=refine, size=Settings.size)) for refine in (False, True))
    paper, refined = (inference(setup, Proposer.of(network).to(setup.device).eval(), image) for network in networks)
    yield Case("100 proposals, `refined` against `paper`", paper, refined)
