"""Turns a trial into kernels that stand for the steps ahead, and a blueprint of the rest."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from torchnerv._compat.tensors import base_of, version
from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.aliases import Aliases
from torchnerv.autofuse.trial.blueprint import Blueprint, Job
from torchnerv.autofuse.trial.branches import takes_both
from torchnerv.autofuse.trial.context import NoTimeLoop, Unsteady
from torchnerv.autofuse.trial.elements import Elements
from torchnerv.autofuse.trial.flow import Carry, Effect, Results, Source, Stacked, copier
from torchnerv.autofuse.trial.frames import is_backward
from torchnerv.autofuse.trial.structures import leaves_of
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.compiler.frontend.effects.captured_state import CapturedState, load
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import Call
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.record import Record, check_before_backward
from torchnerv.loops.trees import Tree

_NO_TREE = Tree.of("carry", None)[0]
_MOST_COPIED_BYTES = 2**18


def _no_step(*_: Any) -> Any:
    raise NotImplementedError("only the loop's own code runs plain steps")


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
    parts: list[Any] = [*tensors, *state.growths, *state.lists.values(), *trial.lists.values()]
    for part in parts:
        part.connect(flow)
    for slots in tensors:
        flow.outputs |= {id(slot.value): slot.value for slot in slots.written}


def _cloned(source: Source) -> Source:
    return lambda objects: source(objects).clone()


def _kept_apart(stacked: Stacked) -> Stacked:
    """Return an input that later writes to its tensor leave alone, unless none are likely.

    A kernel's backward pass may read an input of which the original code saves nothing.
    """

    def frames(ahead: Ahead, objects: list[Any]) -> Tensor:
        if base_of(x := stacked(ahead, objects)) is None or x.is_inference():
            return x
        return x.clone() if x.nbytes <= _MOST_COPIED_BYTES or version(x) else x

    return frames


def _check_reads(reads: list[tuple[Source, Any]], results: Results) -> None:
    """Have the backward pass raise if an entry that a custom gradient reads has changed by then."""
    places = [(holder(results.objects), key) for holder, key in reads]
    tensors = [*results.state, *results.outputs.values()]
    check_before_backward([(*place, load(*place)) for place in places], tensors)


def _put_written(tensors: list[tuple[Source, bool]], results: Results) -> None:
    """Write the end of the state to the tensors from outside, some of which are statistics."""
    written = CapturedState().with_written({x(results.objects): own for x, own in tensors})
    written.put(results.state[-len(tensors) :])


class Proof:
    """What a trial has shown of the steps ahead. Making one raises `Unsupported` or `Learnt`.

    Args:
        lazy: For each list that may get placeholders, whether it is only ever stacked.
        before_planning: Is called if the step has no plan yet, and may raise to prevent one.

    Attributes:
        job: The kernels, ready to run.
        entries: How many of each step are taken from lists, or made for lists, one by one.
        watches: Those of the step, and of its custom gradients.
        unknown: The tensors that the step has read and that came from nowhere known, by their ids.
    """

    def __init__(
        self,
        trial: Trial,
        lazy: dict[int, bool],
        backend: str,
        before_planning: Callable[[Trace], None] | None,
    ) -> None:
        self.trial, flow = trial, trial.flow
        _connect(trial)
        carries, inputs = flow.carries, [own.given for own in flow.inputs]
        originals, afters = [own.original for own in carries], [own.after for own in carries]
        if not trial.recorder.events:
            raise NoTimeLoop("does no work on tensors")
        chosen = dispatch.check_mode([*originals, *inputs], backend)
        call = Call(_no_step, _NO_TREE, _NO_TREE, originals, [], 0, backend=chosen)
        given = [*(own.given for own in carries), *inputs]
        record = Record(call, trial.watch, trial.recorder, originals, given, afters)
        written = {x: own for x, own in record.written().items() if id(x) not in trial.givens}
        state = CapturedState().with_written(written)
        trace = record.traced(state)
        if any(map(vars, trial.givens.values())):
            raise Unsupported("keeps something in an attribute of a tensor")
        self._aliases = aliases = Aliases(trial)
        aliases.check(trace, [*written])
        lists = trial.state.lists.items()
        self.entries = sum(len(own.written) for key, own in lists if not lazy.get(key))
        self.entries += sum(len(own.slots) for own in trial.lists.values())
        self._elements = Elements(trial, aliases, trace.varying, lazy)
        if trial.has_drawn:  # the trial's own values are then not those of the kernel's first step
            replaced = (x.given for x in carries if self._is_written(x) and not self._is_kept(x))
            flow.outputs |= {id(given): given for given in replaced}
        if not trace.operations or not (carries or written or flow.outputs):
            raise NoTimeLoop("leaves no tensor for a kernel to compute")
        self.fusable = record.fusable(trace, state, [*flow.outputs.values()], before_planning)
        if not self.fusable.has_stable_carry:
            raise Unsteady("has state whose strides, or whose need of a gradient, keep changing")
        dispatch.check_kernel(call, self.fusable, backend)
        captured = self.fusable.captured
        self.unknown = {key: captured[key] for key in captured.keys() - trial.watch.seen.keys()}
        self.watches = [trial.watch, *record.backward_watches]
        tail, ahead = aliases.tail(), self._look_ahead()
        trains = any(x.requires_grad for x in (*afters, *flow.outputs.values()))
        blueprint = Blueprint(
            call._replace(init=[], reverse=self._is_mostly_backward()),
            self._firsts(written),
            [(_kept_apart(x.stacked) if trains else x.stacked, x.is_backward) for x in flow.inputs],
            [*flow.outputs],
            self._effects(written),
            tail,
            trace.has_tests,
            len(trial.items.tests),
            trial.inner_loops,
        )
        self.job = Job(blueprint, self.fusable.body, ahead, flow.objects)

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
            layouts = {(x.stride(), x.requires_grad) for x in (merge.result, *merge.sides)}
            if self.fusable.trace.reads_layout and len(layouts) > 1:
                trial.branches.give_up(merge.where)
        trial.branches.check_unused_work()
        ahead = Ahead(trial.numbers, trial.numbers.steps)
        for limit in trial.flow.limits:
            limit(ahead)
        for merge in trial.branches.with_gradients():
            if not takes_both(merge.condition, ahead):
                trial.branches.give_up(merge.where)
        return ahead

    def _is_mostly_backward(self) -> bool:
        """Whether fewer tensors must be flipped for a kernel that goes from their end."""
        flow, tensors = self.trial.flow, self.trial.indexing.tensors.values()
        backward = sum(own.is_backward for own in flow.inputs)
        backward += sum(is_backward(slot.index) for own in tensors for slot in own.written)
        return 2 * backward > len(flow.inputs) + len(flow.outputs)

    def _firsts(self, written: dict[Tensor, bool]) -> list[Source]:
        flow, changed = self.trial.flow, self.trial.changed_storages
        state = [(own.original, own.first) for own in flow.carries]
        state += ((x, flow.source(x)) for x in written)
        return [_cloned(first) if storage_of(x) in changed else first for x, first in state]

    def _effects(self, written: dict[Tensor, bool]) -> list[Effect]:
        trial, flow, found = self.trial, self.trial.flow, list[Effect]()
        if reads := [(flow.source(x), key) for x, key, _ in self.fusable.backward_reads]:
            found.append(partial(_check_reads, reads))
        for position, carry in enumerate(flow.carries):
            found += self._handed_back(position, carry)
        if written:
            found.append(
                partial(_put_written, [(flow.source(x), own) for x, own in written.items()])
            )
        found += (own.write_back() for own in trial.indexing.tensors.values() if own.written)
        return [*found, *self._elements.effects(), trial.state.put()]

    def _handed_back(self, position: int, carry: Carry) -> Iterator[Effect]:
        """Yield what leaves a carry's last value where the step leaves it."""
        flow, key, original = self.trial.flow, id(carry.given), carry.first
        is_written, is_kept = self._is_written(carry), self._is_kept(carry)
        if is_kept and is_written:
            yield lambda results: original(results.objects).copy_(results.state[position])
        if is_kept or not carry.is_variable:
            return
        if is_written and key in flow.outputs:  # the first step has written to what it has found
            yield lambda results: original(results.objects).copy_(results.stacked(key)[0])
        elif is_written:
            tried = flow.source(carry.given)
            yield lambda results: original(results.objects).copy_(tried(results.objects))
        if is_written or not carry.after.is_contiguous():
            copy = copier(carry.after)
            yield lambda results: results.lasts.update({key: copy(results.state[position])})
        else:
            yield lambda results: results.lasts.update({key: results.state[position]})
