"""The lowered form of a step: expressions over the features of one row.

Slices are pushed down to what lies in memory, and joins are pulled up to what reads them whole.
So between products there is only element-wise work on equal widths, which one loop can do.

| `op` | Is |
| --- | --- |
| `input`, `carry`, `shared` | Read from outside. `shared` is the same for all rows. |
| `constant` | One number. |
| `product` | Its argument times a `Matrix`. |
| `total`, `largest` | One number, from all features of its argument. |
| `columns` | The features from `detail` on, of one of the above. |
| `join` | Its arguments side by side. |
| `spread` | Its argument of width 1, repeated. |
| any other | Element-wise. An argument of width 1 is broadcast, and truth is 0 or 1. |
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

REDUCTIONS = {"total": "add", "largest": "maximum"}
IN_MEMORY = {"input", "carry", "shared", "product", *REDUCTIONS}
COMPARISONS = {"less", "at_most", "equal", "unequal"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class Matrix(NamedTuple):
    """A block of one of the step's matrices, or of its transpose."""

    source: int
    transposed: bool
    rows: range
    columns: range


def _binary(op: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


@dataclass(eq=False, repr=False)
class Value:
    """Equal expressions of one pool are one object.

    Attributes:
        number: Higher than its arguments'.
        recurrent: Whether it depends on a carry.
    """

    pool: "Pool"
    number: int
    op: str
    args: tuple["Value", ...]
    width: int
    detail: Any
    recurrent: bool

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("at_most"), _binary("at_most", swapped=True)

    def is_constant(self, number: float) -> bool:
        scalar = self.args[0] if self.op == "spread" else self
        return scalar.op == "constant" and scalar.detail == number

    def pieces(self) -> Iterator[tuple[int, "Value"]]:
        """What a join is made of, each with its first column. Any other value is one piece."""
        parts = self.args if self.op == "join" else (self,)
        return zip(accumulate((part.width for part in parts), initial=0), parts, strict=False)


class Pool:
    def __init__(self) -> None:
        self.values: dict[tuple[Any, ...], Value] = {}
        self.slices: dict[tuple[Value, int, int], Value] = {}

    def make(self, op: str, args: Iterable[Value], width: int, detail: Any = None) -> Value:
        args = tuple(args)
        key = op, tuple(arg.number for arg in args), width, repr(detail)
        if key not in self.values:
            recurrent = op == "carry" or any(arg.recurrent for arg in args)
            self.values[key] = Value(self, len(self.values), op, args, width, detail, recurrent)
        return self.values[key]

    def of(self, value: Value | float) -> Value:
        return value if isinstance(value, Value) else self.make("constant", (), 1, float(value))


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool]) -> list[Value]:
    """These and all that they are made of, in order, but for what lies behind a `stop`."""
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += () if stop(value) else value.args
    return sorted(found, key=lambda value: value.number)


def spread(value: Value, width: int) -> Value:
    return value if value.width == width else value.pool.make("spread", [value], width)


def apply(op: str, *operands: Value | float) -> Value:
    """An element-wise operation."""
    pool = next(operand.pool for operand in operands if isinstance(operand, Value))
    args = [pool.of(operand) for operand in operands]
    width = max(arg.width for arg in args)
    if len(cuts := sorted({width, *(at for arg in args for at, _ in arg.pieces())})) > 2:
        return join(
            apply(op, *(columns(spread(arg, width), *span) for arg in args))
            for span in pairwise(cuts)
        )
    args = [arg.args[0] if arg.op == "spread" else arg for arg in args]
    if op in ("add", "mul") and args[0].is_constant(_NEUTRAL[op]):
        return spread(args[1], width)
    known_truth = op == "unequal" and args[0].op in COMPARISONS and args[1].is_constant(0)
    if known_truth or (op in _NEUTRAL and args[1].is_constant(_NEUTRAL[op])):
        return spread(args[0], width)
    return spread(pool.make(op, args, max(arg.width for arg in args)), width)


def columns(value: Value, start: int, stop: int) -> Value:
    if stop - start == value.width:
        return value
    if (key := (value, start, stop)) not in value.pool.slices:
        value.pool.slices[key] = _columns(value, start, stop)
    return value.pool.slices[key]


def _columns(value: Value, start: int, stop: int) -> Value:
    if value.op in IN_MEMORY:
        return value.pool.make("columns", [value], stop - start, start)
    if value.op == "columns":
        return columns(value.args[0], value.detail + start, value.detail + stop)
    if value.op == "spread":
        return spread(value.args[0], stop - start)
    if value.op == "join":
        return join(
            columns(piece, max(start - at, 0), min(stop - at, piece.width))
            for at, piece in value.pieces()
            if at < stop and start < at + piece.width
        )
    return apply(value.op, *[a if a.width == 1 else columns(a, start, stop) for a in value.args])


def join(parts: Iterable[Value]) -> Value:
    pieces: list[Value] = []
    for piece in (piece for part in parts for _, piece in part.pieces()):
        last = pieces[-1] if pieces else None
        adjacent = last and last.op == piece.op == "columns" and last.args == piece.args
        if last and adjacent and last.detail + last.width == piece.detail:
            pieces[-1] = columns(last.args[0], last.detail, piece.detail + piece.width)
        else:
            pieces.append(piece)
    if len(pieces) == 1:
        return pieces[0]
    return pieces[0].pool.make("join", pieces, sum(piece.width for piece in pieces))


def reduced(op: str, value: Value) -> Value:
    parts = [p if p.width == 1 else p.pool.make(op, [p], 1) for _, p in value.pieces()]
    return reduce(partial(apply, REDUCTIONS[op]), parts)
