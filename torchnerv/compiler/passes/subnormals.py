"""Finds the loops in which subnormal numbers may count as zero.

A state or a gradient that decays ends up among them, below 1.2e-38 in float32. Many processors
then take many times as long for each operation.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import COMPARISONS, Value

_MAGNIFYING = {"log", "fmod", "sqrt", "power", "floor", "ceil", "argsort"}
_LEAST_MODEST, _MOST_MODEST = 1e-25, 1e25


def _magnifies(value: Value) -> bool:
    return (
        value.dtype == torch.float64
        or value.op in _MAGNIFYING
        or (value.op == "div" and value.args[1].op not in ("constant", "number"))
        or (
            (value.op, value.dtype) == ("cast", torch.bool)
            and value.args[0].dtype.is_floating_point
        )
    )


def thresholds(forward: Loop) -> list[list[int]]:
    """Return the `number` leaves of each comparison that could tell a tiny float from zero.

    It does so if all of them are 0: `h > 0` does, but neither `h > 1` nor `h - 1 > 0`. The bend of
    a ReLU does not count, since its result is tiny either way.
    """
    values, users, found = forward.values(), defaultdict[Value, list[Value]](list), []
    for value in values:
        for arg in value.args:
            users[arg].append(value)
    for test in values:
        if test.op not in COMPARISONS or not test.args[0].dtype.is_floating_point:
            continue
        sides = {*test.args}
        terms = sides.union(*(side.args for side in sides if side.op in ("add", "sub")))
        constants = [term.attr for term in terms if term.op == "constant"]
        varying = {side for side in sides if side.op != "constant"}
        chooses = (user.op == "where" and varying & {*user.args} for user in users[test])
        is_bend = len(varying) == 1 and test not in forward.roots and all(chooses)
        if len(sides) > 1 and not any(constants) and not is_bend:
            found.append([term.attr for term in terms if term.op == "number"])
    return found


def may_flush(forward: Loop) -> bool:
    """Whether a loop is in float32, and cannot make a large number or a choice of a tiny one.

    `log(mask + 1e-45)` is common, and must not become infinite. A call's numbers must allow it too.
    """
    return not any(map(_magnifies, forward.values())) and all(thresholds(forward))


def numbers_allow_flushing(compared: Iterable[list[int]], numbers: Mapping[int, float]) -> bool:
    """Whether none is extreme, and none of a loop's `thresholds` lies at zero."""
    return all(any(numbers[k] for k in own) for own in compared) and not any(
        0 < size < _LEAST_MODEST or _MOST_MODEST < size < math.inf
        for size in map(abs, numbers.values())
    )
