"""Tells training that a layer's binary input is the same whatever the data."""

import inspect
import traceback
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat.modes import in_backward
from torchnerv._compat.modules import own_parameters
from torchnerv.nn.tracing import is_plain_eager
from torchnerv.utils.operators import recording
from torchnerv.utils.transfer import capturing

BATCHES = 5
_CURE = "give it an input that has both signs, such as a batch norm's output"


def _name_of(layer: nn.Module) -> str:
    """Name a running layer by its path in the outermost module that is running and holds it."""
    callers = [
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe())
    ]
    for caller in reversed(callers):
        for path, module in caller.named_modules() if isinstance(caller, nn.Module) else ():
            if path and module is layer:
                return f"the {type(layer).__name__} {path!r}"
    return f"{type(layer).__name__}({layer.extra_repr()})"


def _can_read(input: Tensor) -> bool:
    if not is_plain_eager(input) or input.is_meta or not input.numel():
        return False
    return not capturing(input.device)


class SignCheck:
    """Warns if a layer's input has one and the same sign in its first `BATCHES` training batches.

    It ends for good once it has seen both signs, which as a rule is in the first call. Only until
    then does it wait for the device. A batch ends with a backward pass, so a layer that is applied
    at each step of a sequence is judged on the whole sequence.
    """

    def __init__(self) -> None:
        self.is_over = False
        self._positive: bool | None = None
        self._batches = 0
        self._is_counted = False
        self._is_fused = False

    def observed(self, layer: nn.Module, input: Tensor, weight: Tensor) -> Tensor:
        """Look at a call's input, unless the call is recorded or transformed, or trains nothing.

        Returns:
            The weight for that call, whose gradient tells that the batch has ended.
        """
        if torch.compiler.is_compiling() or self.is_over:
            return weight
        if recording():
            self._is_fused = True
        if not (_can_read(input) and torch.is_grad_enabled() and weight.requires_grad):
            return weight
        if in_backward():  # a checkpoint's second pass
            return weight
        above = int((input > 0).count_nonzero())
        has_both = 0 < above < input.numel() or self._positive not in (None, above > 0)
        # Of a fused loop only a few steps are seen, and those may just be silence or padding.
        if has_both or (self._is_fused and not above):
            self.is_over = True
            return weight
        self._positive, self._is_counted = above > 0, False
        if self._batches < BATCHES:
            (weight := weight.view_as(weight)).register_hook(self._count_batch)
            return weight
        self.is_over = True
        how = "above 0, as after a sigmoid" if above else "0 or below, or NaN"
        warnings.warn(
            f"{_name_of(layer)} has binary_input, but in {BATCHES} batches all of its input was "
            f"{how}. Its signs never change, so it learns nothing: {_CURE}",
            stacklevel=2,
        )
        return weight

    def _count_batch(self, gradient: Tensor) -> None:
        self._batches += not self._is_counted
        self._is_counted = True


def _has_like_channels(layer: Any) -> bool:
    """Whether a layer has several input channels, whose weights all have the same gradient."""
    weight = own_parameters(layer).get("weight")
    if weight is None or weight.grad is None or weight.dim() < 2 or weight.shape[1] < 2:
        return False
    return bool((weight.grad == weight.grad[:, :1]).all())


class GradientCheck:
    """Warns of an input of one sign where `SignCheck` cannot see it, as in compiled code.

    An input of one sign gives all input channels the same gradient of their weights. A layer is
    looked at only until its channels differ, which as a rule is in the first batch.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[str, Any] = {
            name: layer for name, layer in model.named_modules() if hasattr(layer, "_sign_check")
        }
        self._batches = 0
        self._with_gradient = set[str]()  # zeros are alike whatever the input

    def after_backward(self) -> None:
        """Look at a batch's gradients. A layer of which `SignCheck` has warned is left out."""
        self._layers = {
            name: layer
            for name, layer in self._layers.items()
            if layer.binary_input and not layer._sign_check.is_over and _has_like_channels(layer)
        }
        self._with_gradient.update(n for n, own in self._layers.items() if own.weight.grad.any())
        self._batches += 1
        if self._batches <= BATCHES:
            return
        layers, self._layers = self._layers, {}
        for name, layer in layers.items():
            if name in self._with_gradient:
                warnings.warn(
                    f"the {type(layer).__name__} {name!r} has binary_input, but in {self._batches} "
                    "batches all channels of its input had the same sign, as after a sigmoid. If "
                    f"that sign never changes, it learns nothing: {_CURE}",
                    stacklevel=2,
                )
