"""`accelerate`, `restore`, and the RPN's outputs on a whole torchvision detector."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import resize_boxes

from fastrpn.adapters.accelerated import AcceleratedRPN, accelerated_class
from fastrpn.adapters.convolutions import WinogradConv2d, speed_up_convolutions
from fastrpn.errors import InputError
from fastrpn.rpn.interface import RPNInterface
from fastrpn.rpn.selection import Proposals
from fastrpn.rpn.stock import warn_custom
from fastrpn.rpn.targets import Targets

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, convolutions: bool = False) -> Model:
    """Put the engine behind every torchvision RPN in `model`, in place, and return `model`.

    Parameters, state-dict keys, hooks and references to the RPN all stay as they are.

    With `convolutions`, the model's other 3x3 convolutions use the same CPU method when no graph is wanted. Their
    outputs are then channels-last.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(isinstance(module, RegionProposalNetwork | RPNInterface) for module in modules):
        raise InputError(
            f"{type(model).__name__} holds no torchvision RegionProposalNetwork. "
            "accelerate takes a Faster, Mask or Keypoint R-CNN, or its RPN."
        )
    for module in modules:
        if isinstance(module, RegionProposalNetwork) and not isinstance(module, AcceleratedRPN):
            if "forward" in vars(module) or type(module).forward is not RegionProposalNetwork.forward:
                warn_custom(module, "forward (apart from any call of super().forward)")
            module.__class__ = accelerated_class(type(module))
        elif _is_detector(module) and _before_detector not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before_detector)
            _hook_transform(module)
    if convolutions:
        speed_up_convolutions(model, but=tuple(module for module in modules if isinstance(module, RPNInterface)))
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return `model`."""
    for module in model.modules():
        if isinstance(module, AcceleratedRPN):
            module.__class__ = module.stock_class
        elif type(module) is WinogradConv2d:
            module.__class__ = nn.Conv2d
        vars(module).pop("_fastrpn_warned", None)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_before_detector, _after_transform)]:
                del hooks[key]
                module._forward_hooks_with_kwargs.pop(key, None)
    return model


def _is_detector(module: Any) -> bool:
    return isinstance(module, GeneralizedRCNN) and isinstance(module.transform, nn.Module)


def _hook_transform(detector: Any) -> None:
    if _is_detector(detector) and _after_transform not in detector.transform._forward_hooks.values():
        detector.transform.register_forward_hook(_after_transform, with_kwargs=True)


def _before_detector(detector: Any, args: tuple[Any, ...]) -> None:
    if not torch.compiler.is_compiling():
        _hook_transform(detector)  # the transform may have been replaced since


def _after_transform(transform: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """torchvision's transform resizes only "boxes". Resize the ignore regions that it passed on untouched."""
    batch, resized = output
    if resized is not None:
        images, targets = (*args, *(kwargs[name] for name in ("images", "targets")[len(args) :]))[:2]
        for image, before, after, size in zip(images, targets, resized, batch.image_sizes, strict=False):
            regions = after.get("ignore_boxes")
            if regions is not None and regions is before.get("ignore_boxes") and regions.numel():
                after["ignore_boxes"] = resize_boxes(regions, image.shape[-2:], size)


def _parts(model: nn.Module, images: Sequence[Tensor], targets: Targets | None) -> tuple[Any, Any, Any, Any]:
    """A detector's RPN, accelerated, and its three inputs."""
    detector = next((module for module in model.modules() if isinstance(module, GeneralizedRCNN)), None)
    if detector is None:
        raise InputError(f"{type(model).__name__} is no torchvision detector. A bare RPN has propose and loss methods.")
    rpn = detector.rpn
    if not isinstance(rpn, RPNInterface):
        rpn = copy.copy(rpn)  # shares every part, and leaves the caller's model as it is
        rpn.__class__ = accelerated_class(type(rpn))
    output = detector.transform(images, targets)
    _after_transform(detector.transform, (images, targets), {}, output)
    return rpn, output[0], detector.backbone(output[0].tensors), output[1]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@torch.no_grad()
def propose(model: nn.Module, images: Sequence[Tensor]) -> list[Proposals]:
    """A detector's proposals and scores in the images' own pixels, as in eval mode. Its mode is left as it was."""
    with _evaluating(model):
        rpn, batch, features, _ = _parts(model, images, None)
        found = rpn.propose(batch, features)
    return [
        Proposals(resize_boxes(boxes, size, image.shape[-2:]), scores)
        for (boxes, scores), size, image in zip(found, batch.image_sizes, images, strict=True)
    ]


def rpn_loss(model: nn.Module, images: Sequence[Tensor], targets: Targets) -> dict[str, Tensor]:
    """A detector's RPN losses in its current mode: in eval mode a validation loss that touches no buffer."""
    if len(targets) != len(images):
        raise InputError(f"There are {len(images)} image(s) but {len(targets)} target(s).")
    targets = [{**t, "boxes": t["boxes"].view(0, 4)} if not t["boxes"].numel() else t for t in targets]
    rpn, *inputs = _parts(model, images, targets)
    return rpn.loss(*inputs)
