"""Which way a call takes: how many steps run for real before a kernel does the rest, if one can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import (
    in_dispatch_mode,
    tracing_with_fakes,
    tracing_with_proxies,
    transforms_active,
    uncached_weights,
)
from torchnerv.compiler.backends import Backend
from torchnerv.compiler.backends.registry import backend_for, device_of
from torchnerv.compiler.frontend.effects.captured_state import (
    CapturedState,
    captured_state,
    fills_cache,
)
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.lowering.lower import check_dtype
from torchnerv.compiler.frontend.recording.trace import check_tensor
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.fused import KernelStart
from torchnerv.loops.fusing.record import Fusable, side_effect
from torchnerv.loops.fusing.recorded_step import RecordedStep
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.loops.reference import PlainLoop
from torchnerv.utils.operators import autocasting
from torchnerv.utils.transfer import capturing

MOST_RECORDS = 4
"""A step that still changes something, or differs from the one before, goes on doing so."""

_UNSEEN, _CHANGING_CARRY = "something that changes unseen", "a carry of changing kind"


def is_traced() -> bool:
    if in_dispatch_mode() and (tracing_with_proxies() or tracing_with_fakes()):
        return True
    return torch.jit.is_tracing()


def check_mode(tensors: Sequence[Tensor], name: str) -> Backend:
    """Return the backend for a call's first tensors, or raise `Unsupported` if no step fuses."""
    if transforms_active():
        raise Unsupported(
            "runs under torch.func or forward-mode gradients, which need plain torch operations"
        )
    if is_traced():
        raise Unsupported("is being traced, which needs plain torch operations")
    backend = backend_for(name, device_of(tensors))
    for tensor in tensors:
        check_tensor(tensor)
        if not tensor.is_complex():  # which work on no cycle may take
            check_dtype(tensor.dtype, backend.dtypes)
        if not tensor.numel():
            raise Unsupported("has a tensor with no elements")
    autocasts = not backend.supports_autocast and autocasting(backend.device)
    if autocasts and not any(x.dtype == torch.float64 for x in tensors):
        cure = f'Call it under torch.autocast("{backend.device.type}", enabled=False)'
        raise Unsupported("runs under autocast, which the kernels do not follow", cure)
    return backend


def check_kernel(call: Call, fusable: Fusable, name: str) -> None:
    """Refuse kernels that this call could not check, or that could differ from its plain loop.

    Args:
        name: The `backend` that was asked for.
    """
    body, backend = fusable.body, call.backend
    if isinstance(body, SplitStep):
        if name != "auto" and (refusal := body.refusal):
            raise refusal
        may_fail = call.until or fusable.trace.may_spot_first_step
        if backend.device.type != "cpu" and may_fail and body.split.has_indices:
            # The parts run on past a failed test, and an index out of range ends a GPU's work.
            raise Unsupported("tests values in Python, and has indices in several parts")
    if body.is_checked_on_host and capturing(backend.device):
        raise Unsupported("has assumptions that the host checks, which a CUDA graph cannot capture")
    if backend.scatters_atomically and torch.are_deterministic_algorithms_enabled():
        values = (v for kernel in body.kernels for v in kernel.program.forward.values())
        if any(v.op in ("gather", "scatter") and v.dtype.is_floating_point for v in values):
            raise Unsupported("indexes floats, whose atomic sums are not deterministic")


def _repeats(earlier: KernelStart, later: KernelStart) -> bool:
    same = earlier.fusable.computes_as(later.fusable, gradients=later.fusable.trace.reads_layout)
    return same and earlier.captured.places == later.captured.places


def _unstable(cause: str) -> Unsupported:
    return Unsupported(f"depends on {cause}", "Pass all that changes in xs or in the carry")


def record_step(loop: PlainLoop, watch: Watch, previous: Watch | None = None) -> RecordedStep:
    """Run and record a loop's next step, whose results the loop has yet to take."""
    return RecordedStep(loop.call, watch, previous, loop.carry, loop.frame())


def record_steps(
    loop: PlainLoop, new_watch: Callable[[], Watch], record: RecordedStep | None = None
) -> KernelStart | None:
    """Run and record steps until one stands for all that follow, or raise `Unsupported`.

    Args:
        new_watch: Is called before each step, and returns what watches its Python.
        record: That of the first step, if `record_step` has run it already.

    Returns:
        None if the loop has ended first, or if its tests keep changing their answers.
    """
    call, watches, first, steps = loop.call, list[Watch](), loop.done, loop.remaining
    earlier: KernelStart | None = None  # where a kernel could start, if the next step is the same
    refusal: Unsupported | None = None
    generators: dict[torch.Generator, Tensor] = {}
    for done in range(min(MOST_RECORDS, steps)):
        if done or record is None:
            record = record_step(loop, new_watch(), watches[-1] if watches else None)
        carry, watch = loop.carry, record.watch
        watches.append(watch)
        ys = loop.outputs_of(record.y)
        loop.advance(record.carry, record.y, record.ends)
        if record.ends:
            return None
        if watch.effect and (done or steps == 1):
            raise watch.effect
        if watch.trains_script:  # once optimised, it detaches its arguments and links them unseen
            reason = "calls a TorchScript function, whose gradient no record shows"
            raise Unsupported(reason, "Call that function without torch.jit.script")
        if any(old.dtype != new.dtype for old, new in zip(carry, record.carry, strict=True)):
            earlier, refusal = None, _unstable(_CHANGING_CARRY)
            continue
        if watch.effect or record.is_ambiguous:  # which may be so at the first step alone
            continue
        state: CapturedState | None = CapturedState()
        fills = not done and all(fills_cache(own, watch.seen) for own in record.changes)
        if record.changes and not fills:
            state = captured_state(record.changes, watch, watches[0].seen)
        written = record.written()
        state = state and state.with_written(written)
        try:
            trace = record.traced(state or CapturedState().with_written(written))
        except Unsupported:
            if state is None and not done and not watch.dry_run and steps > 1:
                continue  # it may have been making its state or its weights
            raise
        if state is None:
            earlier, refusal = None, side_effect(record.changes)
            continue
        fusable = record.fusable(trace, state, ys)
        start = KernelStart(fusable, first + done, [*carry, *state.before], loop, state)
        if repeated := earlier and _repeats(earlier, start):
            start = earlier._replace(fusable=fusable, captured=state)
        must_repeat = fusable.must_repeat or (fills and bool(record.changes))
        if must_repeat and not fusable.must_repeat:
            generators = record.generator_states()
        if fusable.has_stable_carry and (repeated or not must_repeat):
            if trace.state or (trace.has_tests and fusable.body.has_draws):
                # A write cannot be undone, and whether a step is drawn again must not depend on
                # what it has drawn.
                carry = fusable.written_carry.for_a_kernel(loop.carry)
                start = KernelStart(fusable, loop.done, [*carry, *state.now()], loop, state)
            elif start.done == first:  # the next call, whose caches are full, records only one step
                for generator, before in generators.items():
                    generator.set_state(before)
            return start if start.done < call.steps else None
        earlier, refusal = start, None
        if not trace.has_tests:
            refusal = _unstable(_UNSEEN if fusable.has_stable_carry else _CHANGING_CARRY)
    if steps < MOST_RECORDS or refusal is None:
        return None
    raise refusal


@contextmanager
def leaving_no_mark(roots: Sequence[Any]) -> Iterator[Callable[[], Watch]]:
    """Yield a maker of watches for dry runs, and undo afterwards all that they have seen change."""

    def new_watch() -> Watch:
        undo.callback((watch := Watch(roots, dry_run=True)).restore)
        return watch

    with ExitStack() as undo, uncached_weights():
        yield new_watch


def long_enough(call: Call) -> Call:
    """Return a call with its steps repeated, if they are too few to show all that a step does."""
    if call.steps > MOST_RECORDS:
        return call
    order = [k % call.steps for k in range(MOST_RECORDS + 1)]
    return call._replace(xs=[torch.stack([x[k] for k in order]) for x in call.xs], steps=len(order))


def find_kernel(call: Call, new_watch: Callable[[], Watch]) -> KernelStart:
    """Return the kernel that a long call like this one would use, or raise `Unsupported`."""
    if (start := record_steps(loop := PlainLoop(long_enough(call)), new_watch)) is None:
        if loop.has_ended:
            raise Unsupported("ends the loop before a kernel can take over")
        raise Unsupported("has a test in Python whose answer keeps changing", "Use torch.where")
    return start


def dry_run(call: Call, roots: Sequence[Any]) -> KernelStart:
    """Return that kernel, and leave no mark on the step."""
    with leaving_no_mark(roots) as new_watch:
        return find_kernel(call, new_watch)
