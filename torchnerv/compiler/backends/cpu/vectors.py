"""Vectors of a kernel, as Python objects that write LLVM IR when used.

In a register a bool is one bit, and in memory one byte.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from torchnerv.compiler.backends.cpu import single
from torchnerv.compiler.backends.cpu.counters import Int
from torchnerv.compiler.backends.cpu.primitives import functions
from torchnerv.compiler.backends.cpu.primitives.activations import emit_tanh
from torchnerv.compiler.backends.cpu.primitives.vector import broadcast, call, constant, fold
from torchnerv.compiler.backends.cpu.primitives.view import I32, I64

_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}


def in_memory(dtype: torch.dtype) -> ir.Type:
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


def in_register(dtype: torch.dtype) -> ir.Type:
    return ir.IntType(1) if dtype == torch.bool else in_memory(dtype)


class Vector(NamedTuple):
    value: ir.Value
    dtype: torch.dtype


def _compare(predicate: str, builder: ir.IRBuilder, a: Vector, b: Vector) -> ir.Value:
    if a.dtype.is_floating_point:
        method = builder.fcmp_unordered if predicate == "!=" else builder.fcmp_ordered
    else:
        method = builder.icmp_signed if a.dtype.is_signed else builder.icmp_unsigned
    return method(predicate, a.value, b.value)


def _extreme(predicate: str, builder: ir.IRBuilder, a: Vector, b: Vector) -> ir.Value:
    if a.dtype.is_floating_point:
        function = functions.maximum if predicate == ">" else functions.minimum
        return function(builder, a.value, b.value)
    return builder.select(_compare(predicate, builder, a, b), a.value, b.value)


def _abs(builder: ir.IRBuilder, x: Vector) -> ir.Value:
    if x.dtype.is_floating_point:
        return functions.abs(builder, x.value)
    negated = Vector(_neg(builder, x), x.dtype)
    return _extreme(">", builder, x, negated) if x.dtype.is_signed else x.value


def _neg(builder: ir.IRBuilder, x: Vector) -> ir.Value:
    if x.dtype.is_floating_point:
        return builder.fneg(x.value)
    return builder.sub(constant(x.value.type, 0), x.value)


def _floor_divide(builder: ir.IRBuilder, a: Vector, b: Vector) -> ir.Value:
    """Divide integers. A processor would trap on a divisor of 0, and on one of -1 at the limit."""
    x, y = a.value, b.value
    zero, one = constant(x.type, 0), constant(x.type, 1)
    if not a.dtype.is_signed:
        return builder.udiv(x, builder.select(builder.icmp_unsigned("==", y, zero), one, y))
    unsafe = builder.icmp_unsigned("<=", builder.add(y, one), one)
    y = builder.select(unsafe, one, y)
    inexact = builder.icmp_signed("!=", builder.srem(x, y), zero)
    down = builder.and_(inexact, builder.icmp_signed("<", builder.xor(x, y), zero))
    quotient = builder.add(builder.sdiv(x, y), builder.sext(down, x.type))
    return builder.select(unsafe, builder.sub(zero, x), quotient)


def _instruction(on_floats: str, on_integers: str = "", on_bools: str = "") -> Any:
    def emit(builder: ir.IRBuilder, *args: Vector) -> ir.Value:
        dtype = args[0].dtype
        name = on_bools if dtype == torch.bool and on_bools else on_integers
        return getattr(builder, on_floats if dtype in _FLOATS else name)(*(a.value for a in args))

    return emit


def _on_floats(function: Callable[..., ir.Value]) -> Any:
    return lambda builder, *args: function(builder, *(arg.value for arg in args))


_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_FUNCTIONS = "floor ceil round trunc sqrt exp expm1 log log1p sigmoid erf atan"

OPERATIONS: dict[str, Callable[..., ir.Value]] = {
    "add": _instruction("fadd", "add", "or_"),
    "sub": _instruction("fsub", "sub"),
    "mul": _instruction("fmul", "mul"),
    "div": _instruction("fdiv"),
    "neg": _neg,
    "abs": _abs,
    "maximum": partial(_extreme, ">"),
    "minimum": partial(_extreme, "<"),
    "where": lambda builder, *args: builder.select(*(arg.value for arg in args)),
    "bit_and": _instruction("", "and_"),
    "bit_or": _instruction("", "or_"),
    "bit_xor": _instruction("", "xor"),
    "bit_not": _instruction("", "not_"),
    "floor_divide": _floor_divide,
    "fmod": _instruction("frem"),
    "tanh": _on_floats(emit_tanh),
    **{name: _on_floats(getattr(single, name)) for name in ("sin", "cos", "power")},
    **{name: partial(_compare, predicate) for name, predicate in _COMPARISONS.items()},
    **{name: _on_floats(getattr(functions, name)) for name in _FUNCTIONS.split()},
}
"""For each element-wise operation of the lowered form but `cast`, what writes it."""


class Vectors:
    """Writes a kernel's work on vectors.

    No product is fused with a sum here, so that a value that the backward pass computes again is
    equal to the forward pass's, bit for bit.

    Attributes:
        lanes: Of the vectors in the loop that is being written.
        valid: How many of them hold elements. The others may hold anything.
    """

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder, self.zero = builder, Int(builder, I64(0))
        self.lanes = self.valid = 1

    def loop(self, size: int) -> Iterator[Int]:
        return self.zero.up_to(size)

    def vectors(self, size: int, lanes: int) -> Iterator[Int]:
        """Yield the index of the whole vectors among `size` elements, and then that of the rest."""
        whole, before = size - size % lanes, (self.lanes, self.valid)
        self.lanes = self.valid = lanes
        for start in self.zero.up_to(whole, lanes) if whole > lanes else [self.zero] * bool(whole):
            yield Int(self.builder, start.value, stride=1)
        if whole < size:
            self.valid = size - whole
            yield Int(self.builder, I64(whole), stride=1)
        self.lanes, self.valid = before

    def between(self, first: Int, stop: Int, lanes: int) -> Iterator[Int]:
        """Yield the index of the vectors in a range that holds only whole ones."""
        before, self.lanes, self.valid = (self.lanes, self.valid), lanes, lanes
        for start in first.up_to(stop, lanes):
            yield Int(self.builder, start.value, stride=1)
        self.lanes, self.valid = before

    def apply(self, name: str, *args: Vector) -> Vector:
        dtype = torch.bool if name in _COMPARISONS else args[-1].dtype
        return Vector(OPERATIONS[name](self.builder, *args), dtype)

    def _kind(self, dtype: torch.dtype) -> ir.VectorType:
        return ir.VectorType(in_register(dtype), self.lanes)

    def constant(self, number: float, dtype: torch.dtype) -> Vector:
        return Vector(constant(self._kind(dtype), number), dtype)

    def splat(self, scalar: ir.Value, dtype: torch.dtype) -> Vector:
        return Vector(broadcast(self.builder, scalar, self.lanes), dtype)

    def position(self, index: Int | int) -> Vector:
        index = self.zero.of(index)
        steps = self._kind(torch.int64)([index.stride * lane for lane in range(self.lanes)])
        return self.apply("add", self.splat(index.value, torch.int64), Vector(steps, torch.int64))

    def _truncated(self, x: Vector, dtype: torch.dtype) -> Vector:
        """NaN and all that does not fit give the least integer, as in torch on x86.

        So such an index is out of range, and does not pass for 0.
        """
        least = torch.iinfo(dtype).min
        fits = self.apply("less", self.apply("abs", x), self.constant(-float(least), x.dtype))
        whole = Vector(self.builder.fptosi(x.value, self._kind(dtype)), dtype)
        return self.apply("where", fits, whole, self.constant(least, dtype))

    def cast(self, x: Vector, dtype: torch.dtype) -> Vector:
        builder, kind, wider = self.builder, self._kind(dtype), dtype.itemsize > x.dtype.itemsize
        if dtype == x.dtype:
            return x
        if dtype == torch.bool:
            return self.apply("not_equal", x, self.constant(0, x.dtype))
        if x.dtype.is_floating_point and not dtype.is_floating_point:
            wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
            return self.cast(self._truncated(x, wide), dtype)
        if x.dtype.is_floating_point:
            convert = builder.fpext if wider else builder.fptrunc
        elif dtype.is_floating_point:
            convert = builder.sitofp if x.dtype.is_signed else builder.uitofp
        elif wider or x.dtype == torch.bool:
            convert = builder.sext if x.dtype.is_signed else builder.zext
        else:
            convert = builder.trunc
        return Vector(convert(x.value, kind), dtype)

    def _resized(self, value: ir.Value, lanes: int) -> ir.Value:
        if (count := value.type.count) == lanes:
            return value
        order = ir.VectorType(I32, lanes)([min(lane, count) for lane in range(lanes)])
        return self.builder.shuffle_vector(value, constant(value.type, 0), order)

    def from_memory(self, value: ir.Value, dtype: torch.dtype) -> Vector:
        if dtype == torch.bool:
            value = self.builder.icmp_unsigned("!=", value, constant(value.type, 0))
        return Vector(value, dtype)

    def to_memory(self, x: Vector) -> ir.Value:
        return (self.cast(x, torch.uint8) if x.dtype == torch.bool else x).value

    def read(self, address: Int, dtype: torch.dtype) -> Vector:
        """Load the valid lanes, which are `address.stride` bytes apart."""
        builder, element = self.builder, in_memory(dtype)
        if address.stride == 0:
            value = broadcast(builder, builder.load(address.pointer(element)), self.lanes)
        elif address.stride == dtype.itemsize:
            pointer = address.pointer(ir.VectorType(element, self.valid))
            value = self._resized(builder.load(pointer, align=dtype.itemsize), self.lanes)
        else:
            value = constant(ir.VectorType(element, self.lanes), 0)
            for lane in range(self.valid):
                number = builder.load((address + lane * address.stride).pointer(element))
                value = builder.insert_element(value, number, I32(lane))
        return self.from_memory(value, dtype)

    def write(self, address: Int, x: Vector) -> None:
        builder, value = self.builder, self.to_memory(x)
        if address.stride == x.dtype.itemsize:
            value = self._resized(value, self.valid)
            builder.store(value, address.pointer(value.type), align=x.dtype.itemsize)
            return
        for lane in range(self.valid if address.stride else 1):
            pointer = (address + lane * address.stride).pointer(value.type.element)
            builder.store(builder.extract_element(value, I32(lane)), pointer)

    def lane(self, x: Vector, lane: int) -> Int:
        return Int(self.builder, self.builder.extract_element(x.value, I32(lane)))

    def addresses(self, start: Int, offset: Vector | None, unit: int) -> Vector:
        """Return the address of each lane, which is `offset` times so many bytes further on."""
        if offset is None:
            return self.position(start)
        further = self.apply("mul", offset, self.constant(unit, torch.int64))
        return self.apply("add", self.position(start), further)

    def _masked(
        self,
        how: str,
        address: Int | Vector,
        dtype: torch.dtype,
        mask: Vector | None,
        x: ir.Value = None,
    ) -> ir.Value:
        """Call one of LLVM's intrinsics that touch only the memory of some lanes."""
        element, lanes = in_memory(dtype), self.lanes
        kind, bits = ir.VectorType(element, lanes), self._kind(torch.bool)
        name = f"llvm.masked.{how}.v{lanes}{element.intrinsic_name}"
        if isinstance(address, Int):
            pointer, name = address.pointer(kind), f"{name}.p0"
        else:
            pointer = self.builder.inttoptr(
                address.value, ir.VectorType(element.as_pointer(), lanes)
            )
            name = f"{name}.v{lanes}p0"
        place = (
            pointer,
            I32(dtype.itemsize),
            mask.value if mask else bits([k < self.valid for k in range(lanes)]),
        )
        if x is None:
            return call(self.builder, name, kind, *place, constant(kind, 0))
        return call(self.builder, name, ir.VoidType(), x, *place)

    def read_masked(self, address: Int, dtype: torch.dtype, mask: Vector) -> Vector:
        return self.from_memory(self._masked("load", address, dtype, mask), dtype)

    def write_masked(self, address: Int, x: Vector, mask: Vector) -> None:
        self._masked("store", address, x.dtype, mask, self.to_memory(x))

    def gather(self, addresses: Vector, dtype: torch.dtype, mask: Vector | None = None) -> Vector:
        return self.from_memory(self._masked("gather", addresses, dtype, mask), dtype)

    def scatter(self, addresses: Vector, x: Vector, mask: Vector) -> None:
        self._masked("scatter", addresses, x.dtype, mask, self.to_memory(x))

    def add_in_turn(self, addresses: Vector, x: Vector) -> None:
        """Add each valid lane to the element at its address, which others may have too."""
        valid, self.valid = self.valid, 1
        for lane in range(valid):
            address = self.lane(addresses, lane)
            term = self.splat(self.builder.extract_element(x.value, I32(lane)), x.dtype)
            self.write(address, self.apply("add", self.read(address, x.dtype), term))
        self.valid = valid

    def reduction(self, how: str, dtype: torch.dtype, lanes: int) -> "Reduction":
        return Reduction(self, how, dtype, lanes)


class Reduction:
    """A running `sum` or `max` in each lane."""

    def __init__(self, vectors: Vectors, how: str, dtype: torch.dtype, lanes: int) -> None:
        self._vectors, self._builder, self._dtype = vectors, vectors.builder, dtype
        self._op, start = "add" if how == "sum" else "maximum", 0.0 if dtype in _FLOATS else 0
        if how == "max" and dtype != torch.bool:
            start = -math.inf if dtype in _FLOATS else torch.iinfo(dtype).min
        self._start = constant(ir.VectorType(in_register(dtype), lanes), start)
        self._memory = cgutils.alloca_once(self._builder, self._start.type)
        self._builder.store(self._start, self._memory)

    def _combined(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return OPERATIONS[self._op](self._builder, Vector(a, self._dtype), Vector(b, self._dtype))

    def take(self, x: Vector) -> None:
        lanes, valid, value = self._vectors.lanes, self._vectors.valid, x.value
        if valid < lanes:
            mask = ir.VectorType(ir.IntType(1), lanes)([lane < valid for lane in range(lanes)])
            value = self._builder.select(mask, value, self._start)
        self._builder.store(self._combined(self.by_lane().value, value), self._memory)

    def by_lane(self) -> Vector:
        return Vector(self._builder.load(self._memory), self._dtype)

    def of_all_lanes(self) -> Vector:
        scalar = fold(self._builder, self.by_lane().value, self._combined)
        return self._vectors.splat(scalar, self._dtype)
