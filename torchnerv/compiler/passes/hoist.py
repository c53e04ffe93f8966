"""Moves products out of the loop, to where one large product serves many steps."""

import operator
from functools import reduce
from itertools import groupby

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.schedule import Phase
from torchnerv.compiler.ir.values import Block, Value, ancestors, concat, dependents, make, matmul
from torchnerv.compiler.ir.verifier import verified


def copy_in(phase: Phase, value: Value) -> Value:
    """Return a copy of a value in memory of its own, which is made no earlier than that phase."""
    return make("copy", (value,), value.shape, value.dtype, phase)


def narrowed(block: Block, start: int, stop: int, in_depth: bool) -> Block:
    """Return the block for a part of a product's depth, or else of its width."""
    if in_depth == block.transposed:
        return block._replace(columns=block.columns[start:stop])
    return block._replace(rows=block.rows[start:stop])


@verified
def split_products(loop: Loop) -> Loop:
    """Turn `concat(x, h) @ W` into `x @ W1 + h @ W2`, if only `h` depends on a carry."""
    recurrent = dependents(loop.values(), loop.carries)

    def split(value: Value, args: tuple[Value, ...]) -> Value | None:
        axis = len(value.shape) - 1
        if value.op != "matmul" or (value.args[0].op, value.args[0].attr) != ("concat", axis):
            return None
        terms, block, (operand, weight) = list[Value](), value.attr, args
        for _, run in groupby(value.args[0].pieces(), lambda piece: piece[1] in recurrent):
            parts = [operand.slice(axis, at, at + part.shape[axis]) for at, part in [*run]]
            start = sum(len(term.attr.depth) for term in terms)
            joined = concat(parts, axis)
            own = narrowed(block, start, start + joined.shape[axis], True)
            terms.append(matmul(joined, weight, own))
        return reduce(operator.add, terms)

    return loop.rewritten({}, split)


def needed_in_order(loop: Loop) -> set[Value]:
    """Return the values that a step needs before the next one can begin."""
    # The steps of one row add to the same memory, so they must take turns as for a carry.
    by_row = (value for target, value in loop.results.items() if target.op == "row_grad")
    return set(ancestors([*loop.carries.values(), *by_row]))


def phases(loop: Loop) -> dict[Value, Phase]:
    """Return the phase in which each value is computed.

    A product that depends on no carry comes before the loop, and one on which no carry depends
    comes after it. Other work leaves the loop only with a product, since it gains nothing by it.
    """
    values = loop.values()
    recurrent = dependents(values, loop.carries)
    feeding = needed_in_order(loop)
    products = [value for value in values if value.op == "matmul"]
    early = [value for value in products if value not in recurrent]
    before = {*ancestors(early), *dependents(values, early)} - recurrent
    late = [value for value in products if value in recurrent and value not in feeding]
    late += (value for value in values if value.op == "copy" and value.attr == Phase.AFTER)
    after = dependents(values, late)

    in_loop = {*loop.carries.values(), *loop.results.values()}
    for value in reversed(values):
        if value not in in_loop and value not in recurrent and value not in before:
            after.add(value)  # nothing in the loop reads it
        if value not in after:
            in_loop.update(value.args)
    return {
        v: Phase.BEFORE if v in before else Phase.AFTER if v in after else Phase.LOOP
        for v in values
    }
