"""Frames of a narrow loop whose step is so short that all its values fit in registers.

Such a step takes as long as the chain of operations from one carry to the next, and a carry that
went through memory would make that chain several times as long. So a band is a single block of
rows. All that is the same memory at each step is read before a chunk's steps and written after.
"""

import operator
from collections.abc import Iterator

import torch

from torchnerv.compiler.backends.cpu.frames import Array, Frame, Span
from torchnerv.compiler.backends.cpu.lanes import LaneFrames
from torchnerv.compiler.backends.cpu.memory_map import staged_vectors
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, Integer, Variable, builder
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    fold,
    load_masked,
    store_masked,
    where,
)
from torchnerv.compiler.backends.cpu.primitives.views import View
from torchnerv.compiler.backends.cpu.staging import DTYPE, Stage, stage_for, transfer
from torchnerv.compiler.ir.schedule import Schedule

_MOST_WORK = 100  # additions. A longer chain is better hidden behind those of other blocks.


def fits_in_registers(schedule: Schedule) -> bool:
    """Whether a narrow step is short, and only the caller's tensors are read by an index."""
    if not schedule.narrow or schedule.element_work() > _MOST_WORK:
        return False
    if schedule.backward and schedule.replay and not fits_in_registers(schedule.replay):
        return False
    values = [value for nest in schedule.nests() for value in nest.values()]
    indexed = (value.attr.array for value in values if value.op == "load" and value.args)
    return all(value.op != "at" for value in values) and all(
        array.op in ("input", "cotangent", "row", "weight") for array in indexed
    )


class RegisterFrames(LaneFrames):
    """Writes the steps of nests that are unrolled, so that each index is a Python number."""

    _held: dict[tuple[Array, Integer], Variable[Vector]] | None = None

    @property
    def _band(self) -> Int:
        return Int(1)

    def bands(self, chunk: Span) -> Iterator[Span]:
        self._stages, self._free = dict[Array, Stage](), self.panels
        return super().bands(chunk)

    def steps(self, chunk: Span) -> Iterator[Span]:
        assert chunk.stop is not None
        first, last = (chunk.first, chunk.stop - 1)[:: -1 if self._backward else 1]
        self._entry, leaving = (self._frame(step, self._ranks[0]) for step in (first, last))
        self._limits = self._bounds(self._entry)
        self._present = self._limits[0] >= 0
        self._held, self._written = {}, dict[tuple[Array, Integer], None]()
        # The block before the steps stays open, for the loads of what they turn out to read.
        self._before, start = builder().block, builder().append_basic_block("steps")
        builder().position_at_end(start)
        yield from super().steps(chunk)
        with builder().goto_block(self._before):
            builder().branch(start)
        held, self._held, self._real = self._held, None, self._present
        for array, index in self._written:
            if array.has_steps:
                transfer(self._stages[array].frames, self._stages[array].memory, array.size, True)
            elif array.buffer == "next":
                x = held[array._replace(buffer="carry"), index].value
                self.write(leaving, array, index, x)
            elif array.buffer != "local":
                self.write(leaving, array, index, held[array, index].value)

    def frames(self, span: Span) -> Iterator[Frame]:
        self._real = self._running(span.first, *self._limits)
        yield self._frame(span.first, self._ranks[0])._replace(row=self._entry.row)
        for array, index in self._written:
            if array.buffer == "next":
                carry = self._register(array._replace(buffer="carry"), index)
                carry.value = where(self._real, self._register(array, index).value, carry.value)

    def _is_held(self, array: Array) -> bool:
        return self._held is not None and array.buffer != "tape" and not array.has_steps

    def _register(self, array: Array, index: Integer) -> Variable[Vector]:
        assert self._held is not None
        if (array, index) not in self._held:
            with builder().goto_block(self._before):
                if array.buffer in ("local", "next"):
                    x = self.elements.constant(0, array.dtype)
                elif isinstance(array.buffer, int) and array.has_rows:
                    addresses = self._addresses(self._entry, array, index)
                    x = load_masked(addresses, array.dtype, self._present)
                else:
                    x = super().load(self._entry, array, index)
                self._held[array, index] = Variable(x)
        return self._held[array, index]

    def _is_staged(self, array: Array) -> bool:
        return array.has_steps and staged_vectors(array.dtype, array.size, 1) > 0

    def _on_stage(self, frame: Frame, array: Array, index: Integer, reads: bool) -> Int:
        """Return the address of an element's vector. A replay's stages serve both passes."""
        chunk, vector_bytes = self._chunk, target.CPU.vector_bytes
        assert chunk.stop is not None
        if array not in self._stages:
            with builder().goto_block(self._before):
                start = self._in_tensor(self._entry._replace(step=chunk.first), array, 0)
                _, by_step, by_row = self._tensors[int(array.buffer)]
                rows = Int(fold(self._present.to(torch.int64), operator.add))
                frames = View(start, DTYPE, (rows, chunk.stop - chunk.first), (by_row, by_step))
                self._stages[array] = stage = stage_for(frames, array.size, self._free)
                self._free += staged_vectors(array.dtype, array.size, self.job.chunk) * vector_bytes
                if reads:
                    transfer(stage.frames, stage.memory, array.size, False)
        start, by_step, *_ = self._stages[array]
        return start + (frame.step - chunk.first) * by_step + index * vector_bytes

    def load(
        self,
        frame: Frame,
        array: Array,
        index: Integer,
        offset: Vector | None = None,
        shared: bool = False,
    ) -> Vector:
        if offset is None and self._is_held(array):
            return self._register(array, index).value
        if offset is None and self._is_staged(array):
            return load_masked(self._on_stage(frame, array, index, True), array.dtype, self._real)
        return super().load(frame, array, index, offset)

    def store(self, frame: Frame, array: Array, index: Integer, x: Vector) -> None:
        if self._is_held(array):
            self._register(array, index).value = x
            self._written[array, index] = None
        elif self._is_staged(array):  # the padding gets the zeros that it has
            address = self._on_stage(frame, array, index, False)
            store_masked(address, where(self._real, x, 0), self._present)
            self._written[array, 0] = None
        else:
            super().store(frame, array, index, x)
