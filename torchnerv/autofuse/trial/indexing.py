"""Turns a subscript whose index moves, as `x[:, t, 0]` does, into work on a tensor's frame."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import base_of
from torchnerv.autofuse.trial.context import Learnt, refuse, stop
from torchnerv.autofuse.trial.frames import Frames
from torchnerv.autofuse.trial.numbers import Varying, fixed, stride_of
from torchnerv.autofuse.trial.slots import LONGEST_LAG, key_of
from torchnerv.autofuse.trial.subscripts import (
    is_all,
    is_basic,
    is_integer,
    is_known_ahead,
    moves,
    with_axes,
)
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.compiler.frontend.recording.trace import check_tensor

_ALL = slice(None)


class Bound(NamedTuple):
    """Frames along an axis, which end at `stop` in the tried step, and move by a `stride`."""

    axis: int
    stop: int
    stride: int

    def steps_within(self, tensor: Tensor) -> int:
        """Return for how many steps those do not pass a tensor's end."""
        if (room := tensor.shape[self.axis] - self.stop) < 0:
            return 0
        return room // self.stride + 1 if self.stride > 0 else sys.maxsize


class Indexing:
    """All tensors that the step of a trial indexes by changing numbers.

    Attributes:
        tensors: Their frames, by the numbers that the trial's hints have for them.
        bounds: Each tensor of which no more counts than that some frames lie within it, with those.
        measured: The ids of the tensors whose sizes have counted in any other way.
    """

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self._numbers: dict[Any, int] = {}
        self.tensors: dict[int, Frames] = {}
        self.bounds: list[tuple[Tensor, Bound]] = []
        self.measured: set[int] = set()

    def _number(self, tensor: Tensor, axis: int, width: int | None) -> int:
        """Return the number of a way to take frames, counted in the order in which they occur."""
        with self._trial.unrecorded():
            check_tensor(tensor)
            base, memory = base_of(tensor), storage_of(tensor)
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            # A detached tensor, or a view from `no_grad`, has the memory without the gradient.
            whole = id(tensor if base is None else base), tensor.grad_fn is None
            history = whole if self._trial.grad_enabled else None
        key = memory, geometry, history, axis, width
        return self._numbers.setdefault(key, len(self._numbers))

    def _frames(self, tensor: Tensor, axis: int, width: int | None, writes: bool) -> Frames:
        trial, number = self._trial, self._number(tensor, axis, width)
        if (frames := self.tensors.get(number)) is None:
            is_writable = writes or number in trial.hints.written
            frames = self.tensors[number] = Frames(trial, tensor, axis, width, is_writable)
        if frames.tensor is not tensor:  # the two must stay alike
            self.measured |= {id(tensor), id(frames.tensor)}
        if writes and not frames.is_writable:
            trial.hints.written.add(number)
            stop(Learnt())
        return frames

    def has_frame(self, tensor: Tensor) -> bool:
        return any(x.value is tensor for own in self.tensors.values() for x in own.slots.values())

    def check_windows(self) -> None:
        """Learn that slices must be put together from single frames, if those are written."""
        single = (x for x in self.tensors.values() if x.is_writable and not x.width)
        written = {(storage_of(x.tensor), x.axis) for x in single}
        for number, x in self.tensors.items():
            if x.width and not x.is_writable and (storage_of(x.tensor), x.axis) in written:
                self._trial.hints.stacked.add(number)
                self._trial.hints.written.clear()
                raise Learnt

    def _size_for(self, tensor: Tensor, axis: int, entry: Any) -> int:
        """Return the size by which to resolve a moving entry, which is endless given a bound."""
        is_slice, numbers = type(entry) is slice, self._trial.numbers
        start, last = (entry.start, entry.stop) if is_slice else (entry, entry)
        with self._trial.unrecorded():
            if (stride := stride_of(start)) and stride == stride_of(last):
                bound = Bound(axis, last.value + (not is_slice), stride)
                if 0 <= start.value < bound.stop and (steps := bound.steps_within(tensor)):
                    self.bounds.append((tensor, bound))
                    numbers.steps = min(numbers.steps, steps)
                    return sys.maxsize
            self.measured.add(id(tensor))
            return tensor.shape[axis]

    def _locate(self, tensor: Tensor, entries: list[Any]) -> tuple[Any, Any, Any]:
        """Return the axis of an index's first moving entry, its start and its width, if any.

        The entry is taken out of the index, or replaced by what takes the same from its frame.
        """
        with self._trial.unrecorded():
            shape = tensor.shape
            position, entry, axis = next(
                x for x in with_axes(entries, len(shape)) if is_known_ahead(x[1])
            )
        if type(entry) is not slice:
            del entries[position]
            if type(entry) is list and len(entry) == 1 and all(map(is_basic, entries)):
                entries.insert(position, None)  # it is written to as `t : t + 1` is
                entry = entry[0]
            if not is_integer(entry):
                refuse("indexes a tensor by a changing number that is no integer")
            return (
                axis,
                self._trial.numbers.position(entry, self._size_for(tensor, axis, entry)),
                None,
            )
        start, width = self._trial.numbers.window(entry, self._size_for(tensor, axis, entry))
        if not width:
            refuse("takes an empty slice")
        entries[position] = None if width == 1 else _ALL
        return axis, start, None if width == 1 else width

    def _as_tensors(self, tensor: Tensor, entries: list[Any]) -> tuple[Any, ...]:
        """Return an index without changing numbers, for a tensor that has no frames."""
        return tuple(self._as_tensor(entry, tensor) for entry in entries)

    def _as_tensor(self, entry: Any, indexed: Tensor) -> Any:
        if type(entry) is slice:
            return slice(fixed(entry.start), fixed(entry.stop), fixed(entry.step))
        if type(entry) is list and moves(entry):
            if not all(map(is_integer, entry)):
                refuse("indexes a tensor by a list of other things than integers")
            scalars = (self._trial.scalars.tensor(x, torch.int64, indexed.device) for x in entry)
            return torch.stack([*scalars])
        if type(entry) is Varying and type(entry.value) is not bool:
            return self._trial.scalars.tensor(entry, torch.int64, indexed.device)
        return fixed(entry)

    def get(self, tensor: Tensor, index: Any) -> Tensor:
        """Return `tensor[index]`, for an index that moves."""
        entries = [*index] if type(index) is tuple else [index]
        if self._trial.varies(tensor) or not any(map(is_known_ahead, entries)):
            return tensor[self._as_tensors(tensor, entries)]
        if any(type(x) is list and moves(x) for x in entries):
            return self._picked(tensor, entries)
        axis, start, width = self._locate(tensor, entries)
        if width and self._number(tensor, axis, width) in self._trial.hints.stacked:
            if width > LONGEST_LAG:
                refuse(f"reads over {LONGEST_LAG} frames at once of a tensor that it writes to")
            frames = self._frames(tensor, axis, None, False)
            parts = [frames.frame(start + k) for k in range(width)]
            self._trial.add_snapshot(frame := torch.stack(parts, axis), parts)
        else:
            frames = self._frames(tensor, axis, width, False)
            is_first = key_of(start) not in frames.slots  # as each use gets a view of its own
            frame, is_as_given = frames.frame(start), is_first and not frames.is_writable
            is_as_given &= torch.is_grad_enabled() == self._trial.grad_enabled
            if is_as_given and all(map(is_all, entries)):
                return frame
        return frame[self._as_tensors(frame, entries) or ...]

    def _picked(self, tensor: Tensor, entries: list[Any]) -> Tensor:
        """Return `tensor[entries]` where one entry is a list such as `[t - 1, t]`, which copies."""
        with self._trial.unrecorded():
            located = with_axes(entries, tensor.dim())
            position, entry, axis = next(x for x in located if type(x[1]) is list and moves(x[1]))
        if not all(map(is_integer, entry)):
            refuse("indexes a tensor by a list of other things than integers")
        picked = torch.stack([self.get(tensor, (*[_ALL] * axis, x)) for x in entry], axis)
        is_alone = sum(not is_basic(x) for x in entries) == 1
        entries[position] = _ALL if is_alone else [*range(len(entry))]
        return picked[self._as_tensors(picked, entries)].contiguous()

    def set(self, tensor: Tensor, index: Any, value: Any) -> None:
        """Do `tensor[index] = value`, where the index or the value changes with the step."""
        trial, entries = self._trial, [*index] if type(index) is tuple else [index]
        if type(value) is Varying:
            value = trial.scalars.tensor(value, tensor.dtype, tensor.device)
        if any(map(is_known_ahead, entries)) and not trial.varies(tensor, or_is_made=True):
            axis, start, width = self._locate(tensor, entries)
            tensor = self._frames(tensor, axis, width, True).frame(start, entries)
        tensor[self._as_tensors(tensor, entries) or ...] = value
