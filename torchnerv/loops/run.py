"""Runs a call by the backend that was asked for, and says so if a step has no kernel."""

import inspect
import math
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.compiler.backends.registry import device_of, has_kernels
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError, FusionWarning
from torchnerv.loops.auto import costs, history
from torchnerv.loops.call import Call, Step
from torchnerv.loops.fusing import dispatch, prepared, repeated
from torchnerv.loops.fusing.fused import KernelStart
from torchnerv.loops.fusing.recorded_step import RecordedStep
from torchnerv.loops.fusing.turns import take_turns
from torchnerv.loops.masks.row_state import Guard, with_row_state
from torchnerv.loops.reference import PlainLoop, Result
from torchnerv.utils.operators import recording, wants_plain_operations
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
    if backend == "stepped" or recording() or wants_plain_operations():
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

    def _first_record(
        self, loop: PlainLoop, new_watch: Callable[[], Watch], kind: Hashable
    ) -> RecordedStep | None:
        if self.backend == "auto":
            return history.first_record(loop, new_watch, kind)
        return dispatch.record_step(loop, new_watch())

    def run_kernels(self, loop: PlainLoop, new_watch: Callable[[], Watch], kind: Hashable) -> None:
        """Record the next steps, and run as many as should be in kernels."""
        call, record = loop.call, None
        try:
            backend = dispatch.check_mode([*call.init, *call.xs], self.backend)
            if backend is not call.backend:
                call = loop.call = call._replace(backend=backend)
            outline = repeated.outline_to_take(kind) if backend is CPU else None
            with outline or nullcontext():
                record = self._first_record(loop, new_watch, kind)
            if record is None:
                return
            first, signature = loop.done, record.signature(loop.outputs_of(record.y))
            if signature and (known := prepared.find(call, record, signature, self.backend)):
                if outline and not first:
                    repeated.keep(kind, outline, record, signature, known)
                history.note(kind, known.fewest_steps, record)
                if call.steps < known.fewest_steps:
                    loop.advance(record.carry, record.y)
                    return
                if known.run(loop, known.values(signature)):
                    return
            if start := dispatch.record_steps(loop, new_watch, record):
                dispatch.check_kernel(call, start.fusable, self.backend)
        except Unsupported as refusal:
            decline(refusal, call.step, self.backend, self.warn, self.identity)
            if record:
                history.note(kind, math.inf, record)
            return
        is_auto = self.backend == "auto"
        fewest = self._fewest_steps(start, loop.done - first) if start and is_auto else 0
        history.note(kind, fewest, record)
        if start and signature:
            known = prepared.keep(start, first, signature, self.backend, fewest)
            if known and outline and not first:
                repeated.keep(kind, outline, record, signature, known)
        del record, signature, outline  # which hold all that the step has made
        if call.steps >= fewest:
            take_turns(loop, start, new_watch, self.backend)

    def _fewest_steps(self, start: KernelStart, records: int) -> float:
        """Return the length from which "auto" takes these kernels, and warn of a stepped cycle."""
        call = start.loop.call
        masks = call.lengths is not None, call.reset_to is not None
        fewest = costs.fewest_steps(start.fusable, records, *masks)
        if stepped := start.fusable.body.refusal:
            decline(stepped, call.step, "auto", self.warn, self.identity, call.steps >= fewest)
        return fewest


def run(call: Call, backend: str, roots: Sequence[Any], warn: bool = True) -> Result:
    """Run a call that has at least one step.

    Args:
        roots: All that the step's Python code starts from.
    """
    if torch.compiler.is_dynamo_compiling():  # it has given up the callers, and tries each callee
        return torch.compiler.disable(run)(call, backend, roots, warn)
    way, loop, kind = _Way(backend, warn, _identity(call.step)), PlainLoop(call), None
    if may_fuse(call, backend):
        kind = history.kind_of(call, (way.identity, backend), roots)
        if repeated.has_run(loop, roots, kind):
            return loop.finish()
    if call.rows is None:
        if kind and loop.remaining:
            way.run_kernels(loop, partial(Watch, roots), kind)
        return loop.finish()

    def run_guarded(own: Call, guard: Guard) -> Result:
        guarded = loop if own is call else PlainLoop(own)
        if kind:
            way.run_kernels(guarded, guard.new_watch, kind if own is call else (kind, "with state"))
        guard.watch_plain_steps(guarded)
        return guarded.finish()

    (carry, tree, ys), put = with_row_state(call, roots, run_guarded)
    put(carry[len(call.init) :])
    return carry[: len(call.init)], tree, ys
