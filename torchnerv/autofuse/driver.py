"""Gives a loop its items, and between the steps that Python runs lets kernels run others.

The loop's own code runs the first step. A trial then shows what the next one does, and for how
many steps that holds. Kernels run those but the last few, and the loop goes on as it is written.
"""

import bdb
import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from types import FunctionType
from typing import Any

import torch

from torchnerv._compat.modes import in_dispatch_mode, may_be_checkpointed, saving_with_hooks
from torchnerv.autofuse import pending, worth
from torchnerv.autofuse.iterators import ENDLESS, Upcoming, upcoming
from torchnerv.autofuse.records import LoopRecord
from torchnerv.autofuse.stretches import Run, Stretches
from torchnerv.autofuse.trial.context import Learnt, NoTimeLoop, Unsteady
from torchnerv.autofuse.trial.layouts import Hints
from torchnerv.autofuse.trial.proof import Proof
from torchnerv.autofuse.trial.routes import KeptHints
from torchnerv.autofuse.trial.trial import Ends, Trial
from torchnerv.compiler.frontend.effects.captured_state import load
from torchnerv.compiler.frontend.effects.snapshot import ABSENT
from torchnerv.compiler.runtime.assumptions import SameDraws
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError
from torchnerv.loops.auto import costs
from torchnerv.loops.fusing.fused_step import NotTrusted

_MOST_TRIALS = 24  # of one step, each of which has learnt something
_MOST_REFUSALS, _MOST_UNSTEADY = 2, 4


class _TooShort(Unsupported):
    """A kernel would not pay for the steps that take the trial's path."""

    def __init__(self, reason: str, steps: int, fewest: float) -> None:
        super().__init__(reason)
        self.steps, self.fewest = steps, fewest


def _is_debugged() -> bool:
    if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
        return True
    monitoring: Any = getattr(sys, "monitoring", None)
    return "pydevd" in sys.modules or bool(monitoring and monitoring.get_tool(0))


def _references(cell: Any) -> int:
    return sys.getrefcount(cell.cell_contents)


_ALONE = _references((lambda value: lambda: value)([]).__closure__[0])  # type: ignore[index]


def _generator_states() -> list[torch.Tensor]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [generator.get_state() for generator in (torch.default_generator, *on_gpus)]


class Driver:
    """One run of a loop.

    Args:
        step: The loop's body as a function for a trial. Its closure has the loop's variables.
    """

    def __init__(self, fusion: Any, record: LoopRecord, step: FunctionType, iterator: Any) -> None:
        self._fusion, self._record, self._step, self._iterator = fusion, record, step, iterator
        self._is_auto, self._turn = fusion.backend == "auto", 0
        self._memory, self._balance = record.memory_of(step), worth.Balance()
        self._waited = self._memory.fewest_steps

    def items(self) -> Iterator[Any]:
        """Yield the items of the steps that Python is to run."""
        yield from self._while_kernels_may_pay()
        yield from self._iterator

    def _is_passed_over(self, has_drawn: bool) -> bool:
        memory, length = self._memory, self._record.length
        memory.draws |= has_drawn
        return self._goes_by_memory() and worth.is_passed_over(memory, length or ENDLESS)

    def _goes_by_memory(self) -> bool:
        """Earlier runs must decide neither on random numbers, nor on one pass of a checkpoint."""
        memory = self._memory
        if not self._is_auto or saving_with_hooks():
            return False
        return not (memory.draws and (memory.has_launched or may_be_checkpointed()))

    def _while_kernels_may_pay(self) -> Iterator[Any]:
        record, memory, iterator = self._record, self._memory, self._iterator
        if not memory.is_time_loop and worth.is_passed_over(memory, record.length or ENDLESS):
            record.cause = memory.cause
            return
        fused_before = self._fusion.fused_steps
        states = _generator_states() if memory.fewest_steps else []
        yield from islice(iterator, 1)
        if self._fusion.fused_steps - fused_before >= worth.LONG_INNER_LOOP:
            record.cause, record.is_time_loop = "it has a fused loop inside it", False
            return
        if in_dispatch_mode() or _is_debugged():
            record.cause = "it runs under a debugger, or a mode of torch that sees each operation"
            return
        if states and self._is_passed_over(not all(map(torch.equal, states, _generator_states()))):
            record.cause = memory.cause
            return
        if record.site.may_end and states and not memory.draws and self._goes_by_memory():
            record.cause = memory.cause
            yield from islice(iterator, int(min(memory.fewest_steps, worth.LONGEST_WAIT)))
        memory.passed, refusals, unsteady, pause = 0, 0, 0, 0
        while (items := upcoming(iterator)) and items.count_ >= worth.FEWEST_STEPS - 1:
            try:
                run = self._run_kernels(items)
            except Unsupported as cause:
                self._note(cause)
                if isinstance(cause, _TooShort):
                    pause = max(1, 4 * pause)
                    following = max(cause.steps, pause) if cause.fewest < items.count_ else ENDLESS
                else:
                    unsteady += isinstance(cause, Unsteady)
                    refusals += not isinstance(cause, Unsteady)
                    is_final = refusals == _MOST_REFUSALS or unsteady == _MOST_UNSTEADY
                    is_final = is_final or isinstance(cause, NoTimeLoop | Ends)
                    following = ENDLESS if is_final else self._same_path
                if following >= items.count_:
                    return self._give_up(cause)
                yield from islice(iterator, following)
                continue
            if self._has_paid:
                refusals = unsteady = 0
            with SameDraws(run.script).replaying() if run.script else nullcontext():
                yield from islice(iterator, run.following)
            pause = 0 if self._has_paid else max(1, 4 * pause)
            del run
            yield from islice(iterator, min(pause, items.count_))

    def _note(self, cause: Unsupported) -> None:
        record, memory = self._record, self._memory
        record.cause = f"it {cause.reason}"
        if cause.place and cause.place[1:] != (record.site.file, record.site.line):
            record.cause += f", at {cause.place[1]}:{cause.place[2]}"
        record.is_time_loop = not isinstance(cause, NoTimeLoop)
        if not record.fused_steps:
            is_short = isinstance(cause, _TooShort) and cause.steps >= self._remaining
            memory.fewest_steps = cause.fewest + 1 if is_short else math.inf  # type: ignore[attr-defined]
            memory.fewest_steps = costs.SHORT if isinstance(cause, Ends) else memory.fewest_steps
            memory.cause, memory.is_time_loop = record.cause, record.is_time_loop
        if not isinstance(cause, Ends):
            self._balance.add_refusal()
            if record.fused_steps:
                self._remember_balance()

    def _remember_balance(self) -> None:
        memory, may_end = self._memory, self._record.site.may_end
        memory.fewest_steps = self._balance.wait_after(self._waited, may_end)
        memory.cause, memory.is_time_loop = "it ends, or takes another path, within few steps", True
        memory.has_launched = True

    def _give_up(self, cause: Unsupported) -> None:
        record, site = self._record, self._record.site
        is_at_fault = record.is_time_loop and not isinstance(cause, Ends | _TooShort)
        if is_at_fault and not (self._is_auto or record.fused_steps):
            raise BackendError(
                f'backend="{self._fusion.backend}" cannot run the loop at {site.file}:{site.line}, '
                f'since {record.cause}. With backend="auto", such a loop runs as it is written.'
            ) from None

    def _unshared(self) -> set[int]:
        """Return the ids of the objects that one of the loop's variables alone refers to."""
        cells = [cell for cell in self._step.__closure__ or () if load(cell, 0) is not ABSENT]
        return {id(cell.cell_contents) for cell in cells if _references(cell) == _ALONE}

    def _lazy_lists(self, unshared: set[int]) -> dict[int, bool]:
        """Return the lists that may get placeholders, and replace those in all others."""
        step, lists, found = self._step, self._record.site.lists, {}
        for name, cell in zip(step.__code__.co_freevars, step.__closure__ or (), strict=True):
            if type(load(cell, 0)) is list:
                if name in lists and id(cell.cell_contents) in unshared:
                    found[id(cell.cell_contents)] = lists[name]
                else:
                    pending.filled(cell.cell_contents)
        return found

    def _proof(self, items: Upcoming, steps: int, hints: Hints) -> Proof:
        """Try the next step until the hints are right for it, or raise `Unsupported`."""
        unshared = self._unshared()
        lazy, has_learnt, unknown = self._lazy_lists(unshared), False, None
        for _ in range(_MOST_TRIALS):
            trial = Trial(self._step, steps, hints, unshared)
            try:
                trial.run(items.item)
                proof = Proof(trial, lazy, self._fusion.backend)
            except Learnt:
                has_learnt = True
                continue
            finally:
                self._same_path = trial.numbers.steps if trial.numbers.steps < steps else 1
                self._memory.draws |= trial.has_drawn
            if proof.unknown and proof.unknown.keys() != (unknown or {}).keys():
                if unknown is not None:
                    raise Unsupported("depends on something that changes unseen")
                unknown = proof.unknown
                continue
            if has_learnt or self._turn not in self._memory.hints:
                self._memory.hints[self._turn] = KeptHints.of(hints, self._step, trial.watch)
            return proof
        raise Unsupported("changes other things at each try")

    def _run_kernels(self, items: Upcoming) -> Run:
        """Run the next steps that are alike in kernels, or raise `Unsupported`."""
        record, site, self._same_path = self._record, self._record.site, 1
        self._remaining = steps = items.count_
        if site.may_end:
            steps = min(steps, worth.horizon(self._turn))
        proof = None
        if kept := self._memory.hints.get(self._turn):
            try:
                proof = self._proof(items, steps, kept.followed(self._step))
            except Ends:
                raise
            except Unsupported:
                pass
        proof = proof or self._proof(items, steps, Hints())
        fusable, steps = proof.fusable, proof.ahead.steps
        fewest = proof.tail + (worth.fewest_steps(fusable) if self._is_auto else 2)
        if steps < fewest:
            if fewest == math.inf:
                raise fusable.body.refusal or _TooShort(
                    "is faster in torch's own operations", 0, fewest
                )
            reason = "takes another path every few steps"
            if steps >= items.count_:
                reason = f"pays only from about {fewest + 1:.0f} steps"
            raise _TooShort(reason, steps, fewest)
        first = costs.first_stretch(fusable) if site.may_end and fusable.trace.has_tests else None
        stretches = Stretches(
            fusable.body,
            proof.call(),
            proof.tail,
            first,
            self._is_auto,
            len(proof.trial.items.tests),
        )
        try:
            run = stretches.run(proof.first_state(), fusable.trace.has_tests or site.may_be_caught)
        except NotTrusted:
            raise Unsupported("has a kernel that has failed its self-check") from None
        self._has_paid = run.steps >= max(fewest - proof.tail, worth.FEWEST_STEPS)
        self._balance.add_kernel(run.steps, fewest - proof.tail)
        self._remember_balance()
        if run.steps:
            proof.commit(run.steps, *run.outcome)
            items.skip(run.steps)
            self._turn += 1
            record.fused_steps += run.steps
            record.cause = ""
            self._fusion.note_fused(record, run.steps, proof.trial.inner_loops)
        elif not record.fused_steps:
            record.cause = "it has a test of tensors whose answer keeps changing"
        return run
