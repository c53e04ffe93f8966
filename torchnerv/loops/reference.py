"""The plain loop, which is what `scan` means on every backend."""

import math
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from torchnerv.loops.call import Call
from torchnerv.loops.trees import Tree
from torchnerv.utils.masks import step_masks, where, with_real_padding
from torchnerv.utils.transfer import to_device

Result = tuple[list[Tensor], Tree, list[Tensor]]
"""The last carry's tensors, the structure of `y`, and the outputs with time at the call's axis."""

_FIRST_FRAMES = 32
"""A loop that may end early takes so many frames of its sequences apart, and then more and more."""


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
    """The loop over a call's steps, of which some may be run from outside, or by a kernel.

    Attributes:
        carry: The tensors that the next step gets.
        done: The number of steps that have run.
        has_ended: Whether `until` has been true.
        outputs: The tensors of `y`, for each step since the last that a kernel has run.
    """

    y_tree: Tree

    def __init__(self, call: Call) -> None:
        self.call, self.carry = call, call.init
        self.done, self.has_ended = 0, False
        self.outputs: list[list[Tensor]] = []
        self._pieces: list[Sequence[Tensor]] = []  # the earlier outputs, stacked
        self._blocks: dict[int, Sequence[Tensor]] = {}
        self._real = None if call.lengths is None else real_frames(call)

    @property
    def remaining(self) -> int:
        """The most steps that may still run."""
        return 0 if self.has_ended else self.call.steps - self.done

    def _time(self) -> int:
        return self.call.steps - 1 - self.done if self.call.reverse else self.done

    def _during(self, span: slice) -> list[Tensor]:
        """Return a span of each sequence.

        The gradient of a slice is as large as its source. So a loop that is run in many pieces
        takes them from blocks, or its backward pass would be quadratic.
        """
        xs = self.call.xs
        if span.stop - span.start == self.call.steps:
            return xs
        if len(self._pieces) < 2 or not torch.is_grad_enabled():
            return [x[span] for x in xs]
        size, found = math.isqrt(self.call.steps), []
        first, last = span.start // size, (span.stop - 1) // size
        within = slice(span.start - first * size, span.stop - first * size)
        for k, x in enumerate(xs):
            if x.requires_grad and k not in self._blocks:
                self._blocks[k] = x.split(size)
            blocks = self._blocks.get(k)
            found.append(torch.cat(blocks[first : last + 1])[within] if blocks else x[span])
        return found

    def next_steps(self, steps: int) -> Call:
        """Return the call for so many steps from here on, with the first `init`."""
        start, stop = self.done, self.done + steps
        return self.call.part(start, stop, self._during(self.call.span(start, stop)))

    def frame(self) -> list[Tensor]:
        """Return the next step's part of each sequence."""
        time, is_eager = self._time(), not torch.compiler.is_compiling()
        now = slice(time, time + 1)
        if self._real is None or (is_eager and self._real.is_cpu and self._real[time].all()):
            if self._pieces:
                return [x[0] for x in self._during(now)]
            return [x[time] for x in self.call.xs]
        return [x[0] for x in without_padding(self.call, self._real[now], self._during(now))]

    def outputs_of(self, y: Any) -> list[Tensor]:
        if hasattr(self, "y_tree"):
            return self.y_tree.tensors(y, "a later step")
        self.y_tree, ys = Tree.of("y", y)
        self.call.check_output(self.y_tree, ys)
        return ys

    def advance(self, carry: list[Tensor], y: Any, ends: bool = False) -> None:
        """Take the next step's results, and the answer of `until`."""
        ys = self.outputs_of(y)
        if self._real is not None:
            carry, ys = masked(self._real[self._time()], self.carry, carry, ys)
        self.carry, self.done, self.has_ended = carry, self.done + 1, ends
        self.outputs.append(ys)

    def rewind(self, done: int, carry: list[Tensor]) -> None:
        """Forget the steps after the first `done`, which had left that carry."""
        del self.outputs[len(self.outputs) - (self.done - done) :]
        self.done, self.carry = done, carry

    def extend(self, steps: int, carry: list[Tensor], ys: Sequence[Tensor]) -> None:
        """Take the results of many steps, whose outputs are stacked as the call's are."""
        self._stack()
        self._pieces.append(ys)
        self.done, self.carry = self.done + steps, carry

    def run(self, steps: int) -> None:
        """Run so many steps, or those that remain."""
        call, steps = self.call, min(steps, self.remaining)
        if not steps:
            return None
        xs = self._during(span := call.span(self.done, self.done + steps))
        if self._real is not None:
            xs = without_padding(call, self._real[span], xs)
        columns = [x.unbind()[:: -1 if call.reverse else 1] for x in xs]
        frames = zip(*columns, strict=True) if xs else repeat((), steps)
        for x in frames:
            carry, y = call.apply(self.carry, x)
            self.advance(carry, y, call.ends(carry))
            if self.has_ended:
                return None
            if call.rows is None and self.remaining:
                return self._run_bare(frames)

    def _run_bare(self, frames: Iterable[Sequence[Tensor]]) -> None:
        """Run steps that have no masks, with as little as can be between them."""
        call, before = self.call, len(self.outputs)
        carry, outputs = call.carry_tree.filled(self.carry), self.outputs
        step, until, filled, leaves = call.step, call.until, call.x_tree.filled, self.y_tree.leaves
        for x in frames:
            carry, y = step(carry, filled(x))
            outputs.append(leaves(y) or self.outputs_of(y))
            if until and until(carry):
                self.has_ended = True
                break
        self.carry, self.done = call.checked_carry(carry), self.done + len(outputs) - before

    def finish(self) -> Result:
        """Run the steps that remain, and return the results of all."""
        while self.remaining:
            self.run(max(_FIRST_FRAMES, self.done) if self.call.until else self.remaining)
        self._stack()
        if len(self._pieces) == 1:
            return self.carry, self.y_tree, list(self._pieces[0])
        columns = zip(*(self._pieces[::-1] if self.call.reverse else self._pieces), strict=True)
        return self.carry, self.y_tree, [torch.cat(own, self.call.dim) for own in columns]

    def _stack(self) -> None:
        if outputs := self.outputs[::-1] if self.call.reverse else self.outputs:
            columns = zip(*outputs, strict=True)
            self._pieces.append([torch.stack(own, self.call.dim) for own in columns])
            self.outputs = []
