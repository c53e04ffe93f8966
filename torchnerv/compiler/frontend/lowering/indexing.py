"""The table's entries for indexing by tensors. An index out of range is left to the plain loop."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm, maximum, minimum
from torchnerv.compiler.frontend.lowering.leaves import Batch
from torchnerv.compiler.frontend.lowering.rows import MixesRows, Rows, aligned
from torchnerv.compiler.frontend.lowering.searching import MOST_COMPARED, bisected
from torchnerv.compiler.frontend.lowering.site import Entry, Site, common_dtype
from torchnerv.compiler.ir.values import (
    Value,
    broadcast_shape,
    constant,
    equal,
    gather,
    index,
    inverse_order,
    scatter,
    where,
)
from torchnerv.compiler.ir.windows import split


def _checked(site: Site, positions: Value, size: int, wraps: bool = False) -> Value:
    """Require positions to lie within an axis, and make them safe to use where they do not."""
    positions = positions.cast(torch.int64)
    positions = where(positions < 0, positions + size, positions) if wraps else positions
    safe = minimum(maximum(positions, 0), size - 1)
    site.leaves.require(equal(safe, positions), or_fail=True)
    return safe


def _along(site: Site, dim: int, x: Rows, *others: Rows) -> tuple[int, Batch | None, list[Value]]:
    """Return the values of a tensor, of positions along an axis, and of what goes with those."""
    batch = next((part.batch for part in (x, *others) if part.batch), None)
    if x.rank == 0 or (batch and batch.axis == x.axis(dim) and x.batch):
        raise MixesRows if x.rank else NoFusedForm
    shared = batch and batch.axis == x.axis(dim)  # all rows read one table
    own, positions, *rest = (
        x if shared else x.with_batch(batch),
        *(p.with_batch(batch) for p in others),
    )
    checked = _checked(site, positions.value, x.shape[dim])
    return x.axis(dim), batch, [own.value, checked, *(part.value for part in rest)]


def _cut(x: Rows, shape: Sequence[int], but: int | None = None) -> Rows:
    for axis, size in enumerate(shape):
        x = x if axis == but else x.narrow(axis, 0, size)
    return x


def gathered(site: Site, x: Rows, dim: int, positions: Rows, sparse_grad: bool = False) -> Rows:
    if sparse_grad:
        raise NoFusedForm
    axis, batch, (own, at) = _along(site, dim, _cut(x, positions.shape, x.axis(dim)), positions)
    return Rows(gather(own, at, axis), batch, site.leaves)


def _is_overwritten(at: Value, axis: int) -> Value:
    """Return for each position whether the same one comes again further along the axis."""
    count = at.shape[axis]
    same = equal(split(at, axis, count, 1), split(at, axis, 1, count))
    is_later = index(same.shape, axis) < index(same.shape, axis + 1)
    return (same & is_later).max([axis + 1]).reshape(at.shape)


def _written(
    site: Site, x: Value, at: Value, new: Value, axis: int, adds: bool, distinct: bool
) -> Value:
    """Return `x` with `new` put or added at positions along an axis, which may need to differ."""
    if at.shape[axis] == 1:
        return where(equal(index(x.shape, axis), at), x + new if adds else new, x)
    if adds:
        return x + scatter(new, at, axis, x.shape[axis])
    hits = scatter(constant(1, torch.int32), at, axis, x.shape[axis])
    if not distinct:
        return where(hits > 0, new, x)
    if site.leaves.is_standalone:
        new = where(_is_overwritten(at, axis), 0, new)
    else:
        site.leaves.require(hits <= 1)
    return where(hits > 0, scatter(new, at, axis, x.shape[axis]), x)


def _scatter(site: Site, x: Rows, dim: int, positions: Rows, new: Any, adds: bool = False) -> Rows:
    others = [_cut(new, positions.shape)] if isinstance(new, Rows) else []
    if _cut(x, positions.shape, x.axis(dim)).shape != x.shape:
        raise NoFusedForm
    axis, batch, (own, at, *rest) = _along(site, dim, x, positions, *others)
    if batch and batch.axis == axis:
        raise MixesRows
    value = rest[0] if rest else site.tensor(new).value
    return Rows(_written(site, own, at, value, axis, adds, bool(rest)), batch, site.leaves)


class _Indexed(NamedTuple):
    """A tensor under advanced indexing, as a table whose first axis stands for the indexed ones.

    Attributes:
        at: The positions in the table, with as many axes as it has.
        order: The axes of the tensor, with the indexed ones first.
        result: Has the shape and the rows of the result, with the indices' axes first.
        moved: The order of the axes of that in which torch gives it.
    """

    table: Value
    at: Value
    order: list[int]
    result: Rows
    moved: list[int]


def _indexed(site: Site, x: Rows, indices: Sequence[Rows | None], wraps: bool = True) -> _Indexed:
    given = {axis: own for axis, own in enumerate(indices) if own}
    if any(own.dtype in (torch.bool, torch.uint8) for own in given.values()):
        raise NoFusedForm
    if x.batch and (own := given.get(x.batch.axis)):  # as in `x[torch.arange(B), i]`
        if x.shape[x.batch.axis] != x.batch.size or own.shape[:1] != (x.batch.size,):
            raise MixesRows
        given[x.batch.axis] = own.with_batch(own.batch or x.batch._replace(axis=0))
    values, batch = aligned(list(given.values()))
    shape, at = broadcast_shape([value.shape for value in values]), constant(0, torch.int64)
    for axis, value in zip(given, values, strict=True):
        if x.batch and axis == x.batch.axis:
            site.leaves.require(equal(value.cast(torch.int64), site.leaves.row_numbers))
        else:
            at = at * x.shape[axis] + _checked(site, value, x.shape[axis], wraps)
    rest = [axis for axis in range(x.rank) if axis not in given]
    if x.batch and x.batch.axis in rest:
        if batch:
            raise MixesRows
        batch = x.batch._replace(axis=len(shape) + rest.index(x.batch.axis))
    sizes = tuple(x.value.shape[axis] for axis in rest)
    table = x.value.transpose([*given, *rest]).reshape((x.value.size // math.prod(sizes), *sizes))
    at = at.broadcast(shape).reshape((math.prod(shape), *[1] * len(rest)))
    result = Rows(gather(table, at, 0).reshape(shape + sizes), batch, site.leaves)
    before = min(given) if max(given) - min(given) < len(given) else 0
    others = list(range(len(shape), result.rank))
    return _Indexed(
        table, at, [*given, *rest], result, [*others[:before], *range(len(shape)), *others[before:]]
    )


def indexed_by(site: Site, x: Rows, indices: Sequence[Rows | None], wraps: bool = True) -> Rows:
    found = _indexed(site, x, indices, wraps)
    return found.result.permute(found.moved)


def _put(
    site: Site,
    x: Rows,
    indices: Sequence[Any],
    value: Rows,
    accumulate: bool = False,
    *,
    wraps: bool = True,
) -> Rows:
    *skipped, mask = indices
    if mask.dtype == torch.bool and not any(skipped):
        after = x.rank - len(skipped) - mask.rank
        if math.prod(value.shape[: max(value.rank - after, 0)]) > 1:
            raise NoFusedForm  # it has an entry for each position that is true
        on = mask.reshape(mask.shape + (1,) * after)
        new = site.tensor(value).reshape(value.shape[max(value.rank - after, 0) :])
        return site.map(
            lambda on, new, old: where(on, old + new if accumulate else new, old), on, new, x
        )
    batch = next((part.batch for part in (*indices, value) if part and part.batch), None)
    if batch and not x.batch:  # a fresh tensor, such as zeros
        x = x.with_batch(Batch(0, 1, batch.size))
    table, at, order, result, moved = _indexed(site, x, indices, wraps)
    new = site.tensor(value).expand(result.permute(moved).shape).permute(inverse_order(moved))
    flat = new.with_batch(result.batch).value.reshape((at.shape[0], *table.shape[1:]))
    written = _written(site, table, at, flat, 0, accumulate, distinct=True)
    return x.like(
        written.reshape([x.value.shape[axis] for axis in order]).transpose(inverse_order(order))
    )


def _select(site: Site, x: Rows, dim: int, positions: Rows) -> Rows:
    return indexed_by(site, x, [*[None] * x.axis(dim), positions.reshape([-1])], wraps=False)


def _put_along(
    site: Site,
    x: Rows,
    dim: int,
    positions: Rows,
    new: Any,
    *,
    adds: bool = False,
    wraps: bool = False,
) -> Rows:
    indices = [*[None] * x.axis(dim), positions.reshape([-1])]
    return _put(site, x, indices, site.tensor(new), adds, wraps=wraps)


def _bisected(site: Site, edges: Rows, x: Rows, right: bool) -> Rows:
    edges.own_axes(-1)
    edges = edges.reshape((1,) * (x.rank - edges.rank) + edges.shape)
    batch = x.batch or edges.batch
    if batch and batch.axis < edges.rank - 1 and edges.shape[batch.axis] > 1:
        edges = edges.with_batch(batch)
    return Rows(bisected(edges.value, x.with_batch(batch).value, right), batch, site.leaves)


def _search(site: Site, edges: Rows, x: Rows, right: bool = False, side: Any = None) -> Rows:
    """Lower `searchsorted`, by counting the edges that lie below each value."""
    own = site._replace(dtype=common_dtype(edges, x))
    right = right or side == "right"
    if edges.shape[-1] > MOST_COMPARED:
        pair = own.tensor(edges), own.tensor(x).reshape(x.shape or [1])
        return _bisected(site, *pair, right).reshape(x.shape)
    edges = edges.unsqueeze(-2) if edges.rank > 1 else edges
    (a, b), batch = aligned([own.tensor(edges), own.tensor(x).unsqueeze(-1)])
    lies_below = (a <= b if right else a < b) | ~equal(b, b)  # NaN sorts last
    below = Rows(lies_below.cast(torch.int32), batch, site.leaves)
    return below.sum(below.own_axes(-1)).reshape(x.shape)


def _embedding(
    site: Site,
    weight: Rows,
    ids: Rows,
    padding: int = -1,
    scaled: bool = False,
    sparse: bool = False,
) -> Rows:
    if scaled or sparse:
        raise NoFusedForm
    found = indexed_by(site, weight, [ids], wraps=False)
    if padding < 0:
        return found
    return site.map(
        lambda x, at: where(equal(at, padding), x.detach(), x), found, ids.unsqueeze(-1)
    )


def _one_hot(site: Site, ids: Rows, classes: int) -> Rows:
    column = ids.unsqueeze(-1)
    positions = index((*column.value.shape[:-1], classes), ids.rank).cast(torch.int32)
    return column.like(equal(_checked(site, column.value, classes).cast(torch.int32), positions))


ENTRIES: dict[str, Entry] = {
    "gather": gathered,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, adds=True),
    "index": indexed_by,
    "index_put": _put,
    "index_select": _select,
    "index_copy": _put_along,
    "index_fill": partial(_put_along, wraps=True),
    "index_add": partial(_put_along, adds=True),
    "searchsorted": _search,
    "bucketize": lambda site, x, edges, right=False: _search(site, edges, x, right),
    "embedding": _embedding,
    "one_hot": _one_hot,
    "checked_ids": lambda site, ids, size: ids.like(_checked(site, ids.value, size)),
}
