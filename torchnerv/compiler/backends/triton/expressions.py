"""The element-wise operations of the lowered form, as Triton's source.

A number of half precision is held in float32, and is rounded after each operation.
"""

import math
from collections.abc import Sequence

import torch

from torchnerv.compiler.ir.values import HALVES, Value

_LIBRARY = "floor ceil trunc exp expm1 log log1p tanh erf sin cos atan"
_EXACT = {"where", "maximum", "minimum", "neg", "abs"}  # which need no rounding

FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "divide({0}, {1})",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "maximum": "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
    "minimum": "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    "where": "tl.where({0}, {1}, {2})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "bit_and": "{0} & {1}",
    "bit_or": "{0} | {1}",
    "bit_xor": "{0} ^ {1}",
    "bit_not": "-{0} - 1",  # the interpreter cannot invert an unsigned integer
    "floor_divide": "floor_divide({0}, {1})",
    "fmod": "library.fmod({0}, {1})",
    "power": "library.pow({0}, {1})",
    "round": "library.rint({0})",
    "sqrt": "library.sqrt_rn({0})",
    "sigmoid": "sigmoid({0})",
    **{name: f"library.{name}({{0}})" for name in _LIBRARY.split()},
}
"""For each of `primitives.PRIMITIVES` but `cast`."""

_ON_FLOATS = {"neg": "{0} * -1"}  # Triton's own would lose the sign of a zero
_ON_BOOLS = {  # the interpreter takes a comparison of two scalars for a float, which & refuses
    **dict.fromkeys(("add", "maximum", "bit_or"), "tl.where({0}, {0}, {1})"),
    **dict.fromkeys(("mul", "minimum", "bit_and"), "tl.where({0}, {1}, {0})"),
    "bit_xor": "{0} != {1}",
    "less": "tl.where({0}, False, {1})",
    "less_equal": "tl.where({0}, {1}, True)",
    "bit_not": "{0} == 0",
    "abs": "{0}",
}


def in_memory(dtype: torch.dtype) -> str:
    return "tl.int8" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def in_register(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else in_memory(_computed_in(dtype))


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def rounded(text: str, dtype: torch.dtype) -> str:
    return f"rounded({text}, {in_memory(dtype)})" if dtype in HALVES else text


def cast(name: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == source:
        return name
    if dtype == torch.bool:
        return f"{name} != 0"
    if source.is_floating_point and not dtype.is_floating_point:
        name = f"{name}.to(tl.int64)"  # from where it wraps, as torch's does
    return rounded(f"{name}.to({in_register(dtype)})", dtype)


def loaded(text: str, dtype: torch.dtype) -> str:
    """Return the value in a register, given the one in memory."""
    if dtype == torch.bool:
        return f"{text} != 0"
    return f"{text}.to(tl.float32)" if dtype in HALVES else text


def stored(name: str, dtype: torch.dtype) -> str:
    """Return the value in memory, given the one in a register."""
    return name if in_memory(dtype) == in_register(dtype) else f"{name}.to({in_memory(dtype)})"


def constant(number: float, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        number = torch.tensor(number, dtype=dtype, device="cpu").item()
    else:
        number = int(torch.tensor(number, device="cpu").to(dtype))
    text = f"tl.full([], {number if math.isfinite(number) else f'float({str(number)!r})'}, "
    text += f"{in_register(dtype)})"
    return f"{text} * -1" if repr(number) == "-0.0" else text


def number(name: str, dtype: torch.dtype) -> str:
    """Return a `number` leaf, given its argument, which for a float has the bits of a float64."""
    name += ".to(tl.int64)"  # the interpreter gives a small integer 32 bits
    if dtype.is_floating_point:
        return cast(f"{name}.to(tl.float64, bitcast=True)", torch.float64, dtype)
    return cast(name, torch.int64, dtype)


def formula(value: Value, args: Sequence[str]) -> str:
    source = value.args[-1].dtype
    if value.op == "cast":
        return cast(args[0], source, value.dtype)
    own = _ON_FLOATS if source.is_floating_point else _ON_BOOLS if source == torch.bool else {}
    if value.op == "fmod" and not source.is_floating_point:
        return f"{args[0]} % tl.where({args[1]} == 0, 1, {args[1]})"
    text = (own.get(value.op) or FORMULAS[value.op]).format(*args)
    return text if value.op in _EXACT else rounded(text, value.dtype)
