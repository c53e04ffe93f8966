"""Formulas that work along axes, such as variances, norms and the softmax.

A reduction keeps its axes, with size 1.
"""

import math
from collections.abc import Sequence

import torch

from torchnerv.compiler.frontend.lowering.formulas import (
    NoFusedForm,
    absolute,
    exp,
    log,
    maximum,
    sqrt,
    unequal,
)
from torchnerv.compiler.ir.primitives import sign
from torchnerv.compiler.ir.values import Value, apply, custom, equal, index, where, zeros

Axes = Sequence[int]


def count(x: Value, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def mean(x: Value, axes: Axes) -> Value:
    return x.sum(axes) / count(x, axes)


def _moments(x: Value, axes: Axes, correction: float | None) -> tuple[Value, Value]:
    """Return the variance in float64, and half its gradient.

    As in torch, the squares of float32 cannot overflow or vanish, and equal values give exactly 0.
    """
    degrees = max(count(x, axes) - (1 if correction is None else correction), 0)
    wide = first = x.cast(torch.float64)
    for axis in axes:
        first = first.slice(axis, 0, 1)
    centre = first + mean(wide - first, axes) if wide is x else mean(wide, axes)
    squares = ((wide - centre) * (wide - centre)).sum(axes)
    return squares / degrees, (x - centre.cast(x.dtype)) / degrees


def variance(x: Value, axes: Axes, correction: float | None = None) -> Value:
    result, slope = _moments(x, axes, correction)
    return custom(result.cast(x.dtype), [x], lambda g, _: [(g + g) * slope])


def deviation(x: Value, axes: Axes, correction: float | None = None) -> Value:
    result, slope = _moments(x, axes, correction)
    return custom(
        sqrt(result).cast(x.dtype), [x], lambda g, y: [where(equal(y, 0), 0, g / y) * slope]
    )


def root(x: Value) -> Value:
    """Return a square root whose gradient at zero is zero, as that of a norm is."""
    return custom(sqrt(x), [x], lambda g, y: [where(equal(y, 0), 0, g / (y + y))])


def norm(x: Value, axes: Axes, order: float) -> Value:
    if order == 2:
        return root((x * x).sum(axes))
    if order == 1:
        return absolute(x).sum(axes)
    if order == math.inf:
        result = absolute(x).max(axes)
        chosen = (equal(absolute(x), result) | unequal(x, x)).cast(x.dtype)
        return custom(result, [x], lambda g, _: [g / chosen.sum(axes) * chosen * sign(x)])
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


def with_statistics(x: Value, axes: Axes, eps: Value) -> tuple[Value, Value, Value]:
    """Return `x` normalised, and with no gradients its mean and the factor that has scaled it."""
    centred = x - (centre := mean(x, axes))
    error = mean(centred, axes)  # of the rounded mean, which would be all there is of equal values
    scale = 1 / sqrt(maximum(mean(centred * centred, axes) - error * error, 0) + eps)

    def rule(g: Value, y: Value) -> list[Value]:
        return [(g - mean(g, axes) - y * mean(g * y, axes)) * scale]

    return custom((centred - error) * scale, [x], rule), (centre + error).detach(), scale.detach()


def normalised(x: Value, axes: Axes, eps: Value) -> Value:
    """Return `x` with a mean of 0 and a variance of 1, as in layer normalisation."""
    return with_statistics(x, axes, eps)[0]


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
    is_exact = x.dtype.is_floating_point and x.shape[axis] <= 2 / torch.finfo(x.dtype).eps
    kind = x.dtype if is_exact else torch.int64
    positions = index(x.shape, axis).cast(kind)  # floats compare as many to a vector as `x` does
    first = smallest(where(equal(x, extreme) | unequal(x, x), positions, x.shape[axis]), axes)
    result = custom(extreme, [x], lambda g, _: [where(equal(positions, first), g, 0)])
    return result, first.cast(torch.int64)
