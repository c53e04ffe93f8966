"""The table's entries that work element by element: arithmetic, activations and comparisons."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchnerv.compiler.frontend.lowering import bounds, gamma
from torchnerv.compiler.frontend.lowering import formulas as f
from torchnerv.compiler.frontend.lowering.formulas import times
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site, each, elementwise
from torchnerv.compiler.ir.primitives import sign
from torchnerv.compiler.ir.values import Value, apply, equal, where


def _on_floats(name: str) -> Entry:
    return elementwise(lambda x: apply(name, x) if x.dtype.is_floating_point else x)


def _logical(formula: Callable[..., Value]) -> Entry:
    return lambda site, *parts: site.map(
        formula, *map(site._replace(dtype=torch.bool).tensor, parts)
    )


def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Rows:
    return site.map(partial(f.divide, mode=rounding_mode), site.tensor(a), _divisor(site, b))


def _divisor(site: Site, x: Any) -> Rows:
    x = site.tensor(x)
    if not site.dtype.is_floating_point:
        site.leaves.require(f.unequal(x.value, 0), or_fail=True)
    return x


def _power(site: Site, x: Any, exponent: Any) -> Rows:
    if isinstance(exponent, float) or (isinstance(exponent, int) and -2 <= exponent <= 4):
        return site.map(partial(f.power, exponent=exponent), site.tensor(x))
    return site.map(f.power, site.tensor(x), site.tensor(exponent))


def _glu(site: Site, x: Rows, dim: int = -1) -> Rows:
    (axis,), half = x.own_axes(dim), x.shape[dim] // 2
    halves = x.narrow(axis, 0, half), x.narrow(axis, half, 2 * half)
    return site.map(f.glu, *halves)


def _namesakes(names: str) -> dict[str, Entry]:
    return {name: elementwise(partial(apply, name)) for name in names.split()}


ENTRIES: dict[str, Entry] = {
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
    "asinh": elementwise(f.asinh),
    "acosh": elementwise(f.acosh),
    "atanh": elementwise(f.atanh),
    "logit": elementwise(f.logit),
    "hypot": elementwise(f.hypot),
    "atan2": elementwise(f.atan2),
    "asin": elementwise(f.asin),
    "acos": elementwise(f.acos),
    "heaviside": elementwise(lambda x, at_zero: where(equal(x, 0), at_zero, (x > 0).cast(x.dtype))),
    "lgamma": elementwise(gamma.lgamma),
    "digamma": elementwise(gamma.digamma),
    "xlogy": elementwise(f.xlogy),
    "special_xlog1py": elementwise(f.xlog1py),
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
    "isposinf": elementwise(lambda x: equal(x.cast(torch.float64), math.inf), compares=True),
    "isneginf": elementwise(lambda x: equal(x.cast(torch.float64), -math.inf), compares=True),
    "where": elementwise(where, mask=0),
    "masked_fill": elementwise(lambda x, mask, value: where(mask, value, x), mask=1),
    **_namesakes("maximum minimum"),
    **bounds.ENTRIES,
    **{
        f"bitwise_{n}": elementwise(partial(apply, f"bit_{n}")) for n in ("and", "or", "xor", "not")
    },
    **{f"logical_{n}": _logical(partial(apply, f"bit_{n}")) for n in ("and", "or", "xor", "not")},
}
