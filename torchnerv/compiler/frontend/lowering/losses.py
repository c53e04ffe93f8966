"""The table's entries for the losses that are one operator in torch, with every reduction."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torchnerv.compiler.frontend.lowering import indexing
from torchnerv.compiler.frontend.lowering.formulas import (
    absolute,
    log,
    log1p,
    log_sigmoid,
    logit,
    maximum,
    minimum,
    sigmoid,
    unequal,
)
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site, each
from torchnerv.compiler.ir.values import Value, custom, where

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for `reduction`
_LEAST_LOGARITHM = -100
_LEAST_VARIANCE = 9.999999960041972e-13  # torch's is 1e-12 in float32, whatever the dtype


def _total(x: Rows) -> Rows:
    return x.sum(None).reshape([])


def _reduced(losses: Rows, reduction: int) -> Rows:
    if reduction == _NONE:
        return losses
    total = _total(losses)
    return total if reduction == _SUM else total.like(total.value / math.prod(losses.shape))


def _of_the_error(formula: Callable[..., Value]) -> Entry:
    """Return the entry for `formula(x - target, *options)`."""

    def entry(site: Site, x: Rows, target: Rows, reduction: int = _MEAN, *options: Any) -> Rows:
        error = site.map(operator.sub, site.tensor(x), site.tensor(target))
        return _reduced(site.map(formula, error, *map(site.tensor, options)), reduction)

    return entry


def _smooth_l1(error: Value, beta: Value | float = 1) -> Value:
    size = absolute(error)
    result = where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta)
    slope = where(error <= -beta, -1, where(error >= beta, 1, error / beta))
    return custom(result, [error], lambda g, _: [g * slope])


def _huber(error: Value, delta: Value | float = 1) -> Value:
    size = absolute(error)
    result = where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))
    return custom(result, [error], lambda g, _: [g * minimum(maximum(error, -delta), delta)])


def _of_chances(p: Value, target: Value) -> Value:
    of_false, of_true = (maximum(own, _LEAST_LOGARITHM) for own in (log1p(-p), log(p)))

    def rule(g: Value, _: Value) -> list[Value]:
        return [g * (p - target) / maximum((1 - p) * p, _LEAST_VARIANCE), -logit(p) * g]

    return custom((target - 1) * of_false - target * of_true, [p, target], rule)


def _of_logits(x: Value, target: Value, positive: Value | None = None) -> Value:
    if positive is None:
        result = (1 - target) * x - log_sigmoid(x)
        return custom(result, [x, target], lambda g, _: [g * (sigmoid(x) - target), -g * x])
    scale = (positive - 1) * target + 1

    def rule(g: Value, _: Value) -> list[Value]:
        by_target = log_sigmoid(-x) - positive * log_sigmoid(x)
        return [g * (scale * sigmoid(x) - positive * target), g * by_target]

    return custom((1 - target) * x - scale * log_sigmoid(x), [x, target], rule)


def _weighted(site: Site, losses: Rows, weight: Rows | None) -> Rows:
    return site.map(operator.mul, losses, site.tensor(weight)) if weight else losses


def _binary_cross_entropy(
    site: Site, p: Rows, target: Rows, weight: Rows | None = None, reduction: int = _MEAN
) -> Rows:
    p, target = site.tensor(p), site.tensor(target)
    for own in (p.value, target.value):
        site.leaves.require((own >= 0) & (own <= 1), or_fail=True)
    return _reduced(_weighted(site, site.map(_of_chances, p, target), weight), reduction)


def _binary_cross_entropy_with_logits(
    site: Site,
    x: Rows,
    target: Rows,
    weight: Rows | None = None,
    positive: Rows | None = None,
    reduction: int = _MEAN,
) -> Rows:
    losses = site.map(_of_logits, *(site.tensor(own) for own in (x, target, positive) if own))
    return _reduced(_weighted(site, losses, weight), reduction)


def _negative_log_likelihood(
    site: Site, x: Rows, target: Rows, weight: Rows | None, reduction: int, ignored: int
) -> Any:
    """Lower `nll_loss`, whose classes lie along the second axis unless there is only one axis."""
    axis, counts = min(x.rank - 1, 1), target.like(unequal(target.value, ignored))
    classes = target.like(where(counts.value, target.value, 0))
    positions = classes.reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
    chosen = indexing.gathered(site, x, axis, positions).reshape(target.shape)
    weights = indexing.indexed_by(site, weight, [classes]) if weight else site.full([], 1)

    def counted(term: Rows) -> Rows:
        return site.map(lambda on, own: where(on, own, 0), counts, term)

    losses = counted(site.map(lambda own, scale: -own * scale, chosen, weights))
    if reduction != _MEAN:
        return _reduced(losses, reduction), None
    return site.map(operator.truediv, _total(losses), _total(counted(weights))), None


ENTRIES: dict[str, Entry] = {
    "mse_loss": _of_the_error(lambda error: error * error),
    "smooth_l1_loss": _of_the_error(_smooth_l1),
    "huber_loss": _of_the_error(_huber),
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    **each(_negative_log_likelihood, "nll_loss_forward nll_loss2d_forward"),
}
