"""The backward flow for a loss that leaves some results unused.

As in autograd, a cotangent that is absent is not a zero: what it would multiply is never computed,
so an infinite slope there gives no NaN, and a weight that only it reaches gets no gradient.
"""

from collections.abc import Collection, Sequence

from torchnerv.ops.fused.lower import Flow
from torchnerv.ops.fused.values import Value, ancestors, spread

_LINEAR = {"columns", "spread", "join", "product", "total", "add", "sub"}


def _zero(like: Value) -> Value:
    return spread(like.pool.of(0), like.width)


def _rebuilt(value: Value, args: Sequence[Value | None]) -> Value | None:
    op, absent = value.op, [arg is None for arg in args]
    terms = args[1:] if op == "where" else args
    if any(absent) and (
        op == "mul"
        or (op == "div" and absent[0])
        or (op in {*_LINEAR, "where"} and all(not term or term.is_constant(0) for term in terms))
    ):
        return None
    if op == "add" and any(absent):
        return spread(next(filter(None, args)), value.width)
    filled = (new or _zero(old) for new, old in zip(args, value.args, strict=True))
    return value.pool.make(op, filled, value.width, value.detail)


def _without(
    values: Sequence[Value], absent: Collection[tuple[str, int]]
) -> dict[Value, Value | None]:
    new: dict[Value, Value | None] = {}
    for value in values:
        gone = not value.args and (value.op, value.detail) in absent
        new[value] = None if gone else _rebuilt(value, [new[arg] for arg in value.args])
    return new


def pruned(flow: Flow, outputs: Sequence[bool], states: Sequence[bool]) -> tuple[Flow, list[bool]]:
    """Given which outputs and last states have a cotangent. Also says which sums are left."""
    ends = [*filter(None, flow.outputs), *flow.carried, *(v for terms in flow.sums for v in terms)]
    values, inputs, carries = ancestors(ends, lambda _: False), len(flow.outputs), len(states)
    unused = {("input", inputs + k) for k, given in enumerate(outputs) if not given}
    idle = {k for k, given in enumerate(states) if not given}
    while True:
        new = _without(values, unused | {("carry", carries + k) for k in idle})
        if not (reached := {k for k in idle if new[flow.carried[k]]}):
            break
        idle -= reached
    sums = [[new[term] for term in terms] for terms in flow.sums]
    return Flow(
        [value and (new[value] or _zero(value)) for value in flow.outputs],
        [new[value] or _zero(value) for value in flow.carried],
        [tuple(filter(None, terms)) for terms in sums if all(terms)],
    ), [all(terms) for terms in sums]
