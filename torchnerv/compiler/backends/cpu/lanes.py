"""Frames whose vectors go across rows, for a loop whose rows are narrow.

What `Frames` takes for one row is here a block of rows, and each element in the kernel's
own buffers is a whole vector. Every block goes through all steps, with a mask of its real rows.
"""

from collections.abc import Iterator

import torch

from torchnerv.compiler.backends.cpu.bands import BandFrames
from torchnerv.compiler.backends.cpu.elementwise import OPERATIONS, Elementwise
from torchnerv.compiler.backends.cpu.frames import Array, Frame, Span
from torchnerv.compiler.backends.cpu.memory_map import block_rows
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I32,
    Int,
    Integer,
    Variable,
    builder,
    either,
    loop,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    load,
    load_masked,
    store,
    store_masked,
    where,
)


class LaneFrames(BandFrames):
    def __init__(self, elements: Elementwise, words: Int) -> None:
        super().__init__(elements, words)
        self._lanes = elements.lanes = elements.valid = block_rows()

    def _bounds(self, frame: Frame) -> list[Vector]:
        """Return the first step and the stop of a block's rows, or -1 where it has no row."""
        start = frame.row * (8 * self._lanes) + self.job.bounds
        return [load(start + 4 * self._lanes * k, torch.int32) for k in (0, 1)]

    def _running(self, step: Int, first: Vector, stop: Vector) -> Vector:
        now = self.elements.splat(builder().trunc(step.value, I32), torch.int32)
        return (first <= now) & (now < stop)

    def frames(self, span: Span) -> Iterator[Frame]:
        for frame in super().frames(span):
            self._real = self._running(frame.step, *self._bounds(frame))
            yield frame

    def rows(self, end: str) -> Iterator[Frame]:
        for frame in super().rows(end):
            self._real = self._bounds(frame)[0] >= 0
            yield frame

    def _in_buffer(self, frame: Frame, array: Array, index: Integer) -> Int:
        """Return the address of an element's vector in one of the kernel's buffers."""
        widened = array._replace(offset=array.offset * self._lanes)
        return Int(self.address(frame, widened, index * self._lanes), array.dtype.itemsize)

    def _in_tensor(self, frame: Frame, array: Array, index: Integer) -> Int:
        """Return the address of an element of the block's first row, in a caller's tensor."""
        return self.address(frame._replace(row=frame.row * self._lanes), array, index)

    def _addresses(
        self, frame: Frame, array: Array, index: Integer, offset: Vector | None = None
    ) -> Vector:
        elements, itemsize = self.elements, array.dtype.itemsize
        if isinstance(array.buffer, str):
            start = self._in_buffer(frame, array, index)
            return elements.addresses(start, offset, itemsize * self._lanes)
        row_bytes = elements.splat(self.row_bytes(array).value, torch.int64)
        apart = elements.position(Int(0, stride=1)) * row_bytes
        return elements.addresses(self._in_tensor(frame, array, index), offset, itemsize) + apart

    def load(
        self,
        frame: Frame,
        array: Array,
        index: Integer,
        offset: Vector | None = None,
        shared: bool = False,
    ) -> Vector:
        dtype = array.dtype
        if offset is None and isinstance(array.buffer, str):
            return load(self._in_buffer(frame, array, index), dtype, self._lanes)
        if offset is None and not array.has_rows:
            return super().load(frame, array, index)
        if offset is not None or array.size > 1:
            return load_masked(self._addresses(frame, array, index, offset), dtype, self._real)
        x = Variable(self.elements.constant(0, dtype))
        with either(self.row_bytes(array) == dtype.itemsize) as (dense, apart):
            with dense:
                x.value = load_masked(self._in_tensor(frame, array, index), dtype, self._real)
            with apart:
                x.value = load_masked(self._addresses(frame, array, index), dtype, self._real)
        return x.value

    def store(self, frame: Frame, array: Array, index: Integer, x: Vector) -> None:
        if array.buffer == "next":  # a row that is not running keeps its carry
            x = where(self._real, x, self.load(frame, array._replace(buffer="carry"), index))
        self.write(frame, array, index, x)

    def write(self, frame: Frame, array: Array, index: Integer, x: Vector) -> None:
        """Write all lanes to one of the kernel's buffers, or the real ones to a caller's tensor."""
        if isinstance(array.buffer, str):
            store(self._in_buffer(frame, array, index), x)
        elif array.size > 1:
            store_masked(self._addresses(frame, array, index), x, self._real)
        else:
            with either(self.row_bytes(array) == array.dtype.itemsize) as (dense, apart):
                with dense:
                    store_masked(self._in_tensor(frame, array, index), x, self._real)
                with apart:
                    store_masked(self._addresses(frame, array, index), x, self._real)

    def add_to(
        self,
        frame: Frame,
        array: Array,
        index: Integer,
        x: Vector,
        offset: Vector | None = None,
        shared: bool = False,
    ) -> None:
        total = OPERATIONS["add"](self.load(frame, array, index, offset), where(self._real, x, 0))
        if offset is None:
            self.store(frame, array, index, total)
        else:
            store_masked(self._addresses(frame, array, index, offset), total, self._real)

    def copy(self, frame: Frame, to: Array, source: Array, size: int) -> None:
        for j in self.elements.loop(size):
            self.store(frame, to, j, self.load(frame, source, j))

    def bank(self, sums: Array, size: int) -> None:
        super().bank(sums._replace(offset=sums.offset * self._lanes), size * self._lanes)

    def collect_sums(self, gradient: Array, sums: Array, size: int) -> None:
        dtype, lanes = sums.dtype, self._lanes
        banked = self.of_threads + self.widths["local"] + self.widths["sums"] + sums.offset * lanes
        with when(self.thread == 0):
            for j in self.elements.loop(size):
                total, at = self.elements.reduction("sum", dtype, lanes), j * dtype.itemsize
                for thread in loop(self.threads):
                    start = banked + thread * self.job.thread_bytes
                    total.take(load(start + at * lanes, dtype, lanes))
                self.elements.add_at(self.tensor_address(gradient) + at, total.of_all_lanes())
