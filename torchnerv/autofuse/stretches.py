"""Runs the steps that a trial stands for in kernels, but for the last, which Python is to run.

That *tail* leaves all variables and aliases as the original code does. So it must take the same
path as the trial. Where that depends on a tensor's values, a kernel tries the tail too, and Python
gets the random numbers that it has had there.
"""

from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.autofuse.trial.blueprint import Job
from torchnerv.compiler.runtime.assumptions import BrokenAssumption, Script
from torchnerv.compiler.runtime.torch_parts import Draws
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.fused_step import FusedStep, Outcome
from torchnerv.loops.fusing.split_step import SplitStep


class Run(NamedTuple):
    """The steps that kernels have run.

    Attributes:
        outcome: The state after them, and their outputs.
        following: How many steps Python is to run next, with the `script` of their draws.
    """

    steps: int
    outcome: Outcome
    following: int
    script: Script


def _cuts(steps: int, most: int, first: int, likely: int) -> list[int]:
    """Return the steps at which stretches start, and the end of the last."""
    if not first:
        size = -(steps // (steps // -most))
        return [*range(0, steps, size), steps]
    cuts = [0] if likely <= first else _cuts(min(likely, steps), most, 0, 0)
    start = cuts[-1]
    while cuts[-1] < steps:
        cuts.append(min(cuts[-1] + min(max(first, (cuts[-1] - start) // 2), most), steps))
    return cuts


class Stretches:
    """The steps of a job, cut into the stretches that each run in one go.

    Args:
        first: The steps to run before the first look at whether the loop has ended, or 0 for all.
        likely: Those that the loop is likely to have, which need no such look before their end.
        tries_tail: Whether the kernels must show that the tail keeps to the trial's path.
        checks: Whether a kernel must have passed any self-check that its backend needs.
    """

    def __init__(self, job: Job, first: int, likely: int, tries_tail: bool, checks: bool) -> None:
        body, steps, tail = job.body, job.ahead.steps, job.blueprint.tail
        self._job, self._body, self._tail = job, body, tail
        self._tries_tail, self._checks = tries_tail, checks
        most = body.chunk_steps if isinstance(body, SplitStep) else steps
        self._cuts = _cuts(steps - tail, most, first, likely) + ([steps] if tries_tail else [])
        self._call = call = job.call(self._cuts[-1])
        self._order = slice(None, None, -1 if call.reverse else 1)
        sizes = [b - a for a, b in pairwise(self._cuts)][self._order]
        self._blocks = [
            x.split_with_sizes(sizes)[self._order] if len(sizes) > 1 else (x,) for x in call.xs
        ]
        self._draws = [Draws() for _ in sizes]

    def _part(self, start: int, stop: int) -> tuple[Call, Draws]:
        """Return the call for steps from `start` on, as far as they are in one stretch."""
        number = bisect_right(self._cuts, start) - 1
        first, end = self._cuts[number : number + 2]
        call, draws = self._call, self._draws[number]
        if end - first < call.steps:
            call = call._replace(xs=[blocks[number] for blocks in self._blocks], steps=end - first)
        draws.first = start - first
        return call.part(start - first, min(stop, end) - first), draws

    def run(self) -> Run:
        """Run as many steps as keep to the trial's path, but for the tail of those."""
        good, is_broken, tries_tail = self._job.ahead.steps, False, self._tries_tail
        state = self._job.first_state()
        starts, outcomes = [0], list[Outcome]([(state, [])])
        while (done := starts[-1]) < (good if tries_tail else good - self._tail):
            end = good - self._tail
            call, draws = self._part(done, end if done < end else good)
            try:
                outcomes.append(self._body.run(call, outcomes[-1][0], draws, self._checks))
                starts.append(done + call.steps)
            except BrokenAssumption as broken:
                good, is_broken = done + broken.step, broken.is_exact
                while starts[-1] > max(good - self._tail, 0):
                    del starts[-1], outcomes[-1]
                if isinstance(self._body, FusedStep):  # which has shown that the others hold
                    tries_tail = False
        steps = max(good - self._tail, 0)
        del outcomes[starts.index(steps) + 1 :]
        columns = zip(*(ys for _, ys in outcomes[1:][self._order]), strict=True)
        ys = [torch.cat(own) if len(own) > 1 else own[0] for own in columns]
        state, end = outcomes[-1][0], good + is_broken
        needs_script = self._body.has_draws and (is_broken or tries_tail)
        script = self._script(state, steps, end) if needs_script else []
        return Run(steps, (state, ys), end - steps, script)

    def _script(self, state: list[Tensor], start: int, stop: int) -> Script:
        script = Script()
        for step in range(start, stop):
            call, draws = self._part(step, step + 1)
            script += self._body.script(call, state, draws)
            del script[len(script) - self._job.blueprint.unseen_tests :]
            if step + 1 < stop:
                state = self._body.run(call, state, draws, False)[0]
        return script
