"""Functions on whole vectors of float32, which work in float64 and round once.

The C library, which takes one element at a time, serves float64 and angles that are very large.
"""

import math

from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives import functions
from torchnerv.compiler.backends.cpu.primitives.activations import polynomial
from torchnerv.compiler.backends.cpu.primitives.vector import constant, fold, multiply_add

_LARGEST_ANGLE = 1e6
_PI_HIGH = 3.1415926218032837  # so short that its product with a number of half turns is exact
_PI_LOW = 3.178650954705639e-08
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]


def _widened(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.fpext(x, ir.VectorType(ir.DoubleType(), x.type.count))


def _is_odd(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    half = builder.fmul(x, constant(x.type, 0.5))
    rest = builder.fsub(half, functions.floor(builder, half))
    return builder.fcmp_ordered("==", rest, constant(x.type, 0.5))


def _wave(builder: ir.IRBuilder, x: ir.Value, shift: float) -> ir.Value:
    """Return the sine of `x` plus `shift` half turns."""
    angle = _widened(builder, x)
    kind = angle.type
    nearest = multiply_add(builder, angle, constant(kind, 1 / math.pi), constant(kind, shift))
    turns = builder.fsub(whole := functions.round(builder, nearest), constant(kind, shift))
    for part in (_PI_HIGH, _PI_LOW):
        angle = multiply_add(builder, turns, constant(kind, -part), angle)
    sine = builder.fmul(angle, polynomial(builder, _SINE, builder.fmul(angle, angle)))
    return builder.fptrunc(
        builder.select(_is_odd(builder, whole), builder.fneg(sine), sine), x.type
    )


def _periodic(builder: ir.IRBuilder, x: ir.Value, name: str, shift: float) -> ir.Value:
    if x.type.element != ir.FloatType():
        return getattr(functions, name)(builder, x)
    large = builder.fcmp_ordered(">", functions.abs(builder, x), constant(x.type, _LARGEST_ANGLE))
    quick, before = _wave(builder, x, shift), builder.block
    with builder.if_then(fold(builder, large, builder.or_), likely=False):
        slow, within = (
            builder.select(large, getattr(functions, name)(builder, x), quick),
            builder.block,
        )
    result = builder.phi(x.type)
    result.add_incoming(quick, before)
    result.add_incoming(slow, within)
    return result


def sin(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _periodic(builder, x, "sin", 0)


def cos(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _periodic(builder, x, "cos", 0.5)


def power(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    if x.type.element != ir.FloatType():
        return functions.power(builder, x, y)

    def holds(a: ir.Value, predicate: str, limit: float) -> ir.Value:
        return builder.fcmp_ordered(predicate, a, constant(a.type, limit))

    size, one = functions.abs(builder, x), constant(x.type, 1)
    exponent = builder.fmul(_widened(builder, y), functions.log(builder, _widened(builder, size)))
    result = builder.fptrunc(functions.exp(builder, exponent), x.type)
    at_one = builder.and_(holds(size, "==", 1), builder.fcmp_ordered("ord", y, y))
    result = builder.select(at_one, one, result)
    bits = builder.bitcast(x, ir.VectorType(ir.IntType(32), x.type.count))
    negated = builder.and_(
        builder.icmp_signed("<", bits, constant(bits.type, 0)), _is_odd(builder, y)
    )
    result = builder.select(negated, builder.fneg(result), result)
    fractional = builder.fcmp_ordered("!=", functions.floor(builder, y), y)
    undefined = builder.and_(builder.and_(holds(x, "<", 0), holds(x, ">", -math.inf)), fractional)
    result = builder.select(undefined, constant(x.type, math.nan), result)
    return builder.select(builder.or_(holds(y, "==", 0), holds(x, "==", 1)), one, result)
