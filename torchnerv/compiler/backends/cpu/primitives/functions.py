"""Comparisons and elementary functions on vectors, for generated kernels. Truth is 0 or 1.

They treat NaN and infinities as PyTorch does. They are right to a few units in the last place.
The rarer ones call the C library.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchnerv.compiler.backends.cpu.primitives.activations import clamp, emit_erf, polynomial
from torchnerv.compiler.backends.cpu.primitives.vector import (
    Vector,
    broadcast,
    call,
    constant,
    define,
    fold,
    multiply_add,
)
from torchnerv.compiler.backends.cpu.primitives.view import I32

Builder: TypeAlias = ir.IRBuilder
Lanes: TypeAlias = ir.Value

# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def _on_vectors(arity: int) -> Callable[[Any], Any]:
    """In a kernel, the function is called without the builder."""

    def register(emit: Any) -> Any:
        define(emit, arity, emit)
        return emit

    return register


def _is_single(x: Lanes) -> bool:
    return isinstance(x.type.element, ir.FloatType)


def _llvm(builder: Builder, name: str, *args: Lanes) -> Lanes:
    kind = args[0].type
    return call(builder, f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *args)


def _as_llvm(name: str, arity: int = 1) -> Any:
    return _on_vectors(arity)(lambda builder, *args: _llvm(builder, name, *args))


def _comparison(predicate: str) -> Any:
    def emit(builder: Builder, a: Lanes, b: Lanes) -> Lanes:
        compare = builder.fcmp_unordered if predicate == "!=" else builder.fcmp_ordered
        return builder.select(compare(predicate, a, b), constant(a.type, 1), constant(a.type, 0))

    return _on_vectors(2)(emit)


less, at_most, equal, unequal = map(_comparison, ("<", "<=", "==", "!="))
abs, sqrt, floor, ceil, sin, cos = map(_as_llvm, ("fabs", "sqrt", "floor", "ceil", "sin", "cos"))
round, trunc, power = _as_llvm("rint"), _as_llvm("trunc"), _as_llvm("pow", 2)


def _if(builder: Builder, x: Lanes, predicate: str, limit: float, then: Any, other: Lanes) -> Lanes:
    then = then if isinstance(then, ir.Value) else constant(x.type, then)
    return builder.select(builder.fcmp_ordered(predicate, x, constant(x.type, limit)), then, other)


@_on_vectors(3)
def where(builder: Builder, condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return _if(builder, condition, "==", 0, b, a)


def _extreme(builder: Builder, predicate: str, a: Lanes, b: Lanes) -> Lanes:
    chosen = builder.select(builder.fcmp_ordered(predicate, b, a), b, a)
    return builder.select(builder.fcmp_unordered("uno", b, b), b, chosen)


maximum = _on_vectors(2)(lambda builder, a, b: _extreme(builder, ">", a, b))
minimum = _on_vectors(2)(lambda builder, a, b: _extreme(builder, "<", a, b))


def _format(x: Lanes) -> tuple[ir.VectorType, int, int]:
    """The integers as wide as these floats, the bits of the fraction, and the exponent's bias."""
    bits, fraction, bias = (32, 23, 127) if _is_single(x) else (64, 52, 1023)
    return ir.VectorType(ir.IntType(bits), x.type.count), fraction, bias


def _reduced(builder: Builder, x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """exp(x) = (1 + r q) 2^n. Returns r, q and the integer n."""
    (integers, fraction, _), kind = _format(x), x.type
    magic = constant(kind, 1.5 * 2**fraction)  # adding it leaves an integer in the lowest bits
    shifted = multiply_add(builder, x, constant(kind, 1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic)
    for part in (_LN2_HIGH, _LN2_LOW):
        x = multiply_add(builder, n, constant(kind, -part), x)
    series = [1 / math.factorial(k) for k in range(1, 8 if _is_single(x) else 14)]
    whole = builder.sub(builder.bitcast(shifted, integers), builder.bitcast(magic, integers))
    return x, polynomial(builder, series, x), whole


def _power_of_two(builder: Builder, n: Lanes, like: Lanes) -> Lanes:
    integers, fraction, bias = _format(like)
    bits = builder.shl(builder.add(n, constant(integers, bias)), constant(integers, fraction))
    return builder.bitcast(bits, like.type)


def _exp_parts(builder: Builder, x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """exp(x) = (1 + p) a b. The powers of two a and b are each far from overflow."""
    integers, fraction, bias = _format(x)
    r, q, whole = _reduced(builder, clamp(builder, x, (bias + fraction + 2) * math.log(2)))
    half = builder.ashr(whole, constant(integers, 1))
    a, b = (_power_of_two(builder, n, x) for n in (half, builder.sub(whole, half)))
    return builder.fmul(r, q), a, b


@_on_vectors(1)
def exp(builder: Builder, x: Lanes) -> Lanes:
    p, a, b = _exp_parts(builder, x)
    return builder.fmul(multiply_add(builder, p, a, a), b)


@_on_vectors(1)
def expm1(builder: Builder, x: Lanes) -> Lanes:
    far = builder.fsub(exp(builder, x), constant(x.type, 1))
    return _if(builder, abs(builder, x), "<", 0.34, _exp_parts(builder, x)[0], far)


@_on_vectors(1)
def sigmoid(builder: Builder, x: Lanes) -> Lanes:
    """Unlike that of `activations`, it is also right relative to a tiny result, as a log needs."""
    one, (_, _, bias), x = constant(x.type, 1), _format(x), builder.fneg(x)
    low, high = -(bias - 1) * math.log(2), (bias + 1) * math.log(2)  # where 2^n is infinite
    r, q, n = _reduced(
        builder, _if(builder, x := _if(builder, x, ">", high, high, x), "<", low, low, x)
    )
    scale = _power_of_two(builder, n, x)
    return builder.fdiv(one, multiply_add(builder, multiply_add(builder, r, q, one), scale, one))


@_on_vectors(1)
def log(builder: Builder, x: Lanes) -> Lanes:
    """x = m 2^e with m within a factor √2 of 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    (integers, fraction, bias), kind, one = _format(x), x.type, constant(x.type, 1)
    shift = _if(builder, x, "<", 2.0 ** (1 - bias), fraction, constant(kind, 0))
    normal = _if(builder, shift, ">", 0, builder.fmul(x, constant(kind, 2.0**fraction)), x)
    bits, lowest = (builder.bitcast(v, integers) for v in (normal, constant(kind, 0.5**0.5)))
    e = builder.ashr(builder.sub(bits, lowest), constant(integers, fraction))
    m = builder.bitcast(builder.sub(bits, builder.shl(e, constant(integers, fraction))), kind)
    s = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
    series = [2 / k for k in range(1, 10 if _is_single(x) else 22, 2)]
    result = builder.fmul(s, polynomial(builder, series, builder.fmul(s, s)))
    e = builder.fsub(builder.sitofp(e, kind), shift)
    for part in (_LN2_LOW, _LN2_HIGH):
        result = multiply_add(builder, e, constant(kind, part), result)
    result = _if(builder, x, "<", math.inf, result, x)
    return _if(builder, x, "==", 0, -math.inf, _if(builder, x, "<", 0, math.nan, result))


@_on_vectors(1)
def log1p(builder: Builder, x: Lanes) -> Lanes:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    one = constant(x.type, 1)
    rounded = builder.fadd(x, one)
    lost = builder.fdiv(builder.fsub(x, builder.fsub(rounded, one)), rounded)
    lost = _if(builder, abs(builder, lost), "<", 1, lost, constant(x.type, 0))
    return builder.fadd(log(builder, rounded), lost)


def _by_lanes(builder: Builder, name: str, x: Lanes) -> Lanes:
    for lane in map(I32, range(x.type.count)):
        number = call(builder, name, x.type.element, builder.extract_element(x, lane))
        x = builder.insert_element(x, number, lane)
    return x


@_on_vectors(1)
def atan(builder: Builder, x: Lanes) -> Lanes:
    return _by_lanes(builder, "atanf" if _is_single(x) else "atan", x)


@_on_vectors(1)
def erf(builder: Builder, x: Lanes) -> Lanes:
    return emit_erf(builder, x) if _is_single(x) else _by_lanes(builder, "erf", x)


@intrinsic
def largest(typing: Any, value: Any) -> Any:
    """`largest(value)`: the greatest of a vector's lanes."""

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        return fold(builder, args[0], lambda a, b: maximum(builder, a, b))

    return value.dtype(value), emit


@intrinsic
def splat(typing: Any, like: Any, number: Any) -> Any:
    """`splat(like, number)`: the number in every lane of a vector of an array's element type."""
    vector = Vector(like.dtype)

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> Lanes:
        return broadcast(builder, args[1], vector.lanes)

    return vector(like, like.dtype), emit


@intrinsic
def first(typing: Any, count: Any, value: Any, other: Any) -> Any:
    """`first(count, value, other)`: so many lanes of one vector, and the rest of another."""

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> Lanes:
        positions = ir.VectorType(I32, value.lanes)(list(range(value.lanes)))
        limit = broadcast(builder, builder.trunc(args[0], I32), value.lanes)
        return builder.select(builder.icmp_signed("<", positions, limit), *args[1:])

    return value(types.int64, value, value), emit


@intrinsic
def one(typing: Any, value: Any) -> Any:
    """`one(value)`: the number in a vector whose lanes are equal."""
    return value.dtype(value), lambda _, builder, __, args: builder.extract_element(args[0], I32(0))
