"""Finds the sums of products that use each factor many times, and a tile of registers for each.

They are convolutions, and products of two matrices that both differ from row to row. A tile keeps
the sums of several results at once, so that each element that it loads serves several of them.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from torchnerv.compiler.ir.schedule import Access, Nest, Schedule, Store
from torchnerv.compiler.ir.values import Shape

_LEAST_USES, _LEAST_TERMS = 2.5, 1024  # of the larger factor's elements, and of the whole sum
_LATENCY = 8  # of a multiply-add, counted in the multiply-adds that could start meanwhile
_FETCHED_BYTES = 128  # that come into the first-level cache for the cost of a multiply-add
_SHORT_STRIDE = 4  # up to which a backend can pick a vector's lanes from whole vectors


class Contraction(NamedTuple):
    """The sum of `factors[0] * factors[1]` over the last `reduced` loops of `sizes`."""

    sizes: Shape
    reduced: int
    target: Access
    factors: tuple[Access, Access]

    @property
    def kept(self) -> int:
        return len(self.sizes) - self.reduced


class Tile(NamedTuple):
    """The results whose sums stay in registers together.

    Where a loop's size is no multiple of the tile's, its last tile overlaps the one before.

    Attributes:
        axis, lanes: The loop that runs on vectors, and their length, which it has at least.
        counts: How many results, or vectors of them, it has along each loop that is not reduced.
        order: Those loops, with the outermost first.
        cost: Of the whole contraction, counted in multiply-adds of vectors.
    """

    axis: int
    lanes: int
    counts: Shape
    order: Shape
    cost: float = 0


def _extent(access: Access, sizes: Shape) -> int:
    """Return how many elements an access reads, or a bound on that."""
    pairs = [(abs(stride), size) for stride, size in zip(access.strides, sizes, strict=True)]
    reached = elements = 1
    for stride, size in sorted(pair for pair in pairs if pair[0]):
        further = reached + stride * (size - 1)
        elements = elements * size if stride >= reached else elements * further // reached
        reached = further
    return elements


def contraction_of(nest: Nest, store: Store) -> Contraction | None:
    """Return one of a nest's stores as a contraction, if it gains by a tile."""
    terms, factors = math.prod(nest.sizes), store.element.args
    if (store.how, store.element.op) != ("sum", "mul") or not store.element.dtype.is_floating_point:
        return None
    if any(factor.op != "load" or factor.args for factor in factors):
        return None
    if terms < max(_LEAST_TERMS, *(_LEAST_USES * _extent(x.attr, nest.sizes) for x in factors)):
        return None
    return Contraction(nest.sizes, nest.reduced, store.target, (factors[0].attr, factors[1].attr))


def divided(nest: Nest) -> tuple[list[Contraction], Nest]:
    """Return a nest's contractions, and the nest of its other stores."""
    found = [contraction_of(nest, store) for store in nest.stores]
    rest = [store for store, own in zip(nest.stores, found, strict=True) if own is None]
    return [*filter(None, found)], nest._replace(stores=rest)


def _counts(sizes: Shape, most: int) -> Iterator[Shape]:
    """Yield the tiles of at `most` so many sums, each the smallest that needs so many turns."""
    if not sizes:
        yield ()
        return
    size = sizes[0]
    for count in sorted({-(-size // -(-size // n)) for n in range(1, min(size, most) + 1)}):
        yield from ((count, *rest) for rest in _counts(sizes[1:], most // count))


def _moving_cost(stride: int, lanes: int) -> float:
    """Return the cost of loading or storing a vector whose lanes lie so far apart."""
    if stride in (0, 1):
        return 1 + stride  # a vector often crosses two cache lines
    return 3 * stride if 0 < stride <= _SHORT_STRIDE else 3 * lanes


def _elements_read(work: Contraction, tile: Tile) -> list[int]:
    """Return how many elements of each factor one tile reads."""
    spans = [n * tile.lanes if k == tile.axis else n for k, n in enumerate(tile.counts)]
    return [_extent(x, (*spans, *work.sizes[work.kept :])) for x in work.factors]


def _tiles(work: Contraction, axis: int, most_lanes: int, registers: int) -> Iterator[Tile]:
    lanes = min(most_lanes, 1 << work.sizes[axis].bit_length() - 1)
    sizes = tuple(-(-size // lanes) if k == axis else size for k, size in enumerate(work.sizes))
    kept, turns = sizes[: work.kept], math.prod(sizes[work.kept :])
    each = [_moving_cost(factor.strides[axis], lanes) for factor in work.factors]
    ending = 6 if axis >= work.kept else _moving_cost(work.target.strides[axis], lanes) + 1
    for counts in _counts(kept, registers * 3 // 4):
        sums = math.prod(counts)
        loads = [
            math.prod(count for count, stride in zip(counts, x.strides, strict=False) if stride)
            for x in work.factors
        ]
        if sums + min(loads) * (sums > min(loads)) + 1 > registers:
            continue
        loading = each[0] * loads[0] + each[1] * loads[1]
        turn = max(sums, loading, _LATENCY) + (sums + loading) / 16 + 1
        tiles = math.prod(-(-size // count) for size, count in zip(kept, counts, strict=True))
        tile = Tile(axis, lanes, counts, ())
        fetched = sum(_elements_read(work, tile)) * work.target.array.dtype.itemsize
        yield tile._replace(cost=tiles * (turns * turn + sums * ending + fetched / _FETCHED_BYTES))


def _ordered(work: Contraction, tile: Tile) -> Tile:
    """Let the factor of which a tile reads more stay in the cache from one tile to the next."""
    first, second = _elements_read(work, tile)
    larger = work.factors[second > first]
    return tile._replace(order=tuple(sorted(range(work.kept), key=lambda k: not larger.strides[k])))


@lru_cache(maxsize=256)
def best_tile(work: Contraction, vector_bytes: int, registers: int) -> Tile:
    """Return the tile that is likely to be fastest on a processor with so many such vectors."""
    lanes = vector_bytes // work.target.array.dtype.itemsize
    tiles = (
        tile for axis in range(len(work.sizes)) for tile in _tiles(work, axis, lanes, registers)
    )
    return _ordered(work, min(tiles, key=lambda tile: tile.cost))


def contraction_work(schedule: Schedule) -> tuple[int, float]:
    """Return the terms of a frame's contractions, and the cost of their tiles with AVX-512."""
    found = [work for nest in schedule.nests() for work in divided(nest)[0]]
    costs = (best_tile(work, vector_bytes=64, registers=32).cost for work in found)
    return sum(math.prod(work.sizes) for work in found), sum(costs)
