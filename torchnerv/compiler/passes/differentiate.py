"""Derives the backward pass of a loop, which is a loop again.

Every cotangent is that of one row, also where it belongs to a weight. The sum over rows and steps
is taken last. A cotangent that nothing feeds is absent and not zero, as in autograd, so that an
infinite derivative on an unused path does no harm. A carry's may be absent at only some steps,
such as the last. It then has a flag, which the backward loop carries too.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import torch

from torchnerv.compiler.ir.loop import Loop, Outer, cotangent_of, gradient_of
from torchnerv.compiler.ir.primitives import PRIMITIVES
from torchnerv.compiler.ir.values import (
    Gradient,
    Value,
    concat,
    constant,
    equal,
    gather,
    make,
    matmul,
    resized,
    rewrite,
    scatter,
    where,
    zeros,
)
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.ir.windows import overlap_add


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
    "windows": lambda g, v: [overlap_add(g, v.attr, v.args[0].shape[v.attr.axis])],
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


Flags = frozenset[Value]
"""A cotangent is present if any of these is true, or always if there are none."""


def _either(flags: Flags) -> Value:
    return reduce(operator.or_, sorted(flags, key=lambda flag: flag.attr))


def _masked(x: Value, flags: Flags) -> Value:
    """Return zeros where a cotangent is absent, as a carry's has already."""
    return where(_either(flags), x, 0) if flags and x.op != "carry_grad" else x


class _Term(NamedTuple):
    """A part of a value's cotangent, or of the slice of it that starts `at` along an `axis`."""

    g: Value
    flags: Flags
    axis: int | None = None
    at: int = 0


def _joined(value: Value, axis: int, terms: list[_Term]) -> Value:
    """Lay the cotangents of slices side by side."""
    spans = [(at, at + g.shape[axis], g) for g, _, own, at in terms if own == axis]
    cuts, parts = sorted({0, value.shape[axis], *(end for span in spans for end in span[:2])}), []
    for start, stop in pairwise(cuts):
        own = [g.slice(axis, start - a, stop - a) for a, b, g in spans if a <= start < b]
        absent = zeros(resized(value.shape, axis, stop - start), value.dtype)
        parts.append(reduce(operator.add, own) if own else absent)
    return concat(parts, axis)


def _summed(value: Value, terms: list[_Term]) -> tuple[Value, Flags]:
    each = [term.flags for term in terms]
    flags = Flags().union(*each) if all(each) else Flags()
    terms = [t if t.flags == flags else t._replace(g=_masked(t.g, t.flags)) for t in terms]
    axes = dict.fromkeys(term.axis for term in terms if term.axis is not None)
    whole = [term.g for term in terms if term.axis is None]
    return reduce(operator.add, whole + [_joined(value, axis, terms) for axis in axes]), flags


def _step_back(
    values: Sequence[Value], active: set[Value], seeds: Sequence[tuple[Value, _Term]]
) -> tuple[dict[Value, _Term], list[Outer]]:
    """Return the cotangents of one step's leaves, and the terms that its products give weights."""
    terms, found, outers = defaultdict[Value, list[_Term]](list), {}, []
    for value, term in seeds:
        terms[value].append(term)
    for value in reversed(values):
        if value not in active or not terms[value]:
            continue
        g, flags = _summed(value, terms[value])
        if not value.args:
            found[value] = _Term(_masked(g, flags), flags)
            continue
        if value.op == "slice":
            terms[value.args[0]].append(_Term(g, flags, *value.attr))
            continue
        if value.op == "matmul" and (weight := value.args[1]) in active:
            factors = (g, value.args[0]) if value.attr.transposed else (value.args[0], g)
            target, block = gradient_of(weight), value.attr._replace(transposed=False)
            outers.append(Outer(target, block, *(_masked(factor, flags) for factor in factors)))
        if value.op in _RULES:
            gradients = _RULES[value.op](g, value)
        else:
            gradients = PRIMITIVES[value.op].derivative(g, value, *value.args)  # type: ignore[misc]
        for arg, gradient in zip(_differentiable_args(value), gradients, strict=False):
            if gradient and arg in active:
                terms[arg].append(_Term(gradient.sum_to(arg.shape), flags))
    return found, outers


def flag_of(loop: Loop, carry: Value) -> Value:
    """Return the backward loop's carry that says whether a carry's cotangent is present."""
    return make("carry_grad", (), (), torch.bool, len(loop.carries) + carry.attr)


@verified
def differentiate(loop: Loop, wanted: Collection[Value], given: Collection[Value]) -> Loop:
    """Return the loop that computes gradients, from the last step to the first.

    It reads the forward pass's values, and a `cotangent` leaf for each output that has one. Its
    carries are `carry_grad` leaves, with the numbers of the carries whose cotangents they are, and
    the flags that it needs.

    Args:
        wanted: The leaves that require a gradient.
        given: The carries whose last value has a cotangent, and the outputs that have one.
    """
    values, active, present = loop.values(), ever_active(loop, wanted), set[Value]()
    results = ((y, v) for y, v in loop.results.items() if y in given)
    outputs = [(v, _Term(cotangent_of(y), Flags())) for y, v in results]
    always = reached = {carry for carry in loop.carries if carry in given and carry in active}
    while True:
        present |= reached
        carried = {
            c: _Term(gradient_of(c), Flags([] if c in always else [flag_of(loop, c)]))
            for c in loop.carries
            if c in present
        }
        seeds = [*outputs, *((loop.carries[carry], term) for carry, term in carried.items())]
        found, outers = _step_back(values, active, seeds)
        reached = found.keys() & loop.carries.keys()
        still = {carry for carry in always & reached if not found[carry].flags}
        if reached <= present and still == always:
            break
        always = always if reached - present else still
    backward = Loop(
        {
            own.g: found[c].g if c in found else zeros(c.shape, c.dtype)
            for c, own in carried.items()
        },
        {gradient_of(x): own.g for x, own in found.items() if x.op != "carry"},
        tuple(outers),
    )
    while flags := [
        c for c in carried if flag_of(loop, c) in {*backward.values()} - {*backward.carries}
    ]:
        for carry in flags:
            own = found.get(carry)
            after = _either(own.flags) if own and own.flags else constant(bool(own), torch.bool)
            backward.carries[flag_of(loop, carry)] = after
    return backward


@verified
def without_gradient_rules(loop: Loop) -> Loop:
    """Return the loop with no `detach` and no `custom`, which only matter to `differentiate`."""
    return loop.rewritten({}, lambda v, args: args[0] if v.op in ("detach", "custom") else None)
