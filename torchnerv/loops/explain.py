"""`explain`, which says what `scan` would run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops import describe
from torchnerv.loops.auto import costs
from torchnerv.loops.call import Call, Step, Until, checked
from torchnerv.loops.first_steps import FirstSteps, others_in
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused import KernelStart
from torchnerv.loops.fusing.record import Fusable
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.loops.fusing.turns import take_turns
from torchnerv.loops.masks.batch_first import find_axes, possible_axes, with_batch_first
from torchnerv.loops.masks.row_state import dry_run_with_state
from torchnerv.loops.reference import PlainLoop
from torchnerv.loops.run import in_full
from torchnerv.loops.scan import check_backend
from torchnerv.utils.arguments import Lengths


class _TriedLoop(PlainLoop):
    """A loop whose steps are dry runs, and which counts those that kernels have run."""

    def __init__(self, call: Call, new_watch: Callable[[], Watch]) -> None:
        super().__init__(call)
        self._new_watch, self.fused = new_watch, 0

    def step(self, context: AbstractContextManager[Any] | None = None) -> None:
        with Recorder(dry_run=True).listening():
            super().step(self._new_watch())

    def run(self, steps: int) -> None:
        for _ in range(steps):
            if self.remaining:
                self.step()

    def extend(self, steps: int, ys: Sequence[Tensor], are_fresh: bool) -> None:
        super().extend(steps, ys, are_fresh)
        self.fused += steps


def _counted_steps(call: Call, roots: Sequence[Any], backend: str) -> tuple[int, int]:
    """Run a call whose way depends on values, and return its fused and its plain steps."""
    with dispatch.leaving_no_mark(roots) as new_watch:
        loop = _TriedLoop(call, new_watch)
        take_turns(loop, dispatch.record_steps(loop, new_watch), new_watch, backend)
        if call.until:
            loop.run(loop.remaining)
    return loop.fused, loop.done + loop.remaining - loop.fused


def _kernel(call: Call, init: Any, backend: str) -> tuple[Fusable, int, str]:
    """Return the kernels that a call would use, the records before them, and the steps in words."""
    roots, first_steps, steps, until = call.roots, 0, call.steps, call.until
    if call.rows and any(axes := find_axes(call, possible_axes(call), roots)):
        call = with_batch_first(call, axes)
    call = dispatch.long_enough(call)
    with dispatch.leaving_no_mark(roots) as new_watch:
        if others_in(init):
            with Recorder(dry_run=True).listening(), new_watch():
                first = FirstSteps(call, init)
            if first.refusal:
                raise first.refusal
            roots[:], first_steps, call = first.roots, call.steps - first.rest.steps, first.rest
        call = call._replace(backend=dispatch.check_mode([*call.init, *call.xs], backend))
        start = dry_run_with_state(call, roots) if call.rows else dispatch.dry_run(call, roots)
        dispatch.check_kernel(call, start.fusable, backend)
        done, may_vary = first_steps + start.done, until or start.fusable.trace.may_spot_first_step
        if may_vary and _can_be_tried(start) and steps == first_steps + call.steps:
            fused, plain = _counted_steps(start.loop.call, roots, backend)
            if fused + done < steps:
                plain_steps = describe.counted(first_steps + plain, "plain step")
                return start.fusable, done, f"{plain_steps}, and {describe.counted(fused, 'step')}"
            may_vary = False
    text = f"{describe.counted(done, 'plain step')}, then " if done else ""
    text += "up to " if may_vary else ""
    return start.fusable, done, text + describe.counted(steps - done, "step")


def _can_be_tried(start: KernelStart) -> bool:
    """Whether a whole call goes the same way each time, and changes no tensor."""
    return not (start.fusable.body.has_draws or start.captured.written)


def explain(
    step: Step,
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    dim: int = 0,
    reverse: bool = False,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    reset_to: Any = None,
    until: Until | None = None,
    backend: str = "auto",
) -> str:
    """Say what `scan` would run with the same arguments, and why.

    It tries a few steps, and leaves the step's state and the random generators as they were. Where
    the way depends on values, as with `until` or a test in Python, it runs the whole loop to count
    the steps. Otherwise it compiles only a GPU's kernels with products in the loop, to see which
    form fits the chip.

    Returns:
        Text that starts with `fused` or `stepped`. For one kernel, the step follows in the
        compiler's own form. For a step that is split, a line follows for each part.

    Raises:
        ValueError: As for `scan`.

    Example:
        >>> xs = torch.randn(100, 4)
        >>> print(explain(lambda total, x: (total + x.exp(), None), torch.zeros(4), xs))
        fused: 100 steps of 4 rows in one kernel, with 0 products in the loop
          carry0: float32[B]
          input0: float32[B]
          v0: float32[B] = exp(input0)
          v1: float32[B] = add(carry0, v0)
          next carry0 = v1
    """
    check_backend(backend)
    has_numbers = lengths is None and resets is None and bool(others_in(init))
    options = length, dim, reverse, lengths, resets, reset_to, until
    call = checked(step, None if has_numbers else init, xs, *options)
    if backend == "stepped":
        return "stepped: asked for by name"
    if call.steps == 0:
        return "stepped: there are no steps"
    try:
        fusable, done, steps = _kernel(call, init, backend)
    except Unsupported as refusal:
        return f"{'stepped' if backend == 'auto' else 'refused'}: {in_full(refusal, step)}"
    body = fusable.body
    cause = body.refusal and f"stepped: {in_full(body.refusal, step)}"
    masks = lengths is not None, resets is not None
    fewest = costs.fewest_steps(fusable, done + 1, *masks) if backend == "auto" else 0
    if call.steps < fewest:
        if cause:
            return cause
        if fewest == float("inf"):
            return "stepped: torch's own operations are likely to be faster than this step's kernel"
        return f"stepped: the step can be fused, but that pays only from about {fewest:.0f} steps"
    if backend == "auto" and any(map(describe.has_failed_check, body.kernels)):
        return "stepped: the step's kernel has failed its self-check"
    if not isinstance(body, SplitStep):
        return f"fused: {describe.whole(body, steps)}"
    title = f"{cause} Only that cycle is stepped:" if cause else "fused:"
    return f"{title} {describe.parts(body, steps)}"
