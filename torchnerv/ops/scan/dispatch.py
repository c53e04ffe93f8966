"""Which way a call takes: how many steps run for real before a kernel does the rest, if one can."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat import (
    tracing_with_fakes,
    tracing_with_proxies,
    transforms_active,
    uncached_weights,
)
from torchnerv.ops.scan.backends import Extent
from torchnerv.ops.scan.call import Call
from torchnerv.ops.scan.frontend.lower import check_dtype
from torchnerv.ops.scan.frontend.recorder import Unsupported
from torchnerv.ops.scan.frontend.state import Snapshot
from torchnerv.ops.scan.frontend.trace import check_tensor
from torchnerv.ops.scan.function import run_kernels
from torchnerv.ops.scan.record import Fusable, Record, side_effect
from torchnerv.ops.scan.reference import PlainLoop, Result

MOST_RECORDS = 4
"""A step that still changes something, or differs from the one before, goes on doing so."""


class Handover(NamedTuple):
    """A kernel that takes over from a plain `loop`, which had this `carry` after `done` steps."""

    fusable: Fusable
    done: int
    carry: list[Tensor]
    loop: PlainLoop


def is_traced() -> bool:
    return torch.jit.is_tracing() or tracing_with_proxies() or tracing_with_fakes()


def check_mode(tensors: Sequence[Tensor]) -> None:
    """Raise `Unsupported` if no step could be fused here and now, given its first tensors."""
    if transforms_active():
        raise Unsupported(
            "runs under torch.func or forward-mode gradients, which need plain torch operations"
        )
    if is_traced():
        raise Unsupported("is being traced, which needs plain torch operations")
    for tensor in tensors:
        check_tensor(tensor)
        check_dtype(tensor.dtype)
        if not tensor.numel():
            raise Unsupported("has a tensor with no elements")
    if torch.is_autocast_enabled("cpu") and not any(x.dtype == torch.float64 for x in tensors):
        cure = 'Call it under torch.autocast("cpu", enabled=False)'
        raise Unsupported("runs under autocast, which the kernels do not follow", cure)


def settle(loop: PlainLoop, roots: Sequence[Any], harmless: bool = False) -> Handover | None:
    """Run and record steps until one stands for all that follow, or raise `Unsupported`.

    Args:
        roots: All that the step's Python code starts from.

    Returns:
        None if the loop has ended first.
    """
    call, refusal = loop.call, None
    earlier: Handover | None = None  # where a kernel could start, if the next step is the same
    for done in range(min(MOST_RECORDS, call.steps)):
        snapshot, carry = Snapshot(roots), loop.carry
        if snapshot.reach.iterator is not None:
            deed = f"may advance an iterator or a file (a {type(snapshot.reach.iterator).__name__})"
            raise Unsupported(deed, "Pass what it yields in xs")
        if (
            not done
            and call.steps > 1
            and any(id(tensor) in snapshot.reach.seen for tensor in carry)
            and not harmless
        ):
            loop.advance(*call.apply(carry, loop.frame()))  # it could ask whether `h is h0`
            continue
        record = Record(call, snapshot, carry, loop.frame(), harmless)
        ys = loop.outputs_of(record.y)
        loop.advance(record.carry, record.y)
        trace = record.traced()
        if record.changes:
            earlier, refusal = None, side_effect(record.changes)
            continue
        fusable = record.fusable(trace, ys)
        repeated = earlier and earlier.fusable.computes_as(fusable, gradients=trace.reads_layout)
        start = (
            earlier._replace(fusable=fusable)
            if earlier and repeated
            else Handover(fusable, done, carry, loop)
        )
        if fusable.is_settled and (repeated or not fusable.is_doubtful):
            return start
        earlier = start
        cause = (
            "something that changes unseen"
            if fusable.is_settled
            else "a carry that keeps changing its kind"
        )
        refusal = Unsupported(f"depends on {cause}", "Pass all that changes in xs or in the carry")
    if call.steps < MOST_RECORDS or refusal is None:
        return None
    raise refusal


@contextmanager
def leaving_no_mark(roots: Sequence[Any]) -> Iterator[None]:
    """Undo what harmless steps change in Python."""
    snapshot = Snapshot(roots)
    try:
        with uncached_weights():
            yield
    finally:
        snapshot.restore()


def tried(call: Call, roots: Sequence[Any]) -> Handover:
    """Return the kernel that a long call like this one would use, and leave no mark on its step."""
    if call.steps < MOST_RECORDS:
        order = torch.arange(MOST_RECORDS, device="cpu") % call.steps
        call = call._replace(xs=[x[order] for x in call.xs], steps=MOST_RECORDS)
    with leaving_no_mark(roots):
        handover = settle(PlainLoop(call), roots, harmless=True)
    assert handover is not None
    return handover


def run_fused(call: Call, handover: Handover) -> Result:
    """Return the results of the whole call."""
    fusable, done, carry, loop = handover
    steps, xs, lengths = call.steps - done, call.xs, None
    if done:
        xs = [x[:steps] if call.reverse else x[done:] for x in xs]
    if call.lengths is not None:
        own = (min(n, steps) if call.reverse else max(n - done, 0) for n in call.lengths.tolist())
        lengths = tuple(own)
    extent = Extent(
        steps,
        fusable.lowered.rows,
        lengths if lengths and min(lengths) < steps else None,
        call.reverse,
    )
    results = run_kernels(
        fusable.lowered,
        fusable.program,
        extent,
        [*carry, *xs],
        fusable.tensors,
        fusable.numbers,
        call.dim != 0,
    )
    ys = results[len(carry) :]
    ys = [y.movedim(0, call.dim) for y in ys] if call.dim else ys
    if done:
        del loop.outputs[done:]
        pairs = zip(loop.stacked(), ys, strict=True)
        ys = [torch.cat(pair[::-1] if call.reverse else pair, call.dim) for pair in pairs]
    return results[: len(carry)], loop.y_tree, ys
