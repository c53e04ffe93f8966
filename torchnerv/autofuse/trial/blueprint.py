"""What a proof says kernels are to do: where their tensors come from, and where results go."""

from typing import Any, NamedTuple

from torch import Tensor

from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.flow import Effect, Results, Source, Stacked
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.split_step import SplitStep


class Blueprint(NamedTuple):
    """The work around a loop's kernels. It has no real object, so it can serve for several runs.

    Attributes:
        call: The kernels' call, without its tensors.
        firsts: Each gives a tensor of the first state, which no later write will reach.
        inputs: Each gives those of many steps, with whether the last step's comes first.
        outputs: The key of each output among the `Results`.
        effects: They leave variables, tensors and lists as the kernels' steps would have.
        tail: How many of the steps ahead Python is to run at the end.
        has_tests: Whether the step tests tensors, and `unseen_tests`: how often on numbers.
        inner_loops: The file and the line of each loop within the step.
    """

    call: Call
    firsts: list[Source]
    inputs: list[tuple[Stacked, bool]]
    outputs: list[int]
    effects: list[Effect]
    tail: int
    has_tests: bool
    unseen_tests: int
    inner_loops: set[tuple[str, int]]


class Job(NamedTuple):
    """A blueprint with the kernels and the real objects of one run.

    Attributes:
        ahead: The steps that take the trial's path, unless a test of tensors has another answer.
    """

    blueprint: Blueprint
    body: FusedStep | SplitStep
    ahead: Ahead
    objects: list[Any]

    def call(self, steps: int) -> Call:
        """Return the call with the inputs of so many steps."""
        call, ahead, xs = self.blueprint.call, self.ahead.first(steps), []
        for stacked, is_backward in self.blueprint.inputs:
            x = stacked(ahead, self.objects)
            xs.append(x if is_backward == call.reverse else x.flip(0))
        return call._replace(xs=xs, steps=steps)

    def first_state(self) -> list[Tensor]:
        return [first(self.objects) for first in self.blueprint.firsts]

    def commit(self, steps: int, state: list[Tensor], ys: list[Tensor]) -> None:
        """Leave variables, tensors, lists and generators as so many steps would have."""
        blueprint, ahead = self.blueprint, self.ahead.first(steps)
        outputs = dict(zip(blueprint.outputs, ys, strict=True))
        results = Results(ahead, self.objects, state, outputs, blueprint.call.reverse, {}, {})
        for effect in blueprint.effects:
            effect(results)
        ahead.advance_generators(steps)
