"""A binary convolution for inference, with one bit for each weight."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat import padding_sides
from torchnerv.nn.conv import Conv2d
from torchnerv.ops.packed import dispatch, reference


class PackedConv2d(nn.Module):
    """What a binary `Conv2d` computes in evaluation mode. `pack_binary` makes these.

    Its buffers are the weights' signs as `bits`, and each filter's `scale` and `bias`, with the
    layer's own batch norm folded in.
    """

    bits: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: Conv2d) -> None:
        super().__init__()
        if "weight" in vars(layer):
            raise ValueError(
                f"a hook computes the weight of {layer}, so that may be stale: remove it first, or "
                "use torch.nn.utils.parametrizations"
            )
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels
        self.activation = copy.deepcopy(layer.activation)
        left, right, top, bottom = sides = padding_sides(layer)
        plain = layer.padding_mode == "zeros" and (left, top) == (right, bottom)
        self._padding = None if plain else (sides, layer.padding_mode.replace("zeros", "constant"))
        pairs: Any = layer.kernel_size, layer.stride, (top * plain, left * plain), layer.dilation
        self.window = reference.Window._make((*pairs, layer.groups))

        weight = layer.weight.detach()
        scale, bias = _folded(layer, weight.abs().mean((1, 2, 3)).double())
        self.register_buffer("bits", reference.pack(weight))
        self.register_buffer("scale", scale.to(weight.dtype))
        self.register_buffer("bias", bias.to(weight.dtype, copy=True))

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() not in (3, 4) or input.shape[-3] != self.in_channels:
            raise ValueError(
                f"the input must be [B, {self.in_channels}, H, W], got {list(input.shape)}"
            )
        x = input if input.dim() == 4 else input[None]
        if self._padding is not None:
            x = F.pad(x, *self._padding)
        output = dispatch.conv2d(x, self.bits, self.scale, self.bias, self.window)
        if self.activation is not None:
            output = self.activation(output)
        return output if input.dim() == 4 else output[0]

    def extra_repr(self) -> str:
        window = ", ".join(f"{name}={value}" for name, value in self.window._asdict().items())
        return f"{self.in_channels}, {self.out_channels}, {window}"


@torch.no_grad()
def _folded(layer: Conv2d, scale: Tensor) -> tuple[Tensor, Tensor]:
    bias = torch.zeros_like(scale) if layer.bias is None else layer.bias.double()
    norm: Any = layer.norm
    if isinstance(norm, nn.Identity | None):
        return scale, bias
    if getattr(norm, "running_var", None) is None or norm.weight is None:
        raise ValueError(f"only a batch norm with torch's defaults can be folded in, not {norm}")
    factor = norm.weight.double() * (norm.running_var.double() + norm.eps).rsqrt()
    return scale * factor, (bias - norm.running_mean) * factor + norm.bias
