"""Whether recording a step and launching a kernel takes less time than the plain loop.

The figures are microseconds, as in `estimates`. Those of work that is done once in a call are half
as much again as in a tight loop of calls, since the processor's caches are seldom warm for it.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.frontend.recording.trace import Operation
from torchnerv.compiler.frontend.split.arrange import Way
from torchnerv.loops.auto import estimates
from torchnerv.loops.auto.estimates import Time
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.record import Fusable
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.utils.recent import Recent

FEWEST_STEPS = 4
"""No shorter call is recorded by "auto"."""

SHORT = 16
"""Up to this length, "auto" never fuses a step that draws random numbers."""

_PLAIN, _WITH_GRADIENTS = 1.4, 6.0  # an operation of torch's on a small tensor
_WITH_A_LAUNCH = 3  # times that on a GPU, which is an estimate
_REPLAYED, _BATCHED = 3.0, 25.0  # more for an operation in a stepped part, or on a chunk of steps
_PREPARED, _TRACED = (55.0, 8.0), (200.0, 22.0)  # a record of either kind, and each operation
_LAUNCH, _LAUNCH_WITH_GRADIENTS = 40.0, 180.0
_MASKED_CALL, _MASKED_STEP = 50.0, 2.5  # what masks add to the plain loop, beside their operations
_PART = 60.0  # more for each launch or chunk of a split
_NO_TIME = Time(0.0, 0.0)
_FIRST_STRETCH, _ROUGH_ELEMENT = 450.0, 2e-4


class _Setting(NamedTuple):
    """What a step's times depend on, besides its plan.

    Attributes:
        records: How many steps run for real.
        is_prepared: Whether later calls need not trace their record.
        has_lengths, has_resets: Whether the call has those masks.
        overhead: The time of any other work that the kernels need.
    """

    records: int
    is_prepared: bool
    has_lengths: bool
    has_resets: bool
    learning: bool
    threads: int
    overhead: Time

    @property
    def has_masks(self) -> bool:
        return self.has_lengths or self.has_resets

    @property
    def passes(self) -> int:
        """The work of both passes, as a multiple of the forward pass's."""
        return 3 if self.learning else 1


_FEWEST = Recent[Hashable, tuple[Any, float]](256)
"""By the id of a plan and a setting: that plan, which keeps its id its own, and the answer."""


def _count(operations: Sequence[Operation]) -> int:
    """Count operations, but not those by which autograd saves a result."""
    return sum(operation[0].name != "detach" for operation in operations)


def _in_torch(
    operations: Sequence[Operation], values: Any, on_gpu: bool, setting: _Setting
) -> Time:
    each = _WITH_GRADIENTS if setting.learning else _PLAIN
    if on_gpu:
        return Time(0, _count(operations) * each * _WITH_A_LAUNCH)
    work, calls = estimates.in_torch(operations, values, setting.threads)
    return Time(work * setting.passes, calls * setting.passes + _count(operations) * each)


def _in_kernel(kernel: FusedStep, setting: _Setting) -> Time:
    work, packing = estimates.in_kernel(kernel, setting.threads)
    launch = _LAUNCH_WITH_GRADIENTS if setting.learning else _LAUNCH
    return Time(work * setting.passes, packing * setting.passes + launch)


def _in_parts(body: SplitStep, setting: _Setting) -> Time:
    step = chunk = 0.0
    for part, runner in zip(body.split.parts, body.runners, strict=True):
        if isinstance(runner, FusedStep):
            time = _in_kernel(runner, setting)
        else:
            on_gpu = body.backend.is_launch_bound
            work, calls = _in_torch(part.operations, body.split.examples, on_gpu, setting)
            time = Time(work, calls + len(part.items) * _BATCHED)
            if part.way is Way.STEPPED:
                time = Time(work + calls + (len(part.items) + len(part.inputs)) * _REPLAYED, 0)
        step, chunk = step + time.per_step, chunk + time.per_call + _PART
    return Time(step + chunk / body.chunk_steps, chunk)


def _plain_step(fusable: Fusable, setting: _Setting) -> float:
    """Return the time of one step of the plain loop, which also takes `x` apart and stacks `y`."""
    trace, on_gpu = fusable.trace, fusable.body.backend.is_launch_bound
    results = [trace.values[slot.number] for slot in fusable.results]
    handled = len(results) * (3 if setting.has_lengths else 0.5)
    around = handled * (_WITH_GRADIENTS if setting.learning else _PLAIN)
    if setting.has_masks:
        around += _MASKED_STEP
    if not on_gpu:
        around += estimates.copying(results, setting.threads) / 2 * setting.passes
    return around + sum(_in_torch(trace.operations, trace.values, on_gpu, setting))


def _break_even(fusable: Fusable, setting: _Setting) -> float:
    body, plain = fusable.body, _plain_step(fusable, setting)
    step, launch = (_in_kernel if isinstance(body, FusedStep) else _in_parts)(body, setting)  # type: ignore[arg-type]
    step, launch = step + setting.overhead.per_step, launch + setting.overhead.per_call
    if plain <= step:
        return math.inf
    launch += setting.records * plain / setting.passes  # the kernel may do those steps again
    if body.has_draws:  # which is recorded in any case
        return max(SHORT + 1, launch / (plain - step))
    record, operation = _PREPARED if setting.is_prepared else _TRACED
    recording = setting.records * (record + operation * _count(fusable.trace.operations))
    if setting.has_masks:
        recording -= _MASKED_CALL
    return max(FEWEST_STEPS, (recording + launch) / (plain - step))


def fewest_steps(
    fusable: Fusable,
    records: int,
    has_lengths: bool = False,
    has_resets: bool = False,
    overhead: Time = _NO_TIME,
) -> float:
    """Return the length from which kernels repay so many records of their step, if any does."""
    trace, body = fusable.trace, fusable.body
    plan = body.lowered if isinstance(body, FusedStep) else body.plan
    if body.has_draws:  # whose numbers must be the same in both passes of a reentrant checkpoint
        setting = _Setting(1, False, has_lengths, has_resets, False, 1, overhead)
    else:
        results = (trace.values[slot.number] for slot in fusable.results)
        learning = torch.is_grad_enabled() and any(x.requires_grad for x in results)
        is_prepared = records == 1 and fusable.can_be_prepared
        threads = torch.get_num_threads()
        setting = _Setting(
            records, is_prepared, has_lengths, has_resets, learning, threads, overhead
        )
    if (known := _FEWEST.get(key := (id(plan), setting))) is None:
        known = _FEWEST.put(key, (plan, _break_even(fusable, setting)))
    return known[1]


def _results(operation: Operation, values: Sequence[Any]) -> list[Tensor]:
    operator, *_, slots = operation
    return [values[slots[0].number]] if slots and not operator.is_view else []


def first_stretch(fusable: Fusable) -> int:
    """Return how many steps run before `until` is first checked: a few launches' worth."""
    trace, work = fusable.trace, 1.0
    for operation in trace.operations:
        for result in _results(operation, trace.values):
            operator, arguments, *_ = operation
            depth = (
                trace.values[arguments[-1].number].shape[-2] if operator.name.endswith("mm") else 0
            )
            work += result.numel() * (1 + depth / 16) * _ROUGH_ELEMENT
    return min(max(int(_FIRST_STRETCH / work), 8), 128)
