"""Winograd's method for a model's other 3x3 convolutions, at inference on a CPU."""

from collections.abc import Iterable

from torch import Tensor, nn

from fastrpn.ops.convolution import compute_dtype, conv3x3
from fastrpn.ops.dispatch import plain_inference
from fastrpn.rpn.head import keeps_size


class WinogradConv2d(nn.Conv2d):
    """A convolution that takes the fast path when no graph is wanted. That path's output is channels-last."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        fits = plain_inference(input, weight) and input.dim() == 4 and weight.shape[1:] == (input.shape[1], 3, 3)
        if not fits or not keeps_size(self, 3):
            return super()._conv_forward(input, weight, bias)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return conv3x3([input], weight, bias, False, compute_dtype(input))[0].detach()


def speed_up_convolutions(layers: Iterable[nn.Module]) -> None:
    """Change the class of each plain 3x3 convolution."""
    for layer in layers:
        if type(layer) is nn.Conv2d and keeps_size(layer, 3):
            layer.__class__ = WinogradConv2d
