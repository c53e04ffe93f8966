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
from typing import Any

import torch

from torchnerv.compiler.frontend.lowering import (
    attention,
    convolution,
    draws,
    gamma,
    indexing,
    linalg,
    on_gpus,
    pooling,
    running,
    sorting,
)
from torchnerv.compiler.frontend.lowering import formulas as f
from torchnerv.compiler.frontend.lowering import reductions as r
from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm, times
from torchnerv.compiler.frontend.lowering.products import product
from torchnerv.compiler.frontend.lowering.rows import Rows, concat
from torchnerv.compiler.frontend.lowering.site import Entry, Site, each, elementwise
from torchnerv.compiler.ir.primitives import sign
from torchnerv.compiler.ir.values import Value, apply, constant, equal, index, where


def _on_floats(name: str) -> Entry:
    return elementwise(lambda x: apply(name, x) if x.dtype.is_floating_point else x)


def _logical(formula: Callable[..., Value]) -> Entry:
    return lambda site, *parts: site.map(
        formula, *map(site._replace(dtype=torch.bool).tensor, parts)
    )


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


def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Rows:
    return site.map(partial(f.divide, mode=rounding_mode), site.tensor(a), _divisor(site, b))


def _divisor(site: Site, x: Any) -> Rows:
    x = site.tensor(x)
    if not site.dtype.is_floating_point:
        site.leaves.require(f.unequal(x.value, 0), or_fail=True)
    return x


def _cross_entropy(
    site: Site, x: Rows, target: Rows, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Rows:
    """Lower `binary_cross_entropy_with_logits`, which is a Bernoulli's `log_prob`."""
    if weight or positive or reduction:
        raise NoFusedForm
    return site.map(f.binary_cross_entropy, site.tensor(x), site.tensor(target))


def _mean(site: Site, x: Rows, *args: Any, **kwargs: Any) -> Rows:
    total = _sum(site, x, *args, **kwargs)
    return total.like(total.value / (math.prod(x.shape) // math.prod(total.shape)))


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


def _power(site: Site, x: Any, exponent: Any) -> Rows:
    if isinstance(exponent, float) or (isinstance(exponent, int) and -2 <= exponent <= 4):
        return site.map(partial(f.power, exponent=exponent), site.tensor(x))
    return site.map(f.power, site.tensor(x), site.tensor(exponent))


def _glu(site: Site, x: Rows, dim: int = -1) -> Rows:
    (axis,), half = x.own_axes(dim), x.shape[dim] // 2
    halves = x.narrow(axis, 0, half), x.narrow(axis, half, 2 * half)
    return site.map(f.glu, *halves)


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


def _namesakes(names: str) -> dict[str, Entry]:
    return {name: elementwise(partial(apply, name)) for name in names.split()}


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
    # Arithmetic
    "add": elementwise(lambda x, y, alpha=1: x + times(y, alpha)),
    "sub": elementwise(lambda x, y, alpha=1: x - times(y, alpha)),
    "rsub": elementwise(lambda x, y, alpha=1: y - times(x, alpha)),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda site, a, b: site.map(f.remainder, site.tensor(a), _divisor(site, b)),
    "fmod": lambda site, a, b: site.map(f.fmod, site.tensor(a), _divisor(site, b)),
    "reciprocal": elementwise(lambda x: 1 / x),
    "rsqrt": elementwise(lambda x: 1 / f.sqrt(x)),
    "pow": _power,
    "addcmul": elementwise(lambda x, a, b, value=1: x + times(a, value) * b),
    "addcdiv": elementwise(lambda x, a, b, value=1: x + times(a, value) / b),
    "lerp": elementwise(f.lerp),
    **_namesakes("mul neg abs sqrt exp expm1 log log1p erf atan sin cos"),
    **{name: _on_floats(name) for name in ("floor", "ceil", "round", "trunc")},
    "exp2": elementwise(lambda x: f.exp(x * math.log(2))),
    "log2": elementwise(lambda x: f.log(x) / math.log(2)),
    "log10": elementwise(lambda x: f.log(x) / math.log(10)),
    "tan": elementwise(lambda x: apply("sin", x) / apply("cos", x)),
    "sinh": elementwise(f.sinh),
    "cosh": elementwise(f.cosh),
    "atan2": elementwise(f.atan2),
    "asin": elementwise(f.asin),
    "acos": elementwise(f.acos),
    "heaviside": elementwise(lambda x, at_zero: where(equal(x, 0), at_zero, (x > 0).cast(x.dtype))),
    "lgamma": elementwise(gamma.lgamma),
    "digamma": elementwise(gamma.digamma),
    "xlogy": elementwise(f.xlogy),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "nan_to_num": elementwise(f.finite),
    "logaddexp": elementwise(f.logaddexp),
    **each(elementwise(lambda x: f.flat(sign(x), x)), "sign sgn"),
    # Activations
    **_namesakes("tanh sigmoid"),
    "relu": elementwise(lambda x: where(x <= 0, 0, x)),
    "threshold": elementwise(lambda x, limit, value: where(x <= limit, value, x)),
    "leaky_relu": elementwise(lambda x, slope=0.01: where(x > 0, x, x * slope)),
    "_prelu_kernel": elementwise(f.prelu),
    "hardtanh": elementwise(f.hardtanh),
    "hardsigmoid": elementwise(f.hardsigmoid),
    "hardswish": elementwise(f.hardswish),
    "hardshrink": elementwise(lambda x, limit=0.5: where(f.absolute(x) <= limit, 0, x)),
    "softshrink": elementwise(
        lambda x, limit=0.5: where(f.absolute(x) <= limit, 0, x - sign(x) * limit)
    ),
    "elu": elementwise(f.elu),
    "celu": elementwise(lambda x, alpha=1: f.elu(x, alpha, 1, 1 / alpha)),
    "gelu": elementwise(f.gelu),
    "silu": elementwise(f.silu),
    "mish": elementwise(f.mish),
    "softplus": elementwise(f.softplus),
    "log_sigmoid_forward": lambda site, x: (x.like(f.log_sigmoid(x.value)), None),
    "glu": _glu,
    # What a custom Function's backward pass may call
    "sigmoid_backward": elementwise(lambda g, y: g * (1 - y) * y),
    "tanh_backward": elementwise(lambda g, y: g * (1 - y * y)),
    "threshold_backward": elementwise(lambda g, x, limit: where(x <= limit, 0, g)),
    # Comparisons and choices
    **{
        name: elementwise(getattr(operator, name), compares=True)
        for name in ("lt", "le", "gt", "ge")
    },
    "eq": elementwise(equal, compares=True),
    "ne": elementwise(f.unequal, compares=True),
    "isnan": elementwise(lambda x: f.unequal(x, x), compares=True),
    "isinf": elementwise(
        lambda x: equal(f.absolute(x.cast(torch.float64)), math.inf), compares=True
    ),
    "where": elementwise(where, mask=0),
    "masked_fill": elementwise(lambda x, mask, value: where(mask, value, x), mask=1),
    **_namesakes("maximum minimum"),
    **each(elementwise(f.clamp), "clamp clamp_min"),
    "clamp_max": elementwise(lambda x, limit: f.clamp(x, None, limit)),
    **{
        f"bitwise_{n}": elementwise(partial(apply, f"bit_{n}")) for n in ("and", "or", "xor", "not")
    },
    **{f"logical_{n}": _logical(partial(apply, f"bit_{n}")) for n in ("and", "or", "xor", "not")},
    # Reductions
    "sum": _sum,
    "mean": _mean,
    "amax": _largest,
    "amin": _smallest,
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
    "linalg_vector_norm": lambda site, x, order=2, *args, **options: reduction(
        partial(r.norm, order=order)
    )(site, x, *args, **options),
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
    "roll": _roll,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "tril": _triangle(operator.le),
    "triu": _triangle(operator.ge),
    **indexing.ENTRIES,
    **pooling.ENTRIES,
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
    **each(partial(_new, value=0.0), "zeros empty new_zeros new_empty"),
    **each(partial(_new, value=1.0), "ones new_ones"),
}

KEEPING_HALVES = {
    *"mm bmm addmm baddbmm mv addmv nan_to_num rand rand_like uniform".split(),  # noqa: SIM905
    *"clone _to_copy copy cat stack flip roll repeat where masked_fill".split(),  # noqa: SIM905
    *indexing.ENTRIES,
}
"""The operations whose arguments in half precision are not widened to float32 first."""
