"""What a module that makes its own steps may ask about them, beside calling `scan`.

Nothing here leaves a mark on the step or on a random generator. Such a step may have the attribute
`is_silent = True`, and then gets no `FusionWarning`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.frontend.recording.recorder import name_subject
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops import describe
from torchnerv.loops.auto import costs
from torchnerv.loops.call import Call, Step, checked
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.record import Fusable
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.loops.masks.row_state import MasksRefused, dry_run_with_state
from torchnerv.utils.operators import recording

__all__ = ["Kernels", "gets_kernel", "kernels_of", "name_subject", "treats_rows_alone"]

_RECORD_IN_STEPS = 6  # a record takes about as long as so many plain steps


def _tried(call: Call, backend: str) -> Fusable:
    """Return what a long call like this one would run, or raise `Unsupported`."""
    call = call._replace(backend=dispatch.check_mode([*call.init, *call.xs], backend))
    start = (dry_run_with_state if call.rows else dispatch.dry_run)(call, call.roots)
    dispatch.check_kernel(call, start.fusable, backend)
    return start.fusable


def gets_kernel(like: Tensor, steps: int, backend: str) -> bool:
    """Whether a step of fusable operations on such tensors gets a CPU kernel, in the present modes.

    Short calls count as getting none, since `"auto"` may pass them over.
    """
    if backend == "stepped" or torch.compiler.is_compiling() or recording():
        return False
    try:
        chosen = dispatch.check_mode([like.new_empty(1)], backend)
    except Unsupported:
        return False
    return like.is_cpu and not chosen.is_launch_bound and steps > costs.SHORT


class Kernels(NamedTuple):
    """How a step is run, none of whose cycles is stepped."""

    body: FusedStep | SplitStep

    def summary(self) -> str:
        """Return text such as "1 product in the loop, 1 before it", for each kernel."""
        parts = [describe.products_of(kernel) for kernel in self.body.kernels]
        if isinstance(self.body, SplitStep):
            parts.append("work on no cycle in torch")
        return "; ".join(parts)

    def sources(self) -> list[tuple[str, str]]:
        """Return the direction and the source of each kernel."""
        return [own for kernel in self.body.kernels for own in describe.sources_of(kernel).items()]


def kernels_of(step: Step, init: Any, xs: Any, backend: str) -> Kernels | str:
    """Return what `scan` makes of a step, given one step of `xs`, or why it steps a cycle."""
    try:
        body = _tried(checked(step, init, xs, 1), backend).body
    except Unsupported as refusal:
        return str(refusal)
    return str(body.refusal) if body.refusal else Kernels(body)


def treats_rows_alone(
    step: Step, init: Any, xs: Any, steps: int, lengths: Tensor, backend: str
) -> bool:
    """Whether a step gives the same for the real rows, whether or not it also sees the others.

    That is known if it is one kernel of rows, and its Python tests no values. If that reads a size,
    it must also be the same kernel at each number of rows. A short call is not worth the trial.

    Args:
        lengths: On the host, with one that is not 0.
    """
    if steps < costs.FEWEST_STEPS:
        return False
    call, longest = checked(step, init, xs, steps), int(lengths.argmax())
    tried = dispatch.MOST_RECORDS + 1

    def on_rows(rows: int) -> Call:
        """Return a call on copies of one real frame. The padding may hold anything."""
        init = [x[longest].expand(rows, *x.shape[1:]).contiguous() for x in call.init]
        xs = [x[0, longest].expand(tried, rows, *x.shape[2:]).contiguous() for x in call.xs]
        return call._replace(init=init, xs=xs, steps=tried, rows=rows)

    try:
        batch = len(lengths)
        fusable = _tried(on_rows(batch)._replace(lengths=torch.full_like(lengths, tried)), backend)
        has_rows = isinstance(fusable.body, FusedStep) and fusable.body.lowered.rows == batch
        if not has_rows or fusable.trace.may_spot_first_step:
            return False
        ends = lengths.tolist() if fusable.trace.reads_sizes else []
        counts = {sum(end > other for end in ends) for other in {*ends}} - {0}
        return len(counts) * _RECORD_IN_STEPS <= steps and all(
            _tried(on_rows(rows), backend).computes_as(fusable, gradients=True) for rows in counts
        )
    except (Unsupported, MasksRefused):
        return False
