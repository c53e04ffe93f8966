"""Lets kernels and the plain loop take turns, in a step that tests values or a loop that may end.

A kernel assumes that each test keeps its answer, and `until` is such a test. The step at which an
answer changes runs plainly. If the loop goes on, the step is recorded again for another kernel.
"""

from collections.abc import Callable
from contextlib import suppress

from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.auto import costs
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused import KernelStart, run_fused
from torchnerv.loops.fusing.fused_step import NotTrusted
from torchnerv.loops.reference import PlainLoop

_GOOD_TURN = 8
"""After a kernel has done fewer steps, the plain loop does more and more before the next."""


def take_turns(
    loop: PlainLoop, start: KernelStart | None, new_watch: Callable[[], Watch], backend: str
) -> None:
    """Advance a loop for as long as kernels pay. The plain loop is to run any steps that remain.

    Args:
        start: The first kernel, or None if the tests of the first steps kept changing.
    """
    pause, stretch = 0, None
    with suppress(NotTrusted):
        while start or loop.remaining:  # a kernel may run the recorded steps again
            gained = 0
            if start:
                if loop.call.until:
                    stretch = stretch or costs.first_stretch(start.fusable)
                run_fused(start, backend == "auto", stretch)
                gained = loop.done - start.done
            if not loop.remaining:
                return
            pause = 0 if gained >= _GOOD_TURN else max(4, 8 * pause)
            stretch = max(4 * _GOOD_TURN, 2 * gained)
            if loop.remaining < pause + (2 * costs.SHORT if backend == "auto" else 2):
                return
            loop.run(pause)
            try:
                if start := dispatch.record_steps(loop, new_watch):
                    dispatch.check_kernel(loop.call, start.fusable, backend)
            except Unsupported:
                return
