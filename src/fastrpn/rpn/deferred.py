"""A head's output maps by the engine's methods, for callers who bring their own loss.

Such a loss nearly always reads a few sampled anchors. So the forward pass keeps no activations, and the backward pass
runs the head again under just the anchors that received a gradient.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from fastrpn.ops.boxes import pick
from fastrpn.ops.convolution import compute_dtype
from fastrpn.ops.dispatch import readable
from fastrpn.rpn.inputs import Pyramid
from fastrpn.rpn.outputs import ConvOutputs, Layer, flatten_levels, unflatten_levels

_CELLS_PER_ANCHOR = 4  # with fewer for each anchor in use, the patches would far outweigh the maps


def output_maps(maps: Sequence[Tensor], layers: Sequence[Layer]) -> tuple[list[Tensor], list[Tensor]]:
    """Each level's logits and deltas. `layers` are the 3x3 ones, then those for logits and deltas."""
    outputs = _Deferred.apply(len(maps), *maps, *(tensor for layer in layers for tensor in layer))
    return list(outputs[: len(maps)]), list(outputs[len(maps) :])


def _read(levels: int, tensors: Sequence[Tensor]) -> ConvOutputs:
    *hidden, logits, deltas = map(Layer, tensors[levels::2], tensors[levels + 1 :: 2])
    return ConvOutputs(Pyramid(list(tensors[:levels])), hidden, logits, deltas)


def _reached(given: Sequence[Tensor | None], levels: int, depth: int) -> list[bool]:
    """Which maps, weights and biases the gradients of these outputs reach. An optimiser skips the others."""
    scored, moved = ([level is not None for level in some] for some in (given[:levels], given[levels:]))
    maps = [one or other for one, other in zip(scored, moved, strict=True)]
    return maps + [layer for layer in [any(maps)] * depth + [any(scored), any(moved)] for _ in Layer._fields]


def _sampled(outputs: ConvOutputs, given: Sequence[Tensor | None]) -> list[tuple[Tensor, Tensor]]:
    """The outputs [B, S, 5] that have a gradient, paired with it; nothing where a dense pass is the better way."""
    batch, sizes, per_cell = outputs.features.batch, outputs.features.sizes, outputs.per_cell
    shapes = [(batch, per_cell * each, *size) for each in (1, 4) for size in sizes]
    like = next(some for some in given if some is not None)
    maps = [like.new_zeros(shape) if some is None else some for some, shape in zip(given, shapes, strict=True)]
    if not readable(maps):
        return []
    gradient = flatten_levels(maps[: len(sizes)], maps[len(sizes) :])
    used = gradient.any(-1)
    if used.sum(1).max() * _CELLS_PER_ANCHOR > outputs.cells:
        return []
    used[:, 0] = True  # so that S is never 0
    padded = pad_sequence([row.nonzero()[:, 0] for row in used], batch_first=True, padding_value=-1)
    index = padded.clamp(min=0)
    return [(outputs.at(index), torch.where(padded[..., None] < 0, 0, pick(gradient, index)))]


def _dense(outputs: ConvOutputs, given: Sequence[Tensor | None]) -> list[tuple[Tensor, Tensor]]:
    """Each output map that has a gradient, paired with it."""
    weight, bias = outputs.predictor
    levels = [F.conv2d(level, weight[..., None, None], bias).unflatten(1, (-1, 5)) for level in outputs.hidden_maps()]
    maps = [level[:, :, 0] for level in levels] + [level[:, :, 1:].flatten(1, 2) for level in levels]
    return [(level, gradient) for level, gradient in zip(maps, given, strict=True) if gradient is not None]


class _Deferred(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, levels: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = _read(levels, tensors)
        everywhere = outputs.everywhere().to(compute_dtype(tensors[0]))
        logits, deltas = unflatten_levels(everywhere, outputs.features.sizes, outputs.per_cell)
        ctx.levels = levels
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(level.detach() for level in (*logits, *deltas))  # views could not be changed in place

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        levels, saved, twice = ctx.levels, ctx.saved_tensors, torch.is_grad_enabled()
        reached = _reached(given, levels, (len(saved) - levels) // 2 - 2)
        needed = [need and hit for need, hit in zip(ctx.needs_input_grad[1:], reached, strict=True)]
        if not any(needed):
            return (None,) * (1 + len(saved))
        with torch.enable_grad():
            # Views, so that the originals' hooks fire once, and a tensor given twice is not counted twice.
            tensors = [tensor.view_as(tensor) for tensor in saved]
            outputs = _read(levels, tensors)
            pairs = ([] if twice else _sampled(outputs, given)) or _dense(outputs, given)
        values, gradients = zip(*pairs, strict=True)
        wanted = list(itertools.compress(tensors, needed))
        found = iter(torch.autograd.grad(values, wanted, gradients, create_graph=twice))
        return None, *(next(found) if need else None for need in needed)
