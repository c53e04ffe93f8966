"""The expressions of the lowered form, which the front end builds and the later stages read.

A `Value` is one expression, with the shape that it has for a single row. A value that differs
from row to row is `batched`. It stands for its rows' values stacked along the first axis, and so
the shape (1, 64) prints as `[B,64]`. No operation can reach from one row into another.

| `op` | Is |
| --- | --- |
| `carry`, `input` | The state that enters a step, and the step's part of a sequence. |
| `row`, `weight` | A tensor from outside, with an entry for each row or the same for all. |
| `number`, `constant` | A scalar that each call passes in, and one that is part of the code. |
| `index` | Each element's position along an axis. |
| `reshape`, `transpose`, `broadcast`, `slice`, `flip`, `concat` | Its arguments' elements, moved. |
| `windows` | Sliding windows along an axis, which may overlap. The module `windows` builds them. |
| `sum`, `max` | A reduction, whose axes remain with size 1. |
| `gather` | Its first argument's elements at the positions in its second, along an axis. |
| `scatter` | Zeros, to which its first argument's elements are added at such positions. |
| `argsort` | The positions of its argument's first elements in an `order.Order`. |
| `matmul` | Its first argument times a `Block` of a weight, head by head if they have three axes. |
| `detach`, `custom` | Its first argument, with no gradient or with that of a `Gradient`. |
| any of `primitives.PRIMITIVES` | Element-wise, on arguments of one shape and on scalars. |
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

Shape = tuple[int, ...]

DTYPES = {
    *(torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
HALVES = {torch.bfloat16, torch.float16}
"""Further dtypes, which only some backends have."""

MOVES = {"reshape", "transpose", "broadcast", "slice", "flip", "windows"}
REDUCTIONS = {"sum", "max"}
COMPARISONS = {"less", "less_equal", "equal", "not_equal"}
_SAME_FOR_ALL_ROWS = {"weight", "number", "constant", "index"}


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which numbers of this one are added up."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def _operator(op: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


@dataclass(eq=False, repr=False)
class Value:
    """An expression. Equal expressions are one object, so build them with `make` or a method.

    Attributes:
        attr: What the operation needs besides its arguments, such as axes or a leaf's number.
    """

    op: str
    args: tuple["Value", ...]
    shape: Shape
    dtype: torch.dtype
    attr: Any
    batched: bool

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __and__, __or__ = _operator("bit_and"), _operator("bit_or")

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __invert__(self) -> "Value":
        return apply("bit_not", self)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """The name of a leaf, such as `weight2`."""
        return f"{self.op}{self.attr}"

    def with_args(self, args: Sequence["Value"]) -> "Value":
        return make(self.op, args, self.shape, self.dtype, self.attr)

    def _derived(self, op: str, shape: Iterable[int], attr: Any = None) -> "Value":
        return make(op, (self,), tuple(shape), self.dtype, attr)

    def cast(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else make("cast", (self,), self.shape, dtype)

    def detach(self) -> "Value":
        if self.op in ("detach", "constant", "number") or not self.dtype.is_floating_point:
            return self
        return self._derived("detach", self.shape)

    def reshape(self, shape: Sequence[int]) -> "Value":
        source = self.args[0] if self.op == "reshape" else self
        if source.op == "broadcast" and source.args[0].size == 1:
            return source.args[0].reshape(()).broadcast(shape)
        return source if source.shape == tuple(shape) else source._derived("reshape", shape)

    def transpose(self, order: Sequence[int]) -> "Value":
        """Return the value whose axis k is this one's axis `order[k]`."""
        if self.op == "transpose":
            return self.args[0].transpose([self.attr[axis] for axis in order])
        shape, long = [self.shape[a] for a in order], [a for a in order if self.shape[a] != 1]
        if long == sorted(long):
            return self.reshape(shape)
        return self._derived("transpose", shape, tuple(order))

    def swapped(self) -> "Value":
        """Swap the last two axes."""
        rank = len(self.shape)
        return self.transpose((*range(rank - 2), rank - 1, rank - 2))

    def broadcast(self, shape: Sequence[int]) -> "Value":
        source, shape = self.args[0] if self.op == "broadcast" else self, tuple(shape)
        if source.size == math.prod(shape):
            return source.reshape(shape)
        if source.shape:
            source = source.reshape((1,) * (len(shape) - len(source.shape)) + source.shape)
        return source._derived("broadcast", shape)

    def slice(self, axis: int, start: int, stop: int) -> "Value":
        shape = resized(self.shape, axis, stop - start)
        if shape == self.shape:
            return self
        if self.op == "slice" and self.attr[0] == axis:
            return self.args[0].slice(axis, self.attr[1] + start, self.attr[1] + stop)
        if self.op == "broadcast":
            (source,) = self.args
            varies = bool(source.shape) and source.shape[axis] > 1
            return (source.slice(axis, start, stop) if varies else source).broadcast(shape)
        if self.op == "concat" and self.attr == axis and stop > start:
            parts = [
                part.slice(axis, max(start - at, 0), min(stop - at, part.shape[axis]))
                for at, part in self.pieces()
                if at < stop and start < at + part.shape[axis]
            ]
            return concat(parts, axis)
        return self._derived("slice", shape, (axis, start))

    def flip(self, axis: int) -> "Value":
        return self if self.shape[axis] == 1 else self._derived("flip", self.shape, axis)

    def _reduced(self, op: str, axes: Iterable[int]) -> "Value":
        long = tuple(sorted(axis for axis in axes if self.shape[axis] != 1))
        shape = (1 if axis in long else size for axis, size in enumerate(self.shape))
        return self._derived(op, shape, long) if long else self

    def sum(self, axes: Iterable[int]) -> "Value":
        return self._reduced("sum", axes)

    def max(self, axes: Iterable[int]) -> "Value":
        return self._reduced("max", axes)

    def sum_to(self, shape: Shape) -> "Value":
        """Sum over the axes along which a value of that shape would be broadcast to this one's."""
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        return self.sum(axis for axis, size in enumerate(padded) if size == 1).reshape(shape)

    def pieces(self) -> Iterator[tuple[int, "Value"]]:
        """Yield the arguments of a `concat`, each with its start along the axis."""
        sizes = (part.shape[self.attr] for part in self.args)
        return zip(accumulate(sizes, initial=0), self.args, strict=False)


_VALUES = WeakValueDictionary[tuple[Any, ...], Value]()


def make(
    op: str, args: Sequence[Value], shape: Shape, dtype: torch.dtype, attr: Any = None
) -> Value:
    # A constant's text tells -0.0 from 0.0, and is equal for all NaNs.
    key = op, tuple(map(id, args)), shape, dtype, repr(attr) if op == "constant" else attr
    if (value := _VALUES.get(key)) is None:
        batched = any(arg.batched for arg in args) if args else op not in _SAME_FOR_ALL_ROWS
        value = _VALUES.setdefault(key, Value(op, tuple(args), shape, dtype, attr, batched))
    return value


def leaf(op: str, number: Any, like: Value) -> Value:
    """Return a leaf with the shape and dtype of another value."""
    return make(op, (), like.shape, like.dtype, number)


def inverse_order(order: Sequence[int]) -> list[int]:
    """Return the order of axes that undoes a transposition."""
    return [order.index(axis) for axis in range(len(order))]


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def constant(number: float, dtype: torch.dtype) -> Value:
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return make("constant", (), (), dtype, kind(number))


def zeros(shape: Shape, dtype: torch.dtype) -> Value:
    return constant(0, dtype).broadcast(shape)


def index(shape: Shape, axis: int) -> Value:
    """Return the positions along an axis, in a form that broadcasts to `shape`."""
    return make("index", (), resized((1,) * len(shape), axis, shape[axis]), torch.int64, axis)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(0 if 0 in sizes else max(sizes) for sizes in zip(*padded, strict=True))


def apply(op: str, *operands: Value | float) -> Value:
    """Return an element-wise operation. Operands are broadcast, and numbers take their dtype."""
    typed = [x for x in operands[1 if op == "where" else 0 :] if isinstance(x, Value)]
    args = [x if isinstance(x, Value) else constant(x, typed[0].dtype) for x in operands]
    shape = broadcast_shape([arg.shape for arg in args])
    args = [arg.broadcast(shape) if arg.shape else arg for arg in args]
    return make(op, args, shape, torch.bool if op in COMPARISONS else typed[0].dtype)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return apply("where", condition, a, b)


def equal(a: Value, b: Value | float) -> Value:
    return apply("equal", a, b)


def concat(parts: Sequence[Value], axis: int) -> Value:
    nested = (part.args if (part.op, part.attr) == ("concat", axis) else [part] for part in parts)
    flat = [part for some in nested for part in some if part.shape[axis]] or parts[:1]
    if len(flat) == 1:
        return flat[0]
    shape = resized(flat[0].shape, axis, sum(part.shape[axis] for part in flat))
    return make("concat", flat, shape, flat[0].dtype, axis)


def gather(x: Value, positions: Value, axis: int) -> Value:
    """Return elements along an axis. Along the others, both are broadcast. Nothing is checked."""
    shape = broadcast_shape([resized(x.shape, axis, 1), positions.shape])
    return make("gather", (x, positions.broadcast(shape)), shape, x.dtype, axis)


def scatter(x: Value, positions: Value, axis: int, size: int) -> Value:
    """Return the sums of elements by their positions, along an axis that then has that `size`."""
    shape = broadcast_shape([x.shape, positions.shape])
    args = x.broadcast(shape), positions.broadcast(shape)
    return make("scatter", args, resized(shape, axis, size), x.dtype, axis)


class Block(NamedTuple):
    """Some rows and columns of a weight's last two axes, which a product may read transposed."""

    rows: range
    columns: range
    transposed: bool

    @property
    def depth(self) -> range:
        """The part along which the product sums."""
        return self.columns if self.transposed else self.rows

    @property
    def width(self) -> range:
        """The part that gives the product's features."""
        return self.rows if self.transposed else self.columns


def matmul(operand: Value, weight: Value, block: Block) -> Value:
    shape = *operand.shape[:-1], len(block.width)
    return make("matmul", (operand, weight), shape, operand.dtype, block)


class Gradient(NamedTuple):
    """The rule of a `custom` value, whose arguments are its result, its inputs and the `captured`.

    Attributes:
        cotangent, result: Leaves that stand for the incoming gradient and for the value itself.
        captured: The values of the forward pass that the formulas read.
        formulas: The gradient of each input.
    """

    cotangent: Value
    result: Value
    captured: tuple[Value, ...]
    formulas: tuple[Value, ...]


def placeholder(like: Value) -> Value:
    """Return a new leaf, which stands for a cotangent or a result in a gradient's formulas."""
    return leaf("placeholder", object(), like)


def with_gradient(
    result: Value, cotangent: Value, itself: Value, pairs: Sequence[tuple[Value, Value]]
) -> Value:
    """Return `result`, whose inputs get the gradients that they are paired with.

    Args:
        cotangent, itself: The placeholders that those gradients are written in.
    """
    inputs = [x for x, _ in pairs]
    formulas = tuple(
        g.broadcast(broadcast_shape([g.shape, x.shape])).sum_to(x.shape) for x, g in pairs
    )
    values = ancestors(formulas, {result, *inputs}.__contains__)
    within = dependents(values, (cotangent, itself))
    for value in values:  # an outer product is best taken of its factors as they are
        if value in within and value.op == "mul" and {x.op for x in value.args} == {"broadcast"}:
            within.update(value.args)
    read = (*formulas, *(arg for value in values if value in within for arg in value.args))
    captured = tuple(dict.fromkeys(value for value in read if value not in within))
    gradient = Gradient(cotangent, itself, captured, formulas)
    return make("custom", (result, *inputs, *captured), result.shape, result.dtype, gradient)


def custom(
    result: Value, inputs: Sequence[Value], rule: Callable[[Value, Value], Sequence[Value]]
) -> Value:
    """Return `result`, with `rule(cotangent, result)` as the gradients of `inputs`."""
    if not result.dtype.is_floating_point:
        return result
    # Equal uses share their placeholders, and so become one value.
    own = [leaf("placeholder", (name, result), result) for name in ("cotangent", "result")]
    return with_gradient(result, own[0], own[1], list(zip(inputs, rule(*own), strict=True)))


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """Return these and all they are made of, arguments first, but for what lies behind a `stop`."""
    found: dict[Value, None] = {}
    waiting = [(value, False) for value in reversed(list(values))]
    while waiting:
        value, opened = waiting.pop()
        if opened or (stop and stop(value)):
            found[value] = None
        elif value not in found:
            waiting.append((value, True))
            waiting += ((arg, False) for arg in reversed(value.args) if arg not in found)
    return list(found)


def dependents(values: Iterable[Value], sources: Iterable[Value]) -> set[Value]:
    """Return the `sources`, and those of the ordered `values` that are computed from one."""
    found = set(sources)
    for value in values:
        if not found.isdisjoint(value.args):
            found.add(value)
    return found


Rule = Callable[[Value, tuple[Value, ...]], Value | None]
"""Given a value and its rewritten arguments, returns its replacement, or None to rebuild it."""


def rewrite(
    values: Iterable[Value], known: Mapping[Value, Value], rule: Rule | None = None
) -> dict[Value, Value]:
    """Return what these values and their ancestors become if the `known` ones are replaced."""
    new = dict(known)
    for value in ancestors(values, known.__contains__):
        if value not in new:
            args = tuple(new[arg] for arg in value.args)
            replacement = rule and rule(value, args)
            new[value] = replacement or value.with_args(args)
    return new
