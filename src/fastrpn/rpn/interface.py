"""The calls that our RPN and an accelerated one share: lists at the edge, the engine inside."""

import torch
from torch import Tensor

from fastrpn.errors import InputError
from fastrpn.ops.constants import constant
from fastrpn.rpn.assignment import Matches
from fastrpn.rpn.checks import checked_losses, checked_parts, read_counts, vital_sums
from fastrpn.rpn.engine import Engine
from fastrpn.rpn.inputs import FeatureMaps, Images, Pyramid, sizes_of
from fastrpn.rpn.selection import PaddedProposals, Proposals
from fastrpn.rpn.targets import GroundTruth, Targets


class RPNInterface:
    """`images` is an ImageList or a batch [B, 3, H, W]; `features` a dict or list of maps, or one map."""

    training: bool

    def _engine(self, images: Images, features: Pyramid, targets: Targets | None) -> Engine:
        raise NotImplementedError

    def _start(self, images: Images, features: FeatureMaps, targets: Targets | None = None) -> tuple[Engine, Pyramid]:
        pyramid, batch = Pyramid.of(features), len(sizes_of(images))
        if batch != pyramid.batch or not batch:
            raise InputError(f"There are {batch} image(s) and the feature maps hold {pyramid.batch}.")
        return self._engine(images, pyramid, targets), pyramid

    def _run(
        self, images: Images, features: FeatureMaps, targets: Targets | None, with_losses: bool
    ) -> tuple[list[Proposals], dict[str, Tensor]]:
        engine, pyramid = self._start(images, features, targets)
        padded = engine.propose(constant(sizes_of(images), torch.float32, pyramid.device))
        truth = GroundTruth.of(targets, pyramid.batch, pyramid.device) if with_losses else None
        losses = {} if truth is None else engine.losses(truth)
        sums = vital_sums(losses, engine.head.everywhere()) if with_losses else []
        return padded.split(read_counts(padded.counts, *checked_parts(truth), sums, 0).tolist()), losses

    def forward(
        self, images: Images, features: FeatureMaps, targets: Targets | None = None, proposals: bool = True
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Each image's boxes and, in training mode, the losses.

        With `proposals=False`, the losses alone in either mode: `loss` in a form that DistributedDataParallel sees.
        """
        if not proposals:
            return [], RPNInterface.loss(self, images, features, targets)
        found, losses = self._run(images, features, targets, self.training)
        return [some.boxes for some in found], losses

    @torch.no_grad()
    def propose(self, images: Images, features: FeatureMaps) -> list[Proposals]:
        """Each image's boxes and scores, best first, within the current mode's budgets."""
        return self._run(images, features, None, False)[0]

    def loss(self, images: Images, features: FeatureMaps, targets: Targets | None) -> dict[str, Tensor]:
        """The losses, in either mode, without the dense pass that proposals need."""
        engine, pyramid = self._start(images, features, targets)
        truth = GroundTruth.of(targets, pyramid.batch, pyramid.device)
        return checked_losses(engine.losses(truth), truth, wait=True)

    @torch.no_grad()
    def match(self, images: Images, features: FeatureMaps, targets: Targets) -> list[Matches]:
        """Each image's anchor labels before sampling, in torchvision's anchor order."""
        engine, pyramid = self._start(images, features, targets)
        truth = GroundTruth.of(targets, pyramid.batch, pyramid.device)
        read_counts(truth.counts, *checked_parts(truth), [], 0)
        return [Matches(*image) for image in zip(*engine.match(truth), strict=True)]

    @torch.no_grad()
    def propose_padded(self, images: Tensor, features: FeatureMaps, image_sizes: Tensor) -> PaddedProposals:
        """`propose` in fixed shapes, without reading from the device. `image_sizes` [B, 2] is height and width."""
        pyramid = Pyramid.of(features)
        if image_sizes.shape != (pyramid.batch, 2):
            raise InputError(f"image_sizes must be [{pyramid.batch}, 2]; got {list(image_sizes.shape)}.")
        return self._engine(images, pyramid, None).propose(image_sizes.to(pyramid.device))

    def loss_padded(self, images: Tensor, features: FeatureMaps, truth: GroundTruth) -> dict[str, Tensor]:
        """`loss` in fixed shapes, without reading from the device."""
        pyramid = Pyramid.of(features)
        truth = truth.fitted(pyramid.batch, pyramid.device)
        return checked_losses(self._engine(images, pyramid, None).losses(truth), truth, wait=False)
