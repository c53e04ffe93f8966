"""An `argsort` in a kernel: its nest writes integer keys, and a routine puts them in order.

Without ties there is one right order, which a sorting network finds many times as fast as torch's
algorithms do. Those run only where the order depends on them, or where a heap has less to do.
"""

from operator import or_

import torch

from torchnerv.compiler.backends.cpu.frames import Array, Frame, Frames
from torchnerv.compiler.backends.cpu.memory_map import SORT_ROWS, key_dtype, sort_row_bytes
from torchnerv.compiler.backends.cpu.primitives import vectors
from torchnerv.compiler.backends.cpu.primitives.introsort import Entries
from torchnerv.compiler.backends.cpu.primitives.routine import Routine
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Bool,
    Int,
    Integer,
    Variable,
    either,
    loop,
    select,
    smaller,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.sorting_network import sort_stably
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, where
from torchnerv.compiler.backends.cpu.primitives.views import View

_STABLE, _SORT, _TOPK, _UNSORTED, _HEAP = range(5)
_METHODS = {"stable": _STABLE, "sort": _SORT, "topk": _TOPK, "unsorted topk": _UNSORTED}


def method_for(ties: str, count: int, size: int) -> int:
    """Return the routine's method for one of `order.Ties`. torch's `topk` finds few by a heap."""
    method = _METHODS[ties]
    return _HEAP if method in (_TOPK, _UNSORTED) and 64 * count <= size else method


def _as_keys(x: Vector) -> Vector:
    """Return integers in the same order. The two zeros are equal, and NaN is the largest."""
    dtype = key_dtype(x.dtype)
    if not x.dtype.is_floating_point:
        return x.to(dtype)
    bits, largest = (x + 0.0).bitcast(dtype), torch.iinfo(dtype).max
    return where(x == x, where(bits < 0, bits ^ largest, bits), largest)


def _number(positions: View, size: Int) -> None:
    """Write 0, 1, 2 and so on, up to the end of a vector."""
    numbers = Variable(vectors.constant(range(positions.lanes), positions.dtype))
    for start in loop(0, size, positions.lanes):
        positions.store(start, numbers.value)
        numbers.value += positions.lanes


def _has_ties(keys: View, size: Int) -> Bool:
    """Whether two of the first so many sorted keys are equal."""
    found = Variable(vectors.constant(False, torch.bool, keys.lanes))
    for start in loop(0, size - 1, keys.lanes):
        within = vectors.first_lanes(size - 1 - start, keys.lanes)
        found.value |= within & (keys.load(start) == keys.load(start + 1))
    return Bool(vectors.fold(found.value, or_))


@Routine
def find_order(memory: View, count: Int, method: Int) -> None:
    """Write to a matrix's second row the positions of the `count` smallest keys in its first.

    It has a third row to work in, and each row has room for a vector past its end.
    """
    size, dtype = memory.shape[1], memory.dtype
    keys, positions, copy = (
        View(memory[k].address, dtype, [size], [dtype.itemsize]) for k in range(SORT_ROWS)
    )
    is_open = Variable((method == _HEAP) | (method == _UNSORTED))  # the order is yet to be found
    with when(~is_open.value):
        keys.store(size, vectors.constant(torch.iinfo(dtype).max, dtype))
        for start in loop(0, size, keys.lanes):
            copy.store(start, keys.load(start))
        _number(positions, size)
        sort_stably(copy, positions, (size + keys.lanes - 1) // keys.lanes)
        with when(method != _STABLE):
            is_open.value = _has_ties(copy, smaller(count + 1, size))
    with when(is_open.value):
        _number(positions, size)
        entries = Entries(keys, positions)
        with either(method == _HEAP) as (few, many):
            with few:
                entries.sort_by_heap(Int(0), count, size)
            with many:
                with when(method != _SORT):
                    entries.select(count - 1, size)
                with when(method != _UNSORTED):
                    entries.sort(select(method == _SORT, size, count - 1))


class Sorting:
    """Writes the two halves of an `argsort`, which work in the thread's own memory."""

    def __init__(self, frames: Frames) -> None:
        self._frames, self._elements = frames, frames.elements

    def put_keys(self, index: Int, x: Vector, descending: bool) -> None:
        keys = ~_as_keys(x) if descending else _as_keys(x)
        vectors.store(self._frames.panels + index * keys.dtype.itemsize, keys)

    def argsort(
        self,
        frame: Frame,
        array: Array,
        index: Integer,
        stride: int,
        source: torch.dtype,
        size: int,
        count: int,
        ties: str,
    ) -> None:
        """Store the positions of the `count` smallest of `size` keys, `stride` elements apart."""
        dtype, start = key_dtype(source), self._frames.panels
        strides = sort_row_bytes(size, source), dtype.itemsize
        find_order(
            View(start, dtype, (SORT_ROWS, size), strides), count, method_for(ties, count, size)
        )
        for k in self._frames.whole_vectors(count, torch.int64):
            positions = self._elements.read(start + strides[0] + k * dtype.itemsize, dtype)
            self._frames.store(frame, array, index + k * stride, positions.to(torch.int64))
