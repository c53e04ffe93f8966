"""A kernel's calls of the matrix `routines`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu import routines
from torchnerv.compiler.backends.cpu.counters import Int
from torchnerv.compiler.backends.cpu.dots import dot_products
from torchnerv.compiler.backends.cpu.frames import Array, Frames, Span
from torchnerv.compiler.backends.cpu.layout import packed_bytes, spaced
from torchnerv.compiler.backends.cpu.primitives.kernel import REALS
from torchnerv.compiler.backends.cpu.primitives.matmul import packed_shape
from torchnerv.compiler.backends.cpu.primitives.routine import symbol
from torchnerv.compiler.backends.cpu.primitives.target import VECTOR_BYTES
from torchnerv.compiler.backends.cpu.primitives.vector import call
from torchnerv.compiler.backends.cpu.primitives.view import make_view


class Matrix(NamedTuple):
    """A block of each head of a weight or of its gradient.

    Attributes:
        start, strides: In elements. The strides are those of heads and of rows.
        scratch: Where the block is packed, or where its gradient is summed.
    """

    array: Array
    start: int
    shape: tuple[int, int, int]
    strides: tuple[int, int]
    transposed: bool
    scratch: int


class Operand(NamedTuple):
    """A value that has `depth` rows for each head and frame. Its numbers count elements."""

    array: Array
    start: int
    depth: int
    strides: tuple[int, int, int]


class Products:
    """Writes the packing of weights, the products with them, and the sums of their gradients."""

    def __init__(self, frames: Frames) -> None:
        self._frames, self._zero = frames, frames.zero

    def _view(self, address: Int, *geometry: Int | int) -> ir.Value:
        """Return a matrix for a routine, given its shape and then its strides in bytes."""
        values = [self._zero.of(number).value for number in geometry]
        start = address.pointer(ir.IntType(8))
        return make_view(self._frames.builder, start, values[:2], values[2:])

    def _call(self, routine: Callable[..., None], dtype: torch.dtype, *args: object) -> None:
        values = (self._zero.of(a).value if isinstance(a, Int | int) else a for a in args)
        call(self._frames.builder, symbol(routine, REALS[dtype]), ir.VoidType(), *values)

    def _packed(self, matrix: Matrix, head: Int) -> ir.Value:
        depth, width = matrix.shape[:0:-1] if matrix.transposed else matrix.shape[1:]
        itemsize = matrix.array.dtype.itemsize
        panels, length = packed_shape(depth, width, itemsize)
        start = head * packed_bytes(depth, width, itemsize) + self._frames.job.scratch
        return self._view(
            start + matrix.scratch, panels, length, spaced(length * itemsize), itemsize
        )

    def _block(self, matrix: Matrix, head: Int) -> Int:
        start = (matrix.start + head * matrix.strides[0]) * matrix.array.dtype.itemsize
        return self._frames.tensor_address(matrix.array) + start

    def prepare(self, matrix: Matrix) -> None:
        """Do this thread's part of packing a matrix."""
        (heads, *shape), dtype = matrix.shape, matrix.array.dtype
        strides = matrix.strides[1] * dtype.itemsize, dtype.itemsize
        for head in self._zero.up_to(heads):
            views = (
                self._packed(matrix, head),
                self._view(self._block(matrix, head), *shape, *strides),
            )
            share = self._frames.thread, self._frames.threads
            self._call(routines.prepare, dtype, *views, int(matrix.transposed), *share)

    def _rows(
        self, span: Span, head: Int, operands: tuple[Operand, Operand], widths: tuple[int, int]
    ) -> Iterator[tuple[Int, list[ir.Value]]]:
        """Yield both operands as matrices, with their rows along the frames or within a frame."""
        (frame, size), depth = self._frames.first_frame(span), operands[0].depth
        within = size.compare("<", depth if depth > 1 else 0)
        rows, turns = size.choose(within, depth, size), size.choose(within, size, depth)
        for turn in self._zero.up_to(turns):
            views = []
            for (array, start, _, strides), width in zip(operands, widths, strict=True):
                by_frame, by_row = (
                    self._frames.widths[str(array.buffer)],
                    strides[1] * array.dtype.itemsize,
                )
                address = self._frames.address(frame, array, start + head * strides[0])
                address += turn * size.choose(within, by_frame, by_row)
                down = size.choose(within, by_row, by_frame)
                views.append(self._view(address, rows, width, down, array.dtype.itemsize))
            yield rows, views

    def multiply(
        self, span: Span, result: Operand, operand: Operand, matrix: Matrix, period: int = 0
    ) -> None:
        """Do this thread's part of `result = operand @ matrix`, for a span's frames.

        Args:
            period: If given, the part is this thread's `own_features` of each block so wide.
        """
        heads, rows, columns = matrix.shape
        widths = (rows, columns) if matrix.transposed else (columns, rows)
        for head in self._zero.up_to(heads):
            for _, views in self._rows(span, head, (result, operand), widths):
                arguments = (
                    *views,
                    self._packed(matrix, head),
                    self._frames.part,
                    span.parts,
                    period,
                )
                self._call(routines.multiply, matrix.array.dtype, *arguments)

    def multiply_unpacked(
        self, span: Span, result: Operand, operand: Operand, matrix: Matrix
    ) -> None:
        """Do the same with a transposed matrix of one head, which is read where it lies."""
        frames, (_, rows, columns), dtype = self._frames, matrix.shape, matrix.array.dtype
        assert (matrix.transposed, matrix.shape[0], operand.depth) == (True, 1, 1)
        (frame, count), lanes = frames.first_frame(span), VECTOR_BYTES // dtype.itemsize
        weights, apart = self._block(matrix, self._zero), matrix.strides[1] * dtype.itemsize

        def features(start: Int, size: int) -> None:
            for k in self._zero.up_to(count):
                y, x = (
                    frames.address(frame, array, at) + k * frames.widths[str(array.buffer)]
                    for array, at, *_ in (result, operand)
                )
                own = weights + start * apart
                dot_products(
                    frames.vectors, y + start * dtype.itemsize, x, own, size, columns, apart, dtype
                )

        first, stop = (rows // lanes * (frames.part + k) // span.parts for k in (0, 1))
        for block in first.up_to(stop):
            features(block * lanes, lanes)
        if rows % lanes:
            with frames.part.when("==", 0):
                features(self._zero + (rows - rows % lanes), rows % lanes)

    def add_outer(self, span: Span, matrix: Matrix, left: Operand, right: Operand) -> None:
        """Do this thread's part of `matrix += left.mT @ right`, in its group's own sums."""
        (heads, rows, columns), dtype = matrix.shape, matrix.array.dtype
        down, (count, length) = (
            spaced(columns * dtype.itemsize),
            packed_shape(1, columns, dtype.itemsize),
        )
        for head in self._zero.up_to(heads):
            start = self._frames.partials + matrix.scratch + head * rows * down
            sums = self._view(start, rows, columns, down, dtype.itemsize)
            for depth, views in self._rows(span, head, (left, right), (rows, columns)):
                geometry = count, depth * length, depth * length * dtype.itemsize, dtype.itemsize
                panels = self._view(self._frames.panels, *geometry)
                self._call(
                    routines.add_outer, dtype, sums, *views, panels, self._frames.part, span.parts
                )

    def collect(self, matrix: Matrix) -> None:
        """Do this thread's part of adding all groups' sums to a weight's gradient."""
        frames, (heads, rows, columns) = self._frames, matrix.shape
        itemsize, job = matrix.array.dtype.itemsize, frames.job
        first, stop = (rows * (frames.thread + k) // frames.threads for k in (0, 1))
        for head in self._zero.up_to(heads):
            for row in first.up_to(stop):
                target = self._block(matrix, head) + row * matrix.strides[1] * itemsize
                at = matrix.scratch + (head * rows + row) * spaced(columns * itemsize)
                terms = frames.of_groups + at, self._zero + job.groups, job.group_bytes
                frames.add_up(target, *terms, matrix.array, columns)
