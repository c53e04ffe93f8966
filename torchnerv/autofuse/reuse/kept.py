"""Keeps a proof without the objects of its run, and makes jobs of it for later runs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchnerv.autofuse.reuse import coverage
from torchnerv.autofuse.reuse.guards import Guards
from torchnerv.autofuse.reuse.walk import VALUES, Walk, is_unique
from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.blueprint import Job
from torchnerv.autofuse.trial.branches import takes_both
from torchnerv.autofuse.trial.proof import Proof
from torchnerv.autofuse.trial.structures import parts_of
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.plans import KernelPlan
from torchnerv.loops.fusing.record import body_of
from torchnerv.loops.graphs.constant_work import ConstantWork, NotRepeatable


def _within(items: Sequence[Any]) -> set[int]:
    """Return the ids of some objects, and of all that is inside those which are containers."""
    found, pending = set[int](), [*items]
    while pending:
        if type(item := pending.pop()) not in VALUES and id(item) not in found:
            found.add(id(item))
            pending += () if is_unique(item) else (parts_of(item) or {}).values()
    return found


class KeptProof:
    """A proof for any run that is like its own. Making one may raise `NotRepeatable`.

    Args:
        roots: The function that was tried, and all that tells the loop's coming items.

    Attributes:
        is_for_any_length: Whether it also holds for runs with more or fewer steps.
    """

    def __init__(self, proof: Proof, roots: Sequence[Any]) -> None:
        trial, fusable, (blueprint, body, ahead, objects) = proof.trial, proof.fusable, proof.job
        coverage.check_record(proof)
        lists = (entries.items for entries in trial.lists.values())
        walk = Walk(roots, proof.watches, _within([*roots, *lists, *trial.state.originals()]))
        coverage.check_walk(trial, walk)
        self._blueprint, self._ahead, self._numbers = blueprint, ahead, trial.numbers
        self._conditions = [merge.condition for merge in trial.branches.with_gradients()]
        work = blueprint.firsts, blueprint.inputs, blueprint.effects, ahead, self._conditions
        reads_lists = trial.lists or coverage.holds_real_objects([trial.flow.limits], walk)
        self.is_for_any_length = not reads_lists
        if coverage.holds_real_objects(work, walk):
            raise NotRepeatable
        if trial.numbers.draws and not self.is_for_any_length:  # they too need the limits
            raise NotRepeatable
        self._limits = trial.flow.limits if self.is_for_any_length else []
        axes = coverage.time_axes(proof, walk) if self.is_for_any_length else {}
        self._counters = {
            position: number
            for place, number in trial.state.counting_attributes()
            for position in walk.positions_of(place.holder, place.key)
            if self.is_for_any_length and type(number.value) in (int, float)
        }
        self._guards = Guards(walk, axes, self._counters)
        self._work = ConstantWork(fusable.trace, walk.objects, ())
        self._bounds = [(self._position(x, walk), bound) for x, bound in trial.indexing.bounds]
        contexts = {id(holder) for holder, _, _ in fusable.backward_reads} - walk.entered.keys()
        self._positions = [None if id(x) in contexts else self._position(x, walk) for x in objects]
        self._plan = KernelPlan(*body[:2]) if isinstance(body, FusedStep) else body.plan
        self._trace = fusable.trace.without_tensors()

    def _position(self, item: Any, walk: Walk) -> int:
        if id(item) in walk.entered:
            return walk.entered[id(item)]
        if not issubclass(type(item), Tensor):
            raise NotRepeatable
        return self._work.position_of(item)

    def _look_ahead(self, steps: int, found: list[Any]) -> Ahead | None:
        """Return those among so many steps that take the trial's path, unless it ends early."""
        numbers, steps = self._numbers, min(steps, self._numbers.path_steps)
        for position, bound in self._bounds:
            steps = min(steps, bound.steps_within(found[position]))
        starts = {
            id(x): found[k] for k, x in self._counters.items() if repr(found[k]) != repr(x.value)
        }
        if steps == numbers.steps and not (numbers.draws or starts):
            return self._ahead
        if steps <= 0 or not self.is_for_any_length:
            return None
        ahead = Ahead(numbers, steps, starts)
        for limit in self._limits:
            limit(ahead)
        is_whole = ahead.steps == steps and all(takes_both(x, ahead) for x in self._conditions)
        return ahead if is_whole else None

    def job(self, roots: Sequence[Any], steps: int) -> Job | None:
        """Return the job for up to so many steps, if the run is like that of the proof."""
        if (found := self._guards.matched(roots)) is None:
            return None
        call, trace = self._blueprint.call, self._trace.with_own_values()
        found = self._work.fill(trace.values, found, call.backend.device)
        if found is None or (ahead := self._look_ahead(steps, found)) is None:
            return None
        objects: list[Any] = [
            {} if position is None else found[position] for position in self._positions
        ]
        return Job(self._blueprint, body_of(self._plan, trace, call), ahead, objects)
