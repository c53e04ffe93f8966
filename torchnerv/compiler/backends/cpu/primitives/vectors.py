"""SIMD values of a kernel, as Python objects that write LLVM IR when used.

A Python number stands for a vector that has it in every lane. In a register a bool is one bit, and
in memory one byte. No product is fused with a sum, except by `multiply_add`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I32,
    VOID,
    Int,
    Symbolic,
    builder,
    call,
)

_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}

Operand: TypeAlias = "Vector | float"


def in_memory(dtype: torch.dtype) -> ir.Type:
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


def _in_register(dtype: torch.dtype, lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(1) if dtype == torch.bool else in_memory(dtype), lanes)


def lanes_of(dtype: torch.dtype) -> int:
    """Return how many elements fill one of the processor's vector registers."""
    return target.CPU.vector_bytes // dtype.itemsize


def _arithmetic(on_floats: str, on_integers: str, swapped: bool = False) -> Any:
    def method(self: "Vector", other: Operand) -> "Vector":
        a, b = (self.of(other), self) if swapped else (self, self.of(other))
        instruction = on_floats if self.dtype.is_floating_point else on_integers
        return self.like(getattr(builder(), instruction)(a.value, b.value))

    return method


def _comparison(predicate: str) -> Any:
    """As in Python, a NaN is unequal to everything, and fails each other comparison."""

    def method(self: "Vector", other: Operand) -> "Vector":
        if self.dtype.is_floating_point:
            compare = builder().fcmp_unordered if predicate == "!=" else builder().fcmp_ordered
        else:
            compare = builder().icmp_signed if self.dtype.is_signed else builder().icmp_unsigned
        return Vector(compare(predicate, self.value, self.of(other).value), torch.bool)

    return method


class Vector(Symbolic):
    def __init__(self, value: ir.Value, dtype: torch.dtype) -> None:
        self.value, self.dtype, self.lanes = value, dtype, value.type.count

    def like(self, value: ir.Value) -> "Vector":
        return Vector(value, self.dtype)

    def of(self, other: Operand) -> "Vector":
        """Return a number as a vector like this one, and a vector as it is."""
        return other if isinstance(other, Vector) else constant(other, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __and__, __or__, __xor__ = (_arithmetic("", name) for name in ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")

    def __truediv__(self, other: Operand) -> "Vector":
        # Without the fence, LLVM 22 takes 0 / 0 in the idle lanes for 0, and drops their mask.
        quotient = self.like(builder().fdiv(self.value, self.of(other).value))
        return intrinsic("arithmetic.fence", quotient)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.of(other) / self

    def __invert__(self) -> "Vector":
        return self ^ (True if self.dtype == torch.bool else -1)

    def __neg__(self) -> "Vector":
        return self.like(builder().fneg(self.value)) if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> "Vector":
        if self.dtype.is_floating_point:
            return intrinsic("fabs", self)
        return maximum(self, -self) if self.dtype.is_signed else self

    def __getitem__(self, lane: int) -> ir.Value:
        return builder().extract_element(self.value, I32(lane))

    def replaced(self, lane: int, number: ir.Value) -> "Vector":
        return self.like(builder().insert_element(self.value, number, I32(lane)))

    def resized(self, lanes: int) -> "Vector":
        """Return the first lanes, or all of them and then zeros."""
        if lanes == self.lanes:
            return self
        return shuffle(self, self.of(0), [min(lane, self.lanes) for lane in range(lanes)])

    def bitcast(self, dtype: torch.dtype) -> "Vector":
        return Vector(builder().bitcast(self.value, _in_register(dtype, self.lanes)), dtype)

    def to(self, dtype: torch.dtype) -> "Vector":
        """Convert the lanes as `Tensor.to` does."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self != 0
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
            return self._truncated(wide).to(dtype)
        writer, is_wider = builder(), dtype.itemsize > self.dtype.itemsize
        if self.dtype.is_floating_point:
            convert = writer.fpext if is_wider else writer.fptrunc
        elif dtype.is_floating_point:
            convert = writer.sitofp if self.dtype.is_signed else writer.uitofp
        elif is_wider or self.dtype == torch.bool:
            convert = writer.sext if self.dtype.is_signed else writer.zext
        else:
            convert = writer.trunc
        return Vector(convert(self.value, _in_register(dtype, self.lanes)), dtype)

    def _truncated(self, dtype: torch.dtype) -> "Vector":
        """NaN and all that does not fit give the least integer, as in torch on x86.

        So such an index is out of range, and does not pass for 0.
        """
        least = torch.iinfo(dtype).min
        whole = Vector(builder().fptosi(self.value, _in_register(dtype, self.lanes)), dtype)
        return where(abs(self) < -float(least), whole, least)


class _Uniform(ir.Value):
    """A constant with one number in all lanes. llvmlite's own would spell out each lane."""

    def __init__(self, kind: ir.VectorType, number: float) -> None:
        self.type, self._number = kind, kind.element(number)

    def get_reference(self) -> str:
        return f"splat ({self._number})"


def constant(
    numbers: float | Sequence[float], dtype: torch.dtype, lanes: int | None = None
) -> Vector:
    """Return a vector of a number for each lane, or of one for all lanes of a register."""
    if isinstance(numbers, Sequence):
        return Vector(_in_register(dtype, len(numbers))(list(numbers)), dtype)
    return Vector(_Uniform(_in_register(dtype, lanes or lanes_of(dtype)), numbers), dtype)


def splat(number: ir.Value, dtype: torch.dtype, lanes: int | None = None) -> Vector:
    """Return a vector that has one of the kernel's numbers in every lane."""
    first = Vector(_in_register(dtype, 1)(ir.Undefined), dtype).replaced(0, number)
    return shuffle(first, first, [0] * (lanes or lanes_of(dtype)))


def shuffle(a: Vector, b: Vector, order: Iterable[int]) -> Vector:
    """Pick lanes, where those of `b` are numbered after those of `a`."""
    picks = constant(list(order), torch.int32)
    return a.like(builder().shuffle_vector(a.value, b.value, picks.value))


def intrinsic(name: str, first: Vector, *rest: Operand) -> Vector:
    """Apply one of LLVM's element-wise intrinsics, such as `sqrt`."""
    kind, values = first.value.type, (first.of(x).value for x in (first, *rest))
    return first.like(
        call(f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *values)
    )


def multiply_add(a: Vector, b: Operand, c: Operand) -> Vector:
    """Return `a * b + c`, in one instruction where the processor has one."""
    return intrinsic("fmuladd", a, b, c)


def where(condition: Vector, a: Operand, b: Operand) -> Vector:
    """Choose in each lane. `a` or `b` must be a vector."""
    like = a if isinstance(a, Vector) else b
    assert isinstance(like, Vector)
    return like.like(builder().select(condition.value, like.of(a).value, like.of(b).value))


def _spreading_nan(chosen: Vector, b: Vector) -> Vector:
    return where(b != b, b, chosen) if b.dtype.is_floating_point else chosen


def maximum(a: Vector, b: Vector) -> Vector:
    """Return the greater in each lane, or NaN if either is NaN."""
    return _spreading_nan(where(b > a, b, a), b)


def minimum(a: Vector, b: Vector) -> Vector:
    return _spreading_nan(where(b < a, b, a), b)


def fold(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> ir.Value:
    """Return one number from a vector's lanes, by combining its halves."""
    while (half := x.lanes // 2) > 0:
        x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, 2 * half)))
    return x[0]


def fold_each(rows: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Return the vector whose lane k is the `fold` of `rows[k]`. Further lanes hold anything."""
    half, both = rows[0].lanes, range(2 * rows[0].lanes)
    while half := half // 2:
        low, high = ([j for j in both if j & half == side] for side in (0, half))
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        rows = [combine(shuffle(a, b, low), shuffle(a, b, high)) for a, b in pairs]
    return rows[0]


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Return the columns of a square of vectors, by swapping ever smaller blocks within it."""
    rows, count = list(rows), len(rows)
    side = count
    while side := side // 2:
        upper = [j - side + count if j & side else j for j in range(count)]
        lower = [j + side for j in upper]
        rows = [
            shuffle(rows[i & ~side], rows[i | side], lower if i & side else upper)
            for i in range(count)
        ]
    return rows


def _from_memory(value: ir.Value, dtype: torch.dtype) -> Vector:
    return Vector(value, torch.uint8) != 0 if dtype == torch.bool else Vector(value, dtype)


def _to_memory(x: Vector) -> ir.Value:
    return (x.to(torch.uint8) if x.dtype == torch.bool else x).value


def _masked_place(
    address: Int | Vector, kind: ir.VectorType, itemsize: int, mask: Vector
) -> tuple[str, tuple[ir.Value, ...]]:
    """Return the end of a masked intrinsic's name, and its arguments that say where it acts."""
    name = f"v{kind.count}{kind.element.intrinsic_name}"
    if isinstance(address, Int):
        return f"{name}.p0", (address.pointer(kind), I32(itemsize), mask.value)
    pointers = ir.VectorType(kind.element.as_pointer(), kind.count)
    place = builder().inttoptr(address.value, pointers), I32(itemsize), mask.value
    return f"{name}.v{kind.count}p0", place


def load(address: Int, dtype: torch.dtype, lanes: int | None = None) -> Vector:
    """Read adjacent elements. They fill a register by default."""
    kind = ir.VectorType(in_memory(dtype), lanes or lanes_of(dtype))
    return _from_memory(builder().load(address.pointer(kind), align=dtype.itemsize), dtype)


def load_number(address: Int, dtype: torch.dtype) -> ir.Value:
    return builder().load(address.pointer(in_memory(dtype)))


def load_splat(address: Int, dtype: torch.dtype, lanes: int | None = None) -> Vector:
    """Read one element into every lane."""
    stored = torch.uint8 if dtype == torch.bool else dtype
    return splat(load_number(address, stored), stored, lanes).to(dtype)


def load_masked(address: Int | Vector, dtype: torch.dtype, mask: Vector) -> Vector:
    """Read some lanes, from adjacent elements or each from its own address. The others are 0."""
    kind = ir.VectorType(in_memory(dtype), mask.lanes)
    suffix, place = _masked_place(address, kind, dtype.itemsize, mask)
    how = "load" if isinstance(address, Int) else "gather"
    return _from_memory(call(f"llvm.masked.{how}.{suffix}", kind, *place, kind(None)), dtype)


def store(address: Int, x: Vector) -> None:
    value = _to_memory(x)
    builder().store(value, address.pointer(value.type), align=x.dtype.itemsize)


def store_number(address: Int, number: ir.Value) -> None:
    builder().store(number, address.pointer(number.type))


def store_masked(address: Int | Vector, x: Vector, mask: Vector) -> None:
    """Write some lanes, to adjacent elements or each to its own address."""
    value = _to_memory(x)
    suffix, place = _masked_place(address, value.type, x.dtype.itemsize, mask)
    how = "store" if isinstance(address, Int) else "scatter"
    call(f"llvm.masked.{how}.{suffix}", VOID, value, *place)


def first_lanes(count: Int, lanes: int) -> Vector:
    """Return a mask that is true in the first `count` lanes."""
    limit = splat(builder().trunc(count.value, I32), torch.int32, lanes)
    return constant(range(lanes), torch.int32) < limit
