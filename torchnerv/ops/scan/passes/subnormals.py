"""Finds the loops in which subnormal numbers may count as zero.

A state or a gradient that decays ends up among them, below 1.2e-38 in float32. Many processors
then take many times as long for each operation.
"""

import torch

from torchnerv.ops.scan.ir import Loop

_MAGNIFYING = {"log", "fmod", "sqrt", "power"}


def may_flush(forward: Loop) -> bool:
    """Whether a loop is in float32, and cannot make a large number of a tiny one.

    `log(mask + 1e-45)` is common, and must not become infinite.
    """
    return not any(
        value.dtype == torch.float64
        or value.op in _MAGNIFYING
        or (value.op == "div" and value.args[1].op not in ("constant", "number"))
        for value in forward.values()
    )
