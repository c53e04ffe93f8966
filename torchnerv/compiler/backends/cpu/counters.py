"""Integers, addresses and loops of a kernel, as Python objects that write LLVM IR when used."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from torchnerv.compiler.backends.cpu.primitives.view import I64


def _arithmetic(name: str, swapped: bool = False) -> Callable[["Int", Any], "Int"]:
    def method(self: "Int", other: Any) -> "Int":
        a, b = (self.of(other), self) if swapped else (self, self.of(other))
        return Int(self.builder, getattr(self.builder, name)(a.value, b.value))

    return method


class Int:
    """An int64 in the kernel, which may be an address.

    Attributes:
        stride: For the index of a vector's elements, how much it rises from lane to lane.
    """

    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __floordiv__, __mod__, __and__ = _arithmetic("sdiv"), _arithmetic("srem"), _arithmetic("and_")

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, stride: int = 0) -> None:
        self.builder, self.value, self.stride = builder, value, stride

    def of(self, other: "Int | int") -> "Int":
        return other if isinstance(other, Int) else Int(self.builder, I64(int(other)))

    def __add__(self, other: "Int | int") -> "Int":
        other = self.of(other)
        total = self.builder.add(self.value, other.value)
        return Int(self.builder, total, self.stride + other.stride)

    def __mul__(self, other: "Int | int") -> "Int":
        stride = self.stride * other if isinstance(other, int) else 0
        return Int(self.builder, self.builder.mul(self.value, self.of(other).value), stride)

    __radd__, __rmul__ = __add__, __mul__

    def compare(self, predicate: str, other: "Int | int") -> ir.Value:
        return self.builder.icmp_signed(predicate, self.value, self.of(other).value)

    def when(self, predicate: str, other: "Int | int") -> AbstractContextManager[Any]:
        """Return a context for code that runs only if the comparison holds."""
        return self.builder.if_then(self.compare(predicate, other))

    def choose(self, condition: ir.Value, a: "Int | int", b: "Int | int") -> "Int":
        return Int(self.builder, self.builder.select(condition, self.of(a).value, self.of(b).value))

    def at_most(self, other: "Int | int") -> "Int":
        return self.choose(self.compare("<", other), self, other)

    def pointer(self, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.value, kind.as_pointer())

    def word(self, index: "Int | int") -> "Int":
        """Return an int64 of the array at this address, which never changes while a kernel runs."""
        value = self.builder.load((self + index * 8).pointer(I64))
        value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return Int(self.builder, value)

    def up_to(self, stop: "Int | int", step: "Int | int" = 1) -> Iterator["Int"]:
        """Yield the counter of a loop from here to `stop`, once, while its body is written."""
        ends = self.value, self.of(stop).value, self.of(step).value
        with cgutils.for_range_slice(self.builder, *ends) as (counter, _):
            yield Int(self.builder, counter)
