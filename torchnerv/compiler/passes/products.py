"""Other forms for the products within the loop, which suit one way or another of running them."""

import operator
from collections import defaultdict
from functools import cache, reduce

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.primitives import PRIMITIVES
from torchnerv.compiler.ir.schedule import Phase
from torchnerv.compiler.ir.values import Value, apply, matmul
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.passes.hoist import copy_in, narrowed, phases


def inner_products(loop: Loop) -> list[Value]:
    return [v for v, phase in phases(loop).items() if v.op == "matmul" and phase == Phase.LOOP]


def _only_sliced(loop: Loop) -> set[Value]:
    """Return the values of which no more than slices of the last axis are ever used."""
    users, found, roots = defaultdict[Value, list[Value]](list), set[Value](), set(loop.roots)
    for value in reversed(loop.values()):
        last = len(value.shape) - 1
        if value not in roots and all(
            (user.op == "slice" and user.attr[0] == last)
            or (user in found and user.op in PRIMITIVES and user.op != "cast")
            or (user in found and user.op == "cast" and user.shape == value.shape)
            for user in users[value]
        ):
            found.add(value)
        for arg in value.args:
            users[arg].append(value)
    return found


@verified
def by_gates(loop: Loop) -> Loop:
    """Return the loop with a product for each slice that is taken, and for each piece that is fed.

    Each gate of a cell is then a value of its own, which can stay in registers.
    """
    inner, sliced, leads = set(inner_products(loop)), _only_sliced(loop), set[Value]()
    for value in loop.values():
        passes_on = value.op in PRIMITIVES and not leads.isdisjoint(value.args)
        if value in sliced and (value in inner or passes_on):
            leads.add(value)
    new_leads = set[Value]()

    @cache
    def part(value: Value, start: int, stop: int) -> Value:
        if value not in new_leads:
            return value.slice(len(value.shape) - 1, start, stop) if value.shape else value
        if value.op == "matmul":
            return matmul(value.args[0], value.args[1], narrowed(value.attr, start, stop, False))
        args = [part(arg, start, stop) for arg in value.args]
        return args[0].cast(value.dtype) if value.op == "cast" else apply(value.op, *args)

    def split(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value in leads:
            new_leads.add(rebuilt := value.with_args(args))
            return rebuilt
        if value.op == "slice" and value.args[0] in leads:
            return part(args[0], value.attr[1], value.attr[1] + value.shape[-1])
        operand = args[0] if value in inner else None
        if operand and (operand.op, operand.attr) == ("concat", len(value.shape) - 1):
            spans = ((x, at, at + x.shape[-1]) for at, x in operand.pieces())
            terms = (matmul(x, args[1], narrowed(value.attr, a, b, True)) for x, a, b in spans)
            return reduce(operator.add, terms)
        return None

    return loop.rewritten({}, split)


@verified
def isolated(loop: Loop, results: bool) -> Loop:
    """Return the loop in which products read, and with `results` write, memory of their own.

    That memory is the same at every step, whereas the tape's is not.
    """
    inner = set(inner_products(loop))

    def copied(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value not in inner:
            return None
        product = matmul(copy_in(Phase.LOOP, args[0]), args[1], value.attr)
        return copy_in(Phase.LOOP, product) if results else product

    return loop.rewritten({}, copied)
