"""Tells which items a loop's iterator is about to give, if it is known to have no effects."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv.autofuse.auto.worth import FEWEST_STEPS
from torchnerv.autofuse.trial.numbers import affine

_TENSORS = Tensor, nn.Parameter
_SIZED = {range, list, tuple, type(iter(range(0))), type(reversed([]))}

ENDLESS = sys.maxsize // 4
"""The length of an iterator that has none."""

_TAKEN_ALONE = 6  # after so many frames in a row, the loop is likely to stay plain


class Frames:
    """Iterates over a tensor as `unbind` or `split` does, but makes no view that a kernel skips.

    Args:
        width: That of each piece, or None if the pieces are to lack the axis.
    """

    def __init__(self, tensor: Tensor, axis: int, width: int | None = None) -> None:
        self.tensor, self.axis, self.width = tensor.view_as(tensor), axis, width
        self.starts = range(0, tensor.shape[axis], width or 1)
        self._in_a_row, self._grad_enabled = 0, torch.is_grad_enabled()
        self._all: Any = None

    def __iter__(self) -> "Frames":
        return self

    def __next__(self) -> Tensor:
        if not (starts := self.starts):
            raise StopIteration
        self.starts = starts[1:]
        if self._all is None:
            self._in_a_row += 1
            if self._in_a_row > _TAKEN_ALONE:
                self._take_apart()
            elif self._grad_enabled == torch.is_grad_enabled():
                return self._frame(starts[0])
            else:
                with torch.set_grad_enabled(self._grad_enabled):
                    return self._frame(starts[0])
        return self._all[starts[0] // (self.width or 1)]

    def _frame(self, start: int) -> Tensor:
        return (
            self.tensor[self.index(start)] if self.width else self.tensor.select(self.axis, start)
        )

    def _take_apart(self) -> None:
        tensor, axis = self.tensor, self.axis
        with torch.set_grad_enabled(self._grad_enabled):
            self._all = tensor.split(self.width, axis) if self.width else tensor.unbind(axis)

    def rest(self) -> Iterator[Tensor]:
        """Return a quicker iterator over the frames that are left."""
        if self._all is None and len(self.starts) <= _TAKEN_ALONE:
            return self
        if self._all is None:
            self._take_apart()
        first, stride = (own // (self.width or 1) for own in (self.starts.start, self.starts.step))
        return iter(self._all[first::stride][: len(self.starts)])

    def index(self, start: Any) -> tuple[Any, ...]:
        entry = slice(start, start + self.width) if self.width else start
        return *[slice(None)] * self.axis, entry

    def skip(self, count: int) -> None:
        self.starts, self._in_a_row = self.starts[count:], 0


def _is_long(tensor: Any, axis: Any = 0, width: int = 1) -> bool:
    if type(tensor) not in _TENSORS or type(axis) is not int or tensor.is_nested:
        return False
    shape = tensor.shape
    is_long = -len(shape) <= axis < len(shape) and shape[axis] >= FEWEST_STEPS * width
    return is_long and tensor.layout == torch.strided and not torch.jit.is_tracing()


def frames(iterable: Any) -> Any:
    """Return something that gives the same items, for a loop or a `zip` in its header."""
    return Frames(iterable, 0) if _is_long(iterable) else iterable


def rest_of(iterator: Any) -> Any:
    """Return what gives an iterator's remaining items soonest, once no kernel is to skip any."""
    if type(iterator) is Frames:
        return iterator.rest()
    if type(iterator) is zip:
        reduced: Any = iterator.__reduce__()
        _, parts, *is_strict = reduced
        if Frames in map(type, parts):  # which only a loop's header has
            return zip(*map(rest_of, parts), strict=any(is_strict))
    return iterator


def quick_length(iterable: Any) -> int | None:
    """Return the number of items, if that takes no time to find."""
    if (kind := type(iterable)) in _SIZED:
        return length_hint(iterable[:ENDLESS] if kind is range else iterable)
    if kind is Tensor and not iterable.is_nested and (shape := iterable.shape):
        return shape[0] if type(shape[0]) is int else None
    return None


def _unbound(tensor: Tensor, dim: Any = 0) -> Frames | None:
    return Frames(tensor, dim % tensor.dim()) if _is_long(tensor, dim) else None


def _split(tensor: Tensor, split_size: Any, dim: Any = 0) -> Frames | None:
    if type(split_size) is int and split_size > 0 and _is_long(tensor, dim, split_size):
        return Frames(tensor, dim % tensor.dim(), split_size)
    return None


def _chunks(tensor: Tensor, chunks: Any, dim: Any = 0) -> Frames | None:
    if type(chunks) is int and chunks > 0 and _is_long(tensor, dim):
        return _split(tensor, -(-tensor.shape[dim] // chunks), dim)
    return None


CUTTING: dict[str, Any] = {"unbind": _unbound, "split": _split, "chunk": _chunks}


def cut(name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that has one of the `CUTTING` names in a loop's header."""
    owner = getattr(function, "__self__", None)
    is_method = type(owner) in _TENSORS and function == getattr(owner, name)
    if (is_method or function is getattr(torch, name)) and kwargs.keys() <= {"dim"}:
        given = (owner, *args) if is_method else args
        fits = len(given) + len(kwargs) in ((1, 2) if name == "unbind" else (2, 3))
        if fits and (found := CUTTING[name](*given, **kwargs)):
            return found
    return frames(function(*args, **kwargs))


def backwards(sequence: Any) -> Any:
    """Do what `reversed` does, in a loop's header."""
    if type(sequence) is not Frames:
        return frames(reversed(sequence))
    sequence.starts = sequence.starts[::-1]
    return sequence


def enumerated(iterable: Any, start: Any = 0) -> Any:
    """Do what `enumerate` does, in a loop's header, so that its count can be skipped apart."""
    if type(start) is not int or type(iterable) not in KNOWN:
        return enumerate(iterable, start)
    return zip(range(start, start + ENDLESS), frames(iterable), strict=False)


Counting = Callable[[int, int], Any]


class Upcoming(NamedTuple):
    """The items that an iterator has yet to give.

    Attributes:
        item: Returns the next of them for a trial, in the form that stands for all. It also takes
            what makes a changing integer of a start and a stride.
        skip: Lets the iterator pass so many.
        state: All that the items depend on, but for their number.
    """

    count_: int
    item: Callable[[Any, Counting], Any]
    skip: Callable[[int], Any]
    state: tuple[Any, ...]

    def group(self, trial: Any, period: int) -> Iterator[Any]:
        """Yield so many next items, each in the form that stands for those a period apart."""
        for k in range(period):
            yield self.item(trial, partial(_in_phase, k, period))


def _in_phase(phase: int, period: int, start: int, stride: int) -> Any:
    return affine(start + phase * stride, period * stride)


def _consume(iterator: Iterator[Any]) -> Callable[[int], Any]:
    return lambda count: deque(itertools.islice(iterator, count), maxlen=0)


def _of_sequence(iterator: Any, _: set[int]) -> Upcoming | None:
    function, (sequence,), *state = iterator.__reduce__()
    position, stride = (state and state[0]) or 0, -1 if function is reversed else 1
    if type(sequence) is range:
        rest = sequence[position:]
        return Upcoming(
            min(len(rest), ENDLESS),
            lambda trial, counted: counted(rest.start, rest.step),
            lambda count: iterator.__setstate__(position + count),
            (rest.start, rest.step),
        )
    if type(sequence) not in (list, tuple, np.ndarray) or not 0 <= position < len(sequence):
        return None
    if isinstance(sequence[position], nn.Module | str):
        return None

    def item(trial: Any, counted: Counting) -> Any:
        trial.watch.touch(sequence)
        return trial.entry(sequence, counted(position, stride))

    count = position + 1 if stride < 0 else len(sequence) - position
    return Upcoming(count, item, _consume(iterator), (sequence, position, stride))


def _of_frames(iterator: Frames, _: set[int]) -> Upcoming | None:
    starts = iterator.starts

    def item(trial: Any, counted: Counting) -> Tensor:
        index = iterator.index(counted(starts.start, starts.step))
        return trial.indexing.get(iterator.tensor, index)

    state = iterator.tensor, iterator.axis, iterator.width, starts.start, starts.step
    return Upcoming(len(starts), item, iterator.skip, state)


def _of_zip(iterator: Any, met: set[int]) -> Upcoming | None:
    parts: list[Any] = [upcoming(own, met) for own in iterator.__reduce__()[1]]
    if not parts or None in parts:
        return None
    return Upcoming(
        min(own.count_ for own in parts),
        lambda *given: tuple([own.item(*given) for own in parts]),
        lambda count: [own.skip(count) for own in parts],
        tuple([own.state for own in parts]),
    )


def _of_enumerate(iterator: Any, met: set[int]) -> Upcoming | None:
    inner, number = iterator.__reduce__()[1]
    if (part := upcoming(inner, met)) is None:
        return None
    item = lambda trial, counted: (counted(number, 1), part.item(trial, counted))  # noqa: E731
    return Upcoming(part.count_, item, _consume(iterator), (number, part.state))


def _of_count(iterator: Any, _: set[int]) -> Upcoming | None:
    numbers = repr(iterator).removeprefix("count(").removesuffix(")").split(", ")
    if not all(own.removeprefix("-").isdecimal() for own in numbers):
        return None
    start, stride, *_rest = *map(int, numbers), 1
    return Upcoming(
        ENDLESS, lambda _, counted: counted(start, stride), _consume(iterator), (start, stride)
    )


_OVER_SEQUENCES: Any = (
    iter(range(0)),
    iter([]),
    iter(()),
    reversed([]),
    reversed(()),
    iter(np.ones(1)),
)
_READERS: dict[type, Callable[[Any, set[int]], Upcoming | None]] = {
    **dict.fromkeys(map(type, _OVER_SEQUENCES), _of_sequence),
    Frames: _of_frames,
    zip: _of_zip,
    enumerate: _of_enumerate,
    itertools.count: _of_count,
}
KNOWN = {range, list, tuple, np.ndarray, Tensor, nn.Parameter, *_READERS}
"""The types on which `iter` has no effect, and whose iterators `upcoming` may see through."""


def upcoming(iterator: Any, met: set[int] | None = None) -> Upcoming | None:
    """Return what an iterator has yet to give, or None if that cannot be known.

    Args:
        met: The ids of the iterators beside it in a `zip`, which it must not be one of.
    """
    met = set() if met is None else met
    if id(iterator) in met or (reader := _READERS.get(type(iterator))) is None:
        return None
    met.add(id(iterator))
    return reader(iterator, met)
