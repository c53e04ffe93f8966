"""Python's numbers that change from step to step, such as a loop's index.

A trial gives the step a `Varying` for each. Arithmetic on it is noted, so that it can be done ahead
for all steps. Where Python needs a real value, as in `if t < warmup`, it gets this step's, and the
kernel then runs only for as long as that answer stays the same. Such a condition is a *guard*.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from torchnerv.autofuse.trial.context import active, refuse
from torchnerv.compiler.frontend.effects.snapshot import CACHED_FUNCTION

NUMBERS = bool, int, float, np.bool_, np.integer, np.floating

_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
_DIVISIONS = operator.mod, operator.floordiv
_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and or xor"


class Varying:
    """Stands for a number that may have another value at each step.

    Attributes:
        value: The one at the step that is being tried.
        stride: What it grows by in a step, if it is an integer of which that is known.
        function, arguments: How it comes from other numbers, if it does.
        tensor: The scalar that has it, if it comes from a tensor's value and is not known ahead.
    """

    __slots__ = ("arguments", "function", "stride", "tensor", "value")

    def __init__(
        self, value: Any, stride: int | None = None, function: Any = None, arguments: Any = ()
    ) -> None:
        self.value, self.stride, self.function, self.arguments = value, stride, function, arguments
        self.tensor: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance`

    def __getattr__(self, name: str) -> Any:
        if name == "item" and isinstance(self.value, np.generic):
            return lambda: active().numbers.apply(np.generic.item, self)
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(fixed(self), name)

    def __bool__(self) -> bool:
        return active().numbers.test(self)

    def __hash__(self) -> int:
        if CACHED_FUNCTION in map(type, active().watch.seen.values()):  # which may keep its key
            refuse("may give a changing number to a cached function")
        return hash(fixed(self))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(isinstance(x, NUMBERS) for x in inputs):
            return active().numbers.apply(ufunc, *inputs)
        return getattr(ufunc, method)(*map(fixed, inputs), **options)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return active().scalars.call(function, args, kwargs or {})


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    def method(own: Varying, other: Any) -> Any:
        pair = (other, own) if is_reflected else (own, other)
        if type(other) is Varying or isinstance(other, NUMBERS):
            return active().numbers.apply(function, *pair)
        if isinstance(other, Tensor):
            return active().scalars.call(function, pair, {})
        if other is None or isinstance(other, str):  # which no number equals
            return function(*map(value_of, pair))
        return function(*map(fixed, pair))

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: active().numbers.apply(function, *arguments)


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda own, *rest, **options: function(fixed(own), *rest, **options)


def _define_methods() -> None:
    methods = {own.__name__: _binary(own, False) for own in _COMPARISONS}
    for name in _BINARY.split():
        function = getattr(operator, f"__{name}__")
        methods |= {name: _binary(function, False), f"r{name}": _binary(function, True)}
    unary: Any = operator.neg, operator.pos, operator.invert, abs, round, math.floor, math.ceil
    methods |= {own.__name__: _unary(own) for own in (*unary, math.trunc)}
    conversions: Any = operator.index, int, float, complex, str, repr, format, np.array
    for name, method in (methods | {own.__name__: _conversion(own) for own in conversions}).items():
        setattr(Varying, f"__{name}__", method)


_define_methods()


def value_of(item: Any) -> Any:
    """Return the value that a number has at the step that is being tried."""
    return item.value if type(item) is Varying else item


def has_tensor(item: Any) -> bool:
    """Whether it is a number that comes from a tensor's value."""
    return type(item) is Varying and item.tensor is not None


def stride_of(item: Any) -> int | None:
    """Return what an integer grows by in a step, if that is known."""
    return item.stride if type(item) is Varying else 0 if type(item) is int else None


def affine(value: int, stride: int) -> Any:
    """Return the integer that has a value now, and grows by the stride in each step."""
    return Varying(value, stride) if stride else value


def fixed(item: Any) -> Any:
    """Return a number's present value, to which all steps of the kernel are then held."""
    if type(item) is not Varying:
        return item
    if item.tensor is not None:
        if type(item.value) is bool:
            return bool(item)
        refuse("uses a tensor's value where Python needs a plain number, such as a key or a text")
    if item.stride:
        refuse("uses its index where Python needs a plain number, such as a size, a key or a text")
    active().numbers.guards.append((item, None))
    return item.value


def _stride(function: Any, arguments: tuple[Any, ...]) -> int | None:
    """Return the stride of a function's result, if its arguments have strides that tell it."""
    strides: list[Any] = [*map(stride_of, arguments)]
    if None in strides:
        return None
    if function in (operator.add, operator.sub, operator.neg, operator.pos, operator.index, int):
        return function(*strides)
    if function is operator.mul and 0 in strides:
        return strides[0] * value_of(arguments[1]) + strides[1] * value_of(arguments[0])
    if function is operator.floordiv and not strides[1] and not strides[0] % arguments[1]:
        return strides[0] // arguments[1]
    if function is operator.mod and not strides[1] and not strides[0] % arguments[1]:
        return 0
    return None


def _unwrapped(item: Any) -> Any:
    """Return the integer with a stride of which NumPy's is made, as in a loop over `np.arange`."""
    is_wrapped = type(item) is Varying and item.function is np.int64
    return item.arguments[0] if is_wrapped and stride_of(item.arguments[0]) else item


def compares_affine(number: Varying) -> bool:
    """Whether it is a comparison of integers with strides, whose answer changes twice at most."""
    return number.function in _COMPARISONS and None not in map(stride_of, number.arguments)


def _first_change(comparison: Varying) -> float:
    a, b = comparison.arguments
    gap, stride = value_of(a) - value_of(b), stride_of(a) - stride_of(b)  # type: ignore[operator]
    crossing = -gap // stride if stride else 0
    for step in (max(crossing, 1), max(crossing + 1, 1)):
        if comparison.function(gap + step * stride, 0) != comparison.value:
            return step
    return math.inf


class Numbers:
    """The changing numbers of one trial, and what the step has assumed of them.

    Args:
        steps: The most that a kernel may run, from the step that is tried on.

    Attributes:
        steps: That number, less what the guards on integers with strides have ruled out.
        path_steps: What those guards would allow if the loop and its sequences had no end.
        period: After how many steps each `t % k` has its value again, and each `t // k` its pace.
        computed: The results of arithmetic that have no stride, in their order.
        counters: Each number that the step finds in a variable, with the one that it leaves there.
        draws: Each number from a generator of Python's or NumPy's, with that generator.
        guards: Each other number that must keep its truth, or with None its value.
    """

    def __init__(self, steps: int) -> None:
        self.steps, self.path_steps, self.period = steps, sys.maxsize, 1
        self.computed: list[Varying] = []
        self.counters: list[tuple[Varying, Any]] = []
        self.draws: list[tuple[Varying, Any]] = []
        self.guards: list[tuple[Varying, bool | None]] = []

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result of a function without effects, for some numbers that may change."""
        if any(map(has_tensor, arguments)):
            return active().items.apply(function, *arguments)
        value = function(*map(value_of, arguments))
        if (stride := _stride(function, arguments)) is not None:
            return affine(value, stride)
        if _stride(function, inner := (*map(_unwrapped, arguments),)) is not None:
            number = self.apply(function, *inner)
            return number if type(value) is int else self.apply(type(value), number)
        if function in _DIVISIONS and (stride := stride_of(arguments[0])):
            divisor = arguments[1] if type(arguments[1]) is int else 1
            self.period = math.lcm(self.period, divisor // math.gcd(divisor, stride))
        if not isinstance(value, NUMBERS):
            return function(*map(fixed, arguments))
        result = Varying(value, None, function, arguments)
        if not compares_affine(result):  # which cannot raise, and is seldom needed for each step
            self.computed.append(result)
        return result

    def hold(self, steps: float) -> None:
        """Let a kernel run no more than so many steps."""
        self.path_steps = int(min(self.path_steps, steps))
        self.steps = min(self.steps, self.path_steps)

    def test(self, number: Varying) -> bool:
        """Return whether a number is true, and hold the kernel's steps to that answer."""
        if number.tensor is not None:
            return active().items.test(number)
        if number.stride:
            number = self.apply(operator.ne, number, 0)
        if compares_affine(number):
            self.hold(_first_change(number))
        else:
            self.guards.append((number, bool(number.value)))
        return bool(number.value)

    def position(self, index: Any, size: Any) -> Any:
        """Return an index that counts from the start, for the steps at which it is in range."""
        if type(value_of(index)) is not int:
            index = self.apply(operator.index, index) if type(index) is Varying else int(index)
        stride = stride_of(index)
        if stride and type(size) is int and 0 <= index.value < size:
            self.hold(((size - 1 if stride > 0 else 0) - index.value) // stride + 1)
            return index
        if not (-size <= index and index < size):
            raise IndexError("index out of range")
        if stride is None:
            return index % size
        return index + size if index < 0 else index

    def window(self, part: slice, size: Any) -> tuple[Any, int]:
        """Return the start of a slice, and its width, for the steps at which that is the same."""
        if fixed(part.step) not in (None, 1):
            refuse("takes a slice that moves with its index, and has a step")
        ends = []
        for end, default in ((part.start, 0), (part.stop, size)):
            if not isinstance(end := default if end is None else end, int | np.integer):
                refuse("takes a slice that moves with its index, and has a tensor for an end")
            end = self.apply(operator.index, end) if type(end) is Varying else int(end)
            ends.append(max(end + size, 0) if end < 0 else min(end, size))
        if stride_of(width := ends[1] - ends[0]):
            refuse("takes a slice whose length changes from step to step")
        return ends[0], max(fixed(width), 0)
