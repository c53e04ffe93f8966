"""Whether recording a step and launching a kernel takes less time than the plain loop.

The figures are microseconds on a desktop processor. Only their ratios matter.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count, repeat
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import saving_with_hooks
from torchnerv.compiler.frontend.recording.trace import Operation
from torchnerv.compiler.frontend.split.arrange import Way
from torchnerv.compiler.frontend.split.parts import is_faster_in_torch
from torchnerv.loops.fused_step import FusedStep
from torchnerv.loops.recorded_step import Fusable
from torchnerv.loops.split_step import SplitStep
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
_REPLAYED, _BATCHED = 3.0, 25.0  # more for an operation in a stepped part, or on a chunk of steps
_HEAVY = 8  # times the time of an operation, for the fixed cost of one such as a convolution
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


def _results(operations: Iterable[Operation], values: Sequence[Any]) -> list[Tensor]:
    made = (slots for operator, *_, slots in operations if slots and not operator.is_view)
    return [values[slots[0].number] for slots in made]


def _kernel_time(kernel: FusedStep) -> float:
    """Return that of one step, besides its products, without gradients."""
    if kernel.backend.is_launch_bound:
        return 0.0
    return kernel.lowered.rows * kernel.program.frame_cost * _KERNEL_ADDITION


def _parts_time(body: SplitStep, each: float, passes: int) -> tuple[float, float]:
    """Return the time of a split for each step, and for each chunk.

    Args:
        each, passes: The time of a plain operation, and its passes over the elements.
    """
    examples, step, chunk = body.split.examples, 0.0, 0.0
    element = 0.0 if body.backend.is_launch_bound else _PLAIN_ELEMENT * passes
    for part, runner in zip(body.split.parts, body.runners, strict=True):
        if isinstance(runner, FusedStep):
            step += _kernel_time(runner) * passes
            chunk += _LAUNCH * passes / 2
            continue
        step += sum(map(Tensor.numel, _results(part.operations, examples))) * element
        if part.way is Way.STEPPED:
            step += (len(part.items) + len(part.inputs)) * (each + _REPLAYED)
            step += sum(is_faster_in_torch(x, examples) for x in part.operations) * each * _HEAVY  # type: ignore[arg-type]
        else:
            chunk += len(part.items) * (each + _BATCHED)
            chunk += sum(is_faster_in_torch(x, examples) for x in part.operations) * each * _HEAVY  # type: ignore[arg-type]
    return step, chunk


def fewest_steps(fusable: Fusable, records: int) -> float:
    """Return the length from which kernels repay so many records of their step, if any does."""
    trace, body = fusable.trace, fusable.body
    results = _results(trace.operations, trace.values)
    learning = torch.is_grad_enabled() and any(x.requires_grad for x in results)
    each, passes = (_WITH_GRADIENTS, 3) if learning else (_PLAIN, 1)
    if body.backend.is_launch_bound:
        each, elements = each * _WITH_A_LAUNCH, 0.0
    else:
        elements = sum(map(Tensor.numel, results)) * _PLAIN_ELEMENT
    plain = (len(trace.operations) + 1) * each + elements * passes
    if isinstance(body, SplitStep):
        plain += sum(is_faster_in_torch(x, trace.values) for x in trace.operations) * each * _HEAVY
        kernel, launch = _parts_time(body, each, passes)
        kernel += launch / body.chunk_steps
    else:
        kernel, launch = _kernel_time(body) * passes, _LAUNCH * passes / 2
    if plain <= kernel:
        return math.inf
    recording = records * (len(trace.operations) * _RECORDED + elements + _LAUNCH / 2)
    fewest = max(FEWEST_STEPS, (recording + launch) / (plain - kernel))
    if fewest <= SHORT and not body.has_draws:
        return fewest
    return max(SHORT + 1, records + launch / (plain - kernel))  # it is recorded in any case


def first_stretch(fusable: Fusable) -> int:
    """Return how many steps run before `until` is first checked: a few launches' worth."""
    trace, work = fusable.trace, 1.0
    for operation in trace.operations:
        for result in _results([operation], trace.values):
            operator, arguments, *_ = operation
            depth = (
                trace.values[arguments[-1].number].shape[-2] if operator.name.endswith("mm") else 0
            )
            work += result.numel() * (1 + depth / 16) * _KERNEL_ADDITION
    return min(max(int(3 * _LAUNCH / work), 8), 128)
