"""What `Conv2d`, `Conv1d` and `Linear` share: binary weights and inputs, norm and activation."""

from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat.modules import convolve, convolves_as_torch, padding_sides
from torchnerv.nn.functional import binarize, binarize_input
from torchnerv.nn.one_sign import SignCheck
from torchnerv.nn.overrides import has_own
from torchnerv.nn.tracing import leaf_function
from torchnerv.ops.binary.reference import whole
from torchnerv.utils.arguments import switch


class BinaryLayer(nn.Module):
    """Adds the options to the layer of torch's that follows it among a class's bases."""

    OPTIONS: ClassVar[dict[str, Any]] = {"binary": False, "binary_input": False}
    """The plain attributes that torch's layer lacks, with the values that switch them off."""

    _spatial_axes: ClassVar[int]  # those after the channels

    weight: Tensor
    bias: Any  # a tensor or None, which torch's classes annotate differently
    binary: bool
    binary_input: bool
    norm: nn.Module | None
    activation: nn.Module | None
    _sign_check: SignCheck

    def _set_options(
        self,
        binary: bool = False,
        binary_input: bool = False,
        batch_norm: bool = False,
        activation: nn.Module | None = None,
    ) -> None:
        if not isinstance(activation, nn.Module | None):
            raise TypeError(f"activation must be a module, like nn.ReLU(), got {activation!r}")
        vars(self).update(self.OPTIONS | self._transient_state())
        self.binary = switch("binary", binary)
        self.binary_input = switch("binary_input", binary_input)
        self.norm = None
        if batch_norm:
            kind = nn.BatchNorm2d if self._spatial_axes == 2 else nn.BatchNorm1d
            self.norm = kind(len(self.weight), device=self.weight.device, dtype=self.weight.dtype)
        self.activation = activation

    def _transient_state(self) -> dict[str, Any]:
        """Return fresh values of the attributes that a copy or a pickle does not keep."""
        return {"_sign_check": SignCheck()}

    def __getstate__(self) -> dict[str, Any]:
        transient = self._transient_state()
        return {k: v for k, v in super().__getstate__().items() if k not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(self.OPTIONS | state | self._transient_state())

    @classmethod
    def adopt(cls, layer: nn.Module) -> Self:
        """Turn torch's layer of this name into one of these, in place, so that all users see it.

        Returns:
            The same object, with the same parameters and all of this class's options off.
        """
        adopted: Any = layer
        if not has_own(layer, "forward"):  # a wrapper may have put torch's back on the layer
            vars(layer).pop("forward", None)
        adopted.__class__ = cls
        adopted._set_options()
        return adopted

    def _output(self, input: Tensor, weight: Tensor) -> Tensor:
        operand = binarize_input(input) if self.binary_input else input
        if self.binary_input and self.training:
            weight = self._sign_check.observed(self, input, weight)
        if self.binary and self.binary_input and self._is_torchs_product():
            sums = self._product(operand, _unit_weights(weight), None)
            output = _scaled(sums, weight, self.bias, self._spatial_axes)
        else:
            output = self._product(operand, binarize(weight) if self.binary else weight, self.bias)
        if self.norm is not None:
            output = self.norm(output)
        return output if self.activation is None else self.activation(output)

    def _is_torchs_product(self) -> bool:
        """Whether no subclass has changed how the input, the weight and the bias are combined."""
        return not self._spatial_axes or convolves_as_torch(self)

    def _product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer: Any = self
        if not self._spatial_axes:
            return F.linear(input, weight, bias)
        same = (layer.padding, layer.padding_mode) == ("same", "zeros")
        if same and torch.jit.is_tracing() and convolves_as_torch(layer):
            # It would become ONNX's `auto_pad`, which ONNX Runtime refuses beside a dilation.
            function = F.conv1d if self._spatial_axes == 1 else F.conv2d
            padded = F.pad(input, padding_sides(layer))
            return function(padded, weight, bias, layer.stride, 0, layer.dilation, layer.groups)
        return convolve(layer, input, weight, bias)

    def extra_repr(self) -> str:
        own = {name: getattr(self, name) for name in self.OPTIONS}
        return super().extra_repr() + "".join(f", {k}={v}" for k, v in own.items() if v)


def _scales(weight: Tensor) -> Tensor:
    return weight.detach().abs().mean(tuple(range(1, weight.dim())), keepdim=True)


def _nonzero(scales: Tensor) -> Tensor:
    """Put 1 in the place of the scale of a filter that is all zero, so that it gets a gradient."""
    return torch.where(scales > 0, scales, 1.0)


@leaf_function
def _unit_weights(weight: Tensor) -> Tensor:
    """Return `binarize(weight)` divided by the scales, which `_scaled` applies to the sums instead.

    These are exactly 1 and -1, so the sums are whole numbers and a tie is exactly 0.
    """
    real, scales = weight.detach(), _scales(weight)
    unit = (scales > 0).to(weight.dtype)
    return torch.where(real > 0, unit, -unit) + (weight - real) / _nonzero(scales)


@leaf_function
def _scaled(sums: Tensor, weight: Tensor, bias: Tensor | None, spatial_axes: int) -> Tensor:
    sums = whole(sums) if spatial_axes else sums
    shape = -1, *[1] * spatial_axes
    output = sums * _nonzero(_scales(weight)).view(shape)
    return (output if bias is None else output + bias.view(shape)).to(sums.dtype)
