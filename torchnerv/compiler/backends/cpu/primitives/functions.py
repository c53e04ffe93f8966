"""Elementary functions on vectors of floats, and the one that makes random bits.

They treat NaN and infinities as PyTorch does, and are right to a few units in the last place. The
rarer ones call the C library for each lane.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from operator import or_
from typing import NamedTuple

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I32,
    Bool,
    Variable,
    builder,
    call,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    fold,
    intrinsic,
    multiply_add,
    where,
)

sqrt, floor, ceil, trunc, round = (
    partial(intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")
)


def _clamp(x: Vector, low: float, high: float) -> Vector:
    """A comparison is false for NaN, which therefore passes through."""
    x = where(x > high, high, x)
    return where(x < low, low, x)


def _polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    """The coefficient of the lowest power comes first."""
    total = x.of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _from_c_library(name: str, x: Vector) -> Vector:
    name = f"{name}f" if x.dtype == torch.float32 else name
    for lane in range(x.lanes):
        x = x.replaced(lane, call(name, x.value.type.element, x[lane]))
    return x


def atan(x: Vector) -> Vector:
    return _from_c_library("atan", x)


# Functions that saturate. They reach 1 exactly, so that a saturated gate passes no gradient.


class _Rational(NamedTuple):
    """f(x) = x P(x²) / Q(x²). The ratio passes 1 before |x| = `limit`."""

    numerator: Sequence[float]
    denominator: Sequence[float]
    limit: float

    def __call__(self, x: Vector) -> Vector:
        x = _clamp(x, -self.limit, self.limit)
        square = x * x
        above = x * _polynomial(self.numerator, square)
        return _clamp(above / _polynomial(self.denominator, square), -1, 1)


def _lambert(terms: int, limit: float) -> _Rational:
    """Cut off tanh(x) = x / (1 + x² / (3 + x² / (5 + ...))). An odd count overshoots."""
    p: list[int] = []
    q = [1]
    for odd in range(2 * terms - 1, 0, -2):
        p, q = q, [odd * a + b for a, b in zip_longest(q, [0, *p] if p else [], fillvalue=0)]
    return _Rational([c / q[0] for c in p], [c / q[0] for c in q], limit)


_TANH = {
    # The fit of least relative error on [0, 9].
    torch.float32: _Rational(
        (1.0, 0.133839771, 0.00349899312, 2.06612131e-05, 1.34197524e-08),
        (1.0, 0.46717298, 0.0258901957, 0.00032910335, 7.80470089e-07),
        limit=10.0,
    ),
    torch.float64: _lambert(terms=29, limit=26.0),
}
# The fit of least relative error on [0, 4].
_ERF = _Rational(
    (1.12837923, 0.192935348, 0.0530194826, 0.00385641865, 0.000283824193, 1.98987959e-06),
    (1.0, 0.504317343, 0.115096271, 0.015153937, 0.0011787595, 3.74130468e-05),
    limit=4.5,
)


def tanh(x: Vector) -> Vector:
    """The absolute error is under 4e-7 in float32 and 1e-15 in float64."""
    return _TANH[x.dtype](x)


def erf(x: Vector) -> Vector:
    return _ERF(x) if x.dtype == torch.float32 else _from_c_library("erf", x)


# Exponentials and logarithms.


class _Format(NamedTuple):
    integers: torch.dtype  # as wide as the floats
    fraction_bits: int
    exponent_bias: int


_FORMATS = {
    torch.float32: _Format(torch.int32, 23, 127),
    torch.float64: _Format(torch.int64, 52, 1023),
}
# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2, _LN2_HIGH, _LN2_LOW = math.log(2), 0.693359375, -2.1219444005469058e-4


def _reduced(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Return r, q and the whole number n, for exp(x) = (1 + r q) 2^n."""
    magic = x.of(1.5 * 2 ** _FORMATS[x.dtype].fraction_bits)  # adding it rounds
    n = multiply_add(x, 1 / _LN2, magic) - magic
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    terms = 7 if x.dtype == torch.float32 else 13
    return r, _polynomial([1 / math.factorial(k + 1) for k in range(terms)], r), n


def _scaled(x: Vector, n: Vector, is_modest: bool = False) -> Vector:
    """Return x 2^n for a whole n, which is `modest` if 2^n is a normal number or just too large."""
    integers, fraction, bias = _FORMATS[x.dtype]
    if target.CPU.has("avx512f") and x.lanes * x.dtype.itemsize == 64:
        name = f"llvm.x86.avx512.mask.scalef.p{'s' if x.dtype == torch.float32 else 'd'}.512"
        every_lane, usual_rounding = ir.IntType(x.lanes)(-1), I32(4)
        return x.like(
            call(name, x.value.type, x.value, n.value, x.value, every_lane, usual_rounding)
        )
    magic = x.of(1.5 * 2**fraction)  # adding it leaves an integer in the lowest bits
    whole = (n + magic).bitcast(integers) - magic.bitcast(integers)
    for part in [whole] if is_modest else [whole >> 1, whole - (whole >> 1)]:
        x = x * ((part + bias) << fraction).bitcast(x.dtype)
    return x


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """Return exp(x) - 1 for a small x, and exp(x)."""
    _, fraction, bias = _FORMATS[x.dtype]
    limit = (bias + fraction + 2) * _LN2
    r, q, n = _reduced(_clamp(x, -limit, limit))
    return r * q, _scaled(multiply_add(r, q, 1), n)


def exp(x: Vector) -> Vector:
    return _exp_parts(x)[1]


def expm1(x: Vector) -> Vector:
    near_zero, whole = _exp_parts(x)
    return where(abs(x) < 0.34, near_zero, whole - 1)


def sigmoid(x: Vector) -> Vector:
    """It is also right relative to a tiny result, as a logarithm of it needs."""
    bias = _FORMATS[x.dtype].exponent_bias
    r, q, n = _reduced(_clamp(-x, (1 - bias) * _LN2, (bias + 1) * _LN2))  # 2^n may be infinite
    return 1 / multiply_add(multiply_add(r, q, 1), _scaled(x.of(1), n, is_modest=True), 1)


def _split(x: Vector) -> tuple[Vector, Vector]:
    """Return m within a factor √2 of 1 and the whole number e, for a positive x = m 2^e."""
    integers, fraction, bias = _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = where(is_subnormal, x * 2.0**fraction, x).bitcast(integers)
    e = (bits - x.of(0.5**0.5).bitcast(integers)) >> fraction
    m = (bits - (e << fraction)).bitcast(x.dtype)
    return m, e.to(x.dtype) - where(is_subnormal, fraction, x.of(0))


def _log_near_one(m: Vector, terms: int) -> Vector:
    """log(m) = 2 atanh((m - 1) / (m + 1))."""
    s = (m - 1) / (m + 1)
    return s * _polynomial([2 / (2 * k + 1) for k in range(terms)], s * s)


def log(x: Vector) -> Vector:
    m, e = _split(x)
    near_one = _log_near_one(m, 5 if x.dtype == torch.float32 else 11)
    result = multiply_add(e, _LN2_HIGH, multiply_add(e, _LN2_LOW, near_one))
    result = where(x < math.inf, result, x)
    return where(x == 0, -math.inf, where(x < 0, math.nan, result))


def log1p(x: Vector) -> Vector:
    """It is the logarithm of the rounded sum, corrected by what the rounding lost."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(lost) < 1, lost, 0)


# For float32, these work in float64 and round once. float64 and huge angles go to the C library.

_LARGEST_ANGLE = 1e6
_PI_HIGH = 3.1415926218032837  # so short that its product with a number of half turns is exact
_PI_LOW = 3.178650954705639e-08
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]


def _is_odd(x: Vector) -> Vector:
    half = x * 0.5
    return half - floor(half) == 0.5


def _wave(name: str, half_turns: float, x: Vector) -> Vector:
    """Return the sine of `x` plus so many half turns, which the C library has under that name."""
    if x.dtype == torch.float64:
        return intrinsic(name, x)
    angle = x.to(torch.float64)
    whole = round(multiply_add(angle, 1 / math.pi, half_turns))
    turns = whole - half_turns
    angle = multiply_add(turns, -_PI_LOW, multiply_add(turns, -_PI_HIGH, angle))
    sine = angle * _polynomial(_SINE, angle * angle)
    result = Variable(where(_is_odd(whole), -sine, sine).to(x.dtype))
    is_huge = abs(x) > _LARGEST_ANGLE
    with when(Bool(fold(is_huge, or_)), likely=False):
        result.value = where(is_huge, intrinsic(name, x), result.value)
    return result.value


sin, cos = partial(_wave, "sin", 0), partial(_wave, "cos", 0.5)


def power(x: Vector, y: Vector) -> Vector:
    if x.dtype == torch.float64:
        return intrinsic("pow", x, y)
    size = abs(x)
    m, e = _split(size)
    e = where(size < math.inf, where(size == 0, -math.inf, e), size)
    near_one = _log_near_one(m.to(torch.float64), 6)
    exponent = y.to(torch.float64) * multiply_add(near_one, 1 / _LN2, e.to(torch.float64))
    exponent = _clamp(exponent, -152, 152)
    n = round(exponent)
    rest, series = exponent - n, [_LN2**k / math.factorial(k) for k in range(10)]
    even, odd = (_polynomial(series[k::2], rest * rest) for k in (0, 1))
    result = _scaled(multiply_add(odd, rest, even), n, is_modest=True).to(x.dtype)
    result = where((size == 1) & (y == y), 1, result)
    result = where((x.bitcast(torch.int32) < 0) & _is_odd(y), -result, result)
    result = where((x < 0) & (x > -math.inf) & (floor(y) < y), math.nan, result)
    return where((y == 0) | (x == 1), 1, result)


def scramble(x: Vector) -> Vector:
    """Return the output of SplitMix64 for each int64 state."""

    def folded(x: Vector, shift: int) -> Vector:
        return x ^ x.like(builder().lshr(x.value, x.of(shift).value))

    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return folded(folded(x, 27) * (0x94D049BB133111EB - 2**64), 31)
