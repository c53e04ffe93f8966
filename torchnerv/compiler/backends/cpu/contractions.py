"""Writes a contraction, which is a convolution or a product of two of a frame's own matrices."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.cpu.dots import totals
from torchnerv.compiler.backends.cpu.frames import Array, Frame, Frames
from torchnerv.compiler.backends.cpu.primitives import vectors
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, Integer, Variable, loop, smaller
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, multiply_add, where
from torchnerv.compiler.ir.values import Shape


class Strided(NamedTuple):
    """The element `start + sum(strides[k] * i[k])` of an array, for loop counters i."""

    array: Array
    start: int
    strides: Shape


def _counters(loops: Sequence[tuple[int, int]]) -> Iterator[list[Integer]]:
    """Yield the counters of nested loops, given each one's size and step.

    A last step that would pass the end starts earlier, and so repeats some of the one before.
    """
    if not loops:
        yield []
        return
    (size, step), *inner = loops
    for start in loop(0, size, step) if size > step else [0]:
        own = smaller(start, size - step) if size % step else start
        for rest in _counters(inner):
            yield [own, *rest]


def _offset(strides: Shape, counters: Sequence[Integer]) -> Integer:
    return sum(stride * at for stride, at in zip(strides, counters, strict=False) if stride)


class Contractions:
    """Writes the tiles that `passes.contractions` has chosen."""

    def __init__(self, frames: Frames) -> None:
        self._frames, self._elements = frames, frames.elements

    def _address(self, frame: Frame, x: Strided, counters: Sequence[Integer], axis: int) -> Int:
        address = self._frames.address(frame, x.array, x.start + _offset(x.strides, counters))
        return Int(address, x.strides[axis] * x.array.dtype.itemsize)

    def _add_terms(
        self,
        sums: dict[Shape, Variable[Vector]],
        factors: Sequence[Strided],
        addresses: Sequence[Int],
        mask: Vector | None = None,
    ) -> None:
        """Add one term to each sum, which is keyed by its place in the tile."""
        dtype, loaded = factors[0].array.dtype, dict[tuple[int, Integer], Vector]()
        places = {cell: [_offset(x.strides, cell) for x in factors] for cell in sums}
        # The factor that has fewer values stays in registers, while the other passes by.
        passing = max((0, 1), key=lambda k: len({own[k] for own in places.values()}))
        for cell in sorted(sums, key=lambda cell: places[cell][passing]):
            for k, at in enumerate(places[cell]):
                if (k, at) not in loaded:
                    loaded[k, at] = self._elements.read(addresses[k] + at * dtype.itemsize, dtype)
            before = sums[cell].value
            after = multiply_add(*(loaded[key] for key in enumerate(places[cell])), before)
            sums[cell].value = after if mask is None else where(mask, after, before)

    def contract(
        self,
        frame: Frame,
        sizes: Shape,
        target: Strided,
        factors: Sequence[Strided],
        axis: int,
        lanes: int,
        counts: Shape,
        order: Shape,
    ) -> None:
        """Set `target` to the sum of the factors' products over the loops that have no count."""
        elements, kept, dtype = self._elements, len(counts), target.array.dtype
        steps = [min(n * lanes, sizes[k]) if k == axis else n for k, n in enumerate(counts)]
        places = (
            [min(j * lanes, steps[k] - lanes) if k == axis else j for j in range(count)]
            for k, count in enumerate(counts)
        )
        cells, others = [*product(*places)], [k for k in range(kept, len(sizes)) if k != axis]
        for _ in elements.vectors(lanes, lanes):
            for outer in _counters([(sizes[k], steps[k]) for k in order]):
                at: list[Integer] = [outer[order.index(k)] for k in range(kept)]
                sums = {cell: Variable(elements.constant(0, dtype)) for cell in cells}
                for inner in _counters([(sizes[k], 1) for k in others]):
                    for along, mask in self._summed_vectors(sizes[axis] * (axis >= kept), lanes):
                        known = dict(zip(others, inner, strict=True)) | {axis: along}
                        counters = [*at, *(known[k] for k in range(kept, len(sizes)))]
                        addresses = [self._address(frame, x, counters, axis) for x in factors]
                        self._add_terms(sums, factors, addresses, mask)
                address = self._address(frame, target, at, axis)
                results = {
                    _offset(target.strides, cell) * dtype.itemsize: total.value
                    for cell, total in sums.items()
                }
                self._store(address, results, folds=axis >= kept)

    @staticmethod
    def _summed_vectors(size: int, lanes: int) -> Iterator[tuple[Integer, Vector | None]]:
        """Yield the vectors along a loop that is summed over, with the lanes of each that count.

        A `size` of 0 stands for no such loop.
        """
        rest = size % lanes
        for (start,) in _counters([(size - rest, lanes)]):
            yield start, None
        if rest:
            yield (
                size - lanes,
                vectors.constant([k >= lanes - rest for k in range(lanes)], torch.bool),
            )

    def _store(self, address: Int, results: dict[Integer, Vector], folds: bool) -> None:
        """Write each result so many bytes further on. With `folds`, that is its lanes' sum."""
        if not folds:
            for offset, result in results.items():
                self._elements.write(address + offset, result)
            return
        offsets, lanes = list(results), self._elements.lanes
        for first in range(0, len(offsets), lanes):
            own = [results[offset] for offset in offsets[first : first + lanes]]
            folded = totals(own + [own[0].of(0)] * (lanes - len(own)))
            for lane, offset in enumerate(offsets[first : first + lanes]):
                vectors.store_number(address + offset, folded[lane])
