"""Tensors that a step indexes by a changing number, as in `x[:, t]` and `out[t] = h`.

The part that one step takes is a *frame*. It is an input of the kernel and never a gather, whose
gradient would be as large as the whole tensor at each step.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnerv._compat.tensors import base_of
from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.context import Learnt, refuse, stop
from torchnerv.autofuse.trial.flow import Effect, Flow, Input, Results
from torchnerv.autofuse.trial.numbers import Varying, fixed, has_tensor, stride_of, value_of
from torchnerv.autofuse.trial.slots import LONGEST_LAG, Slot, Slots, key_of
from torchnerv.compiler.frontend.effects.snapshot import ABSENT
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.compiler.frontend.recording.trace import check_tensor
from torchnerv.utils.transfer import to_device

_ALL = slice(None)


def moves(entry: Any) -> bool:
    """Whether one entry of an index depends on a changing number."""
    if type(entry) is slice:
        return Varying in (type(entry.start), type(entry.stop), type(entry.step))
    return type(entry) is Varying or (type(entry) is list and Varying in map(type, entry))


def _is_known_ahead(entry: Any) -> bool:
    """Whether one entry of an index moves in a way that gives the kernel frames."""
    return moves(entry) and not any(map(has_tensor, entry if type(entry) is list else [entry]))


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    if isinstance(entry, Tensor):
        return entry.dim() if entry.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(entry, np.ndarray | list) and not moves(entry):
        return np.ndim(entry) if np.asarray(entry).dtype == bool else 1
    return 1


def with_axes(entries: Sequence[Any], rank: int) -> Iterator[tuple[int, Any, int]]:
    """Yield the position of each entry of an index, the entry, and the first axis that it takes."""
    axis = 0
    for position, entry in enumerate(entries):
        yield position, entry, axis
        axis += rank - sum(map(_axes_taken, entries)) if entry is ... else _axes_taken(entry)


def _is_all(entry: Any) -> bool:
    return entry is ... or (
        type(entry) is slice and entry.start is entry.stop is entry.step is None
    )


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def _is_basic(entry: Any) -> bool:
    """Whether one entry of an index gives a view."""
    return type(value_of(entry)) in (int, slice, type(...), type(None))


def frames_at(tensor: Tensor, axis: int, width: int | None, starts: Sequence[int]) -> Tensor:
    """Return frames with time first. For a range they are a view, in the order of the tensor."""
    if isinstance(starts, range) and starts.step < 0:
        starts = starts[::-1]
    if not isinstance(starts, range):
        every = frames_at(tensor, axis, width, range(tensor.shape[axis] - (width or 1) + 1))
        return every.index_select(0, to_device(torch.tensor(starts), tensor.device))
    if width is None:
        return (tensor.movedim(axis, 0) if axis else tensor)[starts[0] : starts.stop : starts.step]
    part = tensor.narrow(axis, starts[0], starts[-1] - starts[0] + width)
    return part.unfold(axis, width, starts.step).movedim(-1, axis + 1).movedim(axis, 0)


def _frame_at(tensor: Tensor, axis: int, width: int | None, start: int) -> Tensor:
    return tensor.select(axis, start) if width is None else tensor.narrow(axis, start, width)


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements may have one address, as in the result of `expand`."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def is_backward(index: Any) -> bool:
    """Whether an index falls at an even pace."""
    return (stride_of(index) or 0) < 0


def packed_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return small strides with the same order as these, and with gaps in the same places."""
    packed, extent, real_extent = [0] * len(shape), 1, 1
    for stride, axis in sorted((own, axis) for axis, own in enumerate(strides) if shape[axis] > 1):
        if 0 < stride < real_extent:  # the axes overlap
            return [*strides]
        if stride:
            packed[axis] = extent + (stride > real_extent)
            extent, real_extent = packed[axis] * shape[axis], stride * shape[axis]
    return packed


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


class Frames(Slots):
    """The frames of a tensor along one axis.

    Args:
        width: That of a slice, or None if the index is a number.
        is_writable: Whether the step gets copies, which it may write to.
    """

    may_rewrite = True

    def __init__(
        self, trial: Any, tensor: Tensor, axis: int, width: int | None, is_writable: bool
    ) -> None:
        super().__init__()
        self.trial, self.tensor, self.axis, self.width = trial, tensor, axis, width
        self.is_writable = is_writable

    def views(self, index: Any) -> Callable[[Ahead, list[Any]], list[Tensor]]:
        """Return what gives the real frames at an index, for the steps ahead."""
        source, cut = self.trial.flow.source(self.tensor), (self.axis, self.width)
        return lambda ahead, objects: [
            _frame_at(source(objects), *cut, start) for start in ahead.column(index)
        ]

    def _read(self, index: Any) -> Slot:
        with self.trial.unrecorded():
            given = _frame_at(self.tensor, self.axis, self.width, value_of(index))
        self.trial.add_given(given)
        return Slot(index, given, ABSENT if self.is_writable else given)

    def _blank(self, like: Tensor) -> Tensor:
        """Return memory for a frame with its strides, by which `reshape` decides on a copy."""
        with self.trial.unrecorded():
            shape, strides, dtype, device = like.shape, like.stride(), like.dtype, like.device
        blank = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        events = self.trial.recorder.events  # whose key must not depend on the tensor's length
        events[-1] = events[-1]._replace(args=(shape, packed_strides(shape, strides)))
        return blank

    def frame(self, index: Any, overwritten: Sequence[Any] | None = None) -> Tensor:
        """Return the frame at an index.

        Args:
            overwritten: The index within the frame that is about to be assigned to, if one is.
        """
        is_new = key_of(index) not in self.slots
        if (slot := self.slot(index)).value is ABSENT:
            slot.value = self._blank(slot.given)
            if is_new and overwritten is not None and self._is_whole(slot.given, overwritten):
                slot.given = ABSENT
            elif torch.is_grad_enabled() == self.trial.grad_enabled:
                slot.value.copy_(slot.given)
            else:
                with torch.set_grad_enabled(self.trial.grad_enabled):
                    slot.value.copy_(slot.given)
        return slot.value

    def _is_whole(self, frame: Tensor, entries: Sequence[Any]) -> bool:
        if all(map(_is_all, entries)):
            return True
        if not all(_is_basic(x) and not moves(x) for x in entries):
            return False
        with self.trial.unrecorded():
            return frame[tuple(entries)].numel() == frame.numel()

    def find_writes(self, writes: dict[int, list[bool]]) -> None:
        """Note the slots that are written, given the gradient mode of each write to a storage."""
        for slot in self.slots.values():
            modes = writes.get(storage_of(slot.value), [])[slot.given is not ABSENT :]
            slot.is_written = bool(modes)
            if self.tensor.requires_grad and set(modes) - {self.trial.grad_enabled}:
                refuse("writes without gradients to a tensor that has them")
        if self.written and _overlaps_itself(self.tensor):
            refuse("writes to a tensor whose elements share their memory")
        if self.width and self.written:
            starts = {value_of(slot.index) for slot in self.slots.values()}
            stride = abs(stride_of(self.written[0].index) or 0)
            if stride < self.width or len({start % stride for start in starts}) > 1:
                refuse("writes to slices of a tensor that overlap")

    def _as_input(self, slot: Slot, flow: Flow) -> None:
        source, cut, index = flow.source(self.tensor), (self.axis, self.width), slot.index
        is_writable = self.is_writable

        def stacked(ahead: Ahead, objects: list[Any]) -> Tensor:
            frames = frames_at(source(objects), *cut, ahead.column(index))
            return frames.clone() if is_writable else frames

        flow.inputs.append(Input(slot.given, stacked, self.views(index), is_backward(index)))

    def _as_carry(self, slot: Slot, after: Tensor, flow: Flow) -> None:
        source, cut = flow.source(self.tensor), (self.axis, self.width, value_of(slot.index))

        def first(objects: list[Any]) -> Tensor:
            return _frame_at(source(objects), *cut).clone()

        flow.carry(first(flow.objects), slot.given, after, False, first)

    def write_back(self) -> Effect:
        """Return what puts the kernel's frames into the tensor, the latest of each last."""
        source, cut = self.trial.flow.source(self.tensor), (self.axis, self.width)
        written = [(x.index, id(x.value)) for x in sorted(self.written, key=lambda x: x.lag or 0)]

        def put(results: Results) -> None:
            for index, key in written:
                frames = frames_at(source(results.objects), *cut, results.ahead.column(index))
                frames.copy_(results.stacked(key, is_backward(index)))

        return put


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
                x for x in with_axes(entries, len(shape)) if _is_known_ahead(x[1])
            )
        if type(entry) is not slice:
            del entries[position]
            if type(entry) is list and len(entry) == 1 and all(map(_is_basic, entries)):
                entries.insert(position, None)  # it is written to as `t : t + 1` is
                entry = entry[0]
            if not _is_integer(entry):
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
            if not all(map(_is_integer, entry)):
                refuse("indexes a tensor by a list of other things than integers")
            scalars = (self._trial.scalars.tensor(x, torch.int64, indexed.device) for x in entry)
            return torch.stack([*scalars])
        if type(entry) is Varying and type(entry.value) is not bool:
            return self._trial.scalars.tensor(entry, torch.int64, indexed.device)
        return fixed(entry)

    def get(self, tensor: Tensor, index: Any) -> Tensor:
        """Return `tensor[index]`, for an index that moves."""
        entries = [*index] if type(index) is tuple else [index]
        if self._trial.varies(tensor) or not any(map(_is_known_ahead, entries)):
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
            if is_as_given and all(map(_is_all, entries)):
                return frame
        return frame[self._as_tensors(frame, entries) or ...]

    def _picked(self, tensor: Tensor, entries: list[Any]) -> Tensor:
        """Return `tensor[entries]` where one entry is a list such as `[t - 1, t]`, which copies."""
        with self._trial.unrecorded():
            located = with_axes(entries, tensor.dim())
            position, entry, axis = next(x for x in located if type(x[1]) is list and moves(x[1]))
        if not all(map(_is_integer, entry)):
            refuse("indexes a tensor by a list of other things than integers")
        picked = torch.stack([self.get(tensor, (*[_ALL] * axis, x)) for x in entry], axis)
        is_alone = sum(not _is_basic(x) for x in entries) == 1
        entries[position] = _ALL if is_alone else [*range(len(entry))]
        return picked[self._as_tensors(picked, entries)].contiguous()

    def set(self, tensor: Tensor, index: Any, value: Any) -> None:
        """Do `tensor[index] = value`, where the index or the value changes with the step."""
        trial, entries = self._trial, [*index] if type(index) is tuple else [index]
        if type(value) is Varying:
            value = trial.scalars.tensor(value, tensor.dtype, tensor.device)
        if any(map(_is_known_ahead, entries)) and not trial.varies(tensor, or_is_made=True):
            axis, start, width = self._locate(tensor, entries)
            tensor = self._frames(tensor, axis, width, True).frame(start, entries)
        tensor[self._as_tensors(tensor, entries) or ...] = value
