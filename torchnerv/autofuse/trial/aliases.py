"""Proves that nothing can tell a kernel's copies from the memory that the original code shares."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.autofuse.trial.context import Unsteady
from torchnerv.autofuse.trial.flow import Carry
from torchnerv.autofuse.trial.frames import Frames
from torchnerv.autofuse.trial.state import Unread
from torchnerv.autofuse.trial.structures import leaves_of
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.autofuse.trial.views import Views
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.frontend.recording.readings import learnt
from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.compiler.unsupported import Unsupported


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have an element in the same memory."""
    if storage_of(a) != storage_of(b):
        return False
    if a.dtype != b.dtype or _geometry(a) == _geometry(b):
        return True
    marks = torch.zeros(a.untyped_storage().nbytes() // a.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(*_geometry(a)).fill_(True)
    return bool(marks.as_strided(*_geometry(b)).any())


class Aliases:
    """Where the memory of a trial's tensors comes from.

    Attributes:
        kept: The ids of the carries' stand-ins whose memory each step hands on.
        borrowed: The storages of copies, in whose place the original code has other memory.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.carries = {id(carry.given): carry for carry in trial.flow.carries}
        self.views = Views(trial.recorder.events)
        self.root = self.views.root
        self.kept = {key for key, own in self.carries.items() if self.root(own.after) is own.given}
        self._frames = {
            storage_of(slot.value): (frames, slot)
            for frames in trial.indexing.tensors.values()
            for slot in frames.slots.values()
            if frames.is_writable and isinstance(slot.value, Tensor)
        }
        self.borrowed = {*self._frames, *(storage_of(own.result) for own in trial.snapshots)}

    def source(self, tensor: Tensor) -> tuple[Tensor, int]:
        """Return the tensor whose memory this one has, and how many steps before it was made."""
        for age in range(len(self.carries) + 1):
            carry = self.carries.get(key := id(self.root(tensor)))
            if carry is None or key in self.kept:
                return tensor, age
            tensor = carry.after
        raise Unsupported("swaps tensors, and makes no new ones in their place")

    def tail(self) -> int:
        """Return after how many real steps no variable has what a kernel has made or skipped."""
        trial, seen = self._trial, self._trial.watch.seen
        is_old = lambda item: id(item) in seen and id(item) not in trial.copies  # noqa: E731
        left = [*leaves_of([*trial.state.left(), *trial.variables], is_old)]
        oldest = max((self.source(x)[1] for x in left if type(x) is Tensor), default=0)
        # What a step replaces and only hands to a variable stays as it was before the kernel.
        skipped = (
            trial.givens.keys() - self.carries.keys() - {id(x.given) for x in trial.flow.inputs}
        )
        handed = leaves_of(trial.variables, is_old)
        return 1 + oldest + any(type(x) is Unread or id(x) in skipped for x in handed)

    def check(self, trace: Trace, in_place: list[Tensor]) -> None:
        """Raise `Unsupported` if the step could see a write that the kernel makes only later.

        Args:
            in_place: The tensors from outside that the step writes to, beside those of its carry.
        """
        trial = self._trial
        carries = [own for key, own in self.carries.items() if key in trial.state.written]
        written = {storage_of(x) for x in (*in_place, *(own.original for own in carries))}
        filled = [own for own in trial.indexing.tensors.values() if own.written]
        self._check_kept()
        self._check_snapshots(written | {storage_of(own.given) for own in carries})
        if not all(id(own.given) in self.kept or self._is_new(own.after) for own in carries):
            raise Unsupported("writes to a variable that is a view of another tensor")
        for frames in trial.indexing.tensors.values():
            storage = storage_of(frames.tensor)
            others = (own.tensor for own in filled if own is not frames)
            is_shared = any(overlap(frames.tensor, other) for other in others)
            if is_shared or storage in written or storage in trial.writes:
                raise Unsupported("indexes a tensor that it also writes to in another way")
        trial.changed_storages = changed = written | {storage_of(own.tensor) for own in filled}
        if changed:
            self._check_unread(trace, filled, changed)
            self._check_arrays(
                [*in_place, *(x.original for x in carries), *(x.tensor for x in filled)]
            )

    def _is_new(self, tensor: Tensor) -> bool:
        """Whether the step has made its memory, and the original code would have."""
        is_given = id(self.root(tensor)) in self._trial.givens
        is_made = self._trial.recorder.has_made(tensor)
        return is_made and not (is_given or storage_of(tensor) in self.borrowed)

    def _check_arrays(self, changed: list[Tensor]) -> None:
        """A trial takes a NumPy array for constant, which it is not if it has a tensor's memory."""
        for storage in (x.untyped_storage() for x in changed):
            if not storage.resizable():  # as none is that NumPy has seen
                memory = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
                arrays = (x for x in self._trial.watch.seen.values() if type(x) is np.ndarray)
                if any(array.ctypes.data in memory for array in arrays):
                    raise Unsupported("writes to a tensor that it also has as a NumPy array")

    def _check_kept(self) -> None:
        for carry in map(self.carries.__getitem__, self.kept):
            if _geometry(carry.after) != _geometry(carry.given):
                raise Unsupported("replaces a variable by another view of the same memory")
            is_written = id(carry.given) in self._trial.state.written
            if carry.after.requires_grad != carry.original.requires_grad and not is_written:
                raise Unsteady("changes whether a tensor has a gradient")

    def _check_snapshots(self, in_place: set[int]) -> None:
        """A `where` or a stack that stands for a view does not follow later writes."""
        events = self._trial.recorder.events
        for result, sources, position in self._trial.snapshots:
            storages = {*map(storage_of, (result, *sources))}
            end = self._last_use(result)
            later = (x for e in events[position:end] for x in e.operator.written(e.args, e.kwargs))
            if not storages.isdisjoint([*in_place, *map(storage_of, later)]):
                raise Unsupported("writes to a tensor of which it has a view")

    def _last_use(self, tensor: Tensor) -> int | None:
        """Count the operations up to the last on a tensor's memory, unless it is kept."""
        trial, storage = self._trial, storage_of(tensor)
        if any(storage_of(own.after) == storage for own in self.carries.values()):
            return None
        if any(storage_of(x) == storage for own in trial.snapshots for x in own.sources):
            return None
        operands = (tensors_in((*e.args, *e.kwargs.values())) for e in trial.recorder.events)
        uses = (k + 1 for k, own in enumerate(operands) if storage in map(storage_of, own))
        return max(uses, default=0)

    def _read_whole(self, trace: Trace) -> Iterator[Tensor]:
        yield from (trace.values[slot.number] for slot in trace.outside)
        for operator, args, kwargs, *_ in trace.constants:
            if not (operator.is_view or operator.is_factory):
                yield from tensors_in((*args, *kwargs.values()))
        yield from (growth.tensor for growth in self._trial.state.growths)

    def _check_unread(self, trace: Trace, filled: list[Frames], changed: set[int]) -> None:
        for tensor in self._read_whole(trace):
            if storage_of(tensor) in changed:
                parts = [
                    own.tensor for own in filled if storage_of(own.tensor) == storage_of(tensor)
                ]
                if not parts or any(overlap(tensor, part) for part in parts):
                    raise Unsupported("reads a tensor that it fills, by no index that moves")
        for reading in self._trial.recorder.readings:
            shared = {id(x) for x in tensors_in(reading.args) if storage_of(x) in changed}
            if shared:
                learnt(reading, shared, ())
        tensors = self._trial.indexing.tensors.values()
        read_back = {id(slot.given) for frames in tensors for slot in frames.slots.values()}
        for key, carry in self.carries.items():
            if key not in read_back:
                self._check_view(carry, {storage_of(own.tensor) for own in filled})

    def _check_view(self, carry: Carry, filled: set[int]) -> None:
        """A variable or a list may have a view of a filled tensor, but only of a finished part."""
        source, age = self.source(carry.after)
        frames, slot = self._frames.get(storage_of(source), (None, None))
        if slot and not slot.is_final:
            raise Unsupported("keeps a view of a frame that a later step writes to")
        if storage_of(carry.original) in filled:
            if not (frames and slot and slot.lag is not None):
                raise Unsteady("has a variable that is a view of a tensor that it fills")
            earlier = slot.index.value - (age + 1) * slot.index.stride
            size = frames.tensor.shape[frames.axis]
            offset = earlier * frames.tensor.stride(frames.axis) + frames.tensor.storage_offset()
            is_view = _geometry(carry.original) == (
                *_geometry(source)[:2],
                offset + source.storage_offset(),
            )
            if not (
                0 <= earlier < size
                and is_view
                and storage_of(frames.tensor) == storage_of(carry.original)
            ):
                raise Unsteady("has a variable that is a view of a tensor that it fills")
