"""The ways of running a loop that may fit a chip, best first.

| Kind | A program takes | Products in the loop |
| --- | --- | --- |
| `registers` | Some rows, or a part of their features, through all steps | None, or as sums |
| `dot` | 16 rows, or one head of them, through all steps | `tl.dot`, on resident weights |
| `graph` | Some rows through the work between two products | torch's, between the kernels |
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.triton.chip import Chip
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.schedule import Nest, Phase, Schedule
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.passes.narrow import without_products
from torchnerv.compiler.passes.parts import Parts, divide, outermost, with_late_reductions
from torchnerv.compiler.passes.products import by_gates, inner_products, isolated
from torchnerv.compiler.passes.schedule import schedule
from torchnerv.compiler.passes.sums import with_wide_sums

DOT_ROWS = 16  # the fewest that the matrix units take, which is also the least depth and width
_LEAST_SHARE = 128  # elements for one program
_SPARE_BYTES = 32_768  # of shared memory beside the weights, for operands and changes of layout
_TILES_IN_REGISTERS = 16  # as many values of a nest as may be alive at once


def padded(size: int) -> int:
    """Return the next power of two, which every axis of a Triton tensor is."""
    return 1 << (size - 1).bit_length()


def tile_elements(chip: Chip) -> int:
    """Return the most elements that a program works on at once."""
    return chip.registers // _TILES_IN_REGISTERS


class Strategy(NamedTuple):
    kind: str
    schedule: Schedule
    parts: Parts = Parts()

    def sizes(self, nest: Nest) -> tuple[int, ...]:
        """Return those of a nest's loops within one program."""
        axis = self.parts.axes.get(id(nest))
        return tuple(n // self.parts.number if k == axis else n for k, n in enumerate(nest.sizes))

    def largest(self, nests: Sequence[Nest]) -> int:
        """Return the most elements that any of these nests has in one row of a program."""
        return max((math.prod(map(padded, self.sizes(nest))) for nest in nests), default=1)

    def rows(self, nests: Sequence[Nest], has_dots: bool) -> int:
        """Return how many rows a program takes through these nests."""
        return DOT_ROWS if has_dots else max(1, min(32, _LEAST_SHARE // self.largest(nests)))


def _scheduled(loop: Loop, like: Schedule) -> Schedule:
    return schedule(loop, like.tape, like.backward)


def _divided(kind: str, loop: Loop, like: Schedule, numbers: Sequence[int]) -> Strategy:
    """Return the strategy with the first of those numbers of parts that the loop allows."""
    for number in numbers:
        own = _scheduled(with_late_reductions(loop, number), like)
        if parts := divide(own, number):
            return Strategy(kind, own, parts)
    return Strategy(kind, _scheduled(loop, like))


def _numbers_of_parts(loop: Loop, chip: Chip) -> list[int]:
    carry = max(loop.carries, key=lambda carry: carry.size, default=None)
    if carry is None or carry.size == 1:
        return []
    length = carry.shape[outermost(carry.shape)]
    divisors = [n for n in range(2, length + 1) if length % n == 0]
    enough = [n for n in divisors if carry.size // n >= _LEAST_SHARE]
    if carry.size // max(enough, default=1) > tile_elements(chip):  # the length has few divisors
        enough = divisors[: len(enough) + 1]
    return enough[-1:]


def _heads(product: Value) -> int:
    return math.prod(product.args[1].shape[:-2])


def _suits_dot(product: Value) -> bool:
    one_vector = product.size == _heads(product) * product.shape[-1]
    return one_vector and 2 * min(map(len, product.attr[:2])) > DOT_ROWS


def _with_dots(loop: Loop, like: Schedule, chip: Chip) -> Strategy | None:
    """Give the products to `tl.dot`, if their weights fit in shared memory."""
    loop = by_gates(loop)
    loop = without_products(loop, {p for p in inner_products(loop) if not _suits_dot(p)})
    if len(heads := {*map(_heads, products := inner_products(loop))}) != 1:
        return None
    strategy = _divided("dot", loop, like, [n for n in heads if n > 1])
    blocks = {(p.args[1], p.attr): math.prod(padded(len(n)) for n in p.attr[:2]) for p in products}
    resident = sum(size * weight.dtype.itemsize for (weight, _), size in blocks.items())
    exact = {torch.float64} if chip.tf32 else {torch.float64, torch.float32}
    # Without the matrix units, a product is unrolled and takes registers for all of its weights.
    unrolled = sum(size * w.dtype.itemsize for (w, _), size in blocks.items() if w.dtype in exact)
    nests = strategy.schedule.nests(Phase.LOOP)
    fits = (
        {strategy.parts.number} == heads
        and resident + _SPARE_BYTES <= chip.shared_bytes
        and unrolled <= chip.registers // 2
        and DOT_ROWS * strategy.largest(nests) <= 2 * tile_elements(chip)
    )
    return strategy if fits else None


def _with_sums(loop: Loop, like: Schedule, chip: Chip) -> Strategy | None:
    """Turn products into sums, if the weights that each step then reads fit the L1 cache."""
    products = inner_products(loop)
    heads = sorted({*map(_heads, products)} - {1})
    strategy = _divided("registers", without_products(loop, {*products}), like, heads[:1])
    read = sum(p.size * len(p.attr.depth) * p.dtype.itemsize for p in products)
    return strategy if read // strategy.parts.number + _SPARE_BYTES <= chip.shared_bytes else None


def _as_graph(loop: Loop, like: Schedule) -> Strategy:
    own = _scheduled(isolated(loop, results=False), like)
    if any(own.places[p.result.array].buffer != "step" for p in own.products(Phase.LOOP)):
        own = _scheduled(isolated(loop, results=True), like)
    return Strategy("graph", own)


def strategies(given: Schedule, chip: Chip) -> Iterator[Strategy]:
    """Yield those that are likely to fit. The last one fits any chip."""
    loop = with_wide_sums(given.loop)
    if not inner_products(loop):
        yield _divided("registers", loop, given, _numbers_of_parts(loop, chip))
        return
    for attempt in (_with_dots, _with_sums):
        if strategy := attempt(loop, given, chip):
            yield strategy
    yield _as_graph(loop, given)
