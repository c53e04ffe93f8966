"""The C of each element-wise operation, on one number and on a vector of float32.

No formula has undefined behaviour: integers wrap around as torch's do, and a float that is out of
range converts as it does on x86. On vectors a boolean is a mask, with all bits of a lane alike.
"""

import torch

from torchnerv.compiler.backends.c.text import TYPES
from torchnerv.compiler.ir.values import COMPARISONS, Value

_SIGNS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "bit_and": "&",
    "bit_or": "|",
    "bit_xor": "^",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}
_ON_BOOLEANS = {"add": "bit_or", "maximum": "bit_or", "mul": "bit_and", "minimum": "bit_and"}
_OF_THE_LIBRARY = {"abs", "maximum", "minimum", "sqrt", "exp", "expm1", "log", "log1p"}
_OF_THE_LIBRARY |= {"tanh", "sigmoid", "erf"}
_IN_MATH_H = {"abs": "fabs", "round": "rint", "power": "pow"}


def variable_type(dtype: torch.dtype) -> str:
    """Return the type of one number. Short integers are widened, as C would do anyway."""
    return TYPES[dtype] if dtype.itemsize >= 4 else "int32_t"


def vector_type(dtype: torch.dtype, width: int) -> str:
    return f"@bits_{width}" if dtype == torch.bool else f"@floats_{width}"


def _wrapped(op: str, dtype: torch.dtype, a: str, b: str) -> str:
    unsigned = "uint64_t" if dtype == torch.int64 else "uint32_t"
    return f"({TYPES[dtype]})(({unsigned}){a} {_SIGNS[op]} ({unsigned}){b})"


def _cast(source: torch.dtype, target: torch.dtype, x: str) -> str:
    if target == torch.bool:
        return f"{x} != 0"
    if source.is_floating_point and not target.is_floating_point:
        return f"({TYPES[target]})@to_integer({x})"
    return f"({TYPES[target]}){x}"


def _on_integers(op: str, dtype: torch.dtype, a: str, b: str = "") -> str:
    if dtype == torch.bool and op in ("bit_not", "abs", *_ON_BOOLEANS):
        return f"{a} {_SIGNS[_ON_BOOLEANS[op]]} {b}" if b else a if op == "abs" else f"!{a}"
    if op in ("add", "sub", "mul"):
        return _wrapped(op, dtype, a, b)
    negated = _wrapped("sub", dtype, "0", a)
    return {
        "neg": negated,
        "abs": f"{a} < 0 ? {negated} : {a}",
        "maximum": f"{a} > {b} ? {a} : {b}",
        "minimum": f"{a} < {b} ? {a} : {b}",
        "bit_not": f"({TYPES[dtype]})~{a}",
        "floor_divide": f"({TYPES[dtype]})@floor_divide({a}, {b})",
    }.get(op) or f"{a} {_SIGNS[op]} {b}"


def _on_doubles(op: str, a: str, b: str = "") -> str:
    return {
        "maximum": f"{a} > {b} || {a} != {a} ? {a} : {b}",
        "minimum": f"{a} < {b} || {a} != {a} ? {a} : {b}",
        "sigmoid": f"1 / (1 + exp(-{a}))",
    }.get(op) or f"{_IN_MATH_H.get(op, op)}({', '.join(filter(None, (a, b)))})"


def on_numbers(op: str, dtype: torch.dtype, source: torch.dtype, *args: str) -> str:
    """Return an operation with a result of that dtype, whose last argument is of the `source`."""
    if op == "where":
        return "{} ? {} : {}".format(*args)
    if op == "cast":
        return _cast(source, dtype, *args)
    if not source.is_floating_point:
        if op in COMPARISONS and args[0] == args[1]:  # of which compilers warn
            return str(int(op in ("equal", "less_equal")))
        return _on_integers(op, source, *args)
    if op in _SIGNS:
        return f" {_SIGNS[op]} ".join(args)
    if op == "neg":
        return f"-{args[0]}"
    if source == torch.float64:
        return _on_doubles(op, *args)
    name = f"@{op}_1" if op in _OF_THE_LIBRARY else f"{_IN_MATH_H.get(op, op)}f"
    return f"{name}({', '.join(args)})"


def has_vector_form(value: Value) -> bool:
    """Whether an operation may differ from lane to lane."""
    if not {own.dtype for own in (value, *value.args)} <= {torch.float32, torch.bool}:
        return False
    on_booleans = value.args[-1].dtype == torch.bool
    return not on_booleans or value.op in ("cast", *_ON_BOOLEANS) or value.op.startswith("bit_")


def on_vectors(op: str, source: torch.dtype, width: int, *args: str) -> str:
    """Return an operation that `has_vector_form`."""
    op = _ON_BOOLEANS.get(op, op) if source == torch.bool else op
    if op == "cast" and source == torch.bool:
        return f"@select_{width}({args[0]}, @splat_{width}(1.0f), @splat_{width}(0.0f))"
    if op == "cast":
        return f"@MASK_{width}({args[0]} != 0.0f)"
    if op in _SIGNS:
        formula = f" {_SIGNS[op]} ".join(args)
        return f"@MASK_{width}({formula})" if op in COMPARISONS else formula
    if op in ("neg", "bit_not"):
        return ("-" if op == "neg" else "~") + args[0]
    if op == "where" or op in _OF_THE_LIBRARY:
        return f"@{'select' if op == 'where' else op}_{width}({', '.join(args)})"
    lane_by_lane = "map" if len(args) == 1 else "zip"
    return f"@{lane_by_lane}_{width}({_IN_MATH_H.get(op, op)}f, {', '.join(args)})"
