"""Arrays of a kernel: strided windows on memory, which are indexed and sliced like tensors."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import count
from operator import mul

import torch

from torchnerv.compiler.backends.cpu.primitives import vectors
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I64,
    Int,
    Integer,
    Variable,
    builder,
    clear_bytes,
    copy_bytes,
    either,
    smaller,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector

Index = Int | int | slice


class View:
    """An array. Slices stop at an axis's end. There are no negative indices, steps or checks.

    Vectors are loaded from and stored to rows, which are views of one axis with adjacent elements.

    Attributes:
        strides: In bytes.
        lanes: How many of its elements make one vector.
    """

    def __init__(
        self, address: Int, dtype: torch.dtype, shape: Sequence[Integer], strides: Sequence[Integer]
    ) -> None:
        self.address, self.dtype, self.lanes = address, dtype, vectors.lanes_of(dtype)
        self.shape, self.strides = tuple(map(Int, shape)), tuple(map(Int, strides))

    @property
    def T(self) -> "View":
        return View(self.address, self.dtype, self.shape[::-1], self.strides[::-1])

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "View":
        entries = index if isinstance(index, tuple) else (index,)
        address, shape, strides = self.address, list(self.shape), list(self.strides)
        for axis, entry in reversed([*enumerate(entries)]):
            if not isinstance(entry, slice):
                address += strides.pop(axis) * entry
                del shape[axis]
                continue
            if entry.stop is not None:
                shape[axis] = smaller(entry.stop, shape[axis])
            if entry.start is not None:
                address += strides[axis] * entry.start
                shape[axis] -= smaller(entry.start, shape[axis])
        return View(address, self.dtype, shape, strides)

    def __setitem__(self, index: Index | tuple[Index, ...], value: Integer) -> None:
        """Write one integer."""
        number = builder().trunc(Int(value).value, vectors.in_memory(self.dtype))
        vectors.store_number(self[index].address, number)

    def item(self) -> Int:
        """Read the first element, which is an integer."""
        value = vectors.load_number(self.address, self.dtype)
        return Int((builder().sext if self.dtype.is_signed else builder().zext)(value, I64))

    def splat(self) -> Vector:
        """Read the first element into every lane."""
        return vectors.load_splat(self.address, self.dtype)

    def _at(self, index: Integer) -> Int:
        return self.address + index * self.dtype.itemsize

    def load(self, index: Integer = 0) -> Vector:
        """Read a whole vector of a row, which must have room for it even past its end."""
        return vectors.load(self._at(index), self.dtype)

    def store(self, index: Integer, x: Vector) -> None:
        """Write a whole vector to a row, which must have room for it even past its end."""
        vectors.store(self._at(index), x)

    def load_within(self, index: Integer) -> Vector:
        """Read a vector of a row, with zeros in the lanes past its end."""
        result, left = Variable(vectors.constant(0, self.dtype)), self.shape[0] - index
        with either(left >= self.lanes, likely=True) as (inside, at_the_edge):
            with inside:
                result.value = self.load(index)
            with at_the_edge, when(left > 0):
                mask = vectors.first_lanes(left, self.lanes)
                result.value = vectors.load_masked(self._at(index), self.dtype, mask)
        return result.value

    def store_within(self, index: Integer, x: Vector) -> None:
        """Write a vector to a row, without the lanes past its end."""
        left = self.shape[0] - index
        with either(left >= self.lanes, likely=True) as (inside, at_the_edge):
            with inside:
                self.store(index, x)
            with at_the_edge, when(left > 0):
                vectors.store_masked(self._at(index), x, vectors.first_lanes(left, self.lanes))

    def clear(self) -> None:
        """Fill a row, or any other array without gaps, with zeros."""
        clear_bytes(self.address, reduce(mul, self.shape) * self.dtype.itemsize)

    def copy_from(self, source: "View") -> None:
        """Fill a row from another that is at least as long."""
        copy_bytes(self.address, source.address, self.shape[0] * self.dtype.itemsize)


class Words:
    """Reads a kernel's arguments, one after the other, from the int64 words that it is given."""

    def __init__(self, address: Int) -> None:
        self._address = address
        self._positions: Iterator[int] = count()

    def integer(self) -> Int:
        return self._address.word(next(self._positions))

    def view(self, dtype: torch.dtype, axes: int) -> View:
        """Read an array's address, its shape, and its strides in elements."""
        address, shape = self.integer(), [self.integer() for _ in range(axes)]
        return View(address, dtype, shape, [self.integer() * dtype.itemsize for _ in range(axes)])

    def address_of_next(self) -> Int:
        """Return the address of the next word, which may then change, as a counter does."""
        return self._address + 8 * next(self._positions)
