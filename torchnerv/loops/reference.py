"""The plain loop, which is what `scan` means on every backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.loops.call import Call
from torchnerv.loops.trees import Tree
from torchnerv.utils.masks import step_masks, where, with_real_padding
from torchnerv.utils.transfer import to_device

Result = tuple[list[Tensor], Tree, list[Tensor]]
"""The last carry's tensors, the structure of `y`, and the outputs with time at the call's axis."""


def real_frames(call: Call) -> Tensor:
    """Return a `[steps, rows]` mask of the frames within their row's length."""
    assert call.lengths is not None
    device = next(iter(call.init + call.xs)).device
    return step_masks(to_device(call.lengths, device), None, call.steps, False).real  # type: ignore[return-value]


def without_padding(call: Call, real: Tensor, xs: Sequence[Tensor]) -> list[Tensor]:
    """Return some steps of `call.xs` with a real frame in the padding, which may hold anything.

    Args:
        real: The mask of those steps.
    """
    assert call.lengths is not None
    lengths = to_device(call.lengths, real.device)
    return [
        with_real_padding(x, real, whole[0], lengths) if x.dim() > 1 else x
        for x, whole in zip(xs, call.xs, strict=True)
    ]


def masked(
    real: Tensor, before: Sequence[Tensor], after: Sequence[Tensor], ys: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return a step's results, in which rows that are not `real` keep their carry and give 0."""
    carry = [where(real, new, old) for new, old in zip(after, before, strict=True)]
    return carry, [where(real, y, y.new_zeros(())) for y in ys]


class PlainLoop:
    """The loop over a call's steps, of which the first few may be run from outside.

    Attributes:
        carry: The tensors that the next step gets.
        outputs: The tensors of `y`, for each step that has run.
    """

    y_tree: Tree

    def __init__(self, call: Call) -> None:
        self.call, self.carry = call, call.init
        self.outputs: list[list[Tensor]] = []
        self._real = None if call.lengths is None else real_frames(call)

    def _time(self) -> int:
        return self.call.steps - 1 - len(self.outputs) if self.call.reverse else len(self.outputs)

    def frame(self) -> list[Tensor]:
        """Return the next step's part of each sequence."""
        time, xs = self._time(), self.call.xs
        is_eager = not torch.compiler.is_compiling()
        if self._real is None or (is_eager and self._real.is_cpu and self._real[time].all()):
            return [x[time] for x in xs]
        now = slice(time, time + 1)
        return [x[0] for x in without_padding(self.call, self._real[now], [x[now] for x in xs])]

    def outputs_of(self, y: Any) -> list[Tensor]:
        if self.outputs:
            return self.y_tree.tensors(y, "a later step")
        self.y_tree, ys = Tree.of("y", y)
        self.call.check_output(self.y_tree, ys)
        return ys

    def advance(self, carry: list[Tensor], y: Any) -> None:
        """Take the next step's results."""
        ys = self.outputs_of(y)
        if self._real is not None:
            carry, ys = masked(self._real[self._time()], self.carry, carry, ys)
        self.carry = carry
        self.outputs.append(ys)

    def finish(self) -> Result:
        """Run the steps that remain."""
        call, done = self.call, len(self.outputs)
        xs = call.xs if self._real is None else without_padding(call, self._real, call.xs)
        columns = [x.unbind()[:: -1 if call.reverse else 1][done:] for x in xs]
        frames = list(zip(*columns, strict=True)) if xs else [()] * (call.steps - done)
        if call.rows is not None or len(frames) < 2:
            for x in frames:
                self.advance(*call.apply(self.carry, x))
            return self.carry, self.y_tree, self.stacked()
        if not done:
            self.advance(*call.apply(self.carry, frames.pop(0)))
        carry = call.carry_tree.filled(self.carry)
        step, filled, leaves = call.step, call.x_tree.filled, self.y_tree.leaves
        for x in frames:
            carry, y = step(carry, filled(x))
            self.outputs.append(leaves(y) or self.outputs_of(y))
        return call.checked_carry(carry), self.y_tree, self.stacked()

    def stacked(self) -> list[Tensor]:
        """Return the outputs so far, in the order of time."""
        outputs = self.outputs[::-1] if self.call.reverse else self.outputs
        return [torch.stack(column, self.call.dim) for column in zip(*outputs, strict=True)]
