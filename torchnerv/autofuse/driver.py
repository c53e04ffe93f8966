"""Gives a loop its items, and between the steps that Python runs lets kernels run others.

The loop's own code runs the first step. A trial then shows what the next one does, and for how
many steps that holds. Kernels run those but the last few, and the loop goes on as it is written.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from itertools import islice
from types import FunctionType
from typing import Any

import torch

from torchnerv._compat.modes import (
    may_be_checkpointed,
    saving_with_hooks,
)
from torchnerv.autofuse.auto import worth
from torchnerv.autofuse.auto.hindrances import hindrance
from torchnerv.autofuse.auto.rationing import Rationed
from torchnerv.autofuse.auto.retries import MOST_UNSTEADY, Retries, TooShort
from torchnerv.autofuse.iterators import ENDLESS, Upcoming, rest_of, upcoming
from torchnerv.autofuse.prover import Prover
from torchnerv.autofuse.records import LoopRecord
from torchnerv.autofuse.stretches import Run, Stretches
from torchnerv.autofuse.trial.blueprint import Job
from torchnerv.autofuse.trial.context import NoTimeLoop
from torchnerv.autofuse.trial.trial import Ends
from torchnerv.compiler.ir import verifier
from torchnerv.compiler.runtime.assumptions import SameDraws, Script
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError
from torchnerv.loops.auto import costs
from torchnerv.loops.fusing.fused_step import NotTrusted


def _generator_states() -> list[torch.Tensor]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [generator.get_state() for generator in (torch.default_generator, *on_gpus)]


class Driver:
    """One run of a loop.

    Args:
        step: The loop's body as a function for a trial. Its closure has the loop's variables.
    """

    def __init__(self, fusion: Any, record: LoopRecord, step: FunctionType, iterator: Any) -> None:
        self._fusion, self._record, self._iterator = fusion, record, iterator
        self._is_auto, self._step = fusion.backend == "auto", step
        self._memory = record.memory_of(step)

    def runs(self) -> Iterator[Iterator[Any]]:
        """Yield iterators over the items of the steps that Python is to run, each in its turn."""
        if (yield from self._first_steps()):
            yield from self._turns()
        yield rest_of(self._iterator)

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

    def _first_steps(self) -> Generator[Any, None, bool]:
        """Yield the items before the first trial, and return whether that is to be made."""
        record, memory, iterator = self._record, self._memory, self._iterator
        if not memory.is_time_loop and worth.is_passed_over(memory, record.length or ENDLESS):
            record.cause = memory.cause
            return False
        fused_before = self._fusion.fused_steps
        states = _generator_states() if memory.fewest_steps else []
        yield islice(iterator, 1)
        if self._fusion.fused_steps - fused_before >= worth.LONG_INNER_LOOP:
            record.cause, record.is_time_loop = "it has a fused loop inside it", False
            return False
        if states and self._is_passed_over(not all(map(torch.equal, states, _generator_states()))):
            record.cause = memory.cause
            return False
        if cause := hindrance():
            record.cause = cause
            return False
        wait = memory.unsteady_steps
        if record.site.may_end and states:
            wait = max(wait, int(min(memory.fewest_steps, worth.LONGEST_WAIT)))
        if wait and not memory.draws and self._goes_by_memory():
            record.cause = memory.cause
            yield islice(iterator, min(wait, (record.length or ENDLESS) - 1))
        is_retry = memory.passed and memory.fewest_steps == math.inf
        memory.passed, memory.retries = 0, memory.retries + 1 if is_retry else 0
        return True

    def _turns(self) -> Iterator[Any]:
        """Run kernels for as long as they may pay, and yield the items between them."""
        self._prover = Prover(self._step, self._record.site, self._memory, self._fusion.backend)
        self._balance, self._waited, self._turn = worth.Balance(), self._memory.fewest_steps, 0
        iterator, retries, refused_steps = self._iterator, Retries(), 0
        while (items := upcoming(iterator)) and items.count_ >= self._fewest_items():
            try:
                steps, script, following = self._run_kernels(items)
            except Rationed as cause:
                self._record.cause = f"it {cause.reason}"
                return None
            except Unsupported as cause:
                self._note(cause, items)
                following = retries.after_refusal(cause, self._prover.same_path, items.count_)
                if following >= items.count_:
                    return self._give_up(cause)
                refused_steps += following
                yield islice(iterator, following)
                continue
            if self._turn == 1 and 0 < refused_steps < MOST_UNSTEADY:
                self._memory.unsteady_steps = refused_steps
            with SameDraws(script).replaying() if script else nullcontext():
                yield islice(iterator, following)
            pause = retries.after_kernel(self._has_paid)
            if items.count_ - steps - following - pause < worth.FEWEST_STEPS:
                return None
            # The first step on another path is often the last, or the only one.
            yield islice(iterator, pause or 1)

    def _fewest_items(self) -> int:
        return max(worth.FEWEST_STEPS - 1, worth.FEWEST_GROUPS * self._prover.period)

    def _note(self, cause: Unsupported, items: Upcoming) -> None:
        record, memory = self._record, self._memory
        record.cause = f"it {cause.reason}"
        if cause.place and cause.place[1:] != (record.site.file, record.site.line):
            record.cause += f", at {cause.place[1]}:{cause.place[2]}"
        record.is_time_loop = not isinstance(cause, NoTimeLoop)
        if not record.fused_steps:
            if isinstance(cause, TooShort) and cause.steps >= items.count_:
                memory.fewest_steps = cause.fewest + 1
            else:
                memory.fewest_steps = costs.SHORT if isinstance(cause, Ends) else math.inf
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
        is_at_fault = record.is_time_loop and not isinstance(cause, Ends | TooShort)
        if is_at_fault and not (self._is_auto or record.fused_steps):
            raise BackendError(
                f'backend="{self._fusion.backend}" cannot run the loop at {site.file}:{site.line}, '
                f'since {record.cause}. With backend="auto", such a loop runs as it is written.'
            ) from None

    def _kernel_steps(self, items: Upcoming) -> tuple[Job, Run, float]:
        """Run the next steps that are alike in kernels, but change nothing yet.

        Returns:
            Their job, what it has made, and the steps from which it pays.
        """
        site = self._record.site
        job, (fewest, first_stretch, refusal) = self._prover.job(items, self._turn)
        if fewest == math.inf and refusal:  # which is kept, and must not get a traceback
            raise Unsupported(refusal.reason, refusal.cure, refusal.place)
        if fewest == math.inf:
            raise TooShort("is faster in torch's own operations", 0, fewest)
        period = self._prover.period
        steps, needed = job.ahead.steps * period, (fewest + job.blueprint.tail) * period
        if steps < needed:
            reason = "takes another path every few steps"
            if steps + period > items.count_ or items.count_ < min(needed, 2 * steps):
                steps, reason = items.count_, f"pays only from about {needed + 1:.0f} steps"
            raise TooShort(reason, steps, needed)
        tries_tail = job.blueprint.has_tests or site.may_be_caught
        first = first_stretch if site.may_end else 0
        # The stretches decide which random numbers a step gets, and what a checkpoint saves.
        learns = first and not (self._turn or job.body.has_draws or saving_with_hooks())
        likely = worth.likely_steps(self._memory) if learns else 0
        run = Stretches(job, first, likely, tries_tail, self._is_auto).run()
        if learns:
            self._memory.reached.append(run.steps)
        return job, run, fewest * period

    def _run_kernels(self, items: Upcoming) -> tuple[int, Script, int]:
        """Advance the loop by kernels, or raise `Unsupported`.

        Returns:
            By how many steps, the draws of those that Python must run next, and their number.
        """
        try:
            job, run, fewest = self._kernel_steps(items)
        except NotTrusted:
            raise Unsupported("has a kernel that has failed its self-check") from None
        except Exception as error:  # such as a lack of memory, which the plain loop may not meet
            if isinstance(error, Unsupported | BackendError) or verifier.enabled:
                raise
            first_line = str(error).partition("\n")[0][:120]
            raise Unsupported(f"fails in a kernel ({type(error).__name__}: {first_line})") from None
        steps = run.steps * (period := self._prover.period)
        record, self._has_paid = self._record, steps >= max(fewest, worth.FEWEST_STEPS)
        self._balance.add_kernel(steps, fewest)
        self._remember_balance()
        if steps:
            job.commit(run.steps, *run.outcome)
            items.skip(steps)
            self._turn += 1
            record.fused_steps += steps
            record.cause = ""
            record.inner_loops |= job.blueprint.inner_loops
            self._fusion.note_fused(steps)
        elif not record.fused_steps:
            record.cause = "it has a test of tensors whose answer keeps changing"
        return steps, run.script, run.following * period
