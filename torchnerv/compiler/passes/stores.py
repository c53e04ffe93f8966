"""Chooses the values that are written to memory, and finds the formula for one element of each.

All other values are computed where they are read. Moves cost nothing that way, since they only
change the address of a load.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchnerv.compiler.ir.loop import SUMS, Loop, Outer
from torchnerv.compiler.ir.schedule import (
    ALIGNMENT,
    Access,
    OuterProduct,
    Phase,
    Product,
    Store,
    dense_strides,
    room_of,
)
from torchnerv.compiler.ir.values import MOVES, REDUCTIONS, Shape, Value, leaf, make, zeros
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.passes.hoist import phases

_DEEPEST = 40  # operations between a load and a store, which bounds the recursion here
_LARGE_SUM = 1024  # elements, from which several of its terms would crowd the cache
_ALWAYS_STORED = {"matmul", "concat", "copy", "scatter", "argsort", *REDUCTIONS}


def _overruns(value: Value) -> bool:
    """Whether it is a product whose last vector reaches beyond its elements."""
    return value.op == "matmul" and value.shape[-1] * value.dtype.itemsize % ALIGNMENT != 0


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _merges_axes(value: Value) -> bool:
    """Whether it is a reshape for which a position in its argument takes a division to find."""
    if value.op != "reshape":
        return False
    return not {value.size, *dense_strides(value.shape), 1} >= {*dense_strides(value.args[0].shape)}


def _viewed(value: Value) -> Value:
    """Return the value in whose memory a product can read this one."""
    while value.op == "slice" or (
        value.op == "reshape"
        and _squeezed(value.shape)[-1:] == value.shape[-1:]
        and not _merges_axes(value)
    ):
        value = value.args[0]
    return value


def _unmoved(value: Value) -> Value:
    """Return the value in whose memory any element of this one can be found."""
    while value.op in MOVES and not _merges_axes(value):
        value = value.args[0]
    return value


def _terms(target: Value, value: Value) -> list[Value]:
    """Return the terms that are added to a sum one by one, so that none needs memory of its own."""
    rest, scattered, waiting = list[Value](), [], [value]
    while waiting and target.op in SUMS and len(rest) < _DEEPEST:
        term = waiting.pop()
        core = term.args[0] if term.op == "reshape" else term
        if core.op == "scatter":
            scattered.append(core)
        elif term.op == "add" and all(arg.shape == term.shape for arg in term.args):
            waiting += term.args
        else:
            rest.append(term)
    is_large = len(rest) > 2 and value.size >= _LARGE_SUM and target.op == "weight_grad"
    return [*scattered, *rest[::-1], *waiting] if scattered or is_large else [value]


def _copy(value: Value) -> Value:
    return make("copy", (value,), value.shape, value.dtype)


@verified
def _with_copies(loop: Loop) -> Loop:
    """Copy what is read where it cannot be: a carry outside its step, or a scattered operand."""
    phase_of = phases(loop)

    def operand(value: Value, phase: Phase) -> Value:
        base = _viewed(value)
        readable = base.args or base.op == "tape" or (base in loop.carries and phase == Phase.LOOP)
        return value if readable else _copy(value)

    def copying(value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "matmul":
            args = operand(args[0], phase_of[value]), args[1]
        elif value.op == "gather" and _unmoved(args[0]).op in ("constant", "number", "index"):
            args = _copy(args[0]), args[1]
        if value.op != "matmul" and phase_of[value] == Phase.AFTER:
            args = tuple(_copy(arg) if arg in loop.carries else arg for arg in args)
        return value.with_args(args)

    new = loop.rewritten({}, copying)
    outers = tuple(
        Outer(target, block, operand(left, Phase.AFTER), operand(right, Phase.AFTER))
        for target, block, left, right in new.outers
    )
    results = {
        target: _copy(value)
        if target.op == "tape" and (not value.args or _overruns(value))
        else value
        for target, value in new.results.items()
    }
    return Loop(new.carries, results, outers)


def _is_free(value: Value) -> bool:
    """Whether it is one cheap operation on values that are smaller, or are in memory anyway.

    To compute it twice then takes no longer than to store it and load it.
    """
    sources = [*map(_unmoved, value.args)]
    return (
        value.op in ("add", "sub", "mul")
        and any(source.shape and source.size < value.size for source in sources)
        and all(source.size < value.size or not source.args for source in sources)
    )


def _stored_values(loop: Loop, values: list[Value], phase_of: dict[Value, Phase]) -> set[Value]:
    """Return those that must be in memory, and those that would else be computed more than once."""
    stored = {value for target, value in loop.results.items() if target.op == "tape"}
    stored |= {_viewed(factor) for outer in loop.outers for factor in (outer.left, outer.right)}
    demand, depth = Counter[Value](), Counter[Value]()
    for target, value in (*loop.carries.items(), *loop.results.items()):
        for term in _terms(target, value):
            if target.op != "tape":
                demand[term] += term.size
    for value in reversed(values):
        if not value.args:
            continue
        source = value.args[0]
        in_memory = source.op in _ALWAYS_STORED or not source.args
        if (
            value.op in _ALWAYS_STORED
            or (_merges_axes(value) and not (in_memory and room_of(source) == source.shape))
            or (
                value.op not in MOVES and demand[value] > value.size * (2 if _is_free(value) else 1)
            )
            or depth[value] > _DEEPEST
        ):
            stored.add(value)
        if value.op == "matmul":
            stored.add(_viewed(source))
            continue
        if value.op == "gather":
            stored.add(_unmoved(source))
        for arg in value.args:
            if value in stored:
                demand[arg] += arg.size if value.op in _ALWAYS_STORED else value.size
            else:
                demand[arg] += demand[value]
                depth[arg] = max(depth[arg], depth[value] + 1)
            if phase_of[value] == Phase.AFTER and phase_of[arg] == Phase.LOOP:
                base = _unmoved(arg)  # which windows or a broadcast would store many times over
                stored.add(base if base.args and base.size < arg.size else arg)
    return {value for value in stored if value.args}


Position = tuple[Shape, ...]
"""For each axis of a value, a constant and then a factor for each loop counter."""


def _combined(weights: Sequence[int], position: Position, loops: int) -> Shape:
    pairs = list(zip(weights, position, strict=True))
    return tuple(sum(weight * terms[k] for weight, terms in pairs) for k in range(loops + 1))


def _loop_position(shape: Shape) -> Position:
    """Return the position in a value of that shape, with a loop for each axis longer than 1."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return tuple((0, *(int(axis == own) for own in axes)) for axis in range(len(shape)))


class _Formulas:
    """Builds the scalar expressions for elements, at positions in a given number of loops."""

    def __init__(self, stored: set[Value], loops: int) -> None:
        self._stored, self._loops = stored, loops
        self._known: dict[tuple[Value, Position], Value] = {}

    def access(self, array: Value, shape: Shape, position: Position, offset: int = 0) -> Access:
        start, *strides = _combined(dense_strides(shape), position, self._loops)
        return Access(array, offset + start, tuple(strides))

    def element(self, value: Value, position: Position) -> Value:
        position = tuple(
            terms if size != 1 else (0,) * len(terms)
            for terms, size in zip(position, value.shape, strict=True)
        )
        if (key := (value, position)) not in self._known:
            if value.op in ("constant", "number"):
                self._known[key] = value
            elif value.op == "index" or (value.args and value not in self._stored):
                self._known[key] = self.computed(value, position)
            else:
                access = self.access(value, room_of(value), position)
                self._known[key] = make("load", (), (), value.dtype, access)
        return self._known[key]

    def computed(self, value: Value, position: Position) -> Value:
        if value.op == "index":
            return make("position", (), (), value.dtype, self.access(value, value.shape, position))
        if value.op == "copy":
            return self.element(value.args[0], position)
        if value.op == "gather":
            return self._gathered(value, position)
        if _merges_axes(value):
            access = self.access(value.args[0], value.shape, position)
            return make("load", (), (), value.dtype, access)
        if value.op in MOVES:
            return self.element(value.args[0], self._moved(value, position))
        args = [self.element(arg, position if arg.shape else ()) for arg in value.args]
        return make(value.op, args, (), value.dtype, value.attr)

    def _gathered(self, value: Value, position: Position) -> Value:
        """Return an indirect load, whose stride is found by giving the axis a loop of its own."""
        source, positions = value.args
        own = (*(0,) * (self._loops + 1), 1)
        where = tuple(own if a == value.attr else (*terms, 0) for a, terms in enumerate(position))
        array, offset, strides = (
            _Formulas(self._stored, self._loops + 1).element(source, where).attr
        )
        further = self.element(positions, position) * strides[-1]
        return make("load", (further,), (), value.dtype, Access(array, offset, strides[:-1]))

    def _moved(self, value: Value, position: Position) -> Position:
        """Return the position in a move's argument that a position in its result comes from."""
        source, moved = value.args[0].shape, list(position)
        if value.op == "broadcast":
            return position if source else ()
        if value.op == "transpose":
            return tuple(position[value.attr.index(axis)] for axis in range(len(source)))
        if value.op == "slice":
            start, *factors = position[value.attr[0]]
            moved[value.attr[0]] = start + value.attr[1], *factors
        elif value.op == "windows":
            axis, *steps = value.attr
            moved[axis : axis + 2] = [_combined(steps, position[axis : axis + 2], self._loops)]
        elif value.op == "flip":
            start, *factors = position[value.attr]
            moved[value.attr] = source[value.attr] - 1 - start, *(-factor for factor in factors)
        else:  # a reshape that splits axes
            own = dense_strides(value.shape)
            moved = [
                _combined([s // low * (low <= s < low * size) for s in own], position, self._loops)
                for size, low in zip(source, dense_strides(source), strict=True)
            ]
        return tuple(moved)


class Work(NamedTuple):
    """All that a step computes, each after what it reads.

    Attributes:
        taped: The `tape` leaf in whose place each of some stored values lies.
    """

    items: list[Store | Product]
    outers: list[OuterProduct]
    taped: dict[Value, Value]


def lower_to_stores(loop: Loop) -> Work:
    """Return a step as stores and products, which are not yet fused or given their places."""
    loop = _with_copies(loop)
    values, phase_of = loop.values(), phases(loop)
    stored = _stored_values(loop, values, phase_of)
    factors = {_viewed(x) for outer in loop.outers for x in (outer.left, outer.right)}

    def store(
        phase: Phase, how: str, array: Value, shape: Shape, value: Value, offset: int = 0
    ) -> Store:
        """Write `value` into `array`, whose memory is read as having that `shape`."""
        sizes, position = _squeezed(value.shape), _loop_position(value.shape)
        formulas = _Formulas(stored, len(sizes))
        element = (formulas.computed if value is array else formulas.element)(value, position)
        axes = array.attr if how in REDUCTIONS else array.attr[:1] if how == "argsort" else ()
        kept = tuple((0,) * len(terms) if a in axes else terms for a, terms in enumerate(position))
        reduced = tuple(position[axis].index(1) - 1 for axis in axes)
        return Store(
            phase, sizes, reduced, how, formulas.access(array, shape, kept, offset), element
        )

    def scattering(phase: Phase, array: Value, value: Value) -> Store:
        sizes, position = _squeezed(value.args[0].shape), _loop_position(value.args[0].shape)
        formulas = _Formulas(stored, len(sizes))
        term, at = (formulas.element(arg, position) for arg in value.args)
        element = make("at", (term, at * dense_strides(value.shape)[value.attr]), (), value.dtype)
        kept = tuple((0,) * len(own) if a == value.attr else own for a, own in enumerate(position))
        return Store(phase, sizes, (), "add", formulas.access(array, value.shape, kept), element)

    def phase_for(target: Value, term: Value) -> Phase:
        if target.op == "weight_grad" and _unmoved(term) in factors:  # as a bias's term is
            return Phase.AFTER
        return Phase.LOOP if target.op == "row_grad" else phase_of[term]

    def view(value: Value) -> Access:
        rank = len(value.shape)
        position = tuple((0, *(int(a == k) for k in range(rank))) for a in range(rank))
        return _Formulas(stored, rank).element(value, position).attr

    def items_of(value: Value) -> Iterator[Store | Product]:
        phase, source = phase_of[value], value.args[0]
        if value.op == "matmul":
            yield Product(phase, view(value), view(source), value.args[1], value.attr)
        elif value.op == "concat":
            stride = dense_strides(value.shape)[value.attr]
            for at, part in value.pieces():
                yield store(phase, "set", value, value.shape, part, at * stride)
        elif value.op == "scatter":
            yield store(phase, "set", value, value.shape, zeros(value.shape, value.dtype))
            yield scattering(phase, value, value)
        elif value.op in (*REDUCTIONS, "argsort"):
            yield store(phase, value.op, value, value.shape, source)
        elif _merges_axes(value):
            yield store(phase, "set", value, source.shape, source)
        else:
            yield store(phase, "set", value, value.shape, value)

    items = [item for value in values if value in stored for item in items_of(value)]
    for carry, value in loop.carries.items():
        items.append(store(Phase.LOOP, "set", leaf("next", carry.attr, carry), carry.shape, value))
    for target, value in loop.results.items():
        if target.op != "tape":
            how = "add" if target.op in SUMS else "set"
            items += (
                scattering(phase_for(target, term), target, term)
                if how == "add" and term.op == "scatter"
                else store(phase_for(target, term), how, target, target.shape, term)
                for term in _terms(target, value)
            )
    outers = [
        OuterProduct(target, block, left.shape[-2], view(left), view(right))
        for target, block, left, right in loop.outers
    ]
    return Work(items, outers, {v: t for t, v in loop.results.items() if t.op == "tape"})
