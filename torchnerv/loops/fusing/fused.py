"""Runs the steps that kernels take over from the plain loop, in stretches of time."""

from typing import NamedTuple

from torch import Tensor

from torchnerv.compiler.frontend.effects.captured_state import CapturedState
from torchnerv.compiler.runtime.assumptions import BrokenAssumption, SameDraws, Script
from torchnerv.compiler.runtime.torch_parts import Draws
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.fused_step import FusedStep, NotTrusted, Outcome
from torchnerv.loops.fusing.record import Fusable, check_before_backward
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.loops.reference import PlainLoop


class KernelStart(NamedTuple):
    """A kernel that takes over from a plain `loop` after `done` steps.

    Attributes:
        state: The carry that the loop had then, and after it the tensors of the `captured` state.
    """

    fusable: Fusable
    done: int
    state: list[Tensor]
    loop: PlainLoop
    captured: CapturedState


class _Stretch(NamedTuple):
    """The first `steps` of a call, which are all of them unless an assumption has failed.

    Attributes:
        script: If the next step has broken one, what it has drawn.
    """

    steps: int
    outcome: Outcome
    script: Script | None = None


def _run_stretch(
    body: FusedStep | SplitStep, call: Call, state: list[Tensor], checks: bool
) -> _Stretch:
    steps, draws, is_broken = call.steps, Draws(), False
    outcome: Outcome = state, []
    while steps:
        try:
            outcome = body.run(call.part(0, steps), state, draws, checks)
            break
        except BrokenAssumption as broken:
            # What came after may hold anything, which a backward pass would meet.
            steps, is_broken = broken.step, broken.is_exact
    if not is_broken:
        return _Stretch(steps, outcome)
    draws.first = steps
    failed = call.part(steps, steps + 1)
    return _Stretch(steps, outcome, body.script(failed, outcome[0], draws) if draws.known else [])


def _hand_back(start: KernelStart, state: list[Tensor]) -> None:
    """Leave a kernel's last state where the plain loop would have written it."""
    count = len(start.loop.carry)
    start.captured.put(state[count:])
    start.loop.carry = start.fusable.written_carry.handed_back(state[:count])


def run_fused(start: KernelStart, checks: bool, first_stretch: int | None = None) -> None:
    """Advance the loop to its end, or through the first step that breaks an assumption.

    Args:
        checks: Whether a kernel must have passed any self-check that its backend needs.
        first_stretch: The steps to run before the first look at the assumptions, if not all. Each
            later stretch is half of those before it, which bounds the work that is in vain.

    Raises:
        NotTrusted: A kernel has failed that check. The loop may go on plainly.
    """
    fusable, done, state, loop, _ = start
    body, call, script = fusable.body, loop.call, None
    is_split = isinstance(body, SplitStep)
    most = body.chunk_steps if isinstance(body, SplitStep) else call.steps
    if is_split and not first_stretch:
        most = loop.cut_evenly(done, most)
    if not (checks and call.backend.needs_self_check):  # after which the record may be needed
        fusable.trace.drop_results()
        loop.rewind(done, state[: len(call.init)])
    try:
        while script is None and done < call.steps:
            steps = max(first_stretch, (done - start.done) // 2) if first_stretch else most
            own = loop.part(done, done + min(steps, most, call.steps - done), masked=is_split)
            steps, (state, ys), script = _run_stretch(body, own, state, checks)
            loop.rewind(done, state[: len(call.init)])
            if steps:
                check_before_backward(fusable.backward_reads, [*state, *ys])
                loop.extend(steps, ys, are_fresh=not is_split)
            done += steps
    except NotTrusted:
        if done > start.done:
            _hand_back(start, state)
        raise
    _hand_back(start, state)
    if script is not None:
        loop.step(SameDraws(script).replaying() if script else None)
