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

LONGEST_WAIT = 256
"""A loop that may end at any step runs at most so many plainly, before it is tried."""


class Balance:
    """What the trials and kernels of one run have gained, in the time of a plain step."""

    def __init__(self) -> None:
        self._gain, self._refusals, self._fewest = 0.0, 0, 0.0

    def add_refusal(self) -> None:
        self._refusals += 1

    def add_kernel(self, steps: int, fewest: float) -> None:
        """Count a kernel that has run so many steps, and that needed the `fewest` to pay."""
        self._gain, self._fewest = self._gain + steps - fewest, fewest

    @property
    def is_loss(self) -> bool:
        return self._gain < self._refusals * self._fewest / 2

    def wait_after(self, waited: float, may_end: bool) -> float:
        """Return the `Memory.fewest_steps` for the next run, given that of this one."""
        if not self.is_loss:
            return 0
        wait = 4 * max(waited, self._fewest / 2)
        return wait if may_end and wait <= LONGEST_WAIT else math.inf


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
