"""Frames whose vectors go across rows, for a loop whose rows are narrow.

What `Frames` takes for one row is here a block of `LANES` rows, and each element in the kernel's
own buffers is a whole vector. Every block goes through all steps, with a mask of its real rows.
"""

from collections.abc import Iterator

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu.counters import Int
from torchnerv.compiler.backends.cpu.frames import Array, Frame, Frames, Span
from torchnerv.compiler.backends.cpu.layout import LANES
from torchnerv.compiler.backends.cpu.primitives.view import I32
from torchnerv.compiler.backends.cpu.vectors import Vector, Vectors


class LaneFrames(Frames):
    def __init__(self, vectors: Vectors, words: ir.Value) -> None:
        super().__init__(vectors, words)
        vectors.lanes = vectors.valid = LANES

    def _bounds(self, frame: Frame) -> list[Vector]:
        """Return the first step and the stop of a block's rows, or -1 where it has no row."""
        start = frame.row * (8 * LANES) + self.job.bounds
        addresses = (Int(self.builder, (start + 4 * LANES * k).value, 4) for k in (0, 1))
        return [self.vectors.read(address, torch.int32) for address in addresses]

    def frames(self, span: Span) -> Iterator[Frame]:
        apply = self.vectors.apply
        for frame in super().frames(span):
            first, stop = self._bounds(frame)
            step = self.vectors.splat(self.builder.trunc(frame.step.value, I32), torch.int32)
            self._real = apply(
                "bit_and", apply("less_equal", first, step), apply("less", step, stop)
            )
            yield frame

    def rows(self, end: str) -> Iterator[Frame]:
        for frame in super().rows(end):
            zero = self.vectors.constant(0, torch.int32)
            self._real = self.vectors.apply("less_equal", zero, self._bounds(frame)[0])
            yield frame

    def _own(self, frame: Frame, array: Array, index: Int | int) -> Int:
        """Return the address of an element's vector in one of the kernel's buffers."""
        start = self.address(frame, array._replace(offset=array.offset * LANES), index * LANES)
        return Int(self.builder, start.value, array.dtype.itemsize)

    def _addresses(
        self, frame: Frame, array: Array, index: Int | int, offset: Vector | None
    ) -> Vector:
        vectors, itemsize = self.vectors, array.dtype.itemsize
        if isinstance(array.buffer, str):
            return vectors.addresses(self._own(frame, array, index), offset, itemsize * LANES)
        start = self.address(frame._replace(row=frame.row * LANES), array, index)
        lanes = vectors.position(Int(self.builder, self.zero.value, 1))
        apart = vectors.apply("mul", lanes, vectors.splat(self.row_bytes(array).value, torch.int64))
        return vectors.apply("add", vectors.addresses(start, offset, itemsize), apart)

    def load(
        self,
        frame: Frame,
        array: Array,
        index: Int | int,
        offset: Vector | None = None,
        shared: bool = False,
    ) -> Vector:
        vectors, builder = self.vectors, self.builder
        if offset is None and isinstance(array.buffer, str):
            return vectors.read(self._own(frame, array, index), array.dtype)
        if offset is None and not array.has_rows:
            return super().load(frame, array, index)
        if offset is not None or not array.is_scalar:
            return vectors.gather(
                self._addresses(frame, array, index, offset), array.dtype, self._real
            )
        start, found = self.address(frame._replace(row=frame.row * LANES), array, index), []
        with builder.if_else(self.row_bytes(array).compare("==", array.dtype.itemsize)) as (
            dense,
            apart,
        ):
            with dense:
                found.append((vectors.read_masked(start, array.dtype, self._real), builder.block))
            with apart:
                addresses = self._addresses(frame, array, index, None)
                found.append((vectors.gather(addresses, array.dtype, self._real), builder.block))
        either = builder.phi(found[0][0].value.type)
        for x, block in found:
            either.add_incoming(x.value, block)
        return Vector(either, array.dtype)

    def store(self, frame: Frame, array: Array, index: Int | int, x: Vector) -> None:
        vectors = self.vectors
        if array.buffer == "next":  # a row that is not running keeps its carry
            x = vectors.apply(
                "where", self._real, x, self.load(frame, array._replace(buffer="carry"), index)
            )
        if isinstance(array.buffer, str):
            vectors.write(self._own(frame, array, index), x)
            return
        if not array.is_scalar:
            vectors.scatter(self._addresses(frame, array, index, None), x, self._real)
            return
        with self.builder.if_else(self.row_bytes(array).compare("==", array.dtype.itemsize)) as (
            dense,
            apart,
        ):
            with dense:
                vectors.write_masked(
                    self.address(frame._replace(row=frame.row * LANES), array, index), x, self._real
                )
            with apart:
                vectors.scatter(self._addresses(frame, array, index, None), x, self._real)

    def add_to(
        self,
        frame: Frame,
        array: Array,
        index: Int | int,
        x: Vector,
        offset: Vector | None = None,
        shared: bool = False,
    ) -> None:
        vectors = self.vectors
        x = vectors.apply("where", self._real, x, vectors.constant(0, x.dtype))
        total = vectors.apply("add", self.load(frame, array, index, offset), x)
        if offset is None:
            self.store(frame, array, index, total)
        else:
            vectors.scatter(self._addresses(frame, array, index, offset), total, self._real)

    def copy(self, frame: Frame, target: Array, source: Array, size: int) -> None:
        for j in self.vectors.loop(size):
            self.store(frame, target, j, self.load(frame, source, j))

    def bank(self, sums: Array, size: int) -> None:
        super().bank(sums._replace(offset=sums.offset * LANES), size * LANES)

    def collect_sums(self, target: Array, sums: Array, size: int) -> None:
        vectors, dtype = self.vectors, sums.dtype
        banked = self.of_threads + self.widths["local"] + self.widths["sums"] + sums.offset * LANES
        with self.thread.when("==", 0):
            for j in vectors.loop(size):
                total = vectors.reduction("sum", dtype, LANES)
                for thread in self.zero.up_to(self.threads):
                    start = banked + thread * self.job.thread_bytes + j * (LANES * dtype.itemsize)
                    total.take(vectors.read(Int(self.builder, start.value, dtype.itemsize), dtype))
                self._add(self.tensor_address(target) + j * dtype.itemsize, total.of_all_lanes())
