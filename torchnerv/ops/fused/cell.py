"""What the compiler takes, and how it declines."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor, nn

Shape = tuple[int, ...]


class Unsupported(Exception):
    """Its message says what a step does that cannot be fused."""


_SUBJECT = ContextVar("subject", default="the step")


@contextmanager
def within(subject: str) -> Iterator[None]:
    """Names the part of a step that is running, for messages."""
    token = _SUBJECT.set(subject)
    yield  # after an error the name stays, for the message about that
    _SUBJECT.reset(token)


def subject() -> str:
    return _SUBJECT.get()


class Carry(NamedTuple):
    """An argument that is one of the step's own results, from `delay` steps before."""

    result: int
    delay: int


class Cell(NamedTuple):
    """`step(*inputs, *carries)` maps rows to a sequence of results.

    Attributes:
        inputs, results: The shape of a row of each.
        outputs: The results that are wanted for every step.
    """

    step: nn.Module
    inputs: tuple[Shape, ...]
    results: tuple[Shape, ...]
    carries: tuple[Carry, ...]
    outputs: tuple[int, ...]

    @property
    def arguments(self) -> tuple[Shape, ...]:
        return *self.inputs, *(self.results[carry.result] for carry in self.carries)


class Sequences(NamedTuple):
    """How a call's frames are packed: step by step, and within a step by falling length.

    Attributes:
        steps: Of the longest row.
        lengths: On the host. None if all rows have `steps`.
        resets: `[steps, batch]`. At a reset, every carry is `fill`.
        reverse: Whether each row runs from its end to its start.
    """

    steps: int
    batch: int
    lengths: Tensor | None
    resets: Tensor | None
    reverse: bool
    fill: float
