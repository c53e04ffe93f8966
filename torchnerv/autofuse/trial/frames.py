"""Tensors that a step indexes by a changing number, as in `x[:, t]` and `out[t] = h`.

The part that one step takes is a *frame*. It is an input of the kernel and never a gather, whose
gradient would be as large as the whole tensor at each step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.tensors import base_of
from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.context import refuse
from torchnerv.autofuse.trial.flow import Effect, Flow, Input, Results
from torchnerv.autofuse.trial.numbers import stride_of, value_of
from torchnerv.autofuse.trial.slots import Slot, Slots, key_of
from torchnerv.autofuse.trial.subscripts import is_all, is_basic, moves
from torchnerv.compiler.frontend.effects.snapshot import ABSENT
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.utils.transfer import to_device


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


class _Write(torch.autograd.Function):
    """Writes frames into a tensor. Torch's own backward pass would copy the whole three times."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, frames: Tensor, *place: Any) -> Tensor:
        ctx.place = place
        ctx.mark_dirty(tensor)
        frames_at(tensor, *place).copy_(frames)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rest = None
        if ctx.needs_input_grad[0]:
            frames_at(rest := gradient.clone(), *ctx.place).zero_()
        return rest, frames_at(gradient, *ctx.place), None, None, None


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
        if all(map(is_all, entries)):
            return True
        if not all(is_basic(x) and not moves(x) for x in entries):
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
                tensor, starts = source(results.objects), results.ahead.column(index)
                frames = results.stacked(key, is_backward(index))
                if frames.requires_grad and base_of(tensor) is None:
                    _Write.apply(tensor, frames, *cut, starts)
                else:
                    frames_at(tensor, *cut, starts).copy_(frames)

        return put
