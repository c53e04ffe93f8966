"""Which lane each piece goes to, and at which step it starts."""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np


class Dealer:
    """Gives each piece to the lane that is free first."""

    def __init__(self, lanes: int) -> None:
        self._free = [(0, lane) for lane in range(lanes)]

    def deal(self, rows: int) -> tuple[int, int]:
        """The piece's first step, and its lane."""
        step, lane = self._free[0]
        heapq.heapreplace(self._free, (step + rows, lane))
        return step, lane


def lanes_in_turn(sizes: Iterable[int], lanes: int) -> np.ndarray:
    dealer = Dealer(lanes)
    return np.fromiter((dealer.deal(size)[1] for size in sizes), np.int64)


def shuffled(
    sizes: np.ndarray, longest_first: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[int, int, int]]:
    """Each piece's first step, lane and number, by that step.

    `longest_first` has the lanes of the pieces sorted by size. Pieces of one size trade places, and
    each lane's pieces are shuffled. So every epoch has lanes of the same, nearly equal lengths:
    Lightning asks only once for the number of batches.
    """
    lanes = np.empty_like(longest_first)
    lanes[np.lexsort((rng.random(len(sizes)), -sizes))] = longest_first
    pieces = np.lexsort((rng.random(len(sizes)), lanes))
    lanes = lanes[pieces]
    steps = np.cumsum(sizes[pieces]) - sizes[pieces]
    steps -= steps[lanes.searchsorted(lanes)]
    for i in steps.argsort(kind="stable"):
        yield int(steps[i]), int(lanes[i]), int(pieces[i])
