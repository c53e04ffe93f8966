"""The shapes and dtypes that each operation takes and gives, for the verifier.

A rule returns a phrase that says what is wrong with a value, or None.
"""

from collections.abc import Callable

import torch

from torchnerv.compiler.ir.primitives import PRIMITIVES
from torchnerv.compiler.ir.printer import type_of
from torchnerv.compiler.ir.values import (
    COMPARISONS,
    DTYPES,
    HALVES,
    Block,
    Gradient,
    Shape,
    Value,
    ancestors,
    resized,
)

_ON_FLOATS = {
    *("div", "floor", "ceil", "round", "trunc", "sqrt", "exp", "expm1", "log", "log1p"),
    *("tanh", "sigmoid", "erf", "sin", "cos", "atan", "power"),
}
_ON_INTEGERS = {"bit_and", "bit_or", "bit_xor", "bit_not", "floor_divide", "scramble"}
_ARITY = {
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "fmod", "power"), 2),
    **dict.fromkeys((*COMPARISONS, "bit_and", "bit_or", "bit_xor", "floor_divide"), 2),
    **dict.fromkeys(("matmul", "gather", "scatter"), 2),
    "where": 3,
}
"""The number of arguments, where it is not one. A `concat` and a `custom` have any number."""


def _unless(value: Value, shape: Shape | None, dtype: torch.dtype) -> str | None:
    """Return the fault of a value that should have this dtype and this shape, if one fits."""
    if shape is None:
        return f"cannot be made of {' and '.join(map(type_of, value.args))}"
    if value.shape != shape:
        return f"should have the shape {list(shape)}, not {list(value.shape)}"
    return None if value.dtype == dtype else f"should have the dtype {dtype}"


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def _elementwise(value: Value, *args: Value) -> str | None:
    if value.op == "where" and args[0].dtype != torch.bool:
        return f"has a condition of {args[0].dtype}"
    dtype, *others = (arg.dtype for arg in (args[1:] if value.op == "where" else args))
    if any(other != dtype for other in others):
        return f"mixes {dtype} and {others[0]}"
    if value.op in (_ON_INTEGERS if dtype.is_floating_point else _ON_FLOATS):
        return f"is not defined on {dtype}"
    shapes = {arg.shape for arg in args if arg.shape} or {()}
    dtype = torch.bool if value.op in COMPARISONS else value.dtype if value.op == "cast" else dtype
    return _unless(value, shapes.pop() if len(shapes) == 1 else None, dtype)


def _reshape(value: Value, x: Value) -> str | None:
    return _unless(value, value.shape if value.size == x.size else None, x.dtype)


def _transpose(value: Value, x: Value) -> str | None:
    fits = sorted(value.attr) == list(range(len(x.shape)))
    return _unless(value, tuple(x.shape[axis] for axis in value.attr) if fits else None, x.dtype)


def _broadcast(value: Value, x: Value) -> str | None:
    fits = not x.shape or _broadcasts(x.shape, value.shape)
    return _unless(value, value.shape if fits else None, x.dtype)


def _slice(value: Value, x: Value) -> str | None:
    axis, start = value.attr
    if not 0 <= start <= x.shape[axis] - value.shape[axis]:
        return f"reaches outside {type_of(x)}"
    return _unless(value, resized(x.shape, axis, value.shape[axis]), x.dtype)


def _windows(value: Value, x: Value) -> str | None:
    axis, sizes = value.attr.axis, value.shape[value.attr.axis :][:2]
    if len(sizes) < 2 or min(value.attr[1:]) < 1 or value.attr.span(*sizes) > x.shape[axis]:
        return f"reaches outside {type_of(x)}"
    return _unless(value, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]), x.dtype)


def _same(value: Value, x: Value) -> str | None:
    return _unless(value, x.shape, x.dtype)


def _concat(value: Value, *parts: Value) -> str | None:
    axis, first = value.attr, parts[0]
    fits = len({(resized(x.shape, axis, 0), len(x.shape), x.dtype) for x in parts}) == 1
    shape = resized(first.shape, axis, sum(x.shape[axis] for x in parts)) if fits else None
    return _unless(value, shape, first.dtype)


def _reduction(value: Value, x: Value) -> str | None:
    shape = tuple(1 if axis in value.attr else size for axis, size in enumerate(x.shape))
    return _unless(value, shape, x.dtype)


def _gather(value: Value, x: Value, at: Value) -> str | None:
    fits = at.dtype == torch.int64 and _broadcasts(resized(x.shape, value.attr, 1), at.shape)
    return _unless(value, at.shape if fits else None, x.dtype)


def _scatter(value: Value, x: Value, at: Value) -> str | None:
    shape = resized(x.shape, value.attr, value.shape[value.attr])
    return _unless(
        value, shape if (at.shape, at.dtype) == (x.shape, torch.int64) else None, x.dtype
    )


def _argsort(value: Value, x: Value) -> str | None:
    axis, count = value.attr.axis, value.shape[value.attr.axis]
    return _unless(value, resized(x.shape, axis, min(count, x.shape[axis])), torch.int64)


def block_fault(block: Block, weight: Value) -> str | None:
    """Return the fault of a product with a block that a weight, or its gradient, does not have."""
    sides = zip((block.rows, block.columns), weight.shape[-2:], strict=False)
    fits = all(side.step == 1 and 0 <= side.start < side.stop <= size for side, size in sides)
    return None if fits and len(weight.shape) in (2, 3) else f"has a block outside {weight.name}"


def _matmul(value: Value, x: Value, weight: Value) -> str | None:
    if weight.op != "weight":
        return "multiplies by a value that is no weight"
    block: Block = value.attr
    fits = (
        x.dtype == weight.dtype
        and len(x.shape) == len(weight.shape)
        and (x.shape[:-2], x.shape[-1:]) == (weight.shape[:-2], (len(block.depth),))
    )
    shape = (*x.shape[:-1], len(block.width)) if fits else None
    return block_fault(block, weight) or _unless(value, shape, x.dtype)


def _custom(value: Value, result: Value, *others: Value) -> str | None:
    rule: Gradient = value.attr
    if len(others) != len(rule.formulas) + len(rule.captured):
        return "has other arguments than its gradient rule"
    for own, given in zip((*rule.formulas, *rule.captured), others, strict=True):
        if (own.shape, own.dtype) != (given.shape, given.dtype):
            return f"has {type_of(own)} in its gradient rule, for an argument of {type_of(given)}"
    for part in ancestors(rule.formulas, rule.captured.__contains__):
        if fault := value_fault(part):
            return f"has in its gradient rule a {part.op} that {fault}"
    return _same(value, result)


_RULES: dict[str, Callable[..., str | None]] = {
    **dict.fromkeys(PRIMITIVES, _elementwise),
    **dict.fromkeys(("flip", "detach", "copy"), _same),
    **dict.fromkeys(("sum", "max"), _reduction),
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "windows": _windows,
    "concat": _concat,
    "gather": _gather,
    "scatter": _scatter,
    "argsort": _argsort,
    "matmul": _matmul,
    "custom": _custom,
}


def _axes(value: Value) -> tuple[int, ...]:
    """Return the axes that a value's `attr` names."""
    if value.op in ("flip", "concat", "gather", "scatter", "index"):
        return (value.attr,)
    if value.op in ("slice", "argsort", "windows"):
        return value.attr[:1]
    return value.attr if value.op in ("sum", "max") else ()


def value_fault(value: Value) -> str | None:
    """Return what is wrong with one value, given its arguments' shapes and dtypes."""
    if value.dtype not in DTYPES and value.dtype not in HALVES:
        return "has a dtype that no backend has"
    if any(size < 1 for size in value.shape):
        return "has no elements"
    for axis in _axes(value):
        if not 0 <= axis < min(len(x.shape) for x in (value, *value.args)):
            return f"has no axis {axis}"
    if value.op not in _RULES:
        if value.args:
            return "is no operation of the lowered form"
        return "must be a scalar" if value.op in ("constant", "number") and value.shape else None
    arity = max(1, len(value.args)) if value.op in ("concat", "custom") else _ARITY.get(value.op, 1)
    if len(value.args) != arity:
        return f"has {len(value.args)} arguments, but takes {arity}"
    return _RULES[value.op](value, *value.args)
