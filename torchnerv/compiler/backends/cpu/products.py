"""A kernel's calls of the matrix `routines`."""

from collections.abc import Iterator
from typing import NamedTuple

from torchnerv.compiler.backends.cpu import routines
from torchnerv.compiler.backends.cpu.dots import dot_products
from torchnerv.compiler.backends.cpu.frames import Array, Frames, Span
from torchnerv.compiler.backends.cpu.memory_map import packed_bytes, spaced
from torchnerv.compiler.backends.cpu.primitives.matmul import packed_shape
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, Integer, loop, select, when
from torchnerv.compiler.backends.cpu.primitives.vectors import lanes_of
from torchnerv.compiler.backends.cpu.primitives.views import View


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


def _rows_at(address: Int, like: Array, rows: Integer, columns: Integer, apart: Integer) -> View:
    """Return a matrix whose rows are dense, and lie so many bytes apart."""
    return View(address, like.dtype, (rows, columns), (apart, like.dtype.itemsize))


class Products:
    """Writes the packing of weights, the products with them, and the sums of their gradients."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames

    def _packed(self, matrix: Matrix, head: Int) -> View:
        depth, width = matrix.shape[:0:-1] if matrix.transposed else matrix.shape[1:]
        itemsize = matrix.array.dtype.itemsize
        panels, length = packed_shape(depth, width, itemsize)
        start = self._frames.job.scratch + matrix.scratch
        start += head * packed_bytes(depth, width, itemsize)
        return _rows_at(start, matrix.array, panels, length, spaced(length * itemsize))

    def _block(self, matrix: Matrix, head: Integer) -> View:
        array, start, (_, rows, columns), (by_head, by_row), *_ = matrix
        itemsize = array.dtype.itemsize
        address = self._frames.tensor_address(array) + (start + head * by_head) * itemsize
        return _rows_at(address, array, rows, columns, by_row * itemsize)

    def _heads(self, matrix: Matrix) -> Iterator[Int]:
        return self._frames.elements.loop(matrix.shape[0])

    def prepare(self, matrix: Matrix) -> None:
        """Do this thread's part of packing a matrix."""
        share = self._frames.thread, self._frames.threads
        for head in self._heads(matrix):
            packed, block = self._packed(matrix, head), self._block(matrix, head)
            routines.prepare(packed, block, matrix.transposed, *share)

    def _matrices(
        self, span: Span, head: Integer, operands: tuple[Operand, Operand], widths: tuple[int, int]
    ) -> Iterator[list[View]]:
        """Yield both operands as matrices, with their rows along the frames or within a frame."""
        frames, depth = self._frames, operands[0].depth
        frame, size = frames.first_frame(span)

        def along(within_a_frame: Integer, the_frames: Integer) -> Integer:
            return select(size < depth, within_a_frame, the_frames) if depth > 1 else the_frames

        for turn in loop(along(size, depth)) if depth > 1 else [0]:
            views = []
            for (array, start, _, strides), width in zip(operands, widths, strict=True):
                by_frame = frames.widths[str(array.buffer)]
                by_row = strides[1] * array.dtype.itemsize
                address = frames.address(frame, array, start + head * strides[0])
                address += turn * along(by_frame, by_row)
                views.append(
                    _rows_at(address, array, along(depth, size), width, along(by_row, by_frame))
                )
            yield views

    def multiply(
        self, span: Span, result: Operand, operand: Operand, matrix: Matrix, period: int = 0
    ) -> None:
        """Do this thread's part of `result = operand @ matrix`, for a span's frames.

        Args:
            period: If given, the part is this thread's `own_features` of each block so wide.
        """
        _, rows, columns = matrix.shape
        widths = (rows, columns) if matrix.transposed else (columns, rows)
        for head in self._heads(matrix):
            for c, a in self._matrices(span, head, (result, operand), widths):
                packed = self._packed(matrix, head)
                share = self._frames.part, span.parts, period
                routines.multiply(c, a, packed, *share, span.first)

    def multiply_unpacked(
        self, span: Span, result: Operand, operand: Operand, matrix: Matrix
    ) -> None:
        """Do the same with a transposed matrix of one head, which is read where it lies."""
        frames, (_, rows, columns) = self._frames, matrix.shape
        assert (matrix.transposed, matrix.shape[0], operand.depth) == (True, 1, 1)
        weight, lanes = self._block(matrix, 0), lanes_of(matrix.array.dtype)
        ((y, x),) = self._matrices(span, 0, (result, operand), (rows, columns))

        def features(start: Integer, count: int) -> None:
            for k in loop(x.shape[0]):
                y[k].store(
                    start, dot_products(frames.elements, x[k], weight[start:], count, columns)
                )

        first, stop = (rows // lanes * (frames.part + k) // span.parts for k in (0, 1))
        for block in loop(first, stop):
            features(block * lanes, lanes)
        if rows % lanes:
            with when(frames.part == 0):
                features(rows - rows % lanes, rows % lanes)

    def add_outer(self, span: Span, matrix: Matrix, left: Operand, right: Operand) -> None:
        """Do this thread's part of `matrix += left.mT @ right`, in its group's own sums."""
        frames, array, (_, rows, columns) = self._frames, matrix.array, matrix.shape
        apart = spaced(columns * array.dtype.itemsize)
        count, width = packed_shape(1, columns, array.dtype.itemsize)
        for head in self._heads(matrix):
            start = frames.partials + matrix.scratch + head * rows * apart
            sums = _rows_at(start, array, rows, columns, apart)
            for a, b in self._matrices(span, head, (left, right), (rows, columns)):
                length = a.shape[0] * width
                panels = _rows_at(
                    frames.panels, array, count, length, length * array.dtype.itemsize
                )
                routines.add_outer(sums, a, b, panels, frames.part, span.parts)

    def collect(self, matrix: Matrix) -> None:
        """Do this thread's part of adding all groups' sums to a weight's gradient."""
        frames, job, (_, rows, columns) = self._frames, self._frames.job, matrix.shape
        apart = spaced(columns * matrix.array.dtype.itemsize)
        first, stop = (rows * (frames.thread + k) // frames.threads for k in (0, 1))
        for head in self._heads(matrix):
            for row in loop(first, stop):
                total = self._block(matrix, head)[row].address
                terms = frames.of_groups + matrix.scratch + (head * rows + row) * apart
                frames.add_up(total, terms, job.groups, job.group_bytes, matrix.array, columns)
