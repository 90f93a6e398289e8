"""Winograd's method for a model's other 3x3 convolutions, at inference on a CPU."""

import torch
from torch import Tensor, nn

from fastrpn.ops.convolution import compute_dtype, conv3x3
from fastrpn.ops.dispatch import kernels_for
from fastrpn.rpn.head import keeps_size


class WinogradConv2d(nn.Conv2d):
    """A convolution that takes the fast path when no graph is wanted. That path's output is channels-last."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not self._serves(input, weight):
            return super()._conv_forward(input, weight, bias)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return conv3x3([input], weight, bias, False, compute_dtype(input))[0]

    def _serves(self, input: Tensor, weight: Tensor) -> bool:
        if type(input) is not Tensor or type(weight) not in (Tensor, nn.Parameter) or kernels_for(input) != "cpu":
            return False
        return keeps_size(self, 3) and input.dim() == 4 and weight.shape[1:] == (input.shape[1], 3, 3)


def speed_up_convolutions(module: nn.Module, but: tuple[nn.Module, ...] = ()) -> None:
    """Change the class of each plain 3x3 convolution in `module`, apart from those inside `but`."""
    spared = {layer for part in but for layer in part.modules()}
    for layer in module.modules():
        if type(layer) is nn.Conv2d and keeps_size(layer, 3) and layer not in spared:
            layer.__class__ = WinogradConv2d
