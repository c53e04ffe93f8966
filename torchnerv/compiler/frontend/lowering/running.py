"""The table's entries for running sums and the like, in rounds that each double their distance."""

import math
import operator
from collections.abc import Callable

import torch

from torchnerv.compiler.frontend.lowering.formulas import (
    absolute,
    exp,
    logaddexp,
    maximum,
    minimum,
    unequal,
)
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import (
    Value,
    concat,
    constant,
    custom,
    equal,
    index,
    scatter,
    where,
)


def _distances(size: int) -> list[int]:
    return [2**k for k in range(math.ceil(math.log2(size)))]


def running(x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    size = x.shape[axis]
    for distance in _distances(size):
        later = combine(x.slice(axis, 0, size - distance), x.slice(axis, distance, size))
        x = concat([x.slice(axis, 0, distance), later], axis)
    return x


def _cumsum(_: Site, x: Value, axis: int) -> Value:
    return running(x, axis, operator.add)


def _cumprod(site: Site, x: Value, axis: int) -> Value:
    """Multiply in float64, as torch does.

    A round's product may overflow where none from the start does, as it can after a zero. So all
    that is not finite is left to the plain loop.
    """
    if not x.dtype.is_floating_point:
        return running(x, axis, operator.mul)
    result = running(x.cast(torch.float64), axis, operator.mul).cast(x.dtype)
    site.leaves.require(absolute(result) < math.inf)
    return result


def _logcumsumexp(_: Site, x: Value, axis: int) -> Value:
    """Return the results y. The gradient of x[i] is the sum of g[j] * exp(x[i] - y[j]) for j >= i.

    The chain rule through the rounds would give NaN wherever two masked elements meet.
    """
    size = x.shape[axis]

    def rule(g: Value, y: Value) -> list[Value]:
        for distance in _distances(size):
            cut = size - distance
            early, late = y.slice(axis, 0, cut), y.slice(axis, distance, size)
            ratio = where(equal(early, late), 1, exp(early - late))
            sums = g.slice(axis, 0, cut) + ratio * g.slice(axis, distance, size)
            g = concat([sums, g.slice(axis, cut, size)], axis)
        return [exp(x - y) * g]

    return custom(running(x, axis, logaddexp), [x], rule)


def _extremes(beats: Callable[[Value, Value], Value]) -> Entry:
    """Return the entry for `cummax` or `cummin`, which give the last of equal values or NaNs."""

    def entry(_site: Site, x: Rows, dim: int) -> list[Rows]:
        if x.rank == 0:
            return [x, x.like(constant(0, torch.int64))]
        (axis,), value = x.own_axes(dim), x.value
        best = running(value, axis, beats)
        is_best = equal(value, best) | unequal(value, value)
        places = where(is_best, index(value.shape, axis).cast(torch.int32), 0)
        at = running(places, axis, maximum).cast(torch.int64)
        result = custom(best, [value], lambda g, _: [scatter(g, at, axis, value.shape[axis])])
        return [x.like(result), x.like(at)]

    return entry


def _entry(formula: Callable[[Site, Value, int], Value]) -> Entry:
    def entry(site: Site, x: Rows, dim: int) -> Rows:
        value = site.tensor(x).value
        for axis in x.own_axes(dim):
            value = formula(site, value, axis)
        return x.like(value)

    return entry


def _product(site: Site, x: Rows, dim: int | None = None, keepdim: bool = False) -> Rows:
    value, axes = site.tensor(x).value, x.own_axes(dim)
    for axis in axes:
        while (size := value.shape[axis]) > 1:
            halves = (value.slice(axis, at, at + size // 2) for at in (0, size // 2))
            value = concat([operator.mul(*halves), value.slice(axis, size - size % 2, size)], axis)
    return x.like(value) if keepdim else x.like(value).without(axes)


ENTRIES: dict[str, Entry] = {
    "cumsum": _entry(_cumsum),
    "cumprod": _entry(_cumprod),
    "logcumsumexp": _entry(_logcumsumexp),
    "cummax": _extremes(maximum),
    "cummin": _extremes(minimum),
    "prod": _product,
}
