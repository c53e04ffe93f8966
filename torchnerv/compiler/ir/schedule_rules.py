"""What a schedule must keep to, for the verifier.

Each access stays within its array, and nothing is read before it is written. A value lies in a
buffer that keeps it until its last use, in bytes of its own. All of the loop's results are written.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torchnerv.compiler.ir.loop import ROLES, SUMS, Use
from torchnerv.compiler.ir.printer import type_of
from torchnerv.compiler.ir.schedule import (
    Access,
    Nest,
    OuterProduct,
    Phase,
    Product,
    Schedule,
    dense_strides,
    room_of,
)
from torchnerv.compiler.ir.type_rules import value_fault
from torchnerv.compiler.ir.values import Shape, Value, leaf

Faults = Iterator[tuple[Value, str]]


class _Touch(NamedTuple):
    """An access over loops of `sizes`. What an index adds to it at run time is not known here."""

    access: Access
    sizes: Shape
    use: Use


class _Work(NamedTuple):
    """A nest or a product, in the order in which a frame meets them."""

    phase: Phase
    segment: int
    is_nest: bool
    touches: list[_Touch]


def _nest_touches(nest: Nest) -> list[_Touch]:
    loads = (value for value in nest.values() if value.op == "load")
    touches = [_Touch(load.attr, nest.sizes, Use.READ) for load in loads]
    for store in nest.stores:
        use = Use.ADD if store.how == "add" else Use.WRITE
        target, sizes = store.target, nest.sizes
        if store.how == "argsort":  # whose last loop writes the positions
            axis, shape = target.array.attr.axis, target.array.shape
            target = target._replace(strides=(*target.strides[:-1], dense_strides(shape)[axis]))
            sizes = *sizes[:-1], shape[axis]
        touches.append(_Touch(target, sizes, use))
    return touches


def _product_touches(product: Product) -> list[_Touch]:
    *rows, width = product.result.array.shape
    return [
        _Touch(product.operand, (*rows, len(product.block.depth)), Use.READ),
        _Touch(product.result, (*rows, width), Use.WRITE),
    ]


def _outer_touches(outer: OuterProduct) -> list[_Touch]:
    target, block, depth, left, right = outer
    return [
        _Touch(factor, (*target.shape[:-2], depth, len(side)), Use.READ)
        for factor, side in ((left, block.rows), (right, block.columns))
    ]


def _works(schedule: Schedule) -> Iterator[_Work]:
    for phase in Phase:
        for k, (nests, products) in enumerate(schedule.phases[phase]):
            yield from (_Work(phase, k, True, _nest_touches(nest)) for nest in nests)
            # The products of a segment may run in any order, so they count as one.
            yield _Work(phase, k, False, [t for p in products for t in _product_touches(p)])
    touches = [touch for outer in schedule.outers for touch in _outer_touches(outer)]
    yield _Work(Phase.AFTER, len(schedule.phases[Phase.AFTER]), False, touches)


def _formula_faults(nest: Nest) -> Faults:
    for value in nest.values():
        if value.op == "load" and value.dtype != value.attr.array.dtype:
            yield value.attr.array, f"is loaded as {value.dtype}"
        if value.op not in ("load", "position", "at") and (fault := value_fault(value)):
            yield nest.stores[0].target.array, f"has in its nest a {value.op} that {fault}"
    for store in nest.stores:
        array, _, strides = store.target
        takes = array.args[0].dtype if store.how == "argsort" else array.dtype
        if store.element.dtype != takes or store.element.shape:
            yield array, f"is given elements of {type_of(store.element)}"
        kept = len(strides) - nest.reduced if store.reduced else len(strides)
        if store.element.op != "at" and [bool(s) for s in strides] != [
            k < kept for k in range(len(strides))
        ]:
            yield array, f"is written with the strides {list(strides)} by a {store.how}"


def _bounds_fault(touch: _Touch) -> str | None:
    (array, offset, strides), sizes = touch.access, touch.sizes
    if len(strides) != len(sizes):
        return f"has {len(strides)} strides in {len(sizes)} loops"
    spans = [stride * (size - 1) for stride, size in zip(strides, sizes, strict=True)]
    lowest, highest = (offset + sum(pick(span, 0) for span in spans) for pick in (min, max))
    if lowest < 0 or highest >= (room := math.prod(room_of(array))):
        return f"has {room} elements, but is accessed from {lowest} to {highest}"
    return None


def _lasts(buffer: str, first: _Work, later: _Work) -> bool:
    """Whether a buffer keeps a value from the work that writes it to one that uses it."""
    if buffer == "local":
        return first[:3] == later[:3] == (first.phase, first.segment, True)
    if buffer in ("step", "carry", "next"):
        return first.phase == later.phase == Phase.LOOP
    return True


def _is_given(array: Value, schedule: Schedule) -> bool:
    """Whether an array has its elements before any work of a step."""
    if array.op == "tape":
        return array not in schedule.loop.results
    return array in schedule.carries or (array.op in ROLES and ROLES[array.op].use is Use.READ)


def _order_faults(schedule: Schedule, works: list[_Work]) -> Faults:
    writers = defaultdict[Value, list[int]](list)
    for k, work in enumerate(works):
        for touch in work.touches:
            if touch.use is not Use.READ:
                writers[touch.access.array].append(k)
    for k, work in enumerate(works):
        for touch in work.touches:
            array, is_given = touch.access.array, _is_given(touch.access.array, schedule)
            if fault := _bounds_fault(touch):
                yield array, fault
            if array not in schedule.places:
                yield array, "has no place in memory"
                continue
            own = writers.get(array, [])
            if is_given and touch.use is not Use.READ:
                yield array, "is written, but may only be read"
            elif not is_given and touch.use is Use.READ and max(own, default=k) >= k:
                yield array, "is read before it is written"
            elif touch.use is Use.ADD and array.op not in SUMS and own[0] >= k:
                yield array, "is added to before it is written"
            buffer = schedule.places[array].buffer
            if not _lasts(buffer, works[own[0]] if own else work, work):
                yield array, f"is used where the buffer `{buffer}` does not keep it"


def _coverage_faults(schedule: Schedule, works: list[_Work]) -> Faults:
    """Count the elements that are written of each result, and of all else that is written."""
    written = defaultdict[Value, int](int)
    for access, sizes, use in (touch for work in works for touch in work.touches):
        if use is not Use.READ:
            long = (size for size, stride in zip(sizes, access.strides, strict=False) if stride)
            written[access.array] += math.prod(long) if use is Use.WRITE else 0
    for target in schedule.loop.results:
        if target.op in SUMS and target not in written:
            yield target, "is never added to"
    filled = {schedule.places.get(array) for array in written}
    nexts = (leaf("next", carry.attr, carry) for carry in schedule.carries)
    for array in dict.fromkeys([*written, *nexts, *schedule.loop.results]):
        if array.op == "tape":
            if schedule.places.get(array) not in filled:
                yield array, "is never written"
        elif array.op not in SUMS and (count := written.get(array, 0)) != array.size:
            yield array, f"has {array.size} elements, of which {count} are written"


def _overlap_faults(schedule: Schedule) -> Faults:
    by_buffer = defaultdict[str, list[tuple[int, int, Value]]](list)
    for value, (buffer, offset) in schedule.places.items():
        # A taped value lies in the place of its `tape` leaf.
        if buffer != value.name and (buffer != "tape" or value.op == "tape"):
            end = offset + math.prod(room_of(value)) * value.dtype.itemsize
            by_buffer[buffer].append((offset, end, value))
            if end > schedule.widths[buffer]:
                yield value, f"ends beyond a row of the buffer `{buffer}`"
    for buffer, spans in by_buffer.items():
        for (_, end, _), (start, _, value) in pairwise(sorted(spans, key=lambda span: span[0])):
            if start < end:
                yield value, f"overlaps another value in the buffer `{buffer}`"


def schedule_faults(schedule: Schedule) -> Faults:
    """Yield each array that breaks a rule, with a phrase that says how."""
    works = [*_works(schedule)]
    for nest in schedule.nests():
        yield from _formula_faults(nest)
    yield from _order_faults(schedule, works)
    yield from _coverage_faults(schedule, works)
    yield from _overlap_faults(schedule)
