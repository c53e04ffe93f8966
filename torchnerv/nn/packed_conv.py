"""A binary convolution for inference, with one bit for each weight."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat import padding_sides
from torchnerv.nn.conv import Conv2d
from torchnerv.nn.tracing import as_batch, batched_like, leaf_call, leaf_function
from torchnerv.ops.packed import dispatch, reference


class PackedConv2d(nn.Module):
    """Computes what a binary `Conv2d` does in evaluation mode, from one bit for each weight.

    `pack_binary` makes these for a whole model. The buffers are the weights' signs as `bits`, and
    each filter's `scale` and `bias`, with the layer's own batch norm folded in.

    Args:
        layer: The convolution to pack. It is left as it is.

    Shape:
        - input: `[B, in_channels, H, W]`, or without B.
        - output: `[B, out_channels, H_out, W_out]`, as for `layer`.

    Raises:
        ValueError: A hook computes the layer's weight, or its `norm` lacks running statistics or a
            weight and so cannot be folded in.

    Example:
        >>> conv, x = Conv2d(3, 8, 3, binary=True).eval(), torch.randn(2, 3, 8, 8)
        >>> torch.allclose(PackedConv2d(conv)(x), conv(x), atol=1e-5)
        True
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
        """Return the convolution's output, after the activation if there is one.

        Raises:
            ValueError: The input is neither `[B, in_channels, H, W]` nor `[in_channels, H, W]`.
        """
        if (node := leaf_call(self, PackedConv2d, input)) is not None:
            return node
        x = as_batch(_checked(input, self.in_channels))
        if self._padding is not None:
            x = F.pad(x, *self._padding)
        output = _conv2d(x, self.bits, self.scale, self.bias, self.window, self.in_channels)
        if self.activation is not None:
            output = self.activation(output)
        return batched_like(output, input)

    def extra_repr(self) -> str:
        window = ", ".join(f"{name}={value}" for name, value in self.window._asdict().items())
        return f"{self.in_channels}, {self.out_channels}, {window}"


@leaf_function
def _checked(input: Tensor, channels: int) -> Tensor:
    if input.dim() not in (3, 4) or not (torch.jit.is_tracing() or input.shape[-3] == channels):
        raise ValueError(f"the input must be [B, {channels}, H, W], got {list(input.shape)}")
    return input


@leaf_function
def _conv2d(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    window: reference.Window,
    channels: int,
) -> Tensor:
    if not torch.jit.is_tracing():
        return dispatch.conv2d(input, bits, scale, bias, window)
    # In such a trace the input's sizes are tensors, but ONNX needs the filters' shape as numbers.
    weight = reference.unpack(bits, scale, channels // window.groups, window.kernel)
    return F.conv2d(input, weight, bias, *window[1:])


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
