"""Whether to try a loop's step, and whether its kernel pays."""

import math
from typing import NamedTuple

from torchnerv.autofuse.records import Memory
from torchnerv.autofuse.trial.proof import Proof
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.auto import costs
from torchnerv.loops.auto.estimates import Time

FEWEST_STEPS = 8
"""No shorter loop is tried."""

LONG_INNER_LOOP = 32
"""A loop is left plain if kernels have run so many steps of other loops within its first step."""

_RETRY_STEPS, _LEAST_COUNTED, _MOST_DOUBLINGS = 16_384, 32, 4
"""A step may change, so it is tried again once runs of so many steps in all have been passed over.
A shorter run counts as one of `_LEAST_COUNTED` steps. Each try in vain doubles the wait."""

FEWEST_GROUPS, _LARGEST_GROUP = 4, 640
"""Steps with a period run in groups, if there are so many groups of up to so many operations."""

_FIRST_HORIZON, _HORIZON_GROWTH = 1024, 8

_REUSED, _TRIED = (350.0, 2.0), (1300.0, 55.0)
"""The microseconds that it takes to find a job in either way, and those for each operation."""

_TESTED = 300.0  # more for a step that tests tensors, whose kernel also tries the tail
_ENTRY = 2.0  # to make one for a list, or to take it from there
_READING = 5  # the operations that stand for a tensor's `item()`, beside which that is quick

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


def fewest_steps(proof: Proof, is_reused: bool) -> float:
    """Return from how many steps a kernel repays its launch, and its trial or its guards."""
    fusable = proof.fusable
    # Whether a step that draws is fused must not depend on earlier runs.
    fixed, each = _REUSED if is_reused or fusable.body.has_draws else _TRIED
    overhead = fixed + each * len(fusable.trace.operations) + _TESTED * fusable.trace.has_tests
    return costs.fewest_steps(fusable, 0, overhead=Time(_ENTRY * proof.entries, overhead))


class Estimate(NamedTuple):
    """What is expected of a proof's kernels.

    Attributes:
        fewest_steps: The steps from which they pay, without the tail.
        first_stretch: Those to run before the first look at whether the loop has ended.
        refusal: Why one of their cycles is stepped, if one is.
    """

    fewest_steps: float
    first_stretch: int
    refusal: Unsupported | None


def estimate(proof: Proof, must_pay: bool, is_reused: bool) -> Estimate:
    fusable = proof.fusable
    first = costs.first_stretch(fusable) if fusable.trace.has_tests else 0
    added = _READING * proof.job.blueprint.unseen_tests / len(fusable.trace.operations)
    fewest = fewest_steps(proof, is_reused) / max(1 - added, 0.25) if must_pay else 2
    return Estimate(fewest, first, fusable.body.refusal)


def is_passed_over(memory: Memory, steps: float) -> bool:
    """Whether earlier runs suggest that a loop of so many steps is not tried."""
    if steps >= memory.fewest_steps and memory.fewest_steps != math.inf:
        return False
    memory.passed += max(min(int(steps), _RETRY_STEPS // 8), _LEAST_COUNTED)
    return memory.passed < _RETRY_STEPS << min(memory.retries, _MOST_DOUBLINGS)


def may_group(period: int, operations: int, steps: int) -> bool:
    """Whether to take so many of a loop's steps as one, which makes a kernel as much larger."""
    return 1 < period <= steps // FEWEST_GROUPS and period * max(operations, 16) <= _LARGEST_GROUP


def likely_steps(memory: Memory) -> int:
    """Return how many steps the first kernel of a loop that may end is likely to get through."""
    return min(memory.reached, default=0) * 7 // 8


def horizon(turn: int) -> int:
    """Return how many steps ahead a loop is prepared for that may end at any of them."""
    return _FIRST_HORIZON * _HORIZON_GROWTH ** min(turn, 3)
