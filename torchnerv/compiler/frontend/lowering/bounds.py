"""The table's entries that bound a value, whose gradients at a tie depend on torch's version."""

from typing import Any

import torch

from torchnerv.compiler.frontend.lowering.formulas import maximum, minimum, unequal
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site, each, elementwise
from torchnerv.compiler.ir.values import Value, custom, equal, where

SHARES_TIES = torch.__version__ >= "2.14"
"""Whether a value at a bound shares its gradient with a tensor there, and has none at a number.
Before that version it keeps all of it."""


def _clamped(x: Value, min: Value | None, max: Value | None) -> Value:
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def _keeping_ties(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    def rule(g: Value, _: Value) -> list[Value]:
        if min and max:
            taken = [(x >= min) & (x <= max), (x < min) & (min < max), (x > max) | (max < min)]
        else:
            taken = [x >= min, x < min] if min else [x <= max, x > max]
        return [where(condition, g, 0) for condition in taken]

    return custom(_clamped(x, min, max), [x, *filter(None, (min, max))], rule)


def _dropping_ties(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    is_within = (x > min) & (x < max) if min and max else x > min if min else x < max
    return custom(_clamped(x, min, max), [x], lambda g, _: [where(is_within, g, 0)])


def _sharing_ties(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    if not (min and max):
        return _clamped(x, min, max)

    def rule(g: Value, _: Value) -> list[Value]:
        low, high = (equal(x, bound) & (min < max) for bound in (min, max))
        return [
            where((x < min) | (x > max), 0, where(low | high, g / 2, g)),
            where((x < min) & (min <= max), g, where(low, g / 2, 0)),
            where(((x > max) & (min <= max)) | (max < min), g, where(high, g / 2, 0)),
        ]

    return custom(_clamped(x, min, max), [x, min, max], rule)


def _clamp(site: Site, x: Any, min: Any = None, max: Any = None) -> Any:
    formula = _keeping_ties
    if SHARES_TIES:
        formula = _sharing_ties if Rows in (type(min), type(max)) else _dropping_ties
    return elementwise(formula)(site, x, min, max)


def _ignoring_nan(x: Value, y: Value, is_x_better: Value, is_y_better: Value) -> Value:
    """Return the result of `fmax` or `fmin`."""
    result = where(is_x_better | equal(x, y) | unequal(y, y), x, y)

    def rule(g: Value, _: Value) -> list[Value]:
        shared = where(equal(x, y), g / 2, g)
        return [where(is_y_better, 0, shared), where(is_x_better, 0, shared)]

    return custom(result, [x, y], rule) if SHARES_TIES else result


ENTRIES: dict[str, Entry] = {
    "fmax": elementwise(lambda x, y: _ignoring_nan(x, y, x > y, x < y)),
    "fmin": elementwise(lambda x, y: _ignoring_nan(x, y, x < y, x > y)),
    **each(_clamp, "clamp clamp_min"),
    "clamp_max": lambda site, x, limit: _clamp(site, x, None, limit),
}
