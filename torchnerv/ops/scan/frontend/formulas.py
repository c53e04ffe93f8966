"""The longer entries of the table of operations, in terms of the lowered form's primitives.

Where a function has no derivative, each makes the choice that torch makes. An argument that would
overflow in the branch that is not taken is replaced first, since 0 times infinity is not 0.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from torchnerv.ops.scan.frontend.recorder import Unsupported
from torchnerv.ops.scan.ir import Value, apply, constant, custom, equal, index, where, zeros
from torchnerv.ops.scan.primitives import sign

Operand = Value | float
Axes = Sequence[int]

absolute, exp, expm1, log, log1p, sqrt, sigmoid, tanh, maximum, minimum = (
    partial(apply, name)
    for name in [
        "abs",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "sigmoid",
        "tanh",
        "maximum",
        "minimum",
    ]
)
unequal = partial(apply, "not_equal")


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
    return where(unequal(rest, 0) & unequal(rest < 0, x < 0), rest - y, rest)


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    return where(unequal(rest, 0) & unequal(rest < 0, y < 0), rest + y, rest)


def divide(x: Value, y: Value, mode: str | None) -> Value:
    if mode is None:
        return x / y
    if not x.dtype.is_floating_point:
        return apply("floor_divide", x if mode == "floor" else x - fmod(x, y), y)
    if mode == "trunc":
        return apply("trunc", x / y)
    return apply("round", where(equal(y, 0), x, x - remainder(x, y)) / y)


def atan2(y: Value, x: Value) -> Value:
    def is_negative(z: Value) -> Value:
        return (z < 0) | (1 / z < 0)  # also for a zero

    ratio = where(equal(y, 0) & equal(x, x), y, y / x)
    ratio = where(equal(absolute(y), absolute(x)) & unequal(y, 0), sign(y) * sign(x), ratio)
    half_turn = where(is_negative(y), constant(-math.pi, y.dtype), math.pi)
    result = where(is_negative(x), apply("atan", ratio) + half_turn, apply("atan", ratio))
    scale = where(equal(x * x + y * y, 0), 0, 1 / (x * x + y * y))
    return custom(result, [y, x], lambda g, _: [g * x * scale, -g * y * scale])


def xlogy(x: Value, y: Value) -> Value:
    result = where(equal(x, 0) & equal(y, y), 0, x * log(y))
    return custom(
        result, [x, y], lambda g, _: [where(equal(x, 0) & (y <= 0), 0, g * log(y)), g * x / y]
    )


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
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent == 0:
        return flat(constant(1, x.dtype).broadcast(x.shape), x)
    return sqrt(x) if exponent == 0.5 else math.prod([x] * int(exponent - 1), start=x)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    raised = x if min is None else maximum(x, min)
    bounds = [bound for bound in (min, max) if bound]

    def rule(g: Value, _: Value) -> list[Value]:
        if min and max:
            taken = [(x >= min) & (x <= max), (x < min) & (min < max), (x > max) | (max < min)]
        else:
            taken = [x >= min, x < min] if min else [x <= max, x > max]
        return [where(condition, g, 0) for condition in taken]

    return custom(raised if max is None else minimum(raised, max), [x, *bounds], rule)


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


def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    below = times(expm1(times(where(x > 0, 0, x), input_scale)), alpha)
    return times(where(x > 0, x, below), scale)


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


def count(x: Value, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def mean(x: Value, axes: Axes) -> Value:
    return x.sum(axes) / count(x, axes)


def variance(x: Value, axes: Axes, correction: float | None = None) -> Value:
    centred = x - mean(x, axes)
    degrees = count(x, axes) - (1 if correction is None else correction)
    return (centred * centred).sum(axes) / max(degrees, 0)


def root(x: Value) -> Value:
    """Return a square root whose gradient at zero is zero, as that of a norm is."""
    return custom(sqrt(x), [x], lambda g, y: [where(equal(y, 0), 0, g / (y + y))])


def norm(x: Value, axes: Axes, order: float) -> Value:
    if order == 2:
        return root((x * x).sum(axes))
    if order in (1, math.inf):
        return absolute(x).sum(axes) if order == 1 else absolute(x).max(axes)
    if not 1 < order < math.inf:
        raise NoFusedForm
    total = apply("power", absolute(x), order).sum(axes)
    return where(equal(total, 0), 0, apply("power", where(equal(total, 0), 1, total), 1 / order))


def softmax(x: Value, axes: Axes) -> Value:
    raised = exp(x - x.max(axes))
    result = raised * (1 / raised.sum(axes))
    return custom(result, [x], lambda g, y: [y * (g - (g * y).sum(axes))])


def safe_softmax(x: Value, axes: Axes) -> Value:
    """Return a softmax that is zero where all is masked out, as attention's is."""
    masked = equal(x.max(axes), -math.inf)
    return where(masked, 0, softmax(where(masked, 0, x), axes))


def log_softmax(x: Value, axes: Axes) -> Value:
    shifted = x - x.max(axes)
    result = shifted - log(exp(shifted).sum(axes))
    return custom(result, [x], lambda g, y: [g - exp(y) * g.sum(axes)])


def logsumexp(x: Value, axes: Axes) -> Value:
    top = where(equal(absolute(x.max(axes)), math.inf), 0, x.max(axes))
    return custom(log(exp(x - top).sum(axes)) + top, [x], lambda g, y: [g * exp(x - y)])


def normalised(x: Value, axes: Axes, eps: Value) -> Value:
    """Return `x` with a mean of 0 and a variance of 1, as in layer normalisation."""
    scale = 1 / sqrt(variance(x, axes, 0) + eps)

    def rule(g: Value, y: Value) -> list[Value]:
        return [(g - mean(g, axes) - y * mean(g * y, axes)) * scale]

    return custom((x - mean(x, axes)) * scale, [x], rule)


def mirrored(x: Value) -> Value:
    """Return values in the opposite order. Doing so again gives `x`."""
    return -x if x.dtype.is_floating_point else ~x


def smallest(x: Value, axes: Axes) -> Value:
    return mirrored(mirrored(x).max(axes))


def with_position(x: Value, axes: Axes, extreme: Value) -> tuple[Value, Value]:
    """Return a maximum or minimum and where it first is. Only that element gets a gradient."""
    if not axes:
        return x, zeros(x.shape, torch.int64)
    (axis,) = axes
    kind = x.dtype if x.dtype.is_floating_point and x.shape[axis] <= 2**24 else torch.int64
    positions = index(x.shape, axis).cast(kind)  # floats compare as many to a vector as `x` does
    first = smallest(where(equal(x, extreme) | unequal(x, x), positions, x.shape[axis]), axes)
    result = custom(extreme, [x], lambda g, _: [where(equal(positions, first), g, 0)])
    return result, first.cast(torch.int64)
