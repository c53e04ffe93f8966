"""The element-wise operations of the lowered form: their meaning in torch, and their derivatives.

Where a function has no derivative, the rules make the choice that torch makes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.ir.values import Value, apply, equal, where, zeros


class Primitive(NamedTuple):
    """An element-wise operation.

    Attributes:
        function: Computes it on tensors.
        derivative: Takes the cotangent, the result and the arguments, and returns the gradient of
            each argument. It is None for an operation that gives no floats.
        cost: The time that it takes in a kernel, counted in additions.
    """

    function: Callable[..., Tensor]
    derivative: Callable[..., Sequence[Value | None]] | None = None
    cost: int = 1


def sign(x: Value) -> Value:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _flat(g: Value, *_: Value) -> list[Value]:
    return [zeros(g.shape, g.dtype)]


def _of_maximum(g: Value, a: Value, b: Value) -> list[Value]:
    shared = where(equal(a, b), g * 0.5, g)
    return [where(a < b, 0, shared), where(b < a, 0, shared)]


def _of_power(g: Value, y: Value, x: Value, exponent: Value) -> list[Value]:
    by_base = where(equal(exponent, 0), 0, g * (exponent * apply("power", x, exponent - 1)))
    return [by_base, g * where(equal(x, 0) & (exponent >= 0), 0, y * apply("log", x))]


def _scrambled(x: Tensor) -> Tensor:
    """Return the output of SplitMix64 for each int64 state."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1)):
        x = (x ^ (x >> shift) & (2 ** (64 - shift) - 1)) * (factor - 2**64)
    return x


PRIMITIVES = {
    "add": Primitive(torch.add, lambda g, *_: [g, g]),
    "sub": Primitive(torch.sub, lambda g, *_: [g, -g]),
    "mul": Primitive(torch.mul, lambda g, y, a, b: [g * b, g * a]),
    "div": Primitive(torch.div, lambda g, y, a, b: [g / b, -g * (y / b)], 6),
    "neg": Primitive(torch.neg, lambda g, *_: [-g]),
    "abs": Primitive(torch.abs, lambda g, y, x: [g * sign(x)]),
    "maximum": Primitive(torch.maximum, lambda g, y, a, b: _of_maximum(g, a, b), 2),
    "minimum": Primitive(torch.minimum, lambda g, y, a, b: _of_maximum(g, a, b)[::-1], 2),
    "where": Primitive(torch.where, lambda g, y, c, *_: [None, where(c, g, 0), where(c, 0, g)]),
    "cast": Primitive(Tensor.to, lambda g, y, x: [g.cast(x.dtype)]),
    "less": Primitive(torch.lt),
    "less_equal": Primitive(torch.le),
    "equal": Primitive(torch.eq),
    "not_equal": Primitive(torch.ne),
    "bit_and": Primitive(torch.bitwise_and),
    "bit_or": Primitive(torch.bitwise_or),
    "bit_xor": Primitive(torch.bitwise_xor),
    "bit_not": Primitive(torch.bitwise_not),
    "floor_divide": Primitive(partial(torch.div, rounding_mode="floor"), None, 100),  # of integers
    "scramble": Primitive(_scrambled, None, 20),
    "fmod": Primitive(torch.fmod, lambda g, y, a, b: [g, -g * apply("trunc", a / b)], 300),
    "floor": Primitive(torch.floor, _flat),
    "ceil": Primitive(torch.ceil, _flat),
    "round": Primitive(torch.round, _flat),
    "trunc": Primitive(torch.trunc, _flat),
    "sqrt": Primitive(torch.sqrt, lambda g, y, x: [g / (y + y)], 8),
    "exp": Primitive(torch.exp, lambda g, y, x: [g * y], 16),
    "expm1": Primitive(torch.expm1, lambda g, y, x: [g * (y + 1)], 20),
    "log": Primitive(torch.log, lambda g, y, x: [g / x], 30),
    "log1p": Primitive(torch.log1p, lambda g, y, x: [g / (x + 1)], 40),
    "tanh": Primitive(torch.tanh, lambda g, y, x: [g * (1 - y * y)], 20),
    "sigmoid": Primitive(torch.sigmoid, lambda g, y, x: [g * (1 - y) * y], 24),
    "erf": Primitive(
        torch.erf, lambda g, y, x: [2 / math.sqrt(math.pi) * apply("exp", -(x * x)) * g], 36
    ),
    "sin": Primitive(torch.sin, lambda g, y, x: [g * apply("cos", x)], 40),
    "cos": Primitive(torch.cos, lambda g, y, x: [g * -apply("sin", x)], 40),
    "atan": Primitive(torch.atan, lambda g, y, x: [g / (x * x + 1)], 300),
    "power": Primitive(torch.pow, _of_power, 150),
}


def cost_of(value: Value) -> int:
    """Return the time that one element of a kernel's formula takes, counted in additions."""
    return PRIMITIVES[value.op].cost if value.op in PRIMITIVES else 1
