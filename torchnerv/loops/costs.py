"""Whether recording a step and launching a kernel takes less time than the plain loop.

The figures are microseconds on a desktop processor. Only their ratios matter.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import count, repeat

import torch
from torch import Tensor

from torchnerv._compat.modes import saving_with_hooks
from torchnerv.loops.recorded_step import Fusable
from torchnerv.utils.recent import Recent

FEWEST_STEPS = 4
"""No shorter call is recorded by "auto"."""

SHORT = 16
"""Up to this length a record costs much beside the plain loop, so a call that has ended there is
not recorded again each time. A longer call is always recorded. A short one that draws random
numbers is never fused. So the numbers that a seed gives do not depend on earlier calls."""

_PLAIN, _WITH_GRADIENTS, _RECORDED, _LAUNCH = 1.5, 5.0, 14.0, 150.0  # the first three an operation
_PLAIN_ELEMENT, _KERNEL_ADDITION = 1.5e-4, 2e-4
_WITH_A_LAUNCH = 3  # times the time of an operation on the host, which is an estimate
_RETRY_EVERY = 64

_STEPPED = Recent[Hashable, Iterator[int]](1024)
"""For each kind of short call that has ended in the plain loop, a count of those since."""


def kind_of_call(identity: Hashable, steps: int, tensors: Sequence[Tensor]) -> Hashable:
    """Return what a short call shares with those that would take the same way, or else None."""
    if steps > SHORT:
        return None
    types = ((x.shape, x.dtype, x.device, x.requires_grad) for x in tensors)
    return identity, steps, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), *types


def is_worth_recording(kind: Hashable) -> bool:
    """A step may change, so one that has been passed over is tried again now and then."""
    # Checkpointing repeats a call, and must then find the same tensors saved.
    if kind is None or (calls := _STEPPED.get(kind)) is None or saving_with_hooks():
        return True
    return next(calls) % _RETRY_EVERY == 0


def note_way(kind: Hashable, is_fused: bool) -> None:
    """Remember whether a call that was recorded has gone on with a kernel."""
    if kind is not None:
        _STEPPED.put(kind, repeat(0) if is_fused else count(1))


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
    if fusable.backend.is_launch_bound:
        each, elements, kernel = each * _WITH_A_LAUNCH, 0.0, 0.0
    else:
        elements = sum(map(Tensor.numel, results)) * _PLAIN_ELEMENT
        kernel = fusable.lowered.rows * fusable.program.frame_cost * _KERNEL_ADDITION
    plain = (len(trace.operations) + 1) * each + elements * (1 + 2 * learning)
    kernel *= 1 + 2 * learning
    if plain <= kernel:
        return math.inf
    launch = _LAUNCH * (0.5 + learning)
    recording = records * (len(trace.operations) * _RECORDED + elements + _LAUNCH / 2)
    fewest = max(FEWEST_STEPS, (recording + launch) / (plain - kernel))
    if fewest <= SHORT and not fusable.lowered.draws:
        return fewest
    return max(SHORT + 1, records + launch / (plain - kernel))  # it is recorded in any case
