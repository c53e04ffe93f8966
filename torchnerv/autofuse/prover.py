"""Finds the kernels for a loop's next steps: by a proof that was kept, or else by trials."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from torchnerv._compat.modes import ambient_modes, in_function_mode, saving_with_hooks
from torchnerv._compat.modules import global_hooks
from torchnerv.autofuse.auto import worth
from torchnerv.autofuse.auto.rationing import Rationed
from torchnerv.autofuse.iterators import Upcoming
from torchnerv.autofuse.ownership import is_alone, lazy_lists
from torchnerv.autofuse.records import Memory, Site
from torchnerv.autofuse.reuse.kept import KeptProof
from torchnerv.autofuse.trial.blueprint import Job
from torchnerv.autofuse.trial.context import Learnt, Unsteady
from torchnerv.autofuse.trial.layouts import Hints
from torchnerv.autofuse.trial.proof import Proof
from torchnerv.autofuse.trial.routes import KeptHints
from torchnerv.autofuse.trial.trial import Ends, Trial
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.graphs.constant_work import NotRepeatable

_MOST_TRIALS = 24  # of one step, each of which has learnt something
_MOST_STEPS = 2**24  # beyond which a loop is taken to end by an exception
_VARIANTS = 4  # of the proofs that are kept for the same steps, as for several batch sizes


class Prover:
    """Finds the jobs of one run of a loop.

    Args:
        step: The loop's body as a function for a trial. Its closure has the loop's variables.

    Attributes:
        same_path: For how many steps the path of the last trial holds, or 0 if for all.
        period: How many of the loop's steps are one step of a job. It is over 1 where the path
            repeats only after so many, as with `if t % 4 == 0` or `ring[t % 4] = h`.
    """

    def __init__(self, step: FunctionType, site: Site, memory: Memory, backend: str) -> None:
        self._step, self._site, self._memory, self._backend = step, site, memory, backend
        self.same_path, self._asked_period, self.period = 0, 1, memory.period
        self._rations = memory.rations if backend == "auto" and not saving_with_hooks() else None
        self._keeps: bool | None = None  # whether this run's proofs are kept, once it has one

    def job(self, items: Upcoming, turn: int) -> tuple[Job, worth.Estimate]:
        """Return the job for the next items, after so many others, or raise `Unsupported`."""
        self._asked_period = 1
        try:
            found = self._job(items, turn)
        except (Unsteady, Ends, Rationed):
            raise
        except Unsupported:
            if grouped := self._grouped(items, turn):
                return grouped
            raise
        return (found[0].ahead.steps < self._asked_period and self._grouped(items, turn)) or found

    def _grouped(self, items: Upcoming, turn: int) -> tuple[Job, worth.Estimate] | None:
        """Return a job with the period that the last trial has asked for, if there is one."""
        if self.period > 1 or self._asked_period == 1:
            return None
        memory, before = self._memory, (self._memory.hints, self.same_path)
        memory.hints, self.period = {}, self._asked_period
        try:
            found = self._job(items, turn)
        except Unsupported:
            (memory.hints, self.same_path), self.period = before, 1
            return None
        memory.period = self.period
        return found

    def _job(self, items: Upcoming, turn: int) -> tuple[Job, worth.Estimate]:
        memory, step, self.same_path = self._memory, self._step, 0
        may_end = self._site.may_end or items.count_ > _MOST_STEPS
        steps = min(items.count_, worth.horizon(turn)) if may_end else items.count_
        steps //= self.period
        alone = (*map(is_alone, step.__closure__ or ()),)
        lazy, roots = lazy_lists(step, self._site, alone), (step, items.state)
        # A checkpoint's two passes must save the same tensors, and modes and hooks may do anything.
        may_reuse = not (saving_with_hooks() or in_function_mode() or global_hooks())
        key = self.period, alone, (*lazy.values(),), ambient_modes()
        for own in ((key, items.count_), (key, turn, None)) if may_reuse else ():
            for kept, estimate in memory.proofs.get(own, ()):
                if job := kept.job(roots, steps):
                    memory.reuse.note_hit()
                    return job, estimate
        cells = zip(step.__closure__ or (), alone, strict=True)
        unshared = {id(cell.cell_contents) for cell, is_unshared in cells if is_unshared}
        if self._rations:
            self._rations.before_trial()
        proof = self._by_any_hints(items, steps, turn, lazy, unshared)
        memory.rations.note(proof.fusable)
        is_auto, is_kept = self._backend == "auto", False
        if self._keeps is None:
            self._keeps = may_reuse and memory.reuse.is_worth_keeping()
        if self._keeps:
            is_kept = self._keep(proof, roots, (key, items.count_), (key, turn, None))
        estimate = worth.estimate(proof, is_auto, is_kept and memory.reuse.is_likely)
        proof.fusable.trace.drop_results()
        return proof.job, estimate

    def _keep(self, proof: Proof, roots: tuple[Any, ...], *keys: Hashable) -> bool:
        """Keep a proof under the key of its length, and if it may serve others, under the next."""
        try:
            kept = KeptProof(proof, roots)
        except NotRepeatable:
            return False
        proofs, entry = (
            self._memory.proofs,
            (kept, worth.estimate(proof, self._backend == "auto", True)),
        )
        for key in keys[: 1 + kept.is_for_any_length]:
            proofs.put(key, [entry, *proofs.get(key, [])][:_VARIANTS])
        return True

    def _by_any_hints(self, items: Upcoming, steps: int, turn: int, *variables: Any) -> Proof:
        """Return a proof by the hints of an earlier run, or else by none."""
        if kept := self._memory.hints.get(turn):
            if not kept.needs_paces and (
                proof := self._unpaced(kept, items, steps, turn, *variables)
            ):
                return proof
            try:
                return self._proof(kept.followed(self._step), items, steps, turn, *variables)
            except (Ends, Rationed):
                raise
            except Unsupported:
                pass
        return self._proof(Hints(), items, steps, turn, *variables)

    def _unpaced(
        self, kept: KeptHints, items: Upcoming, steps: int, turn: int, *variables: Any
    ) -> Proof | None:
        """Return a proof for any start of the attributes that count, if they decide nothing."""
        known = self._memory.hints
        if not (hints := kept.followed(self._step)).unpace_attributes():
            return None
        known.pop(turn, None)  # so that the trial's are kept
        with suppress(Unsupported):
            proof = self._proof(hints, items, steps, turn, *variables)
            if not proof.trial.numbers.guards:
                return proof
        known[turn] = kept._replace(needs_paces=True)
        return None

    def _proof(
        self,
        hints: Hints,
        items: Upcoming,
        steps: int,
        turn: int,
        lazy: dict[int, bool],
        unshared: set[int],
    ) -> Proof:
        """Try the next step until the hints are right for it, or raise `Unsupported`."""
        has_learnt, unknown = False, None
        for _ in range(_MOST_TRIALS):
            trial = Trial(self._step, steps, hints, unshared)
            try:
                trial.run(items.group(trial, self.period))
                gate = partial(self._rations.before_planning, steps) if self._rations else None
                proof = Proof(trial, lazy, self._backend, gate)
            except Learnt:
                has_learnt = True
                continue
            finally:
                held, period = trial.numbers.steps, trial.numbers.period
                self.same_path = held * self.period if held < steps else 0
                may_group = worth.may_group(period, len(trial.recorder.events), steps)
                self._asked_period = period if may_group else 1
                self._memory.draws |= trial.has_drawn
            if proof.unknown and proof.unknown.keys() != (unknown or {}).keys():
                if unknown is not None:
                    raise Unsupported("depends on something that changes unseen")
                unknown = proof.unknown
                continue
            if has_learnt or turn not in self._memory.hints:
                self._memory.hints[turn] = KeptHints.of(hints, self._step, trial.watch)
            return proof
        raise Unsupported("changes other things at each try")
