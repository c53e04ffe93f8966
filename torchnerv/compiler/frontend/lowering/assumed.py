"""Turns a step's tests of values in Python into outputs, by which its kernel is checked."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from torchnerv.compiler.frontend.lowering.leaves import Leaves
from torchnerv.compiler.ir.values import Value, ancestors, dependents, rewrite


class Assumptions(NamedTuple):
    """What a kernel takes for granted. Its last outputs are those of `pools`, and then `broken`.

    Attributes:
        tests: Booleans that must be true at every step, in terms of `pools` and constants.
        pools: For each `pooled` leaf, the reduction over the batch that gives it, and of what.
        broken: Whether a frame breaks what each row must keep to by itself.
        are_errors: Whether the plain loop would raise an error wherever an assumption fails.
    """

    tests: tuple[Value, ...] = ()
    pools: dict[Value, tuple[str, Value]] = {}  # noqa: RUF012
    broken: Value | None = None
    are_errors: bool = True

    @property
    def outputs(self) -> list[Value]:
        return [*(value for _, value in self.pools.values()), *filter(None, [self.broken])]


def _core(test: Value, wanted: bool) -> tuple[Value, bool]:
    while test.op in ("reshape", "bit_not"):
        test, wanted = test.args[0], wanted != (test.op == "bit_not")
    return test, wanted


def assumptions(tests: Iterable[tuple[Value, bool]], leaves: Leaves) -> Assumptions:
    """Return the assumptions of a step whose tests have had these answers."""
    across = []
    for test, answer in (_core(*pair) for pair in tests):
        values = ancestors([test])
        pooled = dependents(values, leaves.pools)
        if test not in pooled:
            leaves.require(test if answer else ~test)
        elif test in leaves.pools and not answer:  # true for no row
            leaves.require(~leaves.pools[test][1])
        else:
            read = (arg for value in values if value in pooled for arg in value.args)
            shared = (arg for arg in read if arg not in pooled and arg.op != "constant")
            new = rewrite([test], {arg: leaves.pooled("max", arg) for arg in dict.fromkeys(shared)})
            across.append(new[test] if answer else ~new[test])
    used = set(ancestors(across))
    faults = [(~own).max(range(len(own.shape))).reshape(()) for own in leaves.required]
    pools = {leaf: pool for leaf, pool in leaves.pools.items() if leaf in used}
    broken = reduce(operator.or_, faults) if faults else None
    return Assumptions(tuple(across), pools, broken, not across and all(leaves.required.values()))
