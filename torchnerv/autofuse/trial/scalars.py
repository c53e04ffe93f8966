"""Changing numbers as arguments of torch's functions, where each becomes an input of the kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv._compat.tensors import pytree
from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.context import refuse
from torchnerv.autofuse.trial.flow import Input
from torchnerv.autofuse.trial.numbers import NUMBERS, Varying, fixed, has_tensor, value_of
from torchnerv.compiler.frontend.lowering.bounds import SHARES_TIES
from torchnerv.compiler.frontend.trust import words
from torchnerv.utils.transfer import to_device

_ARITHMETIC = words(
    """add sub rsub mul div truediv true_divide divide multiply subtract floordiv floor_divide mod
    remainder fmod pow lt le gt ge eq ne and or xor radd rmul rdiv rtruediv rpow rmod rfloordiv iadd
    isub imul idiv itruediv ipow lerp where"""
)
"""In these, a number means the same as a scalar tensor of the dtype that it is promoted to."""

if not SHARES_TIES:
    _ARITHMETIC |= words("clamp clip clamp_min clamp_max")

_CUTS = {"select": ("input", "dim", "index"), "narrow": ("input", "dim", "start", "length")}
_FILLS = words("fill masked_fill")
_FILLED = words("full full_like new_full scalar_tensor")
FROM_DATA = words("tensor as_tensor new_tensor Tensor FloatTensor DoubleTensor LongTensor")
_DTYPES = torch.float32, torch.float64, torch.int64, torch.bool


def _as_tensor(column: Sequence[Any], dtype: torch.dtype) -> Tensor:
    if isinstance(column, range):
        return torch.arange(column.start, column.stop, column.step, device="cpu").to(dtype)
    return torch.from_numpy(np.array(column)).to(dtype)


def _limit(number: Varying, dtype: torch.dtype, ahead: Ahead) -> None:
    """End the steps before a number that torch may refuse as too large."""
    is_float = dtype.is_floating_point and isinstance(number.value, float | np.floating)
    most, column = (
        (torch.finfo(dtype) if is_float else torch.iinfo(torch.int64)).max,
        ahead.column(number),
    )
    if not (column and -most <= _plain(min(column)) and _plain(max(column)) <= most):
        too_large = (k for k, x in enumerate(column) if most < abs(_plain(x)) < math.inf)
        ahead.steps = next(too_large, ahead.steps)


def _plain(number: Any) -> Any:
    return value.item() if isinstance(value := value_of(number), np.generic) else value


class Scalars:
    """The changing numbers that the step of a trial gives to torch."""

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self._known: dict[Any, tuple[Varying, Tensor]] = {}

    def tensor(self, number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a scalar tensor that has a number's value at each step."""
        if has_tensor(number) and dtype in _DTYPES:
            if dtype == torch.int64 and type(number.value) is float:  # torch refuses NaN there
                number = self._trial.items.apply(int, number)
            return number.tensor.to(device, dtype)
        if type(number) is not Varying or dtype not in _DTYPES:
            return torch.full((), fixed(number), dtype=dtype, device=device)
        if (key := (id(number), dtype, device)) not in self._known:

            def stacked(ahead: Ahead, _: Any) -> Tensor:
                return to_device(_as_tensor(ahead.column(number), dtype), device)

            with self._trial.unrecorded():
                given = torch.full((), _plain(number), dtype=dtype, device=device)
            self._known[key] = number, given
            self._trial.add_given(given)
            self._trial.flow.inputs.append(Input(given, stacked))
            if not (number.stride or isinstance(number.value, bool | np.bool_)):
                self._trial.flow.limits.append(partial(_limit, number, dtype))
        return self._known[key][1]

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function of torch's that has changing numbers among its arguments."""
        name, indexing = getattr(function, "__name__", "").strip("_"), self._trial.indexing
        if name == "getitem":
            return indexing.get(*args)
        if name == "setitem":
            return indexing.set(*args)
        if name in _CUTS and kwargs.keys() == {*_CUTS[name][len(args) :]}:
            args, kwargs = (*args, *map(kwargs.get, _CUTS[name][len(args) :])), {}
        if name in _CUTS and not kwargs and type(args[2]) is Varying:
            tensor, axis, start, *width = args
            entry = slice(start, start + width[0]) if width else start
            if not width or (start >= 0 and start + width[0] <= tensor.shape[axis]):
                return indexing.get(tensor, (*[slice(None)] * (fixed(axis) % tensor.dim()), entry))
        if name in _ARITHMETIC | _FILLS and "alpha" not in kwargs and "out" not in kwargs:
            return self._arithmetic(name, function, args, kwargs)
        if name in _FILLED | FROM_DATA and not kwargs.keys() & {"requires_grad", "out"}:
            return self._made(name, function, args, kwargs)
        args, kwargs = pytree.tree_map(fixed, (args, kwargs))
        return function(*args, **kwargs)

    def _arithmetic(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        tensors = [x for x in given if isinstance(x, Tensor)]
        numbers = [x for x in given if isinstance(x, NUMBERS)]
        with self._trial.unrecorded():
            operands = [x for x in tensors if name != "where" or x.dtype != torch.bool]
            first = operands[0] if operands else _plain(numbers[0])
            dtypes = [torch.result_type(first, _plain(x)) for x in numbers]
            dtype = first.dtype if name in _FILLS else reduce(torch.promote_types, dtypes)
            device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)

        def converted(item: Any) -> Any:
            if not isinstance(item, NUMBERS):
                return item
            return self.tensor(item, dtype, device) if dtype in _DTYPES else fixed(item)

        return function(*map(converted, args), **{k: converted(x) for k, x in kwargs.items()})

    def _made(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Return a new tensor whose entries are numbers, as `torch.tensor([t, 1.0])` does."""
        args, kwargs = [*args], dict(kwargs)
        holder: Any = kwargs if (key := {"fill_value", "data"} & kwargs.keys()) else args
        position: Any = key.pop() if key else len(args) - 1
        numbers = pytree.tree_leaves(data := holder[position])
        is_size = name[0].isupper() and isinstance(data, NUMBERS)
        if is_size or not all(isinstance(x, NUMBERS) for x in numbers):
            refuse(f"makes a tensor whose size changes with its index, or of tensors ({name})")
        holder[position] = None
        args, kwargs = pytree.tree_map(fixed, (args, kwargs))
        (kwargs if isinstance(position, str) else args)[position] = pytree.tree_map(value_of, data)
        with self._trial.unrecorded():
            like = function(*args, **kwargs)
            shape, dtype, device = like.shape, like.dtype, like.device
        scalars = [self.tensor(x, dtype, device) for x in numbers]
        if len(scalars) == 1:
            return scalars[0].expand(shape).clone(memory_format=torch.contiguous_format)
        return torch.stack(scalars).view(shape)
