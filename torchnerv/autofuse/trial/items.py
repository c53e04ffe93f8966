"""Numbers that a step reads from its tensors, as in `total += loss.item()` or `float(e) < tol`.

Such a number is known only once the kernel runs. So it stays a scalar tensor, on which Python's
arithmetic is repeated in float64. Where Python would raise, or where that dtype cannot hold an
integer, a test of tensors hands the step back to Python.
"""

import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor

from torchnerv.autofuse.trial.context import refuse
from torchnerv.autofuse.trial.numbers import Varying, has_tensor, value_of
from torchnerv.compiler.unsupported import Unsupported

_EXACT = 2**53
"""float64 holds all integers below it."""


def chosen_truth(condition: bool, a: bool, b: bool) -> bool:
    return a if condition else b


_TOTAL: dict[Any, Callable[..., Tensor]] = {
    **{own: own for own in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{own: own for own in (operator.lt, operator.le, operator.gt, operator.ge)},
    **{own: own for own in (operator.eq, operator.ne)},
    **dict.fromkeys((float, operator.pos, operator.index), lambda x: x),
    **dict.fromkeys((abs, math.fabs), torch.abs),
    bool: lambda x: x != 0,
    operator.not_: lambda x: x == 0,
    chosen_truth: lambda condition, a, b: torch.where(condition != 0, a, b) != 0,
    min: lambda a, b: torch.where(b < a, b, a),
    max: lambda a, b: torch.where(b > a, b, a),
    math.isnan: torch.isnan,
    math.isinf: torch.isinf,
    math.isfinite: torch.isfinite,
    math.tanh: torch.tanh,
}
"""What Python computes for any floats, with its form for tensors."""

_PARTIAL: dict[Any, Callable[..., Tensor]] = {
    **{own: own for own in (operator.truediv, operator.floordiv, operator.mod, operator.pow)},
    **dict.fromkeys((int, math.trunc), torch.trunc),
    round: torch.round,
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    math.sqrt: torch.sqrt,
    math.exp: torch.exp,
    math.log: torch.log,
}
"""Likewise for what it may refuse, in which case that form's result is not finite."""

_OF_TWO = {min, max}
_OF_ONE = {round, math.log}


def tensor_read_by(function: Any, args: tuple[Any, ...]) -> Tensor | None:
    """Return the tensor whose value a call is to take, if it is `x.item()`, `float(x)` or so."""
    if function is float or function is int or function is Tensor.item:
        tensor = args[0] if len(args) == 1 else None
    else:
        is_item = type(function) is BuiltinFunctionType and function.__name__ == "item"
        tensor = function.__self__ if is_item and not args else None
    return tensor if type(tensor) is Tensor else None


class Items:
    """The numbers that the step of a trial has from tensors.

    Attributes:
        tests: The position in the record of each test of them.
    """

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self.tests: list[int] = []

    def may_read(self, tensor: Tensor) -> bool:
        """Whether it has one number that changes. A boolean is left to the recorder, as a test."""
        with self._trial.unrecorded():
            is_number = tensor.numel() == 1 and not (tensor.is_complex() or tensor.is_quantized)
            is_number = is_number and tensor.dtype != torch.bool and tensor.layout == torch.strided
        return is_number and self._trial.varies(tensor)

    def read(self, function: Any, tensor: Tensor) -> Varying:
        """Return the result of such a call."""
        with self._trial.unrecorded():
            value, is_wide = tensor.item(), tensor.dtype == torch.int64
        number = _backed(value, tensor.detach().reshape(()).to(torch.float64, copy=True))
        if is_wide:
            self._assume_in_range(number)
        return self.apply(function, number) if function in (float, int) else number

    def truth_of(self, tensor: Tensor) -> Varying:
        """Return `bool(tensor)`, of which the kernel is to assume nothing."""
        with self._trial.unrecorded():
            value = bool(tensor)
        return _backed(value, tensor.reshape(()) != 0)

    def stand_in_for(self, value: Any, device: torch.device) -> Varying:
        """Return the stand-in for a variable's number, which the kernel is to carry."""
        if type(value) is int and abs(value) >= _EXACT:
            raise Unsupported("has an integer that is too large for a kernel")
        dtype = torch.bool if type(value) is bool else torch.float64
        self._trial.add_given(tensor := torch.tensor(value, dtype=dtype, device=device))
        return _backed(value, tensor)

    def apply(self, function: Any, *arguments: Any) -> Varying:
        """Return the result of a function for some numbers, of which one at least has a tensor."""
        values = [*map(value_of, arguments)]
        value, kinds = function(*values), {*map(type, values)}
        form = _TOTAL.get(function) or _PARTIAL.get(function)
        if function in _OF_TWO:  # whose type would depend on the values
            form = form if len(values) == 2 and kinds in ({int}, {float}) else None
        if function in _OF_ONE and len(values) > 1:
            form = None
        is_integer_power = function is operator.pow and float not in kinds
        if form is None or is_integer_power or not kinds | {type(value)} <= {bool, int, float}:
            refuse(f"gives a tensor's value to a function of Python's ({function.__name__})")
        device = next(x.tensor.device for x in arguments if has_tensor(x))
        tensor = form(*(self._as_float64(x, device) for x in arguments))
        if type(value) is int:  # which is never -0.0
            tensor = torch.where(tensor == 0, 0.0, tensor)
        result = _backed(value, tensor)
        is_scaling = function is operator.truediv and type(arguments[1]) is not Varying
        if (function in _PARTIAL and not is_scaling) or type(value) is int:
            self._assume_in_range(result)
        return result

    def _as_float64(self, number: Any, device: torch.device) -> Tensor:
        if type(value_of(number)) is int and not has_tensor(number) and not abs(number) < _EXACT:
            refuse("has an integer that is too large for a kernel")
        return self._trial.scalars.tensor(number, torch.float64, device)

    def _assume_in_range(self, number: Varying) -> None:
        limit = _EXACT if type(number.value) is int else math.inf
        if not self._holds(number.tensor.abs() < limit):
            refuse("reads a number from a tensor that is too large for a kernel, or not finite")

    def test(self, number: Varying) -> bool:
        """Return whether a number is true, which the kernel then assumes."""
        return self._holds(number.tensor if type(number.value) is bool else number.tensor != 0)

    def _holds(self, condition: Tensor) -> bool:
        self.tests.append(len(self._trial.recorder.events))
        return bool(condition)

    def check_draws(self) -> None:
        """Refuse a step that Python could not repeat with the random numbers of the kernel.

        Python's run of the step does not show these tests, so nothing that it replays may follow.
        """
        if self.tests and self._trial.has_drawn:
            later = (own.operator for own in self._trial.recorder.events[self.tests[0] :])
            if sum(own.is_random or own.is_test for own in later) != len(self.tests):
                raise Unsupported("draws random numbers after it has tested a tensor's value")


def _backed(value: Any, tensor: Tensor) -> Varying:
    number = Varying(value)
    number.tensor = tensor
    return number
