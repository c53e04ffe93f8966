"""Turns a trial into a kernel that stands for the steps ahead, and puts its results in place."""

from typing import Any

import torch
from torch import Tensor

from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.aliases import Aliases
from torchnerv.autofuse.trial.context import NoTimeLoop, Unsteady
from torchnerv.autofuse.trial.elements import Elements
from torchnerv.autofuse.trial.flow import Carry, Results
from torchnerv.autofuse.trial.structures import leaves_of
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.compiler.frontend.effects.captured_state import CapturedState
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import Call
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.recorded_step import Record
from torchnerv.loops.trees import Tree

_NO_TREE = Tree.of("carry", None)[0]


def _used(trial: Trial) -> set[int]:
    """Return the ids of all that a step has computed with, looked at, or left behind."""
    recorder, seen = trial.recorder, trial.watch.seen
    arguments: list[Any] = [(*own.args, *own.kwargs.values()) for own in recorder.events]
    arguments += (reading.args for reading in recorder.readings)
    left = [slot.value for entries in trial.state.lists.values() for slot in entries.written]
    leaves = leaves_of(
        [*left, *trial.state.left()], lambda x: id(x) in seen and id(x) not in trial.copies
    )
    return {*map(id, tensors_in(arguments)), *map(id, leaves)}


def _connect(trial: Trial) -> None:
    """Find the carries, inputs and outputs in all that the step has come to."""
    flow, state, tensors = trial.flow, trial.state, trial.indexing.tensors.values()
    state.connect(_used(trial))
    for frames in tensors:
        if frames.is_writable:
            frames.find_writes(trial.writes)
    for slots in (*tensors, *state.growths, *state.lists.values(), *trial.lists.values()):
        slots.connect(flow)
    for slots in tensors:
        flow.outputs |= {id(slot.value): slot.value for slot in slots.written}


def _laid_out_as(tensor: Tensor, like: Tensor) -> Tensor:
    """Return a kernel's result with its axes in memory in the order that the step gives them."""
    if like.is_contiguous() or (blank := torch.empty_like(like)).is_contiguous():
        return tensor
    return blank.copy_(tensor)


class Proof:
    """What a trial has shown of the steps ahead. Making one raises `Unsupported` or `Learnt`.

    Args:
        lazy: For each list that may get placeholders, whether it is only ever stacked.

    Attributes:
        ahead: The steps that take the trial's path, unless a test of tensors has another answer.
        tail: How many of those Python is to run at the end.
        unknown: The tensors that the step has read and that came from nowhere known, by their ids.
    """

    def __init__(self, trial: Trial, lazy: dict[int, bool], backend: str) -> None:
        self.trial, flow = trial, trial.flow
        _connect(trial)
        carries, inputs = flow.carries, [own.given for own in flow.inputs]
        originals, afters = [own.original for own in carries], [own.after for own in carries]
        if not trial.recorder.events:
            raise NoTimeLoop("does no work on tensors")
        chosen = dispatch.check_mode([*originals, *inputs], backend)
        self._call = Call(trial.step, _NO_TREE, _NO_TREE, originals, [], 0, backend=chosen)
        given = [*(own.given for own in carries), *inputs]
        record = Record(self._call, trial.watch, trial.recorder, originals, given, afters)
        written = {x: own for x, own in record.written().items() if id(x) not in trial.givens}
        self._captured = CapturedState().with_written(written)
        trace = record.traced(self._captured)
        if any(map(vars, trial.givens.values())):
            raise Unsupported("keeps something in an attribute of a tensor")
        self._aliases = aliases = Aliases(trial)
        aliases.check(trace, [*written])
        self._elements = Elements(trial, aliases, trace.varying, lazy)
        self._replaced = [
            own for own in carries if self._is_written(own) and not self._is_kept(own)
        ]
        if trial.has_drawn:  # the trial's own values are then not those of the kernel's first step
            flow.outputs |= {id(own.given): own.given for own in self._replaced}
        if not trace.operations or not (carries or written or flow.outputs):
            raise NoTimeLoop("leaves no tensor for a kernel to compute")
        self.fusable = record.fusable(trace, self._captured, [*flow.outputs.values()])
        if not self.fusable.has_stable_carry:
            raise Unsteady("has state whose strides, or whose need of a gradient, keep changing")
        dispatch.check_kernel(self._call, self.fusable, backend)
        captured = self.fusable.captured
        self.unknown = {key: captured[key] for key in captured.keys() - trial.watch.seen.keys()}
        self.tail = aliases.tail()
        self.ahead = self._look_ahead()

    def _is_written(self, carry: Carry) -> bool:
        return (
            id(carry.given) in self.trial.state.written
            and storage_of(carry.given) in self.trial.writes
        )

    def _is_kept(self, carry: Carry) -> bool:
        return id(carry.given) in self._aliases.kept

    def _look_ahead(self) -> Ahead:
        trial, afters = self.trial, {id(own.after) for own in self.trial.flow.carries}
        for merge in trial.branches.merges:
            # A variable that keeps an old tensor at some steps could end as the kernel's copy.
            if id(merge.result) in afters and any(self._aliases.source(x)[1] for x in merge.sides):
                trial.branches.give_up(merge.where)
        ahead = Ahead(trial.numbers)
        for limit in trial.flow.limits:
            limit(ahead)
        trial.branches.check_both_taken(ahead)
        return ahead

    def call(self) -> Call:
        """Return the call with the inputs of all steps ahead."""
        xs = [own.stacked(self.ahead) for own in self.trial.flow.inputs]
        self.fusable.trace.drop_results()
        return self._call._replace(xs=xs, steps=self.ahead.steps)

    def first_state(self) -> list[Tensor]:
        """Return the state that the kernel starts from, which no later write will reach."""
        changed = self.trial.changed_storages
        state = [*self._call.init, *self._captured.before]
        return [x.clone() if storage_of(x) in changed else x for x in state] if changed else state

    def commit(self, steps: int, state: list[Tensor], ys: list[Tensor]) -> None:
        """Leave variables, tensors, lists and generators as the kernel's steps would have."""
        trial, carries, self.ahead.steps = self.trial, self.trial.flow.carries, steps
        self.fusable.check_before_backward([*state, *ys])
        results = Results(self.ahead, {}, dict(zip(trial.flow.outputs, ys, strict=True)))
        for carry, last in zip(carries, state, strict=False):
            key, is_written = id(carry.given), self._is_written(carry)
            if self._is_kept(carry):
                if is_written:
                    carry.original.copy_(last)
            elif carry.is_variable:
                if is_written:  # the first step has written to the tensor that it has found
                    carry.original.copy_(
                        results.stacked[key][0] if key in results.stacked else carry.given
                    )
                results.lasts[key] = _laid_out_as(last.clone() if is_written else last, carry.after)
        self._captured.put(state[len(carries) :])
        for frames in trial.indexing.tensors.values():
            frames.write_back(results)
        self._elements.put(results)
        trial.state.put(results)
        self.ahead.advance_generators(steps)
