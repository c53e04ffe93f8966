"""A loop as loop nests and matrix products on memory, which is the form that a backend takes.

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
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.order import sorting_cost
from torchnerv.compiler.ir.primitives import cost_of
from torchnerv.compiler.ir.values import Block, Shape, Value, ancestors

ALIGNMENT = 64  # bytes. A product writes whole vectors, so its rows have room up to a multiple.


class Phase(IntEnum):
    """When some work is done for a chunk of steps: before their loop, in it or after it."""

    BEFORE = 0
    LOOP = 1
    AFTER = 2


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def room_of(value: Value) -> Shape:
    """Return the shape of the memory that holds a value."""
    if value.op != "matmul" or value.size == value.shape[-1]:
        return value.shape
    *rows, width = value.shape
    return *rows, width + -width % (ALIGNMENT // value.dtype.itemsize)


class Access(NamedTuple):
    """The element `offset + sum(strides[k] * i[k])` of a value, for loop counters i."""

    array: Value
    offset: int
    strides: Shape


class Store(NamedTuple):
    """Loops of `sizes` that write `element`, which is a scalar expression of `load` leaves.

    Attributes:
        how: `set`, `add`, or the reduction that is taken over the loops in `reduced`. With
            `argsort`, the elements along that loop are sorted, and `target` is the first of their
            positions. Such a store has a nest of its own.
        element: A `load` that has an argument reads so many elements further on. If the whole is
            `at(value, offset)`, the value is likewise added further on.
    """

    phase: Phase
    sizes: Shape
    reduced: tuple[int, ...]
    how: str
    target: Access
    element: Value


class Product(NamedTuple):
    """A `matmul`. The strides of `operand` are along the axes of its shape."""

    phase: Phase
    result: Access
    operand: Access
    weight: Value
    block: Block


class OuterProduct(NamedTuple):
    """An `Outer` whose factors are in memory, with `depth` rows of each for a frame."""

    target: Value
    block: Block
    depth: int
    left: Access
    right: Access


class Nest(NamedTuple):
    """Stores that share their loops. The innermost `reduced` loops are those of its reductions."""

    sizes: Shape
    reduced: int
    stores: list[Store]

    def values(self) -> list[Value]:
        """Return the scalar expressions of its body, in order."""
        return ancestors(store.element for store in self.stores)


def accesses(stores: Sequence[Store], ops: Sequence[str] = ("load",)) -> list[Access]:
    """Return what the formulas of these stores read."""
    return [v.attr for v in ancestors(store.element for store in stores) if v.op in ops]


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
        replay: The forward pass with only the tape for its results. If both passes have it, the
            forward pass keeps only the carries at some steps, and the backward pass runs it from
            there. Their rows must be independent.
        has_dense_tape: Whether no product of either pass reads the tape, so that its rows need no
            gaps. Both passes must agree on that.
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
    replay: "Schedule | None" = None
    has_dense_tape: bool = False

    @property
    def has_independent_rows(self) -> bool:
        """Whether each frame goes through all its work without waiting for any other row."""
        others = self.phases[Phase.BEFORE], self.phases[Phase.AFTER], self.outers, self.products()
        return not any(others) and len(self.phases[Phase.LOOP]) <= 1

    def products(self, *phases: Phase) -> list[Product]:
        """Return the products of these phases, or of all."""
        segments = (segment for phase in phases or Phase for segment in self.phases[phase])
        return [product for segment in segments for product in segment.products]

    def nests(self, *phases: Phase) -> list[Nest]:
        """Return the nests of these phases, or of all."""
        segments = (segment for phase in phases or Phase for segment in self.phases[phase])
        return [nest for segment in segments for nest in segment.nests]

    def argsorts(self) -> list[Value]:
        """Return the values that the stores of that kind write."""
        stores = (store for nest in self.nests() for store in nest.stores)
        return [store.target.array for store in stores if store.how == "argsort"]

    def sorting_work(self) -> int:
        """Return the cost of one frame's sorting, counted in additions."""
        return sum(value.args[0].size * sorting_cost(value) for value in self.argsorts())

    def multiply_adds(self, *phases: Phase) -> int:
        """Return those of one frame's products in these phases, or in all."""
        return sum(p.result.array.size * len(p.block.depth) for p in self.products(*phases))

    def element_work(self) -> int:
        """Return the cost of one frame's nests, counted in additions."""
        return self.sorting_work() + sum(
            math.prod(nest.sizes) * cost_of(value)
            for nest in self.nests()
            for value in nest.values()
        )
