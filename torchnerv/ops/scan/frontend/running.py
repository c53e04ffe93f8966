"""The table's entries for running sums and the like, in rounds that each double their reach."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torchnerv.ops.scan.frontend.formulas import logaddexp
from torchnerv.ops.scan.frontend.rows import Rows
from torchnerv.ops.scan.frontend.site import Entry, Site
from torchnerv.ops.scan.ir import Value, concat


def running(x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    size = x.shape[axis]
    for reach in (2**k for k in range(math.ceil(math.log2(size)))):
        later = combine(x.slice(axis, 0, size - reach), x.slice(axis, reach, size))
        x = concat([x.slice(axis, 0, reach), later], axis)
    return x


def _entry(combine: Callable[[Value, Value], Value]) -> Callable[..., Rows]:
    def entry(site: Site, x: Rows, dim: int, dtype: Any = None) -> Rows:
        value = site.tensor(x).value
        for axis in x.own_axes(dim):
            value = running(value, axis, combine)
        return x.like(value)

    return entry


def _product(
    site: Site, x: Rows, dim: int | None = None, keepdim: bool = False, dtype: Any = None
) -> Rows:
    value, axes = site.tensor(x).value, x.own_axes(dim)
    for axis in axes:
        while (size := value.shape[axis]) > 1:
            halves = (value.slice(axis, at, at + size // 2) for at in (0, size // 2))
            value = concat([operator.mul(*halves), value.slice(axis, size - size % 2, size)], axis)
    return x.like(value) if keepdim else x.like(value).without(axes)


ENTRIES: dict[str, Entry] = {
    "cumsum": _entry(operator.add),
    "cumprod": _entry(operator.mul),
    "logcumsumexp": _entry(logaddexp),
    "prod": _product,
}
