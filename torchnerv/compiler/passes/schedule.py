"""Orders a loop's work, and gives each stored value its place, which makes a `Schedule`."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.schedule import (
    ALIGNMENT,
    OuterProduct,
    Phase,
    Place,
    Product,
    Schedule,
    Segment,
    Store,
    accesses,
    room_of,
)
from torchnerv.compiler.ir.values import Value, leaf
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.passes.nests import fuse
from torchnerv.compiler.passes.stores import lower_to_stores

Time = tuple[Phase, int]  # the phase, and the number of the segment in it


def _reads(item: Store | Product) -> list[Value]:
    if isinstance(item, Product):
        return [item.operand.array]
    return [access.array for access in accesses([item])]


def _written(item: Store | Product) -> Value:
    return (item.result if isinstance(item, Product) else item.target).array


def _times(items: Sequence[Store | Product]) -> list[Time]:
    """Return each item's time: the earliest in its phase, unless a later one saves a segment."""
    ready, times, reads = dict[Value, Time](), list[Time](), [*map(_reads, items)]
    for item, read in zip(items, reads, strict=True):
        phase, number = max([(item.phase, 0), *(ready[array] for array in read if array in ready)])
        times.append((phase, number))
        done = phase, number + 1 if isinstance(item, Product) else number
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


def _segments(items: Sequence[Store | Product]) -> dict[Time, Segment]:
    """Return the work that is done at each time, in order."""
    at = defaultdict[Time, list[Store | Product]](list)
    for item, time in zip(items, _times(items), strict=True):
        at[time].append(item)
    return {
        time: Segment(
            fuse([item for item in at[time] if isinstance(item, Store)]),
            [item for item in at[time] if isinstance(item, Product)],
        )
        for time in sorted(at)
    }


def _live_ranges(
    segments: dict[Time, Segment], outers: list[OuterProduct], taped: Container[Value]
) -> dict[Value, set[Time]]:
    """Return the times at which each array is used, and drop the stores that nothing reads."""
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
    return touched


def _allocated(
    loop: Loop,
    tape: Sequence[Value],
    taped: dict[Value, Value],
    touched: dict[Value, set[Time]],
    alignment: int,
) -> _Allocator:
    """Give each array a place in the smallest buffer that keeps it for all of its times."""
    memory = _Allocator(alignment)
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
    return memory


@verified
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
    segments = _segments(items)
    touched = _live_ranges(segments, outers, taped)
    memory = _allocated(loop, tape, taped, touched, 4 if narrow else ALIGNMENT)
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
