"""Whether recording a step and launching a kernel takes less time than the plain loop.

The figures are microseconds on a desktop processor. Only their ratios matter.
"""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from torchnerv._compat import saving_with_hooks
from torchnerv.ops.scan.record import Fusable
from torchnerv.utils.recent import Recent

FEWEST_STEPS = 4
"""No shorter call is recorded by "auto"."""

_PLAIN, _WITH_GRADIENTS, _RECORDED, _LAUNCH = 1.5, 5.0, 14.0, 150.0  # the first three an operation
_PLAIN_ELEMENT, _KERNEL_ADDITION = 1.5e-4, 2e-4
_WITH_A_LAUNCH = 3  # times the time of an operation on the host, which is an estimate
_RETRY_EVERY = 256


class _Hint:
    def __init__(self, fewest: float) -> None:
        self.fewest, self.skipped = fewest, 0


_HINTS = Recent[Hashable, _Hint](1024)
"""For each step's code, the length from which recording it has last been worth the while."""


def is_worth_recording(identity: Hashable, steps: int) -> bool:
    """A step may change, so one that has been passed over is tried again now and then."""
    if steps < FEWEST_STEPS:
        return False
    # Checkpointing repeats a call, and must then find the same tensors saved.
    if (hint := _HINTS.get(identity)) is None or steps >= hint.fewest or saving_with_hooks():
        return True
    hint.skipped += 1
    return hint.skipped % _RETRY_EVERY == 0


def note_refusal(identity: Hashable, records: int) -> None:
    """Try that step again only in calls to which its records add under a tenth."""
    _HINTS.put(identity, _Hint(10 * records * (_RECORDED + _LAUNCH / 4) / _PLAIN))


def fewest_steps(fusable: Fusable, records: int) -> float:
    """Return the length from which a kernel repays so many records of its step, if any does."""
    trace = fusable.trace
    results = [
        trace.values[slots[0].number]
        for operator, *_, slots in trace.operations
        if slots and not operator.is_view
    ]
    learning = torch.is_grad_enabled() and any(x.requires_grad for x in results)
    each = _WITH_GRADIENTS if learning else _PLAIN
    if fusable.target.chip:  # where the plain loop is bound by its launches
        each, elements, kernel = each * _WITH_A_LAUNCH, 0.0, 0.0
    else:
        elements = sum(map(Tensor.numel, results)) * _PLAIN_ELEMENT
        kernel = fusable.lowered.rows * fusable.program.frame_cost * _KERNEL_ADDITION
    plain = (len(trace.operations) + 1) * each + elements * (1 + 2 * learning)
    kernel *= 1 + 2 * learning
    overhead = records * (len(trace.operations) * _RECORDED + elements + _LAUNCH / 2) + _LAUNCH * (
        0.5 + learning
    )
    return max(FEWEST_STEPS, overhead / (plain - kernel)) if plain > kernel else math.inf


def is_worth_fusing(identity: Hashable, fusable: Fusable, records: int, steps: int) -> bool:
    """Whether a call that has been recorded should go on with the kernel."""
    if (fewest := fewest_steps(fusable, records)) == math.inf:
        note_refusal(identity, records)
    elif (hint := _HINTS.get(identity)) is None or hint.fewest != fewest:
        _HINTS.put(identity, _Hint(fewest))
    return steps >= fewest
