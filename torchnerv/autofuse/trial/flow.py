"""The carries and inputs that a trial finds for a kernel, and what that kernel leaves.

What is done around the kernel is kept as functions, which may serve for later runs of the loop. So
they hold no real object, but find each by a `Source`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.context import Unsteady
from torchnerv.autofuse.trial.numbers import NUMBERS
from torchnerv.compiler.frontend.effects.objects import ATOMS

IMMUTABLE = ATOMS - {slice, object}

Source = Callable[[list[Any]], Any]
"""Gives an object for one run, from the list that stands for `Flow.objects` in it."""

Stacked = Callable[[Ahead, list[Any]], Tensor]
"""Gives an input's values at the steps ahead, with time first, from that list."""


class Carry(NamedTuple):
    """A tensor that one step hands to the next.

    Attributes:
        original: The one that the last real step has left, and `first`: its source.
        given, after: What the tried step has got in its place, and what it has left.
        is_variable: Whether it is in a variable or attribute, and not an earlier step's output.
    """

    original: Tensor
    given: Tensor
    after: Tensor
    is_variable: bool
    first: Source


class Input(NamedTuple):
    """A tensor that is another at each step, and that is known before the kernel runs.

    Attributes:
        given: What the tried step has got.
        each: Returns them as the original code would get them, unless they are made of numbers.
        is_backward: Whether `stacked` has the last step's first.
    """

    given: Tensor
    stacked: Stacked
    each: Callable[[Ahead, list[Any]], Sequence[Tensor]] | None = None
    is_backward: bool = False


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
        objects: The real ones that the work around the kernel needs.
    """

    carries: list[Carry] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    outputs: dict[int, Tensor] = field(default_factory=dict)
    limits: list[Callable[[Ahead], None]] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)

    def source(self, item: Any) -> Source:
        """Return what gives a real object, or the one that is in its place in another run."""
        if type(item) in IMMUTABLE or issubclass(type(item), NUMBERS):
            return lambda _: item
        self.objects.append(item)
        return itemgetter(len(self.objects) - 1)

    def carry(
        self,
        original: Tensor,
        given: Tensor,
        after: Any,
        is_variable: bool,
        first: Source | None = None,
    ) -> None:
        """Add a carry, unless the next step would get another kind of tensor.

        Args:
            first: What makes the `original`, if the trial has made that of a real tensor.
        """
        if not isinstance(after, Tensor) or not are_alike(original, after):
            raise Unsteady("has state whose shape or type changes from step to step")
        if is_variable and original.requires_grad and not after.requires_grad:
            raise Unsteady("changes whether a tensor has a gradient")
        self.carries.append(
            Carry(original, given, after, is_variable, first or self.source(original))
        )


def are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device


def copier(like: Tensor) -> Callable[[Tensor], Tensor]:
    """Return what copies a tensor, with its axes in memory in the order of another's."""
    strides = torch.empty_like(like, device="meta").stride()
    return lambda x: x.new_empty_strided(x.shape, strides).copy_(x)


class Results(NamedTuple):
    """What a kernel has made in the steps `ahead`, in the run that has those `objects`.

    Attributes:
        state: Its last one.
        outputs: The values of each with time first, by the id of the trial's tensor.
        is_reversed: Whether the last step's come first in those.
        lasts: What takes the place of each stand-in, by its id.
        made: What has been made for lists, by its maker: each column's entries, and their guard.
    """

    ahead: Ahead
    objects: list[Any]
    state: list[Tensor]
    outputs: dict[int, Tensor]
    is_reversed: bool
    lasts: dict[int, Any]
    made: dict[Any, Any]

    def stacked(self, key: int, is_backward: bool = False) -> Tensor:
        """Return an output in the order of the steps, or else backwards."""
        return self.outputs[key] if is_backward == self.is_reversed else self.outputs[key].flip(0)


Effect = Callable[[Results], Any]
"""Does a part of what the kernel's steps would have done."""
