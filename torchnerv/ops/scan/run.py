"""Runs a call by the backend that was asked for, and says so if a step has no kernel."""

import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from torchnerv.errors import BackendError, FusionWarning
from torchnerv.ops.library import recording
from torchnerv.ops.scan import costs, dispatch
from torchnerv.ops.scan.call import Call, Step
from torchnerv.ops.scan.frontend.recorder import Unsupported
from torchnerv.ops.scan.handover import NotTrusted, run_fused
from torchnerv.ops.scan.reference import PlainLoop, Result
from torchnerv.ops.scan.target import device_of, has_kernels
from torchnerv.utils.recent import Recent

_WARNED = Recent[Hashable, bool](1024)


def _identity(step: Any) -> Hashable:
    """Return what stays the same from call to call, even if the step is a new lambda each time."""
    while isinstance(step, partial):
        step = step.func
    if code := getattr(step, "__code__", None):
        return code, code.co_filename
    return id(step if isinstance(step, nn.Module) else type(step))


def in_full(refusal: Unsupported, step: Step) -> str:
    """Return a refusal as sentences, with the user's line and the cure."""
    code = getattr(getattr(step, "forward", step), "__code__", None)
    _, file, line = refusal.place or (None, code and code.co_filename, code and code.co_firstlineno)
    ours = not file or Path(file).is_relative_to(Path(__file__).parent)
    where, cure = "" if ours else f", at {file}:{line}", f" {refusal.cure}." * bool(refusal.cure)
    return f"{refusal}{where}.{cure}"


def run(
    call: Call, backend: str, roots: Sequence[Any], warn: bool = True, identity: Hashable = None
) -> Result:
    """Run a call that has at least one step.

    Args:
        roots: All that the step's Python code starts from.
        identity: What is remembered of a step is kept under this. By default it is its code.
    """
    loop, auto = PlainLoop(call), backend == "auto"
    if backend == "stepped" or (auto and call.steps < costs.FEWEST_STEPS) or recording():
        return loop.finish()
    identity, tensors = identity or _identity(call.step), [*call.init, *call.xs]
    if auto and not (
        has_kernels(device_of(tensors))
        and all(x.numel() for x in tensors)
        and costs.is_worth_recording(identity, call.steps)
    ):
        return loop.finish()
    try:
        loop.call = call = call._replace(target=dispatch.check_mode(tensors, backend))
        handover = dispatch.settle(loop, roots)
        dispatch.check_kernel(call, handover)
    except Unsupported as refusal:
        if not auto:
            raise BackendError(
                f'backend="{backend}" cannot run this scan: {in_full(refusal, call.step)} '
                'With backend="auto", such a step runs in the plain loop.'
            ) from None
        handover = None
        costs.note_refusal(identity, len(loop.outputs))
        if warn and not dispatch.is_traced() and not _WARNED.get((identity, refusal.deed)):
            message = f"scan runs the plain loop, since {in_full(refusal, call.step)}"
            warnings.warn(
                f'{message} With backend="stepped" it does so silently.', FusionWarning, 3
            )
            _WARNED.put((identity, refusal.deed), True)
    if handover and (
        not auto or costs.is_worth_fusing(identity, handover.fusable, len(loop.outputs), call.steps)
    ):
        with suppress(NotTrusted):
            return run_fused(call, handover, checks=auto)
    return loop.finish()
