"""The table's entries for sorting and what follows from it: `topk`, `kthvalue` and medians.

Each finds positions with an `argsort` and gathers the values there, which gives the gradient too.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from torchnerv._compat.modes import without_modes
from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm, maximum, unequal
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.order import Order, Ties, argsort
from torchnerv.compiler.ir.values import Value, apply, custom, equal, gather, where

_KNOWN_CHOICES = {
    Ties.SORT: [12, 23, 22, 21, 20, 19],
    Ties.TOPK: [15, 17, 16, 18, 14, 13],
}
"""Which of 24 equal values a kernel's `sort` puts first, and which its `topk` chooses."""


@cache
def _ties_in_torch(function: Ties) -> Ties | None:
    """Return how this build of torch breaks ties in a function, if it is a way that kernels have.

    That depends on torch's version, and on the C++ library that it is built with.
    """
    with without_modes(()):
        x = torch.zeros(24, device="cpu")
        chosen = (x.sort() if function is Ties.SORT else x.topk(6)).indices[:6].tolist()
    if function is Ties.SORT and chosen == list(range(6)):
        return Ties.STABLE
    return function if chosen == _KNOWN_CHOICES[function] else None


def _differ(a: Value, b: Value) -> Value:
    return unequal(a, b) & (equal(a, a) | equal(b, b))


def _untied(site: Site, x: Value, axis: int, start: int, stop: int, descending: bool) -> Value:
    """Return the positions from `start` to `stop` in order. A tie is left to the plain loop."""
    low, high = max(start - 1, 0), min(stop + 1, x.shape[axis])
    positions = argsort(x, Order(axis, descending, Ties.STABLE), high)
    if high - low > 1:
        found = gather(x, positions.slice(axis, low, high), axis)
        neighbours = found.slice(axis, 0, high - low - 1), found.slice(axis, 1, high - low)
        site.leaves.require(_differ(*neighbours))
    return positions.slice(axis, start, stop)


def _ordered(site: Site, x: Value, order: Order, count: int) -> Value:
    """Return the positions that torch's function gives, for which the `order` is named."""
    if order.ties is Ties.STABLE:
        return argsort(x, order, count)
    if (own := _ties_in_torch(Ties.SORT if order.ties is Ties.SORT else Ties.TOPK)) is None:
        return _untied(site, x, order.axis, 0, count, order.descending)
    return argsort(x, order._replace(ties=own) if own is Ties.STABLE else order, count)


def _with_values(x: Rows, dim: int, find: Callable[[Value, int], Value]) -> list[Rows]:
    """Return the values at the positions that `find(value, axis)` gives, and those positions."""
    if x.rank == 0:
        return [own.reshape([]) for own in _with_values(x.reshape([1]), 0, find)]
    (axis,) = x.own_axes(dim)
    positions = find(x.value, axis)
    return [x.like(gather(x.value, positions, axis)), x.like(positions)]


def _is_repeated(x: Value, axis: int) -> bool:
    if x.op != "broadcast" or x.shape[axis] == 1:
        return False
    return not x.args[0].shape or x.args[0].shape[axis] == 1


def _sort(
    site: Site, x: Rows, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Rows]:
    def find(value: Value, axis: int) -> Value:
        if not stable and _is_repeated(value, axis):
            raise NoFusedForm  # torch leaves an expanded axis as it is, but not a copy of one
        order = Order(axis, descending, Ties.STABLE if stable else Ties.SORT)
        return _ordered(site, value, order, value.shape[axis])

    return _with_values(x, dim, find)


def _topk(
    site: Site, x: Rows, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Rows]:
    if k == 0:
        raise NoFusedForm
    ties = Ties.TOPK if sorted else Ties.UNSORTED_TOPK
    return _with_values(
        x, dim, lambda own, axis: _ordered(site, own, Order(axis, largest, ties), k)
    )


def _one(x: Rows, dim: int, keepdim: bool, find: Callable[[Value, int], Value]) -> list[Rows]:
    results = _with_values(x, dim, find)
    return results if keepdim else [own.without(x.axes(dim)) for own in results]


def _kthvalue(site: Site, x: Rows, k: int, dim: int = -1, keepdim: bool = False) -> list[Rows]:
    return _one(x, dim, keepdim, lambda own, axis: _untied(site, own, axis, k - 1, k, False))


def _middle(site: Site, x: Value, axis: int, skips_nan: bool) -> Value:
    """Return the position of the lower median, or else of the first NaN."""
    size = x.shape[axis]
    positions = argsort(x, Order(axis, False, Ties.STABLE), size)
    numbers = equal(x, x).cast(torch.int32).sum([axis])
    if skips_nan:
        site.leaves.require(numbers > 0)  # which of nothing but NaNs torch takes follows no rule
        rank = apply("floor_divide", maximum(numbers - 1, 0), 2)
    else:
        rank = where(numbers < size, numbers, (size - 1) // 2)
    return gather(positions, rank.cast(torch.int64), axis)


def _median(
    site: Site, x: Rows, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool
) -> Any:
    find = partial(_middle, site, skips_nan=skips_nan)
    if dim is not None:
        return _one(x, dim, keepdim, find)
    flat = x.reshape([-1])
    result, _positions = _one(flat, 0, False, find)
    chosen = ~_differ(flat.value, result.value)  # which share the gradient
    share = chosen.cast(x.dtype).sum([0])
    return result.like(
        custom(result.value, [flat.value], lambda g, _: [where(chosen, g / share, 0)])
    )


ENTRIES: dict[str, Entry] = {
    "sort": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median": partial(_median, skips_nan=False),
    "nanmedian": partial(_median, skips_nan=True),
}
