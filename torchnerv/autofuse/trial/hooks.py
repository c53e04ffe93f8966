"""What a step's rewritten code calls, wherever Python itself would mistake a stand-in.

Outside a trial, as in a closure that a backward pass calls, each does what the original code does.
"""

import copy
import inspect
import operator
import warnings
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv._compat.tensors import pytree
from torchnerv.autofuse.callees import converted
from torchnerv.autofuse.trial.ahead import draw, is_draw
from torchnerv.autofuse.trial.arrays import Array, may_become_array
from torchnerv.autofuse.trial.context import ACTIVE, NoTimeLoop, refuse, stop
from torchnerv.autofuse.trial.growth import GrowingTensor, lengthening
from torchnerv.autofuse.trial.items import tensor_read_by
from torchnerv.autofuse.trial.lists import ListStandIn
from torchnerv.autofuse.trial.numbers import (
    NUMBERS,
    Varying,
    fixed,
    has_tensor,
    stride_of,
    value_of,
)
from torchnerv.autofuse.trial.scalars import FROM_DATA
from torchnerv.autofuse.trial.state import Unread
from torchnerv.autofuse.trial.subscripts import moves
from torchnerv.compiler.frontend.effects.snapshot import CACHED_FUNCTION
from torchnerv.compiler.frontend.recording.recorder import MAX_OPERATIONS
from torchnerv.compiler.frontend.trust import is_trusted

_STAND_INS = {Varying, ListStandIn, GrowingTensor, Array, Unread}
_ARITHMETIC = abs, round, pow, int, float, bool, np.float32, np.float64, np.int64, np.clip
_ASKING_FOR_A_TYPE = isinstance, type, torch.is_tensor, callable
_LAYERS = nn.ModuleList, nn.Sequential, nn.ModuleDict, nn.ParameterList
_SEQUENCES = list, tuple, np.ndarray
_INDEXED = {Tensor, nn.Parameter, range, dict, *_SEQUENCES, *_LAYERS}


def _real(item: Any) -> Any:
    """Return something of the type that a stand-in stands for."""
    if type(item) is Unread:
        item.refuse_reading()
    if type(item) is Array:
        return np.empty(0)
    if type(item) is ListStandIn:
        return item.entries.items
    return item.growth.tensor if type(item) is GrowingTensor else value_of(item)


def _has_numbers(item: Any) -> bool:
    return type(item) is Varying or (type(item) in (list, tuple) and any(map(_has_numbers, item)))


def _is_arithmetic(function: Any, args: tuple[Any, ...]) -> bool:
    if not all(isinstance(x, NUMBERS) for x in args):
        return False
    if function is min or function is max:  # with strides, their comparisons make guards
        return None in map(stride_of, args)
    is_math = type(function) is BuiltinFunctionType and function.__module__ == "math"
    return is_math or any(function is own for own in _ARITHMETIC)


def _with_stand_ins(trial: Any, function: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """Return a call of a compiled function that can take the stand-ins among its arguments."""
    first: Any = args[0] if args else None
    if function is len and type(first) in (ListStandIn, GrowingTensor):
        return lambda: first.shape[0] if type(first) is GrowingTensor else first.current().length
    if any(function is own for own in _ASKING_FOR_A_TYPE):
        return partial(converted(function, trial.rewritten), *map(_real, args))
    if function is hasattr:
        return partial(hasattr, _real(first), *args[1:])
    if function is range and len(args) > 1 and stride_of(args[1] - first) == 0:
        return lambda: tuple(first + k for k in range(0, args[1] - first, *args[2:]))
    is_unwatched = type(function) is FunctionType and is_trusted(function.__module__)
    if is_unwatched and ListStandIn in map(type, (*args, *kwargs.values())):
        refuse("uses the whole of a list that it adds to")
    if isinstance(function, type) and function.__module__ == "torch.autograd.grad_mode":
        return partial(function, *map(bool, args), **{k: bool(x) for k, x in kwargs.items()})
    if not kwargs and _is_arithmetic(function, args):
        return partial(trial.numbers.apply, function, *args)
    if type(function) is BuiltinFunctionType and isinstance(function.__self__, Tensor):
        method = getattr(Tensor, function.__name__)
        return partial(trial.scalars.call, method, (function.__self__, *args), kwargs)
    is_torchs = type(function) in (
        BuiltinFunctionType,
        MethodDescriptorType,
        type(Tensor),
        type(torch.FloatTensor),
    )
    is_torchs = is_torchs and getattr(function, "__module__", None) == "torch"
    if is_torchs and any(map(_has_numbers, (*args, *kwargs.values()))):
        return partial(trial.scalars.call, function, args, kwargs)
    return None


def bound(function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Return a call, for the step's own frame to make, where the watch and the recorder see it."""
    if (trial := ACTIVE.trial) is None:
        return partial(function, *args, **kwargs)
    if len(trial.recorder.events) > MAX_OPERATIONS:
        refuse(f"has over {MAX_OPERATIONS:,} operations in a step")
    if function is warnings.warn:
        refuse("gives a warning, which must happen at every step")
    if type(function) is BuiltinFunctionType and function.__name__ == "acquire":
        refuse("takes a lock, which a trial that is cut short would keep")
    if function is id and _is_stand_in(trial, args[0]):
        refuse("asks for the identity of something that is another at each step")
    if (tensor := tensor_read_by(function, args)) is not None and trial.items.may_read(tensor):
        return partial(trial.items.read, function, tensor)
    if not (args or kwargs) and may_become_array(trial, function):
        return lambda: Array(function.__self__.detach())
    if function is map and len(args) == 2 and args[0] is type:
        return partial(map, type, map(_real, args[1]))
    if is_draw(function):
        return partial(draw, trial.numbers, function, *args, **kwargs)
    if trial.state.growths and (call := lengthening(function, args, kwargs)):
        return call
    if type(function.__func__ if type(function) is MethodType else function) is CACHED_FUNCTION:
        args, kwargs = pytree.tree_map(fixed, (args, kwargs))  # which the cache keeps for good
        trial.watch.uncached.add(id(getattr(function.__wrapped__, "__code__", None)))
    given = (*args, *kwargs.values()) if kwargs else args
    has_stand_ins = not _STAND_INS.isdisjoint(map(type, given))
    if not has_stand_ins and list in map(type, given) and _is_factory(function):
        has_stand_ins = any(map(_has_numbers, given))
    if has_stand_ins and (call := _with_stand_ins(trial, function, args, kwargs)):
        return call
    return partial(converted(function, trial.rewritten), *args, **kwargs)


def _is_factory(function: Any) -> bool:
    is_native = type(function) in (BuiltinFunctionType, type(Tensor), type(torch.FloatTensor))
    return is_native and function.__name__ in FROM_DATA


class _Indexed:
    """Takes the subscript of a tensor or a container, whose index may have changing numbers."""

    __slots__ = ("_subject",)

    def __init__(self, subject: Any) -> None:
        self._subject = subject

    def __getitem__(self, index: Any) -> Any:
        subject, trial = self._subject, ACTIVE.trial
        if not (any(map(moves, index)) if type(index) is tuple else moves(index)):
            return subject[index]
        if isinstance(subject, Tensor):
            return trial.indexing.get(subject, index)
        if type(subject) in _LAYERS:
            stop(NoTimeLoop("goes over layers"))
        if type(subject) in (range, dict) and type(index) is Varying:
            values = subject.values() if type(subject) is dict else ()
            if all(type(x) in (int, float) for x in values):
                return trial.numbers.apply(operator.getitem, copy.copy(subject), index)
        return (
            trial.entry(subject, index)
            if type(subject) in _SEQUENCES and type(index) is not tuple
            else subject[index]
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        subject, trial = self._subject, ACTIVE.trial
        is_moving = any(map(moves, index)) if type(index) is tuple else moves(index)
        if isinstance(subject, Tensor) and (is_moving or type(value) is Varying):
            trial.indexing.set(subject, index, value)
        elif is_moving and type(subject) is list:
            trial.learn_filled(subject)
        elif is_moving and type(subject) is np.ndarray:
            trial.learn_logged(subject)
        else:
            subject[index] = value


def indexed(subject: Any) -> Any:
    """Return what is to be subscripted in the place of `subject`."""
    return _Indexed(subject) if type(subject) in _INDEXED and ACTIVE.trial else subject


def _is_stand_in(trial: Any, item: Any) -> bool:
    return type(item) in _STAND_INS or id(item) in trial.givens or id(item) in trial.copies


def identical(a: Any, b: Any) -> bool:
    """Return `a is b`, unless the answer is that of the trial alone."""
    if (trial := ACTIVE.trial) is None or a is b:
        return a is b
    if Varying in (type(a), type(b)):
        is_alike = type(value_of(a)) is type(value_of(b))
        return is_alike and fixed(a) is fixed(b)
    if (_is_stand_in(trial, a) or _is_stand_in(trial, b)) and type(_real(a)) is type(_real(b)):
        refuse("asks for the identity of something that is another at each step")
    return False


def compared(item: Any) -> Any:
    """Return an operand of `==` or `in`, unless it is a copy that equals only itself."""
    is_copy = ACTIVE.trial and id(item) in ACTIVE.trial.copies
    if is_copy and type(item).__eq__ is object.__eq__:
        refuse("asks for the identity of something that is another at each step")
    return item


def contains(item: Any, container: Any) -> Any:
    """Return `item in container`."""
    is_collection = type(container) in (set, frozenset, list, tuple)
    if has_tensor(item) and is_collection and all(type(x) is int for x in container):
        return item in tuple(container)  # by a test for each
    if type(item) is Varying and type(container) is range:
        return ACTIVE.trial.numbers.apply(operator.contains, container, item)
    is_plain = type(item) is Varying and type(container) in (set, frozenset, dict, list, tuple)
    if is_plain and all(type(x) in (int, float) for x in container):
        return ACTIVE.trial.numbers.apply(operator.contains, frozenset(container), item)
    return item in container


def negated(item: Any) -> Any:
    """Return `not item`, which for a number that changes at random makes no guard yet."""
    if type(item) is Varying and ACTIVE.trial.branches.may_merge(item, None):
        return ACTIVE.trial.numbers.apply(operator.not_, item)
    return not item


def matched(subject: Any) -> Any:
    """Return the subject of a `match` statement, which asks for types unseen."""
    if type(subject) in _STAND_INS - {Varying}:
        refuse("matches a list or a tensor that it changes")
    return fixed(subject)


def may_merge(condition: Any, where: Any) -> bool:
    """Whether both sides of an `if` statement are to run."""
    if type(condition) not in (Varying, Tensor) or ACTIVE.trial is None:
        return False
    return ACTIVE.trial.branches.may_merge(condition, where)


def chosen(
    condition: Any, where: Any, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """Return `then() if condition else otherwise()`."""
    if may_merge(condition, where):
        return ACTIVE.trial.branches.merged(condition, where, then, otherwise)
    return then() if condition else otherwise()


def joined(is_and: bool, first: Any, where: Any, second: Callable[[], Any]) -> Any:
    """Return `first and second()`, or else `first or second()`."""
    if ACTIVE.trial and type(first) is not Varying and isinstance(first, Tensor):
        refuse("joins a draw and a test of a tensor")  # which a later `if` would make again
    sides = second, lambda: first
    return chosen(first, where, *(sides if is_and else sides[::-1]))


def leaving(*names: str) -> None:
    """Note what some of the step's variables have as it ends."""
    variables = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
    ACTIVE.trial.variables += [variables.get(name) for name in names]


def looping(file: str, line: int, iterable: Any) -> Any:
    """Return what a loop within the step iterates over, and note that loop for the report."""
    if trial := ACTIVE.trial:
        trial.inner_loops.add((file, line))
    return iterable
