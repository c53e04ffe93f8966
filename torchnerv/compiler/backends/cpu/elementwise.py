"""A kernel's element-wise work: loops over vectors, operations, loads, stores and reductions."""

import math
import operator
from collections.abc import Callable, Iterator

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives import functions, scalars, vectors
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, Integer, Variable, builder
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, where

_MOST_SHUFFLED = 4  # the largest stride at which lanes are picked from whole vectors


def _add(a: Vector, b: Vector) -> Vector:
    return a | b if a.dtype == torch.bool else a + b


def _floor_divide(a: Vector, b: Vector) -> Vector:
    """Divide integers. A processor would trap on a divisor of 0, and on one of -1 at the limit."""
    if not a.dtype.is_signed:
        return a.like(builder().udiv(a.value, where(b == 0, 1, b).value))
    unsafe = (b == 0) | (b == -1)
    b = where(unsafe, 1, b)
    quotient, rest = (a.like(how(a.value, b.value)) for how in (builder().sdiv, builder().srem))
    return where(unsafe, -a, quotient - ((rest != 0) & ((a ^ b) < 0)).to(a.dtype))


_FUNCTIONS = "floor ceil round trunc sqrt exp expm1 log log1p sigmoid tanh erf atan sin cos power"

OPERATIONS: dict[str, Callable[..., Vector]] = {
    "add": _add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": operator.abs,
    "maximum": vectors.maximum,
    "minimum": vectors.minimum,
    "where": where,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "bit_not": operator.invert,
    "floor_divide": _floor_divide,
    "fmod": lambda a, b: a.like(builder().frem(a.value, b.value)),
    "scramble": functions.scramble,
    "cast": Vector.to,
    **{name: getattr(functions, name) for name in _FUNCTIONS.split()},
}
"""For each element-wise operation of the lowered form, what writes it.

No product is fused with a sum, so that a value that the backward pass computes again is equal to
the forward pass's, bit for bit.
"""


class Elementwise:
    """Writes loops over vectors, and the loads and stores within them.

    Attributes:
        lanes: Of the vectors in the loop that is being written.
        valid: How many of them hold elements. The others may hold anything.
    """

    def __init__(self) -> None:
        self.lanes = self.valid = 1

    def loop(self, size: int, copies: int = 1) -> Iterator[Int]:
        """Yield the index of `size` elements, in a loop with so many `copies` of its body."""
        looped = size - size % copies if size >= 2 * copies else 0
        for start in scalars.loop(0, looped, copies) if looped else ():
            yield from (start + k for k in range(copies))
        yield from map(Int, range(looped, size))

    def vectors(self, size: int, lanes: int, copies: int = 1) -> Iterator[Int]:
        """Yield the index of the whole vectors among `size` elements, and then that of the rest."""
        whole, before = size - size % lanes, (self.lanes, self.valid)
        self.lanes = self.valid = lanes
        for number in self.loop(size // lanes, copies):
            yield Int(number * lanes, stride=1)
        if whole < size:
            self.valid = size - whole
            yield Int(whole, stride=1)
        self.lanes, self.valid = before

    def completed_vectors(self, turn: Int, size: int, lanes: int) -> Iterator[Int]:
        """Yield the index of the vector among `size` elements whose last one is `turn`, if any."""
        before, self.lanes = (self.lanes, self.valid), lanes
        if size >= lanes:
            self.valid = lanes
            with scalars.when(turn & (lanes - 1) == lanes - 1):
                yield Int(turn - (lanes - 1), stride=1)
        if size % lanes:
            self.valid = size % lanes
            with scalars.when(turn == size - 1):
                yield Int(size - self.valid, stride=1)
        self.lanes, self.valid = before

    def between(self, first: Int, stop: Int, lanes: int) -> Iterator[Int]:
        """Yield the index of the vectors in a range that holds only whole ones."""
        before, self.lanes, self.valid = (self.lanes, self.valid), lanes, lanes
        for start in scalars.loop(first, stop, lanes):
            yield Int(start, stride=1)
        self.lanes, self.valid = before

    def constant(self, number: float, dtype: torch.dtype) -> Vector:
        return vectors.constant(number, dtype, self.lanes)

    def splat(self, number: ir.Value, dtype: torch.dtype) -> Vector:
        return vectors.splat(number, dtype, self.lanes)

    def position(self, index: Integer) -> Vector:
        """Return each lane's value of an index."""
        index = index if isinstance(index, Int) else Int(index)
        steps = [index.stride * lane for lane in range(self.lanes)]
        return self.splat(index.value, torch.int64) + vectors.constant(steps, torch.int64)

    def valid_lanes(self) -> Vector:
        return vectors.constant([lane < self.valid for lane in range(self.lanes)], torch.bool)

    def read(self, address: Int, dtype: torch.dtype) -> Vector:
        """Load the valid lanes, which are `address.stride` bytes apart."""
        if address.stride == 0:
            return vectors.load_splat(address, dtype, self.lanes)
        if address.stride == dtype.itemsize:
            return vectors.load(address, dtype, self.valid).resized(self.lanes)
        stride, rest = divmod(address.stride, dtype.itemsize)
        if 1 < stride <= _MOST_SHUFFLED and self.valid > stride and not rest:
            return self._picked(address, dtype, stride).resized(self.lanes)
        x = self.constant(0, torch.uint8 if dtype == torch.bool else dtype)
        for lane in range(self.valid):
            x = x.replaced(lane, vectors.load_number(address + lane * address.stride, x.dtype))
        return x.to(dtype)

    def _picked(self, address: Int, dtype: torch.dtype, stride: int) -> Vector:
        """Return every so many elements, from loads that end with the last of them."""
        count, x = self.valid, None
        wanted = range(0, count * stride, stride)
        for start in range(0, wanted[-1] + 1, count):
            start = min(start, wanted[-1] + 1 - count)
            part = vectors.load(address + start * dtype.itemsize, dtype, count)
            picks = (
                count + at - start if 0 <= at - start < count else k for k, at in enumerate(wanted)
            )
            x = vectors.shuffle(part if x is None else x, part, picks)
        assert x is not None
        return x

    def write(self, address: Int, x: Vector) -> None:
        x = x.to(torch.uint8) if x.dtype == torch.bool else x
        if address.stride == x.dtype.itemsize:
            vectors.store(address, x.resized(self.valid))
            return
        for lane in range(self.valid if address.stride else 1):
            vectors.store_number(address + lane * address.stride, x[lane])

    def add_at(self, address: Int, x: Vector) -> None:
        self.write(address, _add(self.read(address, x.dtype), x))

    def addresses(self, start: Int, offset: Vector | None, unit: int) -> Vector:
        """Return the address of each lane, which is `offset` times so many bytes further on."""
        return self.position(start) if offset is None else self.position(start) + offset * unit

    def add_in_turn(self, addresses: Vector, x: Vector) -> None:
        """Add each valid lane to the element at its address, which others may have too."""
        for lane in range(self.valid):
            self.add_at(Int(addresses[lane]), self.splat(x[lane], x.dtype))

    def reduction(self, how: str, dtype: torch.dtype, lanes: int) -> "Reduction":
        return Reduction(self, how, dtype, lanes)


class Reduction:
    """A running `sum` or `max` in each lane."""

    def __init__(self, elements: Elementwise, how: str, dtype: torch.dtype, lanes: int) -> None:
        self._elements, self._combine = elements, _add if how == "sum" else vectors.maximum
        start: float = 0
        if how == "max" and dtype != torch.bool:
            start = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
        self._start = vectors.constant(start, dtype, lanes)
        self._total = Variable(self._start)

    def take(self, x: Vector) -> None:
        if self._elements.valid < self._elements.lanes:
            x = where(self._elements.valid_lanes(), x, self._start)
        self._total.value = self._combine(self._total.value, x)

    def set_aside(self, turn: Int) -> None:
        """Keep the lanes of one of a vector's results, which is that of a loop's `turn`."""
        lanes, dtype = self._start.lanes, self._start.dtype
        slot = scalars.stack_slot(ir.VectorType(vectors.in_memory(dtype), lanes), lanes)
        self._aside = Int(builder().ptrtoint(slot, scalars.I64))
        vectors.store(self._aside + (turn & (lanes - 1)) * lanes * dtype.itemsize, self.by_lane())

    def folded_together(self) -> Vector:
        """Return the results that were set aside, for a third of the work of one at a time."""
        lanes, dtype = self._start.lanes, self._start.dtype
        starts = (self._aside + k * lanes * dtype.itemsize for k in range(self._elements.valid))
        return vectors.fold_each([vectors.load(at, dtype, lanes) for at in starts], self._combine)

    def by_lane(self) -> Vector:
        return self._total.value

    def of_all_lanes(self) -> Vector:
        total = vectors.fold(self._total.value, self._combine)
        return self._elements.splat(total, self._start.dtype)
