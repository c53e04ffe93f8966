"""Writes a contraction, which is a convolution or a product of two of a frame's own matrices."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.cpu.frames import Array, Frame, Frames, Span
from torchnerv.compiler.backends.cpu.primitives import vectors
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Int,
    Integer,
    Variable,
    loop,
    prefetch,
    smaller,
)
from torchnerv.compiler.backends.cpu.primitives.target import CACHE_LINE
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, multiply_add, where
from torchnerv.compiler.ir.values import Shape
from torchnerv.compiler.passes.contractions import Tile

_FAR, _LARGE = 2**10, 2**17  # bytes from one channel to the next, and of all channels
_AHEAD, _MOST_TAPS = 3, 64  # channels that are fetched in advance, for a filter of up to that size
_MANY_TILES = 4  # along a loop, which threads can then share out evenly enough

Counters = Sequence[Integer]


class Strided(NamedTuple):
    """The element `start + sum(strides[k] * i[k])` of an array, for loop counters i."""

    array: Array
    start: int
    strides: Shape

    def bytes_to(self, place: Shape) -> int:
        """Return how much further on an element lies if the first counters rise by so much."""
        steps = zip(self.strides, place, strict=False)
        return sum(stride * count for stride, count in steps) * self.array.dtype.itemsize


class _Loop(NamedTuple):
    """A loop with that `size` and `step`, of whose turns this thread takes one of some parts."""

    size: int
    step: int
    share: tuple[Int, Int] | None = None

    @property
    def turns(self) -> int:
        return -(-self.size // self.step)

    def starts(self) -> Iterable[Integer]:
        if self.share is None:
            return loop(0, self.size, self.step) if self.turns > 1 else [0]
        part, parts = self.share
        first, stop = (self.turns * (part + k) // parts * self.step for k in (0, 1))
        return loop(first, stop, self.step)


def _counters(loops: Sequence[_Loop]) -> Iterator[list[Integer]]:
    """Yield the counters of nested loops.

    A last step that would pass the end starts earlier, and so repeats some of the one before.
    """
    if not loops:
        yield []
        return
    (size, step, _), *inner = loops
    for start in loops[0].starts():
        own = smaller(start, size - step) if size % step else start
        for rest in _counters(inner):
            yield [own, *rest]


class _Writer:
    """Writes the loops of one contraction. A cell is the place of a sum within the tile."""

    def __init__(
        self, frames: Frames, frame: Frame, sizes: Shape, factors: Sequence[Strided], tile: Tile
    ) -> None:
        self._frames, self._frame, self._elements = frames, frame, frames.elements
        self._sizes, self._factors, self._tile = sizes, factors, tile
        self._kept, self._steps = len(tile.counts), list(tile.counts)
        places: list[Sequence[int]] = [*map(range, tile.counts)]
        if (axis := tile.axis) < self._kept:
            self._steps[axis] = span = min(tile.counts[axis] * tile.lanes, sizes[axis])
            places[axis] = [min(k * tile.lanes, span - tile.lanes) for k in places[axis]]
        self._cells = [*product(*places)]

    def _address(self, x: Strided, counters: Counters) -> Int:
        index = sum(n * at for n, at in zip(x.strides, counters, strict=False) if n)
        address = self._frames.address(self._frame, x.array, x.start + index)
        return Int(address, x.strides[self._tile.axis] * x.array.dtype.itemsize)

    def _prefetch(self, x: Strided, counters: Counters) -> None:
        """Fetch a later channel's part, since a processor does not follow so many streams."""
        apart = abs(x.strides[self._kept]) * x.array.dtype.itemsize
        channels, *taps = self._sizes[self._kept :]
        if apart < _FAR or apart * channels < _LARGE or math.prod(taps) > _MOST_TAPS:
            return
        start, last = self._address(x, counters), -math.inf
        turns = product(self._cells, product(*map(range, taps)))
        firsts = {x.bytes_to((*cell, _AHEAD, *tap)) for cell, tap in turns}
        read = sorted(firsts | {at + start.stride * (self._tile.lanes - 1) for at in firsts})
        for at, following in zip(read, [*read[1:], math.inf], strict=True):
            if following - last > CACHE_LINE:
                prefetch(start + at)
                last = at

    def _terms(self, results: Counters) -> Iterator[tuple[Counters, Vector | None]]:
        """Yield the counters of all loops for each of a tile's terms, and the lanes that count."""
        axis, lanes, summed = self._tile.axis, self._tile.lanes, self._sizes[self._kept :]
        loops = [_Loop(size, 1) for k, size in enumerate(summed, self._kept) if k != axis]
        if axis < self._kept:
            for channel in _counters(loops[:1]):
                for x in self._factors:
                    self._prefetch(x, [*results, *channel])
                for taps in _counters(loops[1:]):
                    yield [*results, *channel, *taps], None
            return
        size, rest = self._sizes[axis], self._sizes[axis] % lanes
        for others in _counters(loops):
            before, after = [*results, *others[: axis - self._kept]], others[axis - self._kept :]
            for along in _counters([_Loop(size - rest, lanes)]):
                yield [*before, *along, *after], None
            if rest:
                is_new = [lane >= lanes - rest for lane in range(lanes)]
                yield [*before, size - lanes, *after], vectors.constant(is_new, torch.bool)

    def _add(self, sums: dict[Shape, Variable[Vector]], at: Counters, mask: Vector | None) -> None:
        """Add one term to each cell's sum."""
        starts = [self._address(x, at) for x in self._factors]
        offsets = {cell: [x.bytes_to(cell) for x in self._factors] for cell in sums}
        dtype, loaded = self._factors[0].array.dtype, dict[tuple[int, int], Vector]()
        # The factor that has fewer values stays in registers, while the other passes by.
        passing = max((0, 1), key=lambda k: len({own[k] for own in offsets.values()}))
        for cell in sorted(sums, key=lambda cell: offsets[cell][passing]):
            for k, offset in enumerate(offsets[cell]):
                if (k, offset) not in loaded:
                    loaded[k, offset] = self._elements.read(starts[k] + offset, dtype)
            (a, b), before = map(loaded.__getitem__, enumerate(offsets[cell])), sums[cell].value
            after = multiply_add(a, b, before)
            sums[cell].value = after if mask is None else where(mask, after, before)

    def _store(self, target: Strided, at: Counters, sums: dict[Shape, Variable[Vector]]) -> None:
        start, lanes = self._address(target, at), self._tile.lanes
        if self._tile.axis < self._kept:
            for cell, total in sums.items():
                self._elements.write(start + target.bytes_to(cell), total.value)
            return
        for first in range(0, len(self._cells), lanes):
            own = [sums[cell].value for cell in self._cells[first : first + lanes]]
            folded = vectors.fold_each(own, operator.add)
            for lane, cell in enumerate(self._cells[first : first + lanes]):
                vectors.store_number(start + target.bytes_to(cell), folded[lane])

    def _tiles(self, target: Strided, team: Span | None) -> list[_Loop]:
        """Return the loops over the tiles. A team shares out the features, if those are enough."""
        order = self._tile.order
        loops = [_Loop(self._sizes[k], self._steps[k]) for k in range(self._kept)]
        if team:
            features = [
                k for k in order if target.strides[k] == 1 and loops[k].turns >= _MANY_TILES
            ]
            k = max(features or order, key=lambda k: loops[k].turns)
            loops[k] = loops[k]._replace(share=(self._frames.part, team.parts))
        return [loops[k] for k in order]

    def write(self, target: Strided, team: Span | None) -> None:
        order, lanes, dtype = self._tile.order, self._tile.lanes, target.array.dtype
        for _ in self._elements.vectors(lanes, lanes):
            for outer in _counters(self._tiles(target, team)):
                at = [outer[order.index(k)] for k in range(self._kept)]
                sums = {cell: Variable(self._elements.constant(0, dtype)) for cell in self._cells}
                for counters, mask in self._terms(at):
                    self._add(sums, counters, mask)
                self._store(target, at, sums)


class Contractions:
    def __init__(self, frames: Frames) -> None:
        self._frames = frames

    def contract(
        self,
        frame: Frame,
        sizes: Shape,
        target: Strided,
        factors: Sequence[Strided],
        *tile: "int | Shape",
        team: Span | None = None,
    ) -> None:
        """Set `target` to a sum of the factors' products, given the fields of a `Tile`.

        Args:
            team: The step whose threads each do a part of it, if they share the frame.
        """
        _Writer(self._frames, frame, sizes, factors, Tile(*tile)).write(target, team)  # type: ignore[arg-type]
