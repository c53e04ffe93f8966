"""A stack of layers as a loop in the form that the compiler of `scan` takes.

A layer knows its step from its options, so nothing is recorded.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchnerv.compiler.ir import values
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import Block, Value, wide
from torchnerv.ops.rnn.cells import CELLS, Weights

Shapes = tuple[tuple[int, ...] | None, ...]
"""Those of one layer's `Weights`, with None for one that is absent."""


def shapes_of(weights: Weights) -> Shapes:
    return tuple(None if tensor is None else tuple(map(int, tensor.shape)) for tensor in weights)


def _widened(x: Value) -> Value:
    """In half precision, only the products are. The gates and the state are in float32."""
    return x.cast(wide(x.dtype))


class LoweredMath:
    """`cells.TorchMath` for values of the lowered form."""

    @staticmethod
    def sigmoid(x: Value) -> Value:
        return values.apply("sigmoid", x)

    @staticmethod
    def tanh(x: Value) -> Value:
        return values.apply("tanh", x)

    @staticmethod
    def relu(x: Value) -> Value:
        return values.custom(
            values.apply("maximum", x, 0), [x], lambda g, y: [values.where(y <= 0, 0, g)]
        )

    @staticmethod
    def chunks(x: Value, count: int) -> Sequence[Value]:
        width = x.size // count
        return [x.slice(1, k * width, (k + 1) * width) for k in range(count)]

    @staticmethod
    def linear(
        x: Value, weight: Value, bias: Value | None = None, rows: Any = slice(None)
    ) -> Value:
        own = range(weight.shape[0])[rows]
        block = Block(own, range(weight.shape[1]), transposed=True)
        product = _widened(values.matmul(x.cast(weight.dtype), weight, block))
        return product if bias is None else product + _widened(bias.slice(0, own.start, own.stop))


class Stack(NamedTuple):
    """All that the code for some layers in one direction depends on.

    Attributes:
        input: `"features"`, `"ids"` for columns of `w_ih`, `"table"` for rows of its transpose,
            which is then passed in its place, or `"projected"` for the finished `W_i x`.
    """

    cell: str
    dtype: torch.dtype
    layers: tuple[Shapes, ...]
    input: str
    resets: bool


class Lowered(NamedTuple):
    """A stack's loop, with the leaves that stand for its tensors. Its only result is the output.

    Attributes:
        fresh: Whether a step begins from a zero state, which is None without resets.
        weights: A `Weights` of leaves for each layer.
    """

    loop: Loop
    input: Value
    fresh: Value | None
    weights: list[Any]


def _first_projection(stack: Stack, w: Any) -> tuple[Value, Value]:
    """Return the leaf of the input, and `W_i x`."""
    if stack.input in ("features", "projected"):
        x = values.make("input", (), (1, w.w_ih.shape[stack.input == "features"]), stack.dtype, 0)
        return x, LoweredMath.linear(x, w.w_ih) if stack.input == "features" else _widened(x)
    x = values.make("input", (), (1, 1), torch.int64, 0)
    return x, values.gather(w.w_ih, x, int(stack.input == "ids")).reshape((1, w.w_hh.shape[0]))


def lower(stack: Stack) -> Lowered:
    cell, carries, layers = CELLS[stack.cell], dict[Value, Value](), list[Any]()
    fresh = values.make("input", (), (1, 1), torch.bool, 1) if stack.resets else None
    for k, shapes in enumerate(stack.layers):
        leaves: Any = (
            shape and values.make("weight", (), shape, stack.dtype, len(shapes) * k + i)
            for i, shape in enumerate(shapes)
        )
        w: Any = Weights(*leaves)
        layers.append(w)
        if k == 0:
            input, x = _first_projection(stack, w)
        else:
            x = LoweredMath.linear(x, w.w_ih)
        state = [
            values.make("carry", (), (1, width), wide(stack.dtype), len(carries) + i)
            for i, width in enumerate(cell.widths(w.w_hh.shape))
        ]
        entering = [values.where(fresh, 0, part) if fresh else part for part in state]
        after = cell.step(LoweredMath, x + _widened(w.b_ih) if w.b_ih else x, w, *entering)
        carries.update(zip(state, after, strict=True))
        x = after[0]
    x = x.cast(stack.dtype)
    return Lowered(Loop(carries, {values.leaf("output", 0, x): x}), input, fresh, layers)
