"""The longer entries of the table of operations, in terms of the lowered form's primitives.

Where a function has no derivative, each makes the choice that torch makes. A formula has a gradient
of its own where the chain rule through its parts would overflow, or multiply 0 by infinity.
"""

import math
from functools import partial

import torch

from torchnerv.compiler.ir.primitives import sign
from torchnerv.compiler.ir.values import Value, apply, constant, custom, equal, where
from torchnerv.compiler.unsupported import Unsupported

Operand = Value | float

_HUGE = 1e9  # beside the square of which 1 is lost, also in float64

absolute, unequal = partial(apply, "abs"), partial(apply, "not_equal")
exp, expm1, log, log1p = (partial(apply, name) for name in ("exp", "expm1", "log", "log1p"))
sqrt, sigmoid, tanh = (partial(apply, name) for name in ("sqrt", "sigmoid", "tanh"))
maximum, minimum = partial(apply, "maximum"), partial(apply, "minimum")


class NoFusedForm(Unsupported):
    def __init__(self) -> None:
        cure = "Move it before or after the loop, or write it with other operations"
        super().__init__("uses an operation that has no fused form", cure)


def times(x: Value, factor: Operand) -> Value:
    return x if factor == 1 else x * factor


def flat(result: Value, x: Value) -> Value:
    """Return a result whose gradient by `x` is zero, and not absent."""
    return where(constant(False, torch.bool), x, result.detach())


def fmod(x: Value, y: Value) -> Value:
    if x.dtype.is_floating_point:
        return apply("fmod", x, y)
    rest = x - apply("floor_divide", x, y) * y
    return where(_has_other_sign(rest, x), rest - y, rest)


def _has_other_sign(rest: Value, y: Value) -> Value:
    return unequal(rest, 0) & unequal(rest < 0, y < 0)


def _floor_quotient(x: Value, y: Value) -> Value:
    """Return Python's `x // y`, which is 9 for `1 // 0.1` although `1 / 0.1` rounds to 10."""
    if not x.dtype.is_floating_point:
        return apply("floor_divide", x, y)
    rest = fmod(x, y)
    near = (x - rest) / y - _has_other_sign(rest, y).cast(x.dtype)
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(equal(y, 0), x / y, where(equal(near, 0), x / y * 0, whole))


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    result = where(_has_other_sign(rest, y), rest + y, rest)
    return custom(result, [x, y], lambda g, _: [g, -g * _floor_quotient(x, y)])


def divide(x: Value, y: Value, mode: str | None) -> Value:
    if mode is None:
        return x / y
    if not x.dtype.is_floating_point:
        return _floor_quotient(x if mode == "floor" else x - fmod(x, y), y)
    result = _floor_quotient(x, y) if mode == "floor" else apply("trunc", x / y)
    return flat(result, x + y)


def atan2(y: Value, x: Value) -> Value:
    def is_negative(z: Value) -> Value:
        return (z < 0) | (1 / z < 0)  # also for a zero

    ratio = where(equal(y, 0) & equal(x, x), y, y / x)
    ratio = where(equal(absolute(y), absolute(x)) & unequal(y, 0), sign(y) * sign(x), ratio)
    half_turn = where(is_negative(y), constant(-math.pi, y.dtype), math.pi)
    result = where(is_negative(x), apply("atan", ratio) + half_turn, apply("atan", ratio))
    scale = where(equal(x * x + y * y, 0), 0, 1 / (x * x + y * y))
    return custom(result, [y, x], lambda g, _: [g * x * scale, -g * y * scale])


def asin(x: Value) -> Value:
    cosine = sqrt((1 - x) * (1 + x))
    return custom(atan2(x, cosine), [x], lambda g, _: [g / cosine])


def acos(x: Value) -> Value:
    sine = sqrt((1 - x) * (1 + x))
    return custom(atan2(sine, x), [x], lambda g, _: [-g / sine])


def xlogy(x: Value, y: Value) -> Value:
    def times_log(factor: Value) -> Value:
        return where(equal(factor, 0) & equal(y, y), 0, factor * log(y))

    def rule(g: Value, _: Value) -> list[Value]:
        return [where(equal(x, 0) & (y <= 0), 0, times_log(g)), g * x / y]

    return custom(times_log(x), [x, y], rule)


def xlog1py(x: Value, y: Value) -> Value:
    def times_log(factor: Value) -> Value:
        return where(equal(factor, 0) & equal(y, y), 0, factor * log1p(y))

    def rule(g: Value, _: Value) -> list[Value]:
        return [where(equal(x, 0) & (y <= -1), 0, times_log(g)), g * x / (y + 1)]

    return custom(times_log(x), [x, y], rule)


def logit(p: Value, eps: Value | None = None) -> Value:
    low: Operand = 0 if eps is None else maximum(eps, 0)
    outside = math.nan if eps is None else where(eps < 0, math.nan, constant(0, p.dtype))
    z = p if eps is None else where(eps < 0, p, where(p < eps, eps, where(p > 1 - eps, 1 - eps, p)))
    is_outside = (p < low) | (p > 1 - low)
    return custom(
        log(z / (1 - z)), [p], lambda g, _: [where(is_outside, outside, g / (p * (1 - p)))]
    )


def hypot(x: Value, y: Value) -> Value:
    large, small = maximum(absolute(x), absolute(y)), minimum(absolute(x), absolute(y))
    ratio = where(equal(large, 0), 0, small / large)  # whose square cannot overflow
    is_infinite = equal(absolute(x), math.inf) | equal(absolute(y), math.inf)
    result = where(is_infinite, math.inf, large * sqrt(1 + ratio * ratio))
    return custom(result, [x, y], lambda g, z: [g * x / z, g * y / z])


def finite(
    x: Value, nan: Value | None = None, high: Value | None = None, low: Value | None = None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    bounded = where(
        equal(x, math.inf), high or largest, where(equal(x, -math.inf), low or -largest, x)
    )
    return where(equal(x, x), bounded, nan or 0)


def power(x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value):
        if not x.dtype.is_floating_point:
            raise NoFusedForm
        return apply("power", x, exponent)
    if exponent == -1:
        return 1 / x
    if exponent == -2:
        return custom(1 / (x * x), [x], lambda g, y: [g * (y / x * -2)])
    if exponent == -0.5:
        slope = where(equal(x, -math.inf), 0, -0.5 / sqrt(x) / x)
        return custom(1 / sqrt(x), [x], lambda g, _: [g * slope])
    if exponent == 0:
        return flat(constant(1, x.dtype).broadcast(x.shape), x)
    return sqrt(x) if exponent == 0.5 else math.prod([x] * int(exponent - 1), start=x)


def hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return where(x <= low, low, where(x >= high, high, x))


def lerp(a: Value, b: Value, weight: Value) -> Value:
    return where(absolute(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def logaddexp(a: Value, b: Value) -> Value:
    gap = where(equal(a, b), 0, absolute(a - b))  # also for equal infinities
    result = maximum(a, b) + log1p(exp(-gap))
    return custom(result, [a, b], lambda g, _: [g * sigmoid(a - b), g * sigmoid(b - a)])


def _raw_cosh(x: Value) -> Value:
    up, down = exp(x * 0.5), exp(x * -0.5)
    return up * 0.5 * up + down * 0.5 * down


def _raw_sinh(x: Value) -> Value:
    near, up, down = absolute(x) < 1, exp(x * 0.5), exp(x * -0.5)
    small = where(near, x, 0)
    return where(near, (expm1(small) - expm1(-small)) * 0.5, up * 0.5 * up - down * 0.5 * down)


def sinh(x: Value) -> Value:
    return custom(_raw_sinh(x), [x], lambda g, _: [g * _raw_cosh(x)])


def cosh(x: Value) -> Value:
    return custom(_raw_cosh(x), [x], lambda g, _: [g * _raw_sinh(x)])


def asinh(x: Value) -> Value:
    a = absolute(x)
    size = where(a > _HUGE, log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(a * a + 1))))
    return custom(where(x < 0, -size, size), [x], lambda g, _: [g / sqrt(x * x + 1)])


def acosh(x: Value) -> Value:
    near = where(x < 1, math.nan, log1p((x - 1) + sqrt((x - 1) * (x + 1))))
    result = where(x > _HUGE, log(x) + math.log(2), near)
    return custom(result, [x], lambda g, _: [g / sqrt((x - 1) * (x + 1))])


def atanh(x: Value) -> Value:
    a = absolute(x)
    size = 0.5 * log1p((a + a) / (1 - a))
    result = where(a > 1, math.nan, where(x < 0, -size, size))
    return custom(result, [x], lambda g, _: [g / ((1 - x) * (1 + x))])


def prelu(x: Value, slope: Value) -> Value:
    return where(x > 0, x, where(x > 0, 0, x) * slope)


def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    z = times(x, input_scale)
    result = where(x > 0, x, times(expm1(z), alpha))
    slope = where(x <= 0, times(times(exp(z), alpha), input_scale), 1)
    return times(custom(result, [x], lambda g, _: [g * slope]), scale)


def silu(x: Value) -> Value:
    gate = sigmoid(x)
    return custom(x * gate, [x], lambda g, _: [g * gate * (1 + x * (1 - gate))])


def mish(x: Value) -> Value:
    gate = tanh(log1p(exp(x)))
    return custom(x * gate, [x], lambda g, _: [g * (gate + x * sigmoid(x) * (1 - gate * gate))])


def glu(x: Value, y: Value) -> Value:
    gate = sigmoid(y)
    return custom(x * gate, [x, y], lambda g, _: [g * gate, (1 - gate) * gate * x * g])


def softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    large = (z := times(x, beta)) > threshold
    curve = log1p(exp(z))
    result = where(large, x, curve if beta == 1 else curve / beta)
    return custom(result, [x], lambda g, _: [where(large, g, g * sigmoid(z))])


def log_sigmoid(x: Value) -> Value:
    result = minimum(x, 0) - log1p(exp(-absolute(x)))
    return custom(result, [x], lambda g, _: [g * sigmoid(-x)])


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def hardsigmoid(x: Value) -> Value:
    slope = 0.1666666716337204  # torch's is a sixth in float32, whatever the dtype
    result = hardtanh(x + 3, 0, 6) / 6
    return custom(result, [x], lambda g, _: [where(absolute(x) < 3, g * slope, 0)])


def hardswish(x: Value) -> Value:
    def rule(g: Value, _: Value) -> list[Value]:
        return [where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g))]

    return custom(x * hardtanh(x + 3, 0, 6) / 6, [x], rule)
