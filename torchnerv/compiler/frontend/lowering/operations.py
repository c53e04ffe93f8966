"""The one table of the operations that a fused step may apply to tensors that vary.

Work on other tensors needs no entry, since torch has done it. An entry takes a `Site` and then the
operation's own arguments, with `Rows` for tensors, and it serves the in-place form too. It must
read each of them, since `schemas` has taken out the few that cannot matter. The operations that
only give a view stand in `views.VIEWS`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch

from torchnerv.compiler.frontend.lowering import (
    attention,
    convolution,
    distances,
    draws,
    indexing,
    linalg,
    losses,
    on_gpus,
    pointwise,
    pooling,
    resizing,
    running,
    sorting,
)
from torchnerv.compiler.frontend.lowering import formulas as f
from torchnerv.compiler.frontend.lowering import reductions as r
from torchnerv.compiler.frontend.lowering.formulas import times
from torchnerv.compiler.frontend.lowering.products import product
from torchnerv.compiler.frontend.lowering.rows import Rows, concat
from torchnerv.compiler.frontend.lowering.site import Entry, Site, each, elementwise
from torchnerv.compiler.ir.values import Value, constant, equal, index, where


def reduction(formula: Callable[..., Value]) -> Entry:
    """Return the entry for `formula(value, axes)`, which keeps the axes that it reduces."""

    def entry(site: Site, x: Rows, dim: Any = None, keepdim: bool = False, **options: Any) -> Rows:
        axes = x.own_axes(dim)
        result = x.like(formula(site.tensor(x).value, axes, **options))
        return result if keepdim else result.without(axes)

    return entry


def _sum(site: Site, x: Rows, dim: Any = None, keepdim: bool = False) -> Rows:
    result = site.tensor(x).sum(dim)
    return result if keepdim else result.without(x.axes(dim))


def _largest(_: Site, x: Rows, dim: Any = None, keepdim: bool = False) -> Rows:
    return x.max(dim) if keepdim else x.max(dim).without(x.axes(dim))


def _smallest(site: Site, x: Rows, *args: Any, **kwargs: Any) -> Rows:
    result = _largest(site, x.like(r.mirrored(x.value)), *args, **kwargs)
    return result.like(r.mirrored(result.value))


def _on_truth(entry: Entry) -> Entry:
    return lambda site, x, *args, **kwargs: entry(
        site, x.like(x.value.cast(torch.bool)), *args, **kwargs
    )


def _mean(site: Site, x: Rows, *args: Any, **kwargs: Any) -> Rows:
    total = _sum(site, x, *args, **kwargs)
    return total.like(total.value / (math.prod(x.shape) // math.prod(total.shape)))


def _norm(site: Site, x: Any, order: float | None = None, *args: Any, **options: Any) -> Any:
    return reduction(partial(r.norm, order=2 if order is None else order))(
        site, x, *args, **options
    )


def _summed(term: Callable[[Value], Value]) -> Entry:
    """Return the entry for the sum of a `term` of each element."""
    return lambda site, x, *args, **kwargs: _sum(site, x.like(term(x.value)), *args, **kwargs)


def _with_mean(spread: Entry) -> Entry:
    def entry(site: Site, x: Rows, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        return spread(site, x, dim, keepdim, **options), _mean(site, x, dim, keepdim)

    return entry


def _extreme(formula: Callable[..., Value], position_only: bool = False) -> Entry:
    def entry(site: Site, x: Rows, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None and not position_only:
            return (_largest if formula is Value.max else _smallest)(site, x)
        along = x if dim is not None else x.reshape([-1])
        axes = along.own_axes(dim)
        pair = map(along.like, r.with_position(along.value, axes, formula(along.value, axes)))
        results = [part if keepdim else part.without(axes) for part in pair]
        if dim is None and keepdim:
            return results[1].reshape([1] * x.rank)
        return results[1] if position_only else results

    return entry


def _along(formula: Callable[..., Value]) -> Entry:
    return lambda site, x, dim: x.like(formula(site.tensor(x).value, x.own_axes(dim)))


def _affine(site: Site, x: Rows, gain: Rows | None, bias: Rows | None, trailing: int = 0) -> Rows:
    for combine, part in ((operator.mul, gain), (operator.add, bias)):
        if part:
            x = site.map(combine, x, site.tensor(part).reshape(part.shape + (1,) * trailing))
    return x


def _layer_norm(site: Site, x: Rows, shape: Sequence[int], gain: Any, bias: Any, eps: Any) -> Any:
    y = r.normalised(x.value, x.own_axes(range(-len(shape), 0)), site.tensor(eps).value)
    return _affine(site, x.like(y), gain, bias), None, None


def _group_norm(site: Site, x: Rows, gain: Any, bias: Any, groups: int, eps: Any) -> Any:
    grouped = x.reshape([x.shape[0], groups, -1])
    y = grouped.like(r.normalised(grouped.value, grouped.own_axes(2), site.tensor(eps).value))
    return _affine(site, y.reshape(x.shape), gain, bias, x.rank - 2), None, None


def _batch_norm(site: Site, x: Rows, gain: Any, bias: Any, *statistics: Any) -> Any:
    *moments, training, eps = statistics
    if training:
        axes = x.own_axes([0, *range(2, x.rank)])
        y, *found = map(x.like, r.with_statistics(x.value, axes, site.tensor(eps).value))
        return _affine(site, y, gain, bias, x.rank - 2), *(own.without(axes) for own in found)
    moments = [site.tensor(part).reshape(part.shape + (1,) * (x.rank - 2)) for part in moments]
    y = site.map(
        lambda x, m, v, e: (x - m.detach()) / f.sqrt(v.detach() + e), x, *moments, site.tensor(eps)
    )
    return _affine(site, y, gain, bias, x.rank - 2), None, None


def _added(multiply: Entry) -> Entry:
    """Return the entry for `beta * x + alpha * multiply(a, b)`."""

    def entry(site: Site, x: Rows, a: Rows, b: Rows, **factors: Any) -> Any:
        def formula(x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
            kept = x if beta == 1 else where(equal(beta, 0), 0, x * beta)  # even a NaN is dropped
            return times(y, alpha) + kept

        return elementwise(formula)(site, x, multiply(site, a, b), **factors)

    return entry


def _matrices(_: Site, a: Rows, b: Rows) -> Rows:
    return product(a, b)


def _matrix_vector(_: Site, a: Rows, b: Rows) -> Rows:
    return product(a, b.unsqueeze(1)).without([1])


def _bilinear(site: Site, a: Rows, weight: Rows, b: Rows, *axes: Sequence[int]) -> Rows:
    if axes != ((1, 3), (0,), (1, 2), (2, 3)):  # those of `nn.Bilinear`
        raise f.NoFusedForm
    outputs, left, right = weight.shape
    halves = product(b, weight.reshape([outputs * left, right]).swapped())
    return _sum(
        site, site.map(operator.mul, halves.reshape([-1, outputs, left]), a.unsqueeze(1)), 2
    )


def _block_diagonal(site: Site, blocks: Sequence[Rows]) -> Rows:
    blocks = [site.tensor(x).reshape((1, 1, *x.shape)[-2:]) for x in blocks]
    ends = [0, *accumulate(x.shape[1] for x in blocks)]
    pads = ((start, ends[-1] - stop) for start, stop in pairwise(ends))
    return concat([_pad(site, x, pad) for x, pad in zip(blocks, pads, strict=True)], 0)


def _roll(site: Site, x: Rows, shifts: Sequence[int], dims: Sequence[int] = ()) -> Rows:
    if not dims:
        return _roll(site, x.reshape([-1]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        (axis,), size = x.own_axes(dim), x.shape[dim]
        x = concat([x.narrow(axis, -shift % size, size), x.narrow(axis, 0, -shift % size)], axis)
    return x


def _repeat(_: Site, x: Rows, repeats: Sequence[int]) -> Rows:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.shape, strict=True))
    apart = x.reshape([n for _, size in pairs for n in (1, size)])
    return apart.expand([n for pair in pairs for n in pair]).reshape([*map(math.prod, pairs)])


def _pad(site: Site, x: Rows, pad: Sequence[int], value: Any = 0) -> Rows:
    fill = site.tensor(value).value
    for axis, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False):
        left, right = ((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]) for n in (before, after))
        kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(after, 0))
        x = concat([site.full(left, fill), kept, site.full(right, fill)], axis)
    return x


def _triangle(keeps: Callable[[Value, int], Value]) -> Entry:
    def entry(_: Site, x: Rows, diagonal: int = 0) -> Rows:
        row, column = (index(x.value.shape, axis) for axis in x.own_axes([-2, -1]))
        return x.like(where(keeps(column - row, diagonal), x.value, 0))

    return entry


def _filled(site: Site, x: Rows, value: Any) -> Rows:
    """Return `value` in the shape of `x`, as `fill_` and `copy_` leave it."""
    return site.map(lambda _, new: new, x, site.tensor(value))


def _like(site: Site, x: Rows, value: Any) -> Rows:
    fill = constant(value, site.dtype) if isinstance(value, float) else site.tensor(value).value
    return x.like(fill.broadcast(x.value.shape))


def _new(site: Site, shape: Sequence[int], value: Any) -> Rows:
    return site.full(shape, value if isinstance(value, float) else site.tensor(value).value)


_variance = reduction(r.variance)
_deviation = reduction(r.deviation)

OPERATIONS: dict[str, Entry] = {
    # Products
    **each(_matrices, "mm bmm"),
    **each(_added(_matrices), "addmm baddbmm"),
    **attention.ENTRIES,
    **convolution.ENTRIES,
    "mv": _matrix_vector,
    "addmv": _added(_matrix_vector),
    "dot": lambda site, a, b: _sum(site, site.map(operator.mul, a, b)),
    "_trilinear": _bilinear,
    **distances.ENTRIES,
    # Element by element
    **pointwise.ENTRIES,
    **losses.ENTRIES,
    # Reductions
    "sum": _sum,
    "nansum": _summed(lambda x: where(equal(x, x), x, 0)),
    "count_nonzero": _summed(lambda x: f.unequal(x, 0)),
    "mean": _mean,
    "amax": _largest,
    "amin": _smallest,
    "aminmax": lambda *args, **kwargs: (_smallest(*args, **kwargs), _largest(*args, **kwargs)),
    "max": _extreme(Value.max),
    "min": _extreme(r.smallest),
    "argmax": _extreme(Value.max, position_only=True),
    "argmin": _extreme(r.smallest, position_only=True),
    **each(_on_truth(_largest), "any _is_any_true"),
    **each(_on_truth(_smallest), "all _is_all_true"),
    "var": _variance,
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    **each(_norm, "linalg_vector_norm norm"),
    "dist": lambda site, a, b, order=2: _norm(site, OPERATIONS["sub"](site, a, b), order),
    "logsumexp": reduction(r.logsumexp),
    "_softmax": _along(r.softmax),
    "_safe_softmax": _along(r.safe_softmax),
    "_log_softmax": _along(r.log_softmax),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": lambda *args: (*_batch_norm(*args), None),
    # Copies
    **each(lambda site, x: site.tensor(x), "clone _to_copy"),
    **each(_filled, "copy fill"),
    "zero": lambda site, x: _filled(site, x, False),
    "cat": lambda site, parts, dim=0: concat([*map(site.tensor, parts)], dim),
    "stack": lambda site, parts, dim=0: concat([site.tensor(x).unsqueeze(dim) for x in parts], dim),
    "flip": lambda _, x, dims: x.like(
        reduce(Value.flip, x.own_axes(dims) if dims else (), x.value)
    ),
    "block_diag": _block_diagonal,
    "roll": _roll,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "tril": _triangle(operator.le),
    "triu": _triangle(operator.ge),
    **indexing.ENTRIES,
    **pooling.ENTRIES,
    **resizing.ENTRIES,
    **running.ENTRIES,
    **sorting.ENTRIES,
    **linalg.ENTRIES,
    **draws.ENTRIES,
    **on_gpus.ENTRIES,
    # Constants
    "full_like": _like,
    **each(partial(_like, value=0.0), "zeros_like empty_like"),
    "ones_like": partial(_like, value=1.0),
    **each(_new, "full new_full"),
    **each(partial(_new, value=0.0), "zeros empty new_zeros new_empty empty_strided"),
    **each(partial(_new, value=1.0), "ones new_ones"),
}

KEEPING_HALVES = {
    *"mm bmm addmm baddbmm mv addmv nan_to_num rand rand_like uniform".split(),  # noqa: SIM905
    *"clone _to_copy copy cat stack flip roll repeat where masked_fill".split(),  # noqa: SIM905
    *indexing.ENTRIES,
}
"""The operations whose arguments in half precision are not widened to float32 first."""
