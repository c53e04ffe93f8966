"""Divides each row of a loop into parts that never read each other's values, as heads are.

Workers can then take a part each through all steps, and need no barrier between them. A part is a
stretch of the outermost axis of each value that is divided. What all parts need, each computes.
"""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.schedule import Access, Nest, Phase, Product, Schedule, room_of
from torchnerv.compiler.ir.values import REDUCTIONS, Shape, Value
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.passes.hoist import copy_in, needed_in_order

CARRIES = "carry", "carry_grad", "next"


class Parts(NamedTuple):
    """How the steps of a schedule are divided.

    Attributes:
        axes: By the id of each nest and product that is divided, the loop that is.
        divided: The `identity` of each array of which a worker reads only its own part.
    """

    number: int = 1
    axes: dict[int, int] = {}  # noqa: RUF012
    divided: frozenset[Hashable] = frozenset()


def identity(array: Value) -> Hashable:
    """Return a key that is the same for a carry and for its next value."""
    return ("carry", array.attr) if array.op in CARRIES else array


def outermost(shape: Shape) -> int:
    """Return the first axis that is longer than 1, or -1."""
    return next((axis for axis, size in enumerate(shape) if size > 1), -1)


@verified
def with_late_reductions(loop: Loop, parts: int) -> Loop:
    """Leave to after the loop what would join the parts in a reduction that no carry needs."""
    feeding = needed_in_order(loop)

    def partial(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op not in REDUCTIONS or value in feeding:
            return None
        shape = args[0].shape
        if (axis := outermost(shape)) not in value.attr or shape[axis] % parts:
            return None
        reduce = getattr(Value, value.op)
        apart = args[0].reshape((*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :]))
        own = reduce(apart, [k + 1 for k in value.attr])
        return reduce(copy_in(Phase.AFTER, own), [axis]).reshape(value.shape)

    return loop.rewritten({}, partial)


class _Use(NamedTuple):
    access: Access
    sizes: Shape
    writes: bool
    is_indirect: bool = False

    def keeps_to_its_part(self, axis: int) -> bool:
        array, offset, strides = self.access
        spans = [strides[k] * (size - 1) for k, size in enumerate(self.sizes) if k != axis]
        lowest, highest = (offset + sum(pick(span, 0) for span in spans) for pick in (min, max))
        covers = strides[axis] * self.sizes[axis] == math.prod(room_of(array))
        return covers and lowest >= 0 and highest < strides[axis] and not self.is_indirect


def _uses(work: Nest | Product) -> Iterator[_Use]:
    if isinstance(work, Product):
        *outer, width = work.result.array.shape
        yield _Use(work.operand, (*outer, len(work.block.depth)), False)
        yield _Use(work.result, (*outer, width), True)
        return
    for value in work.values():
        if value.op == "load":
            yield _Use(value.attr, work.sizes, False, bool(value.args))
    for store in work.stores:
        yield _Use(store.target, work.sizes, True, store.element.op == "at")


def _candidates(work: Nest | Product, parts: int) -> list[int]:
    if isinstance(work, Product):
        return [0] if work.weight.shape[:-2] == (parts,) else []
    kept = work.sizes[: len(work.sizes) - work.reduced]
    return [axis for axis, size in enumerate(kept) if size % parts == 0]


def divide(schedule: Schedule, parts: int) -> Parts | None:
    """Return the division into so many parts, or None if the largest carry cannot be divided."""
    works = [work for segment in schedule.phases[Phase.LOOP] for work in segment.works()]
    uses = {id(work): [*_uses(work)] for work in works}
    every = [use for own in uses.values() for use in own]
    written = {identity(use.access.array) for use in every if use.writes}
    read = {identity(use.access.array) for use in every if not use.writes}
    divided = written & read | {*map(identity, schedule.carries)}
    inner, axes = frozenset(divided), dict[int, int]()

    def fits(use: _Use, axis: int) -> bool:
        if (key := identity(use.access.array)) in inner:
            return key in divided and use.keeps_to_its_part(axis)
        if use.is_indirect and use.writes:  # another part may have yet to write its zeros there
            return not use.access.array.args
        return not use.writes or bool(use.access.strides[axis])

    def misfits(work: Nest | Product, axis: int) -> set[Hashable]:
        own = (use for use in uses[id(work)] if axis < 0 or not fits(use, axis))
        return {identity(use.access.array) for use in own} & divided

    while True:  # an array that is not divided after all may stop others from being so
        before = len(divided)
        for work in works:
            writes = [use for use in uses[id(work)] if use.writes]
            able = (a for a in _candidates(work, parts) if all(fits(use, a) for use in writes))
            axis = axes[id(work)] = min(able, key=lambda a: len(misfits(work, a)), default=-1)
            divided -= misfits(work, axis)
        if len(divided) == before:
            break
    for work in (work for work in works if axes[id(work)] < 0):
        # Each part would add to the same memory, or all would need every head's weights.
        if isinstance(work, Product) or any(s.element.op == "at" for s in work.stores):
            return None
    largest = max(schedule.carries, key=lambda carry: carry.size, default=None)
    if largest is None or identity(largest) not in divided:
        return None
    return Parts(parts, {key: axis for key, axis in axes.items() if axis >= 0}, frozenset(divided))
