"""The carries and inputs that a trial finds for a kernel, and what that kernel leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.context import Unsteady


class Carry(NamedTuple):
    """A tensor that one step hands to the next.

    Attributes:
        original: The one that the last real step has left.
        given, after: What the tried step has got in its place, and what it has left.
        is_variable: Whether it is in a variable or attribute, and not an earlier step's output.
    """

    original: Tensor
    given: Tensor
    after: Tensor
    is_variable: bool


class Input(NamedTuple):
    """A tensor that is another at each step, and that is known before the kernel runs.

    Attributes:
        given: What the tried step has got.
        stacked: Returns those of all steps ahead, with time first.
        each: Returns them as the original code would get them, unless they are made of numbers.
    """

    given: Tensor
    stacked: Callable[[Ahead], Tensor]
    each: Callable[[Ahead], Sequence[Tensor]] | None = None


class Snapshot(NamedTuple):
    """A copy that a trial makes where the original code has a view of some `sources`.

    Attributes:
        position: The number of operations that were recorded up to then.
    """

    result: Tensor
    sources: Sequence[Tensor]
    position: int


@dataclass
class Flow:
    """What a kernel is to take and to give.

    Attributes:
        outputs: The tensors of which it stacks all steps' values, by their ids.
        limits: Each lowers the steps ahead to those for which an input is like the tried one.
    """

    carries: list[Carry] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    outputs: dict[int, Tensor] = field(default_factory=dict)
    limits: list[Callable[[Ahead], None]] = field(default_factory=list)

    def carry(self, original: Tensor, given: Tensor, after: Any, is_variable: bool) -> None:
        """Add a carry, unless the next step would get another kind of tensor."""
        if not isinstance(after, Tensor) or not are_alike(original, after):
            raise Unsteady("has state whose shape or type changes from step to step")
        self.carries.append(Carry(original, given, after, is_variable))


def are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device


class Results(NamedTuple):
    """What a kernel has made in the steps `ahead`.

    Attributes:
        lasts: The last value of each carry, by the id of the tensor that the trial has given.
        stacked: The values of each output, with time first, by its id.
    """

    ahead: Ahead
    lasts: dict[int, Tensor]
    stacked: dict[int, Tensor]
