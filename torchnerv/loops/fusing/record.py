"""Records the operations of one real step, and finds the program that it stands for."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import base_of
from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.compiler.frontend.effects.captured_state import CapturedState, load
from torchnerv.compiler.frontend.effects.snapshot import GENERATORS, Change, same
from torchnerv.compiler.frontend.effects.watch import GraphWatch, Watch
from torchnerv.compiler.frontend.lowering.lower import check_dtype
from torchnerv.compiler.frontend.recording.custom_functions import (
    Custom,
    record_functions,
    shows_all_functions,
)
from torchnerv.compiler.frontend.recording.events import (
    Event,
    storage_of,
    switches_gradients,
    tensors_in,
)
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.frontend.recording.trace import Slot, Trace, check_tensor
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.plans import KernelPlan, Plan, Refusal, plan_of
from torchnerv.loops.fusing.split_step import SplitStep
from torchnerv.loops.fusing.written_carry import WrittenCarry, check_unseen, written_positions
from torchnerv.utils.recent import Recent

_KNOWN = Recent[Hashable, Plan](256)


def check_before_backward(reads: Sequence[tuple[Any, Any, Any]], results: Sequence[Tensor]) -> None:
    """Have the backward pass of a kernel's results raise if a custom gradient is stale.

    Args:
        reads: The holder, the key and the value of each entry that such a gradient has read.
    """

    def check(_: Any) -> None:
        for holder, key, value in reads:
            if not same(now := load(holder, key), value):
                raise BackendError(
                    f"The backward pass of a Function in a scan's step reads "
                    f"{Change(holder, key, value, now)}, which has changed since the forward "
                    'pass. Keep it in ctx, change it later, or use backend="stepped"'
                )

    if reads and (node := next((x.grad_fn for x in results if x.grad_fn), None)):
        node.register_prehook(check)


class Fusable(NamedTuple):
    """A recorded step that can stand for others.

    Attributes:
        body: What runs those.
        results: The slots of its next carry and state, and then of `y`.
        captured: The tensors that it read and did not make, by their ids.
        backward_reads: The entries of Python's objects that its custom gradients have read.
        must_repeat: Whether it reads a tensor of unknown origin, or has a test that may only spot
            the first step.
        has_stable_carry: Whether the next step gets a carry that it cannot tell from this one's.
        written_carry: The tensors of the carry that it writes to.
    """

    body: FusedStep | SplitStep
    trace: Trace
    results: tuple[Slot, ...]
    captured: dict[int, Tensor]
    backward_reads: list[tuple[Any, Any, Any]]
    must_repeat: bool
    has_stable_carry: bool
    written_carry: WrittenCarry

    @property
    def can_be_prepared(self) -> bool:
        """Whether a record's signature would tell all that a later call needs, to run the body."""
        if not isinstance(body := self.body, FusedStep) or body.backend is not CPU:
            return False
        return not (self.trace.state or self.trace.may_hide_functions)

    def computes_as(self, other: "Fusable", gradients: bool) -> bool:
        """Whether two steps are the same function. Unless `gradients`, their rules may differ."""
        has_same_tensors = self.captured.keys() == other.captured.keys()
        return has_same_tensors and self.body.computes_as(other.body, gradients)


def _check_devices(trace: Trace, device: torch.device) -> None:
    """Only a scalar from outside may be elsewhere, namely on the host."""
    for k, x in enumerate(trace.values):
        elsewhere = isinstance(x, Tensor) and x.device != device
        if elsewhere and not (x.is_cpu and not x.dim() and k in (s.number for s in trace.outside)):
            kernel = "a CPU kernel" if device.type == "cpu" else f"a kernel on {device}"
            raise Unsupported(f"cannot run in {kernel}, since a tensor is on {x.device}")


def side_effect(changes: Sequence[Change]) -> Unsupported:
    if any(isinstance(change.holder, GENERATORS) for change in changes):
        cure = "Draw them before the loop, and pass them in xs"
        return Unsupported("draws random numbers in Python or NumPy", cure)
    reason = f"changes an attribute or an object that it holds ({changes[0]})"
    return Unsupported(reason, "Keep state in the carry, and return what you collect as y")


def _custom_gradients(
    trace: Trace, events: list[Event], forward: Watch
) -> tuple[tuple[Custom, ...], list[Watch]]:
    """Record the backward passes of a step's custom Functions, and return their watch too."""
    if not trace.may_hide_functions:
        return (), []
    watch = (GraphWatch if isinstance(forward, GraphWatch) else Watch)(dry_run=True)
    try:
        with watch:
            customs = record_functions(trace, events)
    finally:
        changes = watch.changes()
        watch.restore()  # the plain loop has not run that backward pass
    if changes:
        raise side_effect(changes)
    return customs, [watch]


def body_of(plan: Plan, trace: Trace, call: Call) -> FusedStep | SplitStep:
    """Return a plan with a trace's tensors and numbers, or raise `Unsupported`."""
    if isinstance(plan, Refusal):
        raise plan.error(trace)
    if not isinstance(plan, KernelPlan):
        return SplitStep(plan, trace, call.backend)
    return FusedStep.of(*plan, trace, call.backend)


def alias(tensor: Tensor, copy: bool) -> Tensor:
    """Return another object for a tensor, so that it is told from the same one elsewhere.

    Args:
        copy: Whether to avoid a view, on which `detach_` would fail.
    """
    if not tensor.requires_grad:
        return tensor.detach()
    return tensor.clone() if copy else tensor.view_as(tensor)


def named(refusal: Unsupported, watch: Watch) -> Unsupported:
    """Say which attribute holds the tensor that a refused write goes to."""
    if (written := refusal.written) is not None:
        tensors = (own for own in watch.places() if isinstance(own[2], Tensor))
        places = (own for own in tensors if storage_of(own[2]) == storage_of(written))
        keys = (key for own, key, _ in places if isinstance(own, dict) and "__name__" not in own)
        if name := next((key for key in keys if isinstance(key, str)), None):
            refusal.reason = refusal.reason.replace("a tensor outside it", f"its {name}")
    return refusal


class Record:
    """What a step has done under a watch and a recorder.

    Args:
        originals: The loop's carry.
        given: The carry as the step has got it, and then its inputs.
        returned: The next carry.

    Attributes:
        backward_watches: That of its custom gradients, once `fusable` has recorded any.
    """

    def __init__(
        self,
        call: Call,
        watch: Watch,
        recorder: Recorder,
        originals: list[Tensor],
        given: list[Tensor],
        returned: list[Tensor],
    ) -> None:
        self._call, self.watch, self._recorder = call, watch, recorder
        self._originals, self._given = originals, given
        self._returned = self.carry = returned
        self._had_attributes = False

    @property
    def events(self) -> list[Event]:
        return self._recorder.events

    @property
    def has_drawn(self) -> bool:
        return any(event.operator.is_random for event in self._recorder.events)

    def has_found(self, tensor: Tensor) -> bool:
        """Whether the step has found a tensor in Python's objects."""
        return id(tensor) in self.watch.seen

    def generator_states(self) -> dict[torch.Generator, Tensor]:
        """Return the present state of each generator from which the step has drawn."""
        return {generator: generator.get_state() for generator in self._recorder.generators()}

    def written(self) -> dict[Tensor, bool]:
        """Return the tensors that the step has found in Python's objects, and has written to.

        With each is whether it is a batch norm's running statistic.
        """
        events, seen = self._recorder.events, self.watch.seen
        writes = (e for e in events if e.operator.writes and not e.operator.restrides)
        targets = (x for e in writes for x in e.operator.written(e.args, e.kwargs))
        bases = (x if id(x) in seen or base_of(x) is None else base_of(x) for x in targets)
        found = (x for x in bases if x is not None and id(x) in seen)
        running = self._recorder.running_statistics
        return {x: id(x) in running for x in found if not (x.is_leaf and x.requires_grad)}

    def traced(self, state: CapturedState) -> Trace:
        """Return the step's trace, or raise `Unsupported` for what it does to tensors."""
        views = {*map(storage_of, self._recorder.selected)}
        for operator, args, kwargs, *_, place in self._recorder.events if views else ():
            if not views.isdisjoint(map(storage_of, operator.written(args, kwargs))):
                raise Unsupported(
                    "writes to a tensor that it indexes by a scalar", "Use i[None]", place
                )
        self._check_not_frozen()
        own, count = self._recorder, len(self.carry)
        self._written = written_positions(self._given[:count], own.events)
        self._given[count:count] = state.before
        written = [*(self._given[k] for k in self._written), *state.written]
        try:
            return Trace(self._given, own.events, own.readings, written, own.calls)
        except Unsupported as refusal:
            raise named(refusal, self.watch) from None

    def _check_not_frozen(self) -> None:
        """Refuse a step that freezes or thaws a weight, since a kernel has one state for each."""
        for tensor, (_, place) in self._recorder.switched.items():
            made = (x for event in self._recorder.events for x in tensors_in(event.result))
            if not any(x is tensor for x in made):
                reason = "changes a tensor's place in autograd (requires_grad)"
                raise Unsupported(reason, "Use detach()", place)

    def _check_unshared(self, state: CapturedState, others: list[Tensor]) -> None:
        """Refuse state that is written to if anything else would see the writes."""
        pairs = list(zip(state.before, state.after, strict=True))
        written = {*map(id, state.written)}
        own = [{storage_of(a), storage_of(b)} for a, b in pairs if id(a) in written]
        rest = [b for a, b in pairs if id(a) not in written] + [
            x for x in self._given if id(x) not in written
        ]
        memory = set().union(*own)
        if len(memory) < sum(map(len, own)) or not memory.isdisjoint(
            map(storage_of, (*self.carry, *rest, *others))
        ):
            reason = "writes to a tensor that it also has in another place"
            raise Unsupported(reason, "Put a clone of it there")

    def _written_carry(self, found: list[Tensor], left: list[Tensor]) -> WrittenCarry:
        """Return what the step writes to of its carry, unless something else would see that.

        Args:
            found, left: The tensors that it has from outside, and all that it leaves behind.
        """
        if not (positions := self._written):
            return WrittenCarry()
        given, others = self._originals, [*self._given[len(self.carry) :], *found]
        check_unseen((given[k] for k in positions), [*given, *others])
        if self._call.lengths is not None:  # their masks make copies
            return WrittenCarry(positions)
        kept = {k: self.carry[k] for k in positions if self._returned[k] is self._given[k]}
        earlier = (x for k, x in enumerate(self._given) if k not in kept)
        check_unseen((self.carry[k] for k in positions), [*left, *earlier, *found])
        return WrittenCarry(positions, kept)

    def _has_only_no_grad(self) -> bool:
        """Whether the step has switched gradients off by itself, and not by applying a Function."""
        readings = self._recorder.readings
        return not self.watch.may_have_applied and any(map(switches_gradients, readings))

    def fusable(
        self,
        trace: Trace,
        state: CapturedState,
        ys: list[Tensor],
        before_planning: Callable[[Trace], None] | None = None,
    ) -> Fusable:
        """Return the program of a step that has changed only what it holds, or raise.

        Args:
            before_planning: Is called if the step has no plan yet, and may raise to prevent one.
        """
        events, backend = self._recorder.events, self._call.backend
        carry = [*self._returned, *state.after]
        if any(vars(new) and new is not old for old, new in zip(self._given, carry, strict=False)):
            raise Unsupported("keeps something in an attribute of its carry", "Carry a tensor")
        for tensor in state.before:
            check_tensor(tensor)
            check_dtype(tensor.dtype, backend.dtypes)
        results = tuple(map(trace.slot, (*carry, *ys)))
        captured = dict(trace.captured)
        if state.written:
            self._check_unshared(state, [*ys, *captured.values()])
        written = self._written_carry([*captured.values()], [*carry, *ys])
        customs, self.backward_watches = _custom_gradients(trace, events, self.watch)
        backward_reads = [own for watch in self.backward_watches for own in watch.reads]
        _check_devices(trace, backend.device)
        types = tuple((tensor.shape, tensor.dtype) for tensor in self._given)
        options = len(carry), tuple(trace.state.items()), self._call.rows, torch.get_default_dtype()
        outside = tuple(trace.outside.items())
        kind = self._call.lengths is None, len(self.carry), type(backend), self._call.is_standalone
        key = types, outside, trace.operations, customs, results, options, kind
        if (plan := _KNOWN.get(key)) is None:
            if before_planning:
                before_planning(trace)
            plan = _KNOWN.put(key, plan_of(self._call, trace, customs, results, len(carry)))
        body = body_of(plan, trace, self._call)
        # Autograd shows a custom Function only where an input requires a gradient.
        hidden = trace.reads_layout or not (
            self._has_only_no_grad() or shows_all_functions(trace, events)
        )
        hidden = hidden or (isinstance(body, SplitStep) and body.split.may_depend_on_gradients)
        laid_out = trace.reads_layout or trace.writes
        is_stable = all(
            not (hidden and old.requires_grad != new.requires_grad)
            and not (laid_out and old.stride() != new.stride())
            for old, new in zip(self._given, carry, strict=False)
        )
        unknown = captured.keys() - self.watch.seen.keys() - {*map(id, self._call.reset_to or ())}
        must_repeat = self._had_attributes or trace.may_spot_first_step or bool(unknown)
        return Fusable(
            body, trace, results, captured, backward_reads, must_repeat, is_stable, written
        )
