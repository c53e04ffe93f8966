"""Runs a call by the backend that was asked for, and says so if a step has no kernel."""

import inspect
import math
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchnerv.compiler.backends.registry import device_of, has_kernels
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.recording.signature import Signature
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError, FusionWarning
from torchnerv.loops import costs, dispatch, history, prepared
from torchnerv.loops.call import Call, Step
from torchnerv.loops.fused import KernelStart
from torchnerv.loops.recorded_step import RecordedStep
from torchnerv.loops.reference import PlainLoop, Result
from torchnerv.loops.row_state import Guard, with_row_state
from torchnerv.loops.turns import take_turns
from torchnerv.utils.operators import recording
from torchnerv.utils.recent import Recent

_WARNED = Recent[Hashable, bool](1024)


def _identity(step: Any) -> Hashable:
    """Return what stays the same from call to call, even if the step is a new lambda each time."""
    while isinstance(step, partial):
        step = step.func
    if code := getattr(step, "__code__", None):
        return code, code.co_filename
    return id(step if isinstance(step, nn.Module) else type(step))


def _is_ours(file: str) -> bool:
    """Whether a file is a part of `scan` or of its compiler, at which no message should point."""
    package = Path(__file__).parents[1]
    return any(Path(file).is_relative_to(package / folder) for folder in ("loops", "compiler"))


def in_full(refusal: Unsupported, step: Step) -> str:
    """Return a refusal as sentences, with the user's line and the cure."""
    code = getattr(getattr(step, "forward", step), "__code__", None)
    _, file, line = refusal.place or (None, code and code.co_filename, code and code.co_firstlineno)
    text = f"{refusal}, at {file}:{line}." if file and not _is_ours(file) else f"{refusal}."
    return f"{text} {refusal.cure}." if refusal.cure else text


def decline(
    refusal: Unsupported,
    step: Step,
    backend: str,
    warn: bool = True,
    identity: Hashable = None,
    is_cycle: bool = False,
) -> None:
    """Say that a step has no kernel: by an error if one was asked for, or else by one warning.

    Args:
        is_cycle: Whether only one of its cycles is stepped.
    """
    if backend != "auto":
        raise BackendError(
            f'backend="{backend}" cannot run this scan: {in_full(refusal, step)} '
            'With backend="auto", such a step runs in the plain loop.'
        ) from None
    key = identity or _identity(step), refusal.reason
    if warn and not dispatch.is_traced() and not _WARNED.get(key):
        way = "steps a cycle by itself" if is_cycle else "runs the plain loop"
        message = f"scan {way}, since {in_full(refusal, step)}"
        message += ' With backend="stepped" it runs the plain loop silently.'
        warnings.warn(message, FusionWarning, _depth_of_caller())
        _WARNED.put(key, True)


def _depth_of_caller() -> int:
    """Return the `stacklevel` of the first frame outside this package."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return sum(1 for _ in takewhile(lambda own: _is_ours(own.f_code.co_filename), frames))


def may_fuse(call: Call, backend: str) -> bool:
    """Whether a call is to look for kernels at all, under that `backend`."""
    if backend == "stepped" or recording():
        return False
    if backend != "auto":
        return True
    tensors = [*call.init, *call.xs]
    is_long = call.steps >= costs.FEWEST_STEPS
    return is_long and has_kernels(device_of(tensors)) and all(map(Tensor.numel, tensors))


class _Way(NamedTuple):
    """How a call is to be run. What is remembered of its step is kept under the `identity`."""

    backend: str
    warn: bool
    identity: Hashable

    def _run_kernels(self, loop: PlainLoop, new_watch: Callable[[], Watch]) -> None:
        """Record the first steps, and run as many as should be in kernels."""
        call, kind, record = loop.call, None, None
        try:
            backend = dispatch.check_mode([*call.init, *call.xs], self.backend)
            if backend is not call.backend:
                call = loop.call = call._replace(backend=backend)
            if self.backend == "auto":
                kind = history.kind_of(call, self.identity)
                record = history.first_record(loop, new_watch, kind)
            else:
                record = dispatch.record_step(loop, new_watch())
            if record is None:
                return
            first, signature = loop.done, record.signature(loop.outputs_of(record.y))
            if signature and self._ran_prepared(loop, record, signature, kind):
                return
            if start := dispatch.record_steps(loop, new_watch, record):
                dispatch.check_kernel(call, start.fusable, self.backend)
        except Unsupported as refusal:
            decline(refusal, call.step, self.backend, self.warn, self.identity)
            if record:
                history.note(kind, math.inf, record.has_drawn)
            return
        fewest = self._fewest_steps(start, loop.done - first) if start and kind else 0
        if kind:
            history.note(kind, fewest, record.has_drawn)
        if start and signature:
            prepared.keep(start, first, signature, self.backend, fewest)
        if call.steps >= fewest:
            take_turns(loop, start, new_watch, self.backend)

    def _ran_prepared(
        self, loop: PlainLoop, record: RecordedStep, signature: Signature, kind: Hashable
    ) -> bool:
        """Go on as an earlier call with such a record has, and return whether that has worked."""
        if (known := prepared.find(loop.call, record, signature, self.backend)) is None:
            return False
        if kind:
            history.note(kind, known.fewest_steps, bool(known.plan.lowered.draws))
        if loop.call.steps >= known.fewest_steps:
            return known.run(loop, signature)
        loop.advance(record.carry, record.y)
        return True

    def _fewest_steps(self, start: KernelStart, records: int) -> float:
        """Return the length from which "auto" takes these kernels, and warn of a stepped cycle."""
        call = start.loop.call
        fewest = costs.fewest_steps(start.fusable, records, call.lengths is not None)
        if stepped := start.fusable.body.refusal:
            decline(stepped, call.step, "auto", self.warn, self.identity, call.steps >= fewest)
        return fewest

    def run(self, call: Call, new_watch: Callable[[], Watch], guard: Guard | None = None) -> Result:
        loop = PlainLoop(call)
        if may_fuse(call, self.backend):
            self._run_kernels(loop, new_watch)
        if guard:
            guard.watch_plain_steps(loop)
        return loop.finish()


def run(call: Call, backend: str, roots: Sequence[Any], warn: bool = True) -> Result:
    """Run a call that has at least one step.

    Args:
        roots: All that the step's Python code starts from.
    """
    way = _Way(backend, warn, _identity(call.step))
    if call.rows is None:
        return way.run(call, partial(Watch, roots))
    (carry, tree, ys), put = with_row_state(
        call, roots, lambda call, guard: way.run(call, guard.new_watch, guard)
    )
    put(carry[len(call.init) :])
    return carry[: len(call.init)], tree, ys
