"""`tanh`, `sigmoid` and float32's `erf` on vectors, as rational functions with one division.

The absolute error is under 4e-7 in float32 and 1e-15 in float64. They saturate exactly, so that
a saturated gate passes no gradient, and they return NaN for NaN.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from llvmlite import ir
from numba.extending import intrinsic

from torchnerv.compiler.backends.cpu.primitives.vector import constant, multiply_add


class _Rational(NamedTuple):
    """f(x) = x P(x²) / Q(x²), lowest power first. The ratio passes 1 before |x| = `limit`."""

    numerator: Sequence[float]
    denominator: Sequence[float]
    limit: float


def _lambert(terms: int, limit: float) -> _Rational:
    """Cut off tanh(x) = x / (1 + x² / (3 + x² / (5 + ...))). An odd count overshoots."""
    p: list[int] = []
    q = [1]
    for odd in range(2 * terms - 1, 0, -2):
        p, q = q, [odd * a + b for a, b in zip_longest(q, [0, *p] if p else [], fillvalue=0)]
    return _Rational([c / q[0] for c in p], [c / q[0] for c in q], limit)


_BY_WIDTH = {
    # The fit of least relative error on [0, 9].
    32: _Rational(
        (1.0, 0.133839771, 0.00349899312, 2.06612131e-05, 1.34197524e-08),
        (1.0, 0.46717298, 0.0258901957, 0.00032910335, 7.80470089e-07),
        limit=10.0,
    ),
    64: _lambert(terms=29, limit=26.0),
}
# The fit of least relative error on [0, 4].
_ERF = _Rational(
    (1.12837923, 0.192935348, 0.0530194826, 0.00385641865, 0.000283824193, 1.98987959e-06),
    (1.0, 0.504317343, 0.115096271, 0.015153937, 0.0011787595, 3.74130468e-05),
    limit=4.5,
)


def clamp(builder: ir.IRBuilder, x: ir.Value, limit: float) -> ir.Value:
    # An ordered comparison is false for NaN, which therefore passes through.
    high, low = constant(x.type, limit), constant(x.type, -limit)
    x = builder.select(builder.fcmp_ordered(">", x, high), high, x)
    return builder.select(builder.fcmp_ordered("<", x, low), low, x)


def polynomial(builder: ir.IRBuilder, coefficients: Sequence[float], x: ir.Value) -> ir.Value:
    total = constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(builder, total, x, constant(x.type, coefficient))
    return total


def _saturating(builder: ir.IRBuilder, function: _Rational, x: ir.Value) -> ir.Value:
    numerator, denominator, limit = function
    x = clamp(builder, x, limit)
    square = builder.fmul(x, x)
    above = builder.fmul(x, polynomial(builder, numerator, square))
    return clamp(builder, builder.fdiv(above, polynomial(builder, denominator, square)), 1.0)


def emit_tanh(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _saturating(builder, _BY_WIDTH[32 if x.type.element == ir.FloatType() else 64], x)


def emit_erf(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Emit the error function, for float32 alone."""
    return _saturating(builder, _ERF, x)


@intrinsic
def tanh(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit_tanh(builder, args[0])

    return x(x), emit


@intrinsic
def sigmoid(typing: Any, x: Any) -> Any:
    """sigmoid(x) = (1 + tanh(x / 2)) / 2."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        half = constant(x.llvm, 0.5)
        odd = emit_tanh(builder, builder.fmul(args[0], half))
        return multiply_add(builder, odd, half, half)

    return x(x), emit
