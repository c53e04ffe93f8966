"""Orders a loop's work, and gives each stored value its place.

The steps run in chunks. For each chunk, the three phases run in turn: before the loop, in it and
after it. A phase is a list of segments, and a segment is some nests that each row goes through,
followed by some products of all the rows.

| Buffer | Has a row for |
| --- | --- |
| `local` | The one frame that is going through a segment. |
| `step`, `carry`, `next` | Each row of a step. The last two change places after every step. |
| `chunk` | Each frame of a chunk. |
| `tape` | Each frame. The forward pass writes it for the backward pass. |
| `sums` | All frames together. |
| A leaf's name, such as `input0` | Whatever the caller's tensor has one for. |
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchnerv.compiler.ir.primitives import cost_of
from torchnerv.compiler.ir.values import Loop, Value, leaf
from torchnerv.compiler.passes.hoist import Phase
from torchnerv.compiler.passes.nests import Nest, accesses, fuse
from torchnerv.compiler.passes.stores import (
    ALIGNMENT,
    OuterProduct,
    Product,
    Store,
    lower_to_stores,
    room_of,
)

Time = tuple[Phase, int]  # the phase, and the number of the segment in it


class Place(NamedTuple):
    buffer: str
    offset: int  # bytes into a row


class Segment(NamedTuple):
    nests: list[Nest]
    products: list[Product]

    def works(self) -> list[Nest | Product]:
        return [*self.nests, *self.products]


class Schedule(NamedTuple):
    """All that a backend needs to make a kernel of a loop.

    Attributes:
        loop, tape: What it has been made of.
        backward: Whether the steps run from the last to the first.
        narrow: Whether vectors go across the rows. There are then no products.
        flushes: Whether subnormal numbers may count as zero.
        outers: They follow each chunk's last phase.
        widths: The bytes in a row of each of the kernel's own buffers.
    """

    loop: Loop
    tape: Sequence[Value]
    backward: bool
    narrow: bool
    flushes: bool
    carries: list[Value]
    phases: dict[Phase, list[Segment]]
    outers: list[OuterProduct]
    places: dict[Value, Place]
    widths: Counter[str]

    def products(self, *phases: Phase) -> list[Product]:
        """Return the products of these phases, or of all."""
        segments = (segment for phase in phases or Phase for segment in self.phases[phase])
        return [product for segment in segments for product in segment.products]

    def nests(self, *phases: Phase) -> list[Nest]:
        """Return the nests of these phases, or of all."""
        segments = (segment for phase in phases or Phase for segment in self.phases[phase])
        return [nest for segment in segments for nest in segment.nests]

    def multiply_adds(self, *phases: Phase) -> int:
        """Return those of one frame's products in these phases, or in all."""
        return sum(p.result.array.size * len(p.block.depth) for p in self.products(*phases))

    def element_work(self) -> int:
        """Return the cost of one frame's nests, counted in additions."""
        return sum(
            math.prod(nest.sizes) * cost_of(value)
            for nest in self.nests()
            for value in nest.values()
        )


def _reads(item: Store | Product) -> list[Value]:
    if isinstance(item, Product):
        return [item.operand.array]
    return [access.array for access in accesses([item])]


def _written(item: Store | Product) -> Value:
    return (item.result if isinstance(item, Product) else item.target).array


def _times(items: Sequence[Store | Product]) -> list[Time]:
    """Do everything as early as its phase allows, but spare the loop a segment where possible."""
    ready, times, reads = dict[Value, Time](), list[Time](), [*map(_reads, items)]
    for item, read in zip(items, reads, strict=True):
        phase, number = max([(item.phase, 0), *(ready[array] for array in read if array in ready)])
        times.append((phase, number))
        done = phase, number + isinstance(item, Product)
        ready[_written(item)] = max(done, ready.get(_written(item), done))

    start, needed = (Phase.LOOP, 0), set[Value]()
    opening = [k for k, time in enumerate(times) if time == start]
    if any(isinstance(items[k], Product) for k in opening):
        for k in reversed(opening):
            if isinstance(items[k], Product) or _written(items[k]) in needed:
                needed.update(reads[k])
            else:
                times[k] = Phase.LOOP, 1
    return times


class _Allocator:
    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self.places, self.widths = dict[Value, Place](), Counter[str]()

    def take(self, buffer: str, values: Iterable[Value], packed: bool = False) -> None:
        for value in values:
            self.places[value] = Place(buffer, self.widths[buffer])
            size = math.prod(room_of(value)) * value.dtype.itemsize
            self.widths[buffer] += size + -size % (4 if packed else self._alignment)


def schedule(
    loop: Loop,
    tape: Sequence[Value] = (),
    backward: bool = False,
    narrow: bool = False,
    flushes: bool = False,
) -> Schedule:
    """Return the schedule of a loop with no gradient rules in it.

    Args:
        tape: All `tape` leaves of the forward pass, which the backward pass may not all read.
    """
    items, outers, taped = lower_to_stores(loop)
    assert not narrow or all(isinstance(item, Store) for item in (*items, *outers))
    at = defaultdict[Time, list[Store | Product]](list)
    for item, time in zip(items, _times(items), strict=True):
        at[time].append(item)
    segments = {
        time: Segment(
            fuse([item for item in at[time] if isinstance(item, Store)]),
            [item for item in at[time] if isinstance(item, Product)],
        )
        for time in sorted(at)
    }

    # A product works on all rows at once, so it counts as a time of its own.
    touched = defaultdict[Value, set[Time]](set)
    for time, (nests, products) in segments.items():
        for access in (access for nest in nests for access in accesses(nest.stores)):
            touched[access.array].add(time)
        for access in (access for p in products for access in (p.result, p.operand)):
            touched[access.array].add((time[0], -1))
    for access in (access for outer in outers for access in (outer.left, outer.right)):
        touched[access.array].add((Phase.AFTER, -1))
    for time, (nests, _) in segments.items():
        for nest in nests:
            targets = [store.target.array for store in nest.stores]
            live = [array in touched or array in taped or not array.args for array in targets]
            nest.stores[:] = (store for store, kept in zip(nest.stores, live, strict=True) if kept)
            for store in nest.stores:
                touched[store.target.array].add(time)

    memory = _Allocator(4 if narrow else ALIGNMENT)
    whole = [value for value in tape if value.size * value.dtype.itemsize % ALIGNMENT == 0]
    memory.take("tape", [*whole, *(value for value in tape if value not in whole)], packed=True)
    memory.take("carry", loop.carries)
    memory.take("next", (leaf("next", carry.attr, carry) for carry in loop.carries))
    for value, times in touched.items():
        if value in taped:
            memory.places[value] = memory.places[taped[value]]
        elif value.op == "weight_grad":
            memory.take("sums", [value])
        elif not value.args:
            memory.places.setdefault(value, Place(value.name, 0))
        elif len(times) == 1 and min(times)[1] >= 0:
            memory.take("local", [value])
        else:
            memory.take("step" if {p for p, _ in times} == {Phase.LOOP} else "chunk", [value])
    by_phase = {p: [segment for (own, _), segment in segments.items() if own == p] for p in Phase}
    return Schedule(
        loop,
        tape,
        backward,
        narrow,
        flushes,
        list(loop.carries),
        by_phase,
        outers,
        memory.places,
        memory.widths,
    )
