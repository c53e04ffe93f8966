"""A stable sort of integer keys with no branch on their values: Batcher's bitonic network.

Each comparison puts the smaller entry first. So the vectors that a power of two would add after the
last one need not exist, since they would never move.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Int,
    Variable,
    loop,
    smaller,
    when,
    while_loop,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, constant, shuffle, where
from torchnerv.compiler.backends.cpu.primitives.views import View

_AT_ONCE = 4  # vectors, since each exchange within one must wait for the last


class _Entries(NamedTuple):
    """A vector of keys, and their positions, which decide between equal keys."""

    keys: Vector
    positions: Vector

    def precede(self, other: "_Entries") -> Vector:
        tied = self.keys == other.keys
        return (self.keys < other.keys) | (tied & (self.positions < other.positions))

    def replaced(self, condition: Vector, other: "_Entries") -> "_Entries":
        return _Entries(*(where(condition, new, old) for new, old in zip(other, self, strict=True)))

    def partners(self, mask: int) -> "_Entries":
        """Return for each lane the one whose number differs from its own in the bits of a mask."""
        return _Entries(*(shuffle(x, x, (lane ^ mask for lane in range(x.lanes))) for x in self))

    def exchanged(self, mask: int) -> "_Entries":
        """Put each lane and its partner in order."""
        other, lanes = self.partners(mask), range(self.keys.lanes)
        is_later = constant([lane > lane ^ mask for lane in lanes], torch.bool)
        return self.replaced(other.precede(self) ^ is_later, other)


def _halves(size: int) -> list[int]:
    """Return half of a power of two, half of that, and so on down to 1."""
    return [size >> k for k in range(1, size.bit_length())]


class _Network:
    def __init__(self, keys: View, positions: View, vectors: Int) -> None:
        self._rows, self._lanes, self._vectors = (keys, positions), keys.lanes, vectors

    def _load(self, vector: Int) -> _Entries:
        return _Entries(*(row.load(vector * self._lanes) for row in self._rows))

    def _store(self, vector: Int, entries: _Entries) -> None:
        for row, x in zip(self._rows, entries, strict=True):
            row.store(vector * self._lanes, x)

    def within_vectors(self, masks: Sequence[int]) -> None:
        """Exchange the lanes of each vector with their partners, for one mask after another."""
        for first in loop(0, self._vectors, _AT_ONCE):
            vectors = [smaller(first + k, self._vectors - 1) for k in range(_AT_ONCE)]
            group = [*map(self._load, vectors)]
            for mask in masks:
                group = [entries.exchanged(mask) for entries in group]
            for vector, entries in zip(vectors, group, strict=True):
                self._store(vector, entries)

    def across_vectors(self, half: Int, mirrored: bool) -> None:
        """Compare the two halves of each block of vectors, side by side or as mirror images."""
        turn = self._lanes - 1 if mirrored else 0
        for pair in loop((self._vectors + 2 * half - 1 & -2 * half) >> 1):
            start, offset = 2 * (pair & -half), pair & half - 1
            first = start + offset
            second = start + 2 * half - 1 - offset if mirrored else first + half
            with when(second < self._vectors):
                a, b = self._load(first), self._load(second).partners(turn)
                swapped = b.precede(a)
                self._store(first, a.replaced(swapped, b))
                self._store(second, b.replaced(swapped, a).partners(turn))


def sort_stably(keys: View, positions: View, vectors: Int) -> None:
    """Sort so many whole vectors of two rows by their keys, and then by their positions."""
    network, lanes = _Network(keys, positions, vectors), keys.lanes
    runs = reversed(_halves(lanes))
    network.within_vectors([mask for run in runs for mask in (2 * run - 1, *_halves(run))])
    run = Variable(Int(1))  # the vectors in each stretch that is sorted so far
    for _ in while_loop(lambda: run.value < vectors):
        network.across_vectors(run.value, mirrored=True)
        half = Variable(run.value >> 1)
        for _ in while_loop(lambda: half.value > 0):  # noqa: B023 (it is called at once)
            network.across_vectors(half.value, mirrored=False)
            half.value >>= 1
        network.within_vectors(_halves(lanes))
        run.value *= 2
