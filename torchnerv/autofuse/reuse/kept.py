"""Keeps a proof, if guards can cover all that it rests on, and makes jobs of it for later runs."""

import gc
import re
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

from torchnerv._compat.tensors import has_sizes_from_values
from torchnerv.autofuse.reuse.guards import Guards
from torchnerv.autofuse.reuse.walk import VALUES, Walk, is_unique
from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.blueprint import Job
from torchnerv.autofuse.trial.branches import takes_both
from torchnerv.autofuse.trial.numbers import NUMBERS
from torchnerv.autofuse.trial.proof import Proof
from torchnerv.autofuse.trial.structures import holders_of, parts_of
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.compiler.frontend.recording.readings import shows_values_unseen
from torchnerv.compiler.frontend.trust import words
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.plans import KernelPlan
from torchnerv.loops.fusing.recorded_step import body_of
from torchnerv.loops.graphs.constant_work import ConstantWork, NotRepeatable

_STAND_INS = Trial.__module__.rpartition(".")[0]
_QUERY = re.compile("_?(is|get|are|current)_")
_COVERED_QUERIES = words(
    """is_tensor is_floating_point is_complex is_grad_enabled is_inference_mode_enabled is_available
    is_autocast_enabled is_compiling is_scripting is_tracing get_default_dtype"""
)
"""Any other such function of torch's may tell of a setting that no guard compares."""


def _within(items: Sequence[Any]) -> set[int]:
    """Return the ids of some objects, and of all that is inside those which are containers."""
    found, pending = set[int](), [*items]
    while pending:
        if type(item := pending.pop()) not in VALUES and id(item) not in found:
            found.add(id(item))
            pending += () if is_unique(item) else (parts_of(item) or {}).values()
    return found


def _check_record(proof: Proof) -> None:
    """Raise `NotRepeatable` if Python has learnt of a tensor's values in an unseen way."""
    recorder, constants = proof.trial.recorder, proof.fusable.trace.constants
    if (
        proof.unknown
        or proof.trial.state.arrays
        or any(map(shows_values_unseen, recorder.readings))
    ):
        raise NotRepeatable
    if any(has_sizes_from_values(own.operator.op, own.args) for own in constants):
        raise NotRepeatable


def _check_covered(trial: Trial, walk: Walk) -> None:
    """Raise `NotRepeatable` unless the walk has found all that the step has come to."""
    known = {*walk.entered, *trial.givens}
    known.update(key for made, _ in trial.copies.values() for key in holders_of(made))
    for item in (*trial.watch.seen.values(), *(holder for holder, _, _ in trial.watch.reads)):
        if is_unique(item) and callable(item):
            known.update(map(id, getattr(item, "__closure__", None) or ()))  # which has its class
            name = getattr(item, "__name__", "")
            if _QUERY.match(name) and name not in _COVERED_QUERIES:
                raise NotRepeatable
        is_ours = type(item).__module__.startswith(_STAND_INS)
        is_value = item is None or issubclass(type(item), NUMBERS)  # whose holder is covered
        if not (id(item) in known or is_value or is_ours or is_unique(item)):
            raise NotRepeatable


def _held_by(roots: Sequence[Any]) -> Iterator[Any]:
    """Yield the objects that some hold, short of classes, modules and the globals of functions."""
    met, pending = set[int](), [*roots]
    while pending:
        kind = type(item := pending.pop())
        if id(item) not in met and kind not in VALUES:
            met.add(id(item))
            if kind is FunctionType:
                pending += item.__closure__, item.__defaults__
            elif not is_unique(item):
                yield item
                pending += gc.get_referents(item)


class KeptProof:
    """A proof without the objects of its run. Making one raises `NotRepeatable` if it needs any.

    Args:
        roots: The function that was tried, and all that tells the loop's coming items.
    """

    def __init__(self, proof: Proof, roots: Sequence[Any]) -> None:
        trial, fusable, (blueprint, body, ahead, objects) = proof.trial, proof.fusable, proof.job
        _check_record(proof)
        lists = (entries.items for entries in trial.lists.values())
        walk = Walk(roots, proof.watches, _within([*roots, *lists, *trial.state.originals()]))
        _check_covered(trial, walk)
        self._guards, self._blueprint, self._ahead = Guards(walk), blueprint, ahead
        self._work = ConstantWork(fusable.trace, walk.objects, ())
        contexts = {id(holder) for holder, _, _ in fusable.backward_reads} - walk.entered.keys()
        self._positions = [
            None if id(item) in contexts else self._position(item, walk) for item in objects
        ]
        self._plan = KernelPlan(*body[:2]) if isinstance(body, FusedStep) else body.plan
        self._trace = fusable.trace.without_tensors()
        self._draws = None
        if trial.numbers.draws:
            conditions = [merge.condition for merge in trial.branches.with_gradients()]
            self._draws = trial.numbers, trial.flow.limits, conditions
        for item in _held_by(
            [blueprint.firsts, blueprint.inputs, blueprint.effects, ahead, self._draws]
        ):
            is_real = id(item) in walk.entered and parts_of(item) is not None
            if issubclass(type(item), Tensor | Trial) or (is_real and type(item) is not tuple):
                raise NotRepeatable

    def _position(self, item: Any, walk: Walk) -> int:
        if id(item) in walk.entered:
            return walk.entered[id(item)]
        if not issubclass(type(item), Tensor):
            raise NotRepeatable
        return self._work.position_of(item)

    def _look_ahead(self) -> Ahead | None:
        """Return the steps ahead, which are the same in each run but for Python's random draws."""
        if self._draws is None:
            return self._ahead
        numbers, limits, conditions = self._draws
        ahead = Ahead(numbers)
        for limit in limits:
            limit(ahead)
        is_as_tried = ahead.steps == self._ahead.steps
        return ahead if is_as_tried and all(takes_both(x, ahead) for x in conditions) else None

    def job(self, roots: Sequence[Any]) -> Job | None:
        """Return the job of a run, if that is like the one in which the proof was made."""
        if (found := self._guards.matched(roots)) is None or not (ahead := self._look_ahead()):
            return None
        call, trace = self._blueprint.call, self._trace.with_own_values()
        if (found := self._work.fill(trace.values, found, call.backend.device)) is None:
            return None
        objects = [{} if position is None else found[position] for position in self._positions]
        return Job(self._blueprint, body_of(self._plan, trace, call), ahead, objects)
