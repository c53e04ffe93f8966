"""Runs one real step under the front end's eyes, and finds the program that it stands for."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv._compat import base_of
from torchnerv.ops.scan.call import Call
from torchnerv.ops.scan.frontend.functions import record_functions, shows_all_functions
from torchnerv.ops.scan.frontend.held import Held
from torchnerv.ops.scan.frontend.leaves import Scalar
from torchnerv.ops.scan.frontend.lower import Lowered, check_dtype, lower
from torchnerv.ops.scan.frontend.reach import GENERATORS
from torchnerv.ops.scan.frontend.recorder import Recorder, Unsupported, batch_statistics, storage_of
from torchnerv.ops.scan.frontend.state import Change, Snapshot
from torchnerv.ops.scan.frontend.trace import Slot, Trace, check_tensor
from torchnerv.ops.scan.program import Program, program_of
from torchnerv.ops.scan.target import Target
from torchnerv.utils.recent import Recent

_KNOWN = Recent[Hashable, tuple[Lowered, Program] | tuple[str, str, Slot | None]](256)
"""For each key, its loop, or why it has none and the slot of the operation that is to blame."""


class Fusable(NamedTuple):
    """A recorded step that has a kernel.

    Attributes:
        tensors, numbers: What the leaves for things from outside stand for.
        strangers: The tensors that it read and did not make, by their ids.
        is_doubtful: Whether it may depend on state that could not be compared, or on a test that
            only spots the first step.
        is_settled: Whether the next step gets a carry that it cannot tell from this one's.
    """

    lowered: Lowered
    program: Program
    trace: Trace
    tensors: list[Tensor]
    numbers: dict[int, float]
    strangers: dict[int, Tensor]
    is_doubtful: bool
    is_settled: bool
    target: Target

    def computes_as(self, other: "Fusable", gradients: bool) -> bool:
        """Whether two steps are the same function. Unless `gradients`, their rules may differ."""
        a, b = self.program, other.program
        return (
            (a.text == b.text if gradients else a.forward == b.forward)
            and self.lowered.assumed.tests == other.lowered.assumed.tests
            and all(
                repr(x) == repr(other.numbers.get(k))
                for k, x in self.numbers.items()
                if gradients or k >= 0
            )
            and self.strangers.keys() == other.strangers.keys()
            and len(self.tensors) == len(other.tensors)
            and _alike(self.tensors, other.tensors)
        )


def _alike(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """On a GPU this waits once at the most, and not at all for views of the same memory."""
    equal = []
    for a, b in zip(these, those, strict=True):
        if (a.shape, a.dtype, a.requires_grad) != (b.shape, b.dtype, b.requires_grad):
            return False
        if (a.data_ptr(), a.stride()) != (b.data_ptr(), b.stride()):
            equal.append(((a == b) | (a.isnan() & b.isnan())).all())
    return not equal or bool(torch.stack(equal).all())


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
    deed = f"changes an attribute or an object that it holds ({changes[0]})"
    return Unsupported(deed, "Keep state in the carry, and return what you collect as y")


def _alias(tensor: Tensor, copy: bool) -> Tensor:
    """Return another object for a tensor, so that it is told from the same one in a closure."""
    if not tensor.requires_grad:
        return tensor.detach()
    return tensor.clone() if copy else tensor.view_as(tensor)


class Record:
    """One step that has run.

    Args:
        snapshot: Of the objects that the step can reach, taken just before.
        harmless: Whether to stop the step before it changes a tensor from outside.

    Attributes:
        carry, y: What it has returned.
        changes: What it has changed in Python.
    """

    def __init__(
        self, call: Call, snapshot: Snapshot, carry: list[Tensor], x: list[Tensor], harmless: bool
    ) -> None:
        self._call, self._snapshot, self._recorder = (
            call,
            snapshot,
            Recorder(harmless, snapshot.reach.seen),
        )
        copy = "detach_" in snapshot.reach.names  # which a view would refuse
        self._given = [*(_alias(tensor, copy) for tensor in carry), *x]
        try:
            with self._recorder.listening():
                self.carry, self.y = call.apply(self._given[: len(carry)], x)
        except Unsupported as refusal:
            raise self._named(refusal) from None
        self.changes = snapshot.changes()

    def _named(self, refusal: Unsupported) -> Unsupported:
        """Say which attribute holds the tensor that a refused write goes to."""
        if (written := refusal.written) is not None:
            name = self._snapshot.attribute_name(lambda x: storage_of(x) == storage_of(written))
            if name == "num_batches_tracked":
                return batch_statistics(refusal.place)
            if name:
                refusal.deed = refusal.deed.replace("a tensor outside it", f"its {name}")
        return refusal

    def written(self) -> list[Tensor]:
        """Return the tensors that the step has found in Python's objects, and has written to."""
        events, seen = self._recorder.events, self._snapshot.reach.seen
        writes = (e for e in events if e.operator.writes and not e.operator.restrides)
        targets = (x for e in writes for x in e.operator.written(e.args, e.kwargs))
        bases = (x if id(x) in seen or base_of(x) is None else base_of(x) for x in targets)
        found = (x for x in bases if x is not None and id(x) in seen)
        return list({id(x): x for x in found if not (x.is_leaf and x.requires_grad)}.values())

    def traced(self, held: Held) -> Trace:
        """Return the step's trace, or raise `Unsupported` for what it does to tensors."""
        views = {*map(storage_of, self._recorder.selected)}
        for operator, args, kwargs, *_, place in self._recorder.events if views else ():
            if not views.isdisjoint(map(storage_of, operator.written(args, kwargs))):
                raise Unsupported(
                    "writes to a tensor that it indexes by a scalar", "Use i[None]", place
                )
        self._given[len(self.carry) : len(self.carry)] = held.before
        try:
            return Trace(self._given, self._recorder.events, self._recorder.readings, held.written)
        except Unsupported as refusal:
            raise self._named(refusal) from None

    def _check_unshared(self, held: Held, others: list[Tensor]) -> None:
        """Refuse state that is written to if anything else would see the writes."""
        pairs = list(zip(held.before, held.after, strict=True))
        written = {*map(id, held.written)}
        own = [{storage_of(a), storage_of(b)} for a, b in pairs if id(a) in written]
        rest = [b for a, b in pairs if id(a) not in written] + [
            x for x in self._given if id(x) not in written
        ]
        memory = set().union(*own)
        if len(memory) < sum(map(len, own)) or not memory.isdisjoint(
            map(storage_of, (*self.carry, *rest, *others))
        ):
            deed = "writes to a tensor that it also has in another place"
            raise Unsupported(deed, "Put a clone of it there")

    def fusable(self, trace: Trace, held: Held, ys: list[Tensor]) -> Fusable:
        """Return the program of a step that has changed only what it holds, or raise."""
        snapshot, events, carry = self._snapshot, self._recorder.events, [*self.carry, *held.after]
        target = self._call.target
        for tensor in held.before:
            check_tensor(tensor)
            check_dtype(tensor.dtype, target.dtypes)
        results = tuple(map(trace.slot, (*carry, *ys)))
        strangers = dict(trace.strangers)
        if held.written:
            self._check_unshared(held, [*ys, *strangers.values()])
        try:
            customs = record_functions(trace, events)
        finally:
            changes = snapshot.changes() if trace.has_run_backward else self.changes
            its = {(id(change.holder), change.key, id(change.after)) for change in self.changes}
            if changes := [c for c in changes if (id(c.holder), c.key, id(c.after)) not in its]:
                snapshot.restore()  # the plain loop has not run that backward pass
                held.put(held.after)
        if changes:
            raise side_effect(changes)
        _check_devices(trace, target.device)
        types = tuple((tensor.shape, tensor.dtype) for tensor in self._given)
        options = len(carry), tuple(trace.state.items()), self._call.rows, torch.get_default_dtype()
        key = (
            types,
            tuple(trace.outside.items()),
            trace.operations,
            customs,
            results,
            options,
            bool(target.chip),
        )
        if (known := _KNOWN.get(key)) is None:
            try:
                lowered = lower(trace, customs, results, len(carry), self._call.rows, target.dtypes)
                known = _KNOWN.put(key, (lowered, program_of(lowered.loop)))
            except Unsupported as refusal:
                at = next(
                    (slot for slot, own in trace.places.items() if own is refusal.place), None
                )
                known = _KNOWN.put(key, (refusal.deed, refusal.cure, at))
        if len(known) == 3:
            raise Unsupported(known[0], known[1], trace.places[known[2]] if known[2] else None)

        (lowered, program), values = known, trace.values
        if self._call.lengths is not None and any(
            leaf.dtype != torch.bool for leaf in lowered.assumed.pools
        ):
            raise Unsupported("tests a number from the whole batch, in which the padding counts")
        # Autograd shows a custom Function only where an input requires a gradient.
        hidden = trace.reads_layout or not shows_all_functions(trace, events)
        laid_out = trace.reads_layout or trace.writes
        settled = all(
            old.dtype == new.dtype
            and not (hidden and old.requires_grad != new.requires_grad)
            and not (laid_out and old.stride() != new.stride())
            for old, new in zip(self._given, carry, strict=False)
        )
        unknown = (
            strangers.keys() - snapshot.reach.seen.keys() - {*map(id, self._call.reset_to or ())}
        )
        return Fusable(
            lowered,
            program,
            trace,
            [source.take(values, target.device) for source in lowered.sources.values()],
            {
                k: values[x.slot.number] if isinstance(x, Scalar) else x
                for k, x in lowered.numbers.items()
            },
            strangers,
            snapshot.reach.is_partial or trace.may_spot_first_step or bool(unknown),
            settled,
            target,
        )
