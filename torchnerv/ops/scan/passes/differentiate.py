"""Derives the backward pass of a loop, which is a loop again.

Every cotangent is that of one row, also where it belongs to a weight. The sum over rows and steps
is taken last. A cotangent that nothing feeds is absent and not zero, as in autograd, so that an
infinite derivative on an unused path does no harm.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import pairwise

from torchnerv.ops.scan.ir import (
    Gradient,
    Loop,
    Outer,
    Value,
    concat,
    equal,
    gather,
    leaf,
    matmul,
    resized,
    rewrite,
    scatter,
    zeros,
)
from torchnerv.ops.scan.primitives import PRIMITIVES


def _differentiable_args(value: Value) -> Sequence[Value]:
    if value.op == "detach" or not value.dtype.is_floating_point:
        return ()
    return value.args[1 : 1 + len(value.attr.formulas)] if value.op == "custom" else value.args


def active_values(values: Sequence[Value], leaves: Collection[Value]) -> set[Value]:
    """Return those of the ordered `values` that require a gradient in a step if `leaves` do."""
    active = set(leaves)
    for value in values:
        if not active.isdisjoint(_differentiable_args(value)):
            active.add(value)
    return active


def ever_active(loop: Loop, leaves: Collection[Value]) -> set[Value]:
    """Return the values that require a gradient at any step, if `leaves` do at the first."""
    values, active = loop.values(), set(leaves)
    while True:
        active = active_values(values, active)
        if not (more := {c for c, value in loop.carries.items() if value in active} - active):
            return active
        active |= more


def _of_max(g: Value, value: Value) -> list[Value]:
    chosen = equal(value.args[0], value).cast(g.dtype)
    return [g / chosen.sum(value.attr) * chosen]


def _of_concat(g: Value, value: Value) -> list[Value]:
    return [g.slice(value.attr, at, at + part.shape[value.attr]) for at, part in value.pieces()]


def _of_custom(g: Value, value: Value) -> list[Value]:
    rule: Gradient = value.attr
    known = dict(zip(rule.captured, value.args[1 + len(rule.formulas) :], strict=True))
    new = rewrite(rule.formulas, known | {rule.cotangent: g, rule.result: value})
    return [new[formula] for formula in rule.formulas]


_RULES: dict[str, Callable[[Value, Value], Sequence[Value | None]]] = {
    "reshape": lambda g, v: [g.reshape(v.args[0].shape)],
    "transpose": lambda g, v: [g.transpose([v.attr.index(k) for k in range(len(v.attr))])],
    "broadcast": lambda g, v: [g],
    "flip": lambda g, v: [g.flip(v.attr)],
    "concat": _of_concat,
    "gather": lambda g, v: [scatter(g, v.args[1], v.attr, v.args[0].shape[v.attr])],
    "scatter": lambda g, v: [gather(g, v.args[1], v.attr)],
    "sum": lambda g, v: [g.broadcast(v.args[0].shape)],
    "max": _of_max,
    "matmul": lambda g, v: [
        matmul(g, v.args[1], v.attr._replace(transposed=not v.attr.transposed))
    ],
    "custom": _of_custom,
}


class _Cotangents:
    """Collects the terms of each value's cotangent. Those of its slices are laid side by side."""

    def __init__(self) -> None:
        self.whole = defaultdict[Value, list[Value]](list)
        self.sliced = defaultdict[Value, list[tuple[int, int, Value]]](list)

    def _joined(self, value: Value, axis: int) -> Value:
        spans = [(at, at + g.shape[axis], g) for own, at, g in self.sliced[value] if own == axis]
        cuts = sorted({0, value.shape[axis], *(end for span in spans for end in span[:2])})
        parts = []
        for start, stop in pairwise(cuts):
            terms = [g.slice(axis, start - a, stop - a) for a, b, g in spans if a <= start < b]
            absent = zeros(resized(value.shape, axis, stop - start), value.dtype)
            parts.append(reduce(operator.add, terms) if terms else absent)
        return concat(parts, axis)

    def of(self, value: Value) -> Value | None:
        axes = dict.fromkeys(axis for axis, _, _ in self.sliced[value])
        terms = self.whole[value] + [self._joined(value, axis) for axis in axes]
        return reduce(operator.add, terms) if terms else None


def _step_back(
    values: Sequence[Value], active: set[Value], seeds: Sequence[tuple[Value, Value]]
) -> tuple[dict[Value, Value], list[Outer]]:
    """Return the cotangents of one step's leaves, and the terms that its products give weights."""
    cotangents, found, outers = _Cotangents(), {}, []
    for value, g in seeds:
        cotangents.whole[value].append(g)
    for value in reversed(values):
        if value not in active or (g := cotangents.of(value)) is None:  # type: ignore[assignment]
            continue
        if not value.args:
            found[value] = g
            continue
        if value.op == "slice":
            cotangents.sliced[value.args[0]].append((value.attr[0], value.attr[1], g))
            continue
        if value.op == "matmul" and (weight := value.args[1]) in active:
            factors = (g, value.args[0]) if value.attr.transposed else (value.args[0], g)
            block = value.attr._replace(transposed=False)
            outers.append(Outer(leaf("weight_grad", weight.attr, weight), block, *factors))
        if value.op in _RULES:
            gradients = _RULES[value.op](g, value)
        else:
            gradients = PRIMITIVES[value.op].derivative(g, value, *value.args)  # type: ignore[misc]
        for arg, gradient in zip(_differentiable_args(value), gradients, strict=False):
            if gradient and arg in active:
                cotangents.whole[arg].append(gradient.sum_to(arg.shape))
    return found, outers


def differentiate(loop: Loop, wanted: Collection[Value], given: Collection[Value]) -> Loop:
    """Return the loop that computes gradients, from the last step to the first.

    It reads the forward pass's values, and a `cotangent` leaf for each output that has one. Its
    carries are `carry_grad` leaves, with the numbers of the carries whose cotangents they are.

    Args:
        wanted: The leaves that require a gradient.
        given: The carries whose last value has a cotangent, and the outputs that have one.
    """
    values, active = loop.values(), ever_active(loop, wanted)
    outputs = [(v, leaf("cotangent", t.attr, v)) for t, v in loop.results.items() if t in given]
    present = {carry for carry in loop.carries if carry in given and carry in active}
    while True:
        carried = {c: leaf("carry_grad", c.attr, c) for c in loop.carries if c in present}
        seeds = [*outputs, *((loop.carries[carry], g) for carry, g in carried.items())]
        found, outers = _step_back(values, active, seeds)
        if not (more := (found.keys() & loop.carries.keys()) - present):
            break
        present |= more
    return Loop(
        {g: found.get(carry) or zeros(g.shape, g.dtype) for carry, g in carried.items()},
        {leaf(f"{x.op}_grad", x.attr, x): g for x, g in found.items() if x.op != "carry"},
        tuple(outers),
    )


def without_gradient_rules(loop: Loop) -> Loop:
    """Return the loop with no `detach` and no `custom`, which only matter to `differentiate`."""
    return loop.rewritten({}, lambda v, args: args[0] if v.op in ("detach", "custom") else None)
