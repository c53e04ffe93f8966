"""`explain`, which says what `scan` would run."""

import textwrap
from typing import Any

from torch import Tensor

from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops import costs, describe, dispatch
from torchnerv.loops.call import Call, Step, checked
from torchnerv.loops.first_steps import FirstSteps, others_in
from torchnerv.loops.recorded_step import Fusable
from torchnerv.loops.row_state import dry_run_with_state
from torchnerv.loops.run import in_full
from torchnerv.loops.scan import check_backend
from torchnerv.utils.arguments import Lengths


def _kernel(call: Call, init: Any, backend: str) -> tuple[Fusable, int]:
    """Return the kernel that a call would use and the steps before it, and leave no mark."""
    roots, done, call = [call.step], 0, dispatch.long_enough(call)
    with dispatch.leaving_no_mark(roots) as new_watch:
        if others_in(init):
            with Recorder(dry_run=True).listening(), new_watch():
                first = FirstSteps(call, init)
            if first.refusal:
                raise first.refusal
            roots[:], done, call = first.roots, call.steps - first.rest.steps, first.rest
        call = call._replace(backend=dispatch.check_mode([*call.init, *call.xs], backend))
        start = dry_run_with_state(call, roots) if call.rows else dispatch.dry_run(call, roots)
        dispatch.check_kernel(call, start)
    return start.fusable, done + start.done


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
    backend: str = "auto",
) -> str:
    """Say what `scan` would run with the same arguments, and why.

    It tries a few steps, and leaves the step's state and the random generators as they were. It
    compiles only a GPU's kernels with products in the loop, to see which form fits the chip.

    Returns:
        Text that starts with `fused` or `stepped`. For a fused loop, the step follows in the
        compiler's own form.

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
    options = length, dim, reverse, lengths, resets, reset_to
    call = checked(step, None if has_numbers else init, xs, *options)
    if backend == "stepped":
        return "stepped: asked for by name"
    if call.steps == 0:
        return "stepped: there are no steps"
    try:
        fusable, done = _kernel(call, init, backend)
    except Unsupported as refusal:
        return f"{'stepped' if backend == 'auto' else 'refused'}: {in_full(refusal, step)}"
    if backend == "auto" and call.steps < (fewest := costs.fewest_steps(fusable, done + 1)):
        if fewest == float("inf"):
            return "stepped: torch's own operations are likely to be faster than this step's kernel"
        return f"stepped: the step can be fused, but that pays only from about {fewest:.0f} steps"
    if backend == "auto" and describe.has_failed_check(fusable):
        return "stepped: the step's kernel has failed its self-check"
    steps, rows = call.steps - done, fusable.lowered.rows
    frames = f"{describe.counted(steps, 'step')} of {describe.counted(rows, 'row')}"
    start = f"{describe.counted(done, 'plain step')}, then " if done else ""
    title = (
        f"fused: {start}{frames} {describe.way_of(fusable)}, with {describe.products_of(fusable)}"
    )
    return f"{title}\n{textwrap.indent(fusable.program.text, '  ')}"
