"""Whether to try a loop's step, and whether its kernel pays."""

import math

from torchnerv.autofuse.records import Memory
from torchnerv.loops.auto import costs
from torchnerv.loops.fusing.recorded_step import Fusable

FEWEST_STEPS = 8
"""No shorter loop is tried."""

LONG_INNER_LOOP = 32
"""A loop is left plain if kernels have run so many steps of other loops within its first step."""

_RETRY_STEPS, _LEAST_COUNTED = 8192, 32
"""A step may change, so it is tried again once runs of so many steps in all have been passed over.
A shorter run counts as one of `_LEAST_COUNTED` steps."""

_FIRST_HORIZON, _HORIZON_GROWTH = 1024, 8


def fewest_steps(fusable: Fusable) -> float:
    """Return from how many steps a kernel repays its trial and its launch."""
    return costs.fewest_steps(fusable, records=2)


def is_passed_over(memory: Memory, steps: float) -> bool:
    """Whether earlier runs suggest that a loop of so many steps is not tried."""
    if steps >= memory.fewest_steps and memory.fewest_steps != math.inf:
        return False
    memory.passed += max(min(int(steps), _RETRY_STEPS // 8), _LEAST_COUNTED)
    return memory.passed < _RETRY_STEPS


def horizon(turn: int) -> int:
    """Return how many steps ahead a loop is prepared for that may end at any of them."""
    return _FIRST_HORIZON * _HORIZON_GROWTH ** min(turn, 3)
