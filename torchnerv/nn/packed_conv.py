"""A binary convolution for inference, with one bit for each weight."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat.modules import HOOK_OPTIONS, HOOK_TABLES, convolves_as_torch, padding_sides
from torchnerv.nn.conv import Conv2d
from torchnerv.nn.overrides import hooks_of, ignores_its_module, name_of, replaced_methods
from torchnerv.nn.tracing import as_batch, batched_like, leaf_call, leaf_function
from torchnerv.ops.binary import dispatch, reference

HOOK_ATTRIBUTES = *HOOK_TABLES, *HOOK_OPTIONS


def own_code(layer: Conv2d) -> list[str]:
    """Return the names of the methods by which a layer's class computes something of its own."""
    kind: Any = type(layer)
    names = [n for n in ("forward", "__call__") if getattr(kind, n) is not getattr(Conv2d, n)]
    return names if convolves_as_torch(layer) else [*names, "convolution"]


def _require_packable(layer: Conv2d) -> None:
    """Refuse a layer whose packed form would compute something else."""
    if "weight" in vars(layer):
        raise ValueError(
            f"a hook computes the weight of {layer}, so that may be stale: remove it first, or "
            "use torch.nn.utils.parametrizations"
        )
    if own := own_code(layer) + replaced_methods(layer):
        raise ValueError(
            f"{layer} has a {own[0]} of its own, which a packed layer cannot run: remove it, or "
            "move its work into a module around the layer"
        )
    if using := [hook for hook in hooks_of(layer) if not ignores_its_module(hook)]:
        raise ValueError(
            f"the hook {name_of(using[0])} uses its module, {layer}, whose weights a packed layer "
            "does not have: remove it first, or let it use only the input and the output"
        )
    if layer.norm is not None and (hooks := hooks_of(layer.norm)):
        raise ValueError(
            f"the batch norm of {layer} is folded into it, so its hook {name_of(hooks[0])} could "
            "not run: remove it first"
        )


class PackedConv2d(nn.Module):
    """Computes what a binary `Conv2d` does in evaluation mode, from one bit for each weight.

    `pack_binary` makes these for a whole model. The buffers are the weights' signs as `bits`, and
    each filter's `scale` and `bias`, with the layer's own batch norm folded in. It has the
    layer's hooks.

    Args:
        layer: The convolution to pack. It is left as it is.

    Shape:
        - input: `[B, in_channels, H, W]`, or without B.
        - output: `[B, out_channels, H_out, W_out]`, as for `layer`.

    Raises:
        ValueError: The layer has a `forward` of its own, or a hook that computes its weight or uses
            the layer. Or its `norm` is no plain batch norm, and so cannot be folded in.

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
        _require_packable(layer)
        vars(self).update({name: copy.copy(getattr(layer, name)) for name in HOOK_ATTRIBUTES})
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels
        self.activation = copy.deepcopy(layer.activation)
        left, right, top, bottom = sides = padding_sides(layer)
        plain = layer.padding_mode == "zeros" and (left, top) == (right, bottom)
        self._padding = None if plain else (sides, layer.padding_mode.replace("zeros", "constant"))
        padding = (top, left) if plain else (0, 0)
        pairs: Any = layer.kernel_size, layer.stride, padding, layer.dilation
        self.window = reference.Window._make((*pairs, layer.groups))

        weight = layer.weight.detach()
        scale, bias = _folded(layer, weight.abs().mean((1, 2, 3)).double())
        self.register_buffer("bits", reference.pack(weight))
        self.register_buffer("scale", scale.to(weight.dtype))
        self.register_buffer("bias", bias.to(weight.dtype, copy=True))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"window": tuple(self.window)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"window": reference.Window(*state["window"])})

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
    if norm is None:
        return scale, bias
    factor, shift = torch.ones_like(scale), torch.zeros_like(scale)
    if not isinstance(norm, nn.Identity):
        if getattr(norm, "running_var", None) is None or norm.weight is None:
            raise ValueError(
                f"only a batch norm with torch's defaults can be folded in, not {norm}"
            )
        factor = norm.weight.double() * (norm.running_var.double() + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * factor
    if type(norm) not in (nn.BatchNorm2d, nn.Identity) or replaced_methods(norm):
        _require_affine(norm, factor, shift)
    return scale * factor, bias * factor + shift


def _require_affine(norm: nn.Module, factor: Tensor, shift: Tensor) -> None:
    """Refuse a norm whose own code gives other values than a batch norm's."""
    x = torch.linspace(-100, 100, 11).to(factor).expand(1, len(factor), 1, -1)
    expected = x * factor[:, None, None] + shift[:, None, None]
    if replaced_methods(norm) or not (
        x.is_meta or torch.allclose(copy.deepcopy(norm).double().eval()(x.clone()), expected)
    ):
        raise ValueError(f"{norm} has a forward of its own, so it cannot be folded in")
