"""What runs a loop of the lowered form.

A backend is a class like `Kernel`, which turns a schedule into code for one kind of device. The
`interpreter` is their reference, and runs the same form in torch operations.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from torchnerv.compiler.passes.schedule import Schedule


class Extent(NamedTuple):
    """The frames that a call covers.

    Attributes:
        lengths: Of each row, or None if all have `steps`. A kernel never touches the padding.
            For a CPU kernel they are numbers, and for any other a tensor on its device.
        reverse: Whether the forward pass runs from the last step to the first.
    """

    steps: int
    batch: int
    lengths: Any
    reverse: bool

    def during(self, span: slice) -> "Extent":
        """Return the frames of a span of time."""
        steps = span.stop - span.start
        lengths = self.lengths and tuple(min(max(n - span.start, 0), steps) for n in self.lengths)
        return self._replace(steps=steps, lengths=lengths)


class Kernel(Protocol):
    """The code for one pass of a loop. It depends on neither the batch nor the length.

    Attributes:
        source: What a person may read of that code.
        tape_bytes: What the tape has for each frame, unless vectors go across the rows.
    """

    schedule: Schedule
    tape_bytes: int

    @property
    def source(self) -> str: ...

    def plan(self, extent: Extent, threads: int | None = None) -> Any:
        """Return how a call's work is divided. Its backward pass is given the same plan.

        Args:
            threads: The most that may run, which by default is torch's number.
        """

    def new_tape(self, plan: Any) -> Tensor:
        """Return the memory in which the forward pass keeps values for the backward pass."""

    def __call__(
        self,
        plan: Any,
        tensors: Mapping[str, Tensor],
        numbers: Mapping[int, float],
        tape: Tensor | None,
    ) -> None:
        """Run the loop, compiling it if need be.

        Args:
            tensors: What is read and what is written, by the names of the leaves. Those of frames
                are `[steps, batch, ...]` and those of rows `[batch, ...]`, and both are dense
                along the further axes. Weights are dense. Gradients that are sums start as zeros.
                The first and the last value of `carry0` are `first0` and `last0`.
            numbers: The value of each `number` leaf.
        """
