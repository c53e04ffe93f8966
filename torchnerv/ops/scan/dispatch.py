"""Which way a call takes: how many steps run for real before a kernel does the rest, if one can."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchnerv._compat import (
    tracing_with_fakes,
    tracing_with_proxies,
    transforms_active,
    uncached_weights,
)
from torchnerv.ops.scan.call import Call
from torchnerv.ops.scan.frontend.held import Held, held_tensors
from torchnerv.ops.scan.frontend.lower import check_dtype
from torchnerv.ops.scan.frontend.recorder import Unsupported
from torchnerv.ops.scan.frontend.state import Snapshot
from torchnerv.ops.scan.frontend.trace import check_tensor
from torchnerv.ops.scan.handover import Handover
from torchnerv.ops.scan.record import Fusable, Record, side_effect
from torchnerv.ops.scan.reference import PlainLoop
from torchnerv.ops.scan.target import Target, device_of, target_of
from torchnerv.ops.transfer import capturing

MOST_RECORDS = 4
"""A step that still changes something, or differs from the one before, goes on doing so."""


def is_traced() -> bool:
    return torch.jit.is_tracing() or tracing_with_proxies() or tracing_with_fakes()


def check_mode(tensors: Sequence[Tensor], backend: str) -> Target:
    """Return the target for a call's first tensors, or raise `Unsupported` if no step fuses."""
    if transforms_active():
        raise Unsupported(
            "runs under torch.func or forward-mode gradients, which need plain torch operations"
        )
    if is_traced():
        raise Unsupported("is being traced, which needs plain torch operations")
    target = target_of(backend, device_of(tensors))
    for tensor in tensors:
        check_tensor(tensor)
        check_dtype(tensor.dtype, target.dtypes)
        if not tensor.numel():
            raise Unsupported("has a tensor with no elements")
    autocasts = not target.chip and torch.is_autocast_enabled("cpu")
    if autocasts and not any(x.dtype == torch.float64 for x in tensors):
        cure = 'Call it under torch.autocast("cpu", enabled=False)'
        raise Unsupported("runs under autocast, which the kernels do not follow", cure)
    return target


def check_kernel(call: Call, handover: Handover | None) -> None:
    """Refuse a kernel that this call could not check, or that could differ from its plain loop."""
    if handover is None:
        return
    fusable = handover.fusable
    if call.lengths is not None and fusable.trace.may_spot_first_step:
        deed = "tests values in Python, which with lengths include the padding's"
        raise Unsupported(deed, "Use torch.where")
    check_on_gpu(fusable)


def check_on_gpu(fusable: Fusable) -> None:
    """Refuse a kernel that a capture or torch's deterministic mode rules out."""
    if capturing(fusable.target.device) and not fusable.lowered.assumed.are_errors:
        raise Unsupported("has assumptions that the host checks, which a CUDA graph cannot capture")
    if fusable.target.chip and torch.are_deterministic_algorithms_enabled():
        indexed = (v for v in fusable.program.forward.values() if v.op in ("gather", "scatter"))
        if any(value.dtype.is_floating_point for value in indexed):
            raise Unsupported("indexes floats, whose atomic sums are not deterministic")


def _repeats(earlier: Handover, later: Handover) -> bool:
    same = earlier.fusable.computes_as(later.fusable, gradients=later.fusable.trace.reads_layout)
    return same and earlier.held.places == later.held.places


def _unsettled(fusable: Fusable) -> Unsupported:
    cause = "something that changes unseen" if fusable.is_settled else "a carry of changing kind"
    return Unsupported(f"depends on {cause}", "Pass all that changes in xs or in the carry")


def settle(loop: PlainLoop, roots: Sequence[Any], harmless: bool = False) -> Handover | None:
    """Run and record steps until one stands for all that follow, or raise `Unsupported`.

    Args:
        roots: All that the step's Python code starts from.

    Returns:
        None if the loop has ended first, or if its tests keep changing their answers.
    """
    call, first = loop.call, Snapshot(roots)
    earlier: Handover | None = None  # where a kernel could start, if the next step is the same
    refusal: Unsupported | None = None
    if (iterator := first.reach.iterator) is not None:
        deed = f"may advance an iterator or a file (a {type(iterator).__name__})"
        raise Unsupported(deed, "Pass what it yields in xs")
    if call.steps > 1 and not harmless and any(id(x) in first.reach.seen for x in loop.carry):
        loop.advance(*call.apply(loop.carry, loop.frame()))  # it could ask whether `h is h0`
    for done in range(len(loop.outputs), min(MOST_RECORDS, call.steps)):
        carry, snapshot = loop.carry, Snapshot(roots) if done else first
        record = Record(call, snapshot, carry, loop.frame(), harmless)
        ys = loop.outputs_of(record.y)
        loop.advance(record.carry, record.y)
        held = (
            held_tensors(record.changes, snapshot, first.reach.seen) if record.changes else Held()
        )
        written = record.written()
        held = held and held.with_written(written)
        try:
            trace = record.traced(held or Held().with_written(written))
        except Unsupported:
            if held is None and not done and not harmless and call.steps > 1:
                continue  # it may have been making its state or its weights
            raise
        if held is None:
            earlier, refusal = None, side_effect(record.changes)
            continue
        if held.before and call.lengths is not None:
            raise Unsupported(
                "keeps state in attributes, which lengths do not stop", "Keep it in the carry"
            )
        fusable = record.fusable(trace, held, ys)
        start = Handover(fusable, done, [*carry, *held.before], loop, held)
        if repeated := earlier and _repeats(earlier, start):
            start = earlier._replace(fusable=fusable, held=held)
        if fusable.is_settled and (repeated or not fusable.is_doubtful):
            if written or (trace.has_tests and fusable.lowered.draws):
                # A write cannot be undone, and whether a step is drawn again must not depend on
                # what it has drawn.
                start = Handover(fusable, done + 1, [*loop.carry, *held.now()], loop, held)
            return start if start.done < call.steps else None
        earlier, refusal = start, None if trace.has_tests else _unsettled(fusable)
    if call.steps < MOST_RECORDS or refusal is None:
        return None
    raise refusal


@contextmanager
def leaving_no_mark(roots: Sequence[Any]) -> Iterator[None]:
    """Undo what harmless steps change in Python."""
    snapshot = Snapshot(roots)
    if any(map(is_lazy, snapshot.reach.seen.values())):
        raise Unsupported("has a lazy module, which a try would initialise", "Call it once first")
    try:
        with uncached_weights():
            yield
    finally:
        snapshot.restore()


def tried(call: Call, roots: Sequence[Any]) -> Handover:
    """Return the kernel that a long call like this one would use, and leave no mark on its step."""
    if call.steps <= MOST_RECORDS:
        order = torch.arange(MOST_RECORDS + 1, device=call.target.device) % call.steps
        call = call._replace(xs=[x[order] for x in call.xs], steps=len(order))
    with leaving_no_mark(roots):
        handover = settle(PlainLoop(call), roots, harmless=True)
    if handover is None:
        raise Unsupported("has a test in Python whose answer keeps changing", "Use torch.where")
    return handover
