"""Runs one real step of a `scan` while its operations are recorded."""

from torch import Tensor

from torchnerv._compat.tensors import DisableTorchFunction
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.frontend.recording.signature import Signature, signature
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import Call, pair
from torchnerv.loops.fusing.record import Record, alias, named
from torchnerv.loops.fusing.written_carry import written_positions


class RecordedStep(Record):
    """One step that has run.

    Args:
        watch: A new one. In a dry run, the step is also stopped before it changes a tensor
            from outside.
        previous: The watch of the step before, if there was one.

    Attributes:
        inputs: The loop's carry, `x`, any `reset_to`, and the carry as the step has got it.
        carry, y: What it has returned.
        ends: What `until` has answered.
        changes: What it has changed in Python.
        is_ambiguous: Whether it has also found a tensor of its carry elsewhere, so that the record
            cannot tell which of the two it has used.
    """

    def __init__(
        self, call: Call, watch: Watch, previous: Watch | None, carry: list[Tensor], x: list[Tensor]
    ) -> None:
        self._call, self.watch = call, watch
        self._recorder = recorder = Recorder(watch.dry_run, watch.seen)
        if call.is_standalone:  # a refusal is to show the user's line, also within our layers
            recorder.hidden = (*recorder.hidden, "torchnerv.")
        given = self._told_apart(carry, previous)
        self.ends, had_attributes = False, any(map(vars, carry))
        try:
            with recorder.listening():
                with DisableTorchFunction():  # what this asks of tensors is not the step's doing
                    arguments = call.arguments(given, x)
                self.inputs = [*carry, *x, *(call.reset_to or ())]
                self.inputs += call.carry_tree.leaves(arguments[0]) or ()
                with watch:
                    result = call.step(*arguments)
                    if call.until:
                        self.ends = call.ends(call.checked_carry(pair(result)[0]))
        except Unsupported as refusal:
            raise named(refusal, self.watch) from None
        after, self.y = pair(result)
        super().__init__(call, watch, recorder, carry, [*given, *x], call.checked_carry(after))
        self.changes, self._had_attributes = watch.changes(), had_attributes
        if recorder.originals:
            self.carry = self._without_aliases()
        self.is_ambiguous = not watch.seen.keys().isdisjoint(map(id, given))

    def _told_apart(self, carry: list[Tensor], previous: Watch | None) -> list[Tensor]:
        """Return a carry whose objects are nowhere else, as far as is known."""
        dry_run, given = self.watch.dry_run, []
        # The first step gets the caller's own objects, since it could ask whether `h is h0`.
        shared = {*map(id, carry if previous or dry_run else self._call.reset_to or ())}
        for tensor in carry:
            if id(tensor) not in shared:
                shared.add(id(tensor))
                given.append(tensor)
                continue
            if dry_run:
                given.append(self._recorder.copy_of(tensor))
                continue
            codes = previous.codes if previous else ()
            given.append(alias(tensor, any("detach_" in x.co_names for x in codes)))
            self._recorder.originals[id(given[-1])] = tensor
        return given

    def _without_aliases(self) -> list[Tensor]:
        """Return the next carry, with the originals of the aliases that the step has written to."""
        carry = list(self._returned)
        for k in written_positions(self._given[: len(carry)], self._recorder.events):
            own, original = self._given[k], self._originals[k]
            if carry[k] is own and storage_of(own) == storage_of(original):
                has_new_history = own.requires_grad and not original.requires_grad
                carry[k] = original.copy_(own) if has_new_history else original
        return carry

    def signature(self, ys: list[Tensor]) -> Signature | None:
        """Return the record's signature, unless the step has done more than that would show."""
        recorder = self._recorder
        in_python = self.changes or self.watch.effect or self.is_ambiguous or self._had_attributes
        unusual = recorder.selected or recorder.switched or recorder.has_selection
        if in_python or unusual or self._call.until or any(map(vars, self.carry)):
            return None
        given = [*self._given, *(self._call.reset_to or ())]
        return signature(given, recorder.events, recorder.readings, [*self.carry, *ys])
