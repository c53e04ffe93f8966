"""Binary layers for inference, with one bit for each weight. Each runs as a 2-D convolution."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat.modules import HOOK_OPTIONS, HOOK_TABLES, padding_sides
from torchnerv.nn.binary_layer import BinaryLayer
from torchnerv.nn.conv import Conv1d, Conv2d
from torchnerv.nn.linear import Linear
from torchnerv.nn.packing import folded, require_packable
from torchnerv.nn.tracing import (
    as_batch,
    as_rows,
    batched_like,
    leaf_call,
    leaf_function,
    shaped_like,
)
from torchnerv.ops.binary import dispatch, reference
from torchnerv.utils.operators import exporting_onnx

HOOK_ATTRIBUTES = *HOOK_TABLES, *HOOK_OPTIONS


class PackedLayer(nn.Module):
    """The base of the layers that compute what a binary one does in evaluation mode, from its bits.

    `pack_binary` makes these for a whole model. The buffers are the weights' signs as `bits`, and
    each filter's `scale` and `bias`, with the layer's own batch norm folded in. One with
    `binary_input` also has the buffer `takes_signs`, so that its state dict fits no layer without
    that option. It has the layer's hooks.

    Args:
        layer: The layer to pack, which has `binary=True`. It is left as it is.

    Raises:
        ValueError: The layer has float weights, a `forward` of its own, or a hook that computes its
            weight or uses the layer. Or its `norm` is no plain batch norm, and cannot be folded in.

    Example:
        >>> packed = PackedLinear(Linear(64, 8, binary=True))
        >>> isinstance(packed, PackedLayer), list(packed.state_dict())
        (True, ['bits', 'scale', 'bias'])
    """

    bits: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: BinaryLayer) -> None:
        super().__init__()
        require_packable(layer)
        vars(self).update({name: copy.copy(getattr(layer, name)) for name in HOOK_ATTRIBUTES})
        self.binary_input, self.activation = layer.binary_input, copy.deepcopy(layer.activation)
        self.window = reference.Window((1, 1), (1, 1), (0, 0), (1, 1), 1)
        self._padding: tuple[tuple[int, ...], str] | None = None
        self._crop = 0, 0
        if isinstance(layer, Conv1d | Conv2d):
            self._take_window(layer)

        weight = layer.weight.detach()
        scale, bias = folded(layer, weight.abs().mean(tuple(range(1, weight.dim()))).double())
        filters = weight.reshape(*weight.shape[:2], *self.window.kernel)
        self.register_buffer("bits", reference.pack(filters))
        self.register_buffer("scale", scale.to(weight.dtype))
        self.register_buffer("bias", bias.to(weight.dtype, copy=True))
        if self.binary_input:
            self.register_buffer("takes_signs", self.bits.new_ones(()))

    def _take_window(self, layer: Conv1d | Conv2d) -> None:
        left, right, top, bottom = sides = (*padding_sides(layer), 0, 0)[:4]
        padding, is_even = (bottom, right), (left, top) == (right, bottom)
        if layer.padding_mode != "zeros" or not (is_even or self.binary_input):
            padding, self._padding = (
                (0, 0),
                (sides, layer.padding_mode.replace("zeros", "constant")),
            )
        elif not is_even:
            # Zeros that were added first would become -1. Only "same" is uneven, and has no stride,
            # so the convolution pads both sides by the more, and the outputs too many are cut off.
            self._crop = bottom - top, right - left
        kernel, stride, dilation = (
            (1, *sizes)[-2:] for sizes in (layer.kernel_size, layer.stride, layer.dilation)
        )
        pairs: Any = kernel, stride, padding, dilation
        self.window = reference.Window._make((*pairs, layer.groups))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"window": tuple(self.window)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        window = reference.Window(*state["window"])
        super().__setstate__({"binary_input": False, "_crop": (0, 0)} | state | {"window": window})

    def _convolved(self, images: Tensor, channels: int) -> Tensor:
        if self._padding is not None:
            images = F.pad(images, *self._padding)
        tensors = self.bits, self.scale, self.bias
        output = _conv2d(images, *tensors, self.window, channels, self.binary_input)
        return _cropped(output, *self._crop) if any(self._crop) else output

    def _activated(self, output: Tensor) -> Tensor:
        return output if self.activation is None else self.activation(output)

    def extra_repr(self) -> str:
        return ", binary_input=True" if self.binary_input else ""


class PackedConv2d(PackedLayer):
    """The `PackedLayer` of a binary `Conv2d`.

    Shape:
        - input: `[B, in_channels, H, W]`, or without B.
        - output: `[B, out_channels, H_out, W_out]`, as for `layer`.

    Example:
        >>> conv, x = Conv2d(3, 8, 3, binary=True).eval(), torch.randn(2, 3, 8, 8)
        >>> torch.allclose(PackedConv2d(conv)(x), conv(x), atol=1e-5)
        True
    """

    def __init__(self, layer: Conv2d) -> None:
        super().__init__(layer)
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels

    def forward(self, input: Tensor) -> Tensor:
        """Return the convolution's output, after the activation if there is one.

        Raises:
            ValueError: The input is neither `[B, in_channels, H, W]` nor `[in_channels, H, W]`.
        """
        if (node := leaf_call(self, PackedConv2d, input)) is not None:
            return node
        output = self._convolved(as_batch(_checked(input, self.in_channels)), self.in_channels)
        return batched_like(self._activated(output), input)

    def extra_repr(self) -> str:
        window = ", ".join(f"{name}={value}" for name, value in self.window._asdict().items())
        return f"{self.in_channels}, {self.out_channels}, {window}{super().extra_repr()}"


class PackedConv1d(PackedLayer):
    """The `PackedLayer` of a binary `Conv1d`.

    Shape:
        - input: `[B, in_channels, L]`, or without B.
        - output: `[B, out_channels, L_out]`, as for `layer`.

    Example:
        >>> conv, x = Conv1d(3, 8, 3, binary=True).eval(), torch.randn(2, 3, 8)
        >>> torch.allclose(PackedConv1d(conv)(x), conv(x), atol=1e-5)
        True
    """

    def __init__(self, layer: Conv1d) -> None:
        super().__init__(layer)
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels

    def forward(self, input: Tensor) -> Tensor:
        """Return the convolution's output, after the activation if there is one.

        Raises:
            ValueError: The input is neither `[B, in_channels, L]` nor `[in_channels, L]`.
        """
        if (node := leaf_call(self, PackedConv1d, input)) is not None:
            return node
        images = as_batch(_checked(input, self.in_channels, 1), 1).unsqueeze(2)
        # torch's Conv1d gives a contiguous output for any input, on which a model may call `view`.
        output = self._convolved(images, self.in_channels).squeeze(2).contiguous()
        return batched_like(self._activated(output), input, 1)

    def extra_repr(self) -> str:
        pairs = zip(self.window._fields, self.window[:4], strict=False)
        window = ", ".join(f"{name}={pair[1]}" for name, pair in pairs)
        sizes = f"{self.in_channels}, {self.out_channels}"
        return f"{sizes}, {window}, groups={self.window.groups}{super().extra_repr()}"


class PackedLinear(PackedLayer):
    """The `PackedLayer` of a binary `Linear`.

    Shape:
        - input: `[..., in_features]`.
        - output: `[..., out_features]`.

    Example:
        >>> layer, x = Linear(64, 8, binary=True, binary_input=True), torch.randn(2, 64)
        >>> torch.allclose(PackedLinear(layer)(x), layer(x), atol=1e-5)
        True
    """

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer)
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, input: Tensor) -> Tensor:
        """Return the layer's output, after the activation if there is one.

        Raises:
            ValueError: The input is not `[..., in_features]`.
        """
        if (node := leaf_call(self, PackedLinear, input)) is not None:
            return node
        input = _checked(input, self.in_features, 0)
        if exporting_onnx():  # whose runtimes would convolve each row by itself
            operands = self.bits, self.scale, self.bias, self.in_features, self.binary_input
            if self.activation is None:
                return reference.linear(input, *operands)
            return shaped_like(self.activation(reference.linear(as_rows(input), *operands)), input)
        pixels = as_rows(input)[:, :, None, None]
        rows = self._convolved(pixels, self.in_features).flatten(1)
        return shaped_like(self._activated(rows), input)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}{super().extra_repr()}"


@leaf_function
def _checked(input: Tensor, channels: int, spatial_axes: int = 2) -> Tensor:
    batch_axes = input.dim() - spatial_axes - 1
    has_axes = batch_axes in (0, 1) or (batch_axes > 1 and not spatial_axes)
    if not has_axes or not (torch.jit.is_tracing() or input.shape[batch_axes] == channels):
        shape = ("[..., {}]", "[B, {}, L]", "[B, {}, H, W]")[spatial_axes].format(channels)
        raise ValueError(f"the input must be {shape}, got {list(input.shape)}")
    return input


@leaf_function
def _cropped(output: Tensor, rows: int, columns: int) -> Tensor:
    """Drop the first rows and columns. The copy is dense, and keeps the order of the axes."""
    return output[:, :, rows:, columns:].clone()


@leaf_function
def _conv2d(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    window: reference.Window,
    channels: int,
    binary_input: bool = False,
) -> Tensor:
    if not torch.jit.is_tracing():
        return dispatch.conv2d(input, bits, scale, bias, window, binary_input)
    # In such a trace the input's sizes are tensors, but ONNX needs the filters' shape as numbers.
    shape = channels // window.groups, window.kernel
    if binary_input:
        weight = reference.unpack(bits, torch.ones_like(scale), *shape)
        return reference.convolve_signs(input, weight, scale, bias, window)
    return F.conv2d(input, reference.unpack(bits, scale, *shape), bias, *window[1:])
