"""The plain loop, which is what `scan` means on every backend."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import pairwise, repeat
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.tensors import no_longer_a_view
from torchnerv.loops.call import Call, pair
from torchnerv.loops.trees import Tree
from torchnerv.utils.masks import step_masks, where_in_each, with_real_padding
from torchnerv.utils.transfer import is_eager, to_device

Result = tuple[list[Tensor], Tree, list[Tensor]]
"""The last carry's tensors, the structure of `y`, and the outputs with time at the call's axis."""

_FIRST_FRAMES = 32
"""A loop that may end early takes so many frames of its sequences apart, and then more and more."""

_dense_copy = partial(Tensor.clone, memory_format=torch.contiguous_format)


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
    zeros = [False if y.dtype == torch.bool else 0 for y in ys]
    chosen = where_in_each(real, [*after, *ys], [*before, *zeros])
    return chosen[: len(after)], chosen[len(after) :]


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
        self.outputs: list[Sequence[Tensor]] = []
        self._pieces: list[Sequence[Tensor]] = []  # the earlier outputs, stacked
        self._whole: list[Tensor] | None = None  # or else memory for all, which is being filled
        self._cuts: list[int] = []  # the times at which the blocks of the sequences start
        self._blocks: dict[int, Sequence[Tensor]] = {}
        self._before: list[Tensor] | None = None  # a copy of the carry, which the step may write to
        self._columns: list[Sequence[Tensor]] = []
        self._mask: Tensor | None = None
        self._unpadded = math.inf  # the time before which all rows are known to be real
        if call.lengths is not None:
            known = call.lengths.tolist() if is_eager([call.lengths]) else []
            if known and 0 <= min(known) <= max(known) <= call.steps:
                self._unpadded = min(known)
            else:  # which checks the lengths
                self._mask, self._unpadded = real_frames(call), 0

    @property
    def _real(self) -> Tensor | None:
        """The mask of the real frames, if there are lengths. A kernel has no need of it."""
        if self._mask is None and self.call.lengths is not None:
            self._mask = real_frames(self.call)
        return self._mask

    @property
    def remaining(self) -> int:
        """The most steps that may still run."""
        return 0 if self.has_ended else self.call.steps - self.done

    def _time(self) -> int:
        return self.call.steps - 1 - self.done if self.call.reverse else self.done

    def cut_evenly(self, start: int, most: int) -> int:
        """Cut the steps from `start` on into chunks of at `most` so many, and return their size."""
        steps = self.call.steps
        size = -((start - steps) // -((start - steps) // most))
        if not self._cuts and start + size < steps:
            ends = (0, *range(start, steps, size), steps)
            self._cuts = sorted({steps - end if self.call.reverse else end for end in ends})
        return size

    def _during(self, span: slice) -> list[Tensor]:
        """Return a span of each sequence.

        The gradient of a slice is as large as its source. So a loop that is run in many pieces
        takes them from blocks, or its backward pass would be quadratic.
        """
        xs, steps = self.call.xs, self.call.steps
        if span.stop - span.start == steps:
            return xs
        is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in xs)
        if not (is_trained and (self._cuts or len(self._pieces) > 1)):
            return [x[span] for x in xs]
        cuts = self._cuts = self._cuts or [*range(0, steps, math.isqrt(steps)), steps]
        first, last = bisect_right(cuts, span.start) - 1, bisect_right(cuts, span.stop - 1)
        found = []
        for k, x in enumerate(xs):
            if k not in self._blocks:
                self._blocks[k] = x.split([b - a for a, b in pairwise(cuts)])
            blocks = self._blocks[k][first:last]
            x = torch.cat(tuple(blocks)) if len(blocks) > 1 else blocks[0]
            is_whole = len(x) == span.stop - span.start
            found.append(x if is_whole else x[span.start - cuts[first] : span.stop - cuts[first]])
        return found

    def part(self, start: int, stop: int, masked: bool = False) -> Call:
        """Return the call for some steps, with the first `init`.

        Args:
            masked: Whether any `lengths` are to become a last sequence that is true in the
                padding, where the others then have the frames that the plain loop would see.
        """
        call = self.call
        xs = self._during(span := call.span(start, stop))
        if not masked or self._real is None:
            return call.part(start, stop, xs)
        xs = [*without_padding(call, self._real[span], xs), ~self._real[span]]
        return call._replace(xs=xs, steps=stop - start, lengths=None)

    def take_apart(self) -> None:
        """Unbind the sequences, if the plain loop is likely to run all steps but not in one go."""
        if self.call.lengths is None and not self.call.until:
            self._columns = [x.unbind() for x in self.call.xs]

    def frame(self) -> list[Tensor]:
        """Return the next step's part of each sequence."""
        time = self._time()
        if self._columns:
            return [column[time] for column in self._columns]
        if time < self._unpadded and not self._pieces:
            return [x[time] for x in self.call.xs]
        xs = self._during(now := slice(time, time + 1))
        if time >= self._unpadded and (real := self._real) is not None:
            xs = without_padding(self.call, real[now], xs)
            self._before = [*map(Tensor.clone, self.carry)]
        return [x[0] for x in xs]

    def outputs_of(self, y: Any) -> list[Tensor]:
        if hasattr(self, "y_tree"):
            return self.y_tree.tensors(y, "a later step")
        self.y_tree, ys = Tree.of("y", y)
        self.call.check_output(self.y_tree, ys)
        return ys

    def advance(self, carry: list[Tensor], y: Any, ends: bool = False) -> None:
        """Take the next step's results, and the answer of `until`."""
        ys = self.outputs_of(y)
        if (real := self._real) is not None:
            before, self._before = self._before or self.carry, None
            carry, ys = masked(real[self._time()], before, carry, ys)
        self.carry, self.done, self.has_ended = carry, self.done + 1, ends
        self.outputs.append(ys)

    def rewind(self, done: int, carry: list[Tensor]) -> None:
        """Forget the steps after the first `done`, and go on with that carry."""
        del self.outputs[len(self.outputs) - (self.done - done) :]
        self.done, self.carry = done, carry

    def extend(self, steps: int, ys: Sequence[Tensor], are_fresh: bool) -> None:
        """Take the outputs of many steps, with time first.

        Args:
            are_fresh: Whether they are dense, and nothing else has their memory.
        """
        self._stack()
        call, is_all = self.call, steps == self.call.steps
        ys = [y.movedim(0, call.dim) for y in ys] if call.dim else ys
        if is_all:
            ys = [*map(no_longer_a_view if are_fresh else _dense_copy, ys)]
        elif not are_fresh and self._whole is None and not (torch.is_grad_enabled() or call.until):
            self._reserve(ys)
        self._keep(self.done, steps, ys)
        self.done += steps

    def _reserve(self, like: Sequence[Tensor]) -> None:
        """Make room for all outputs, so that their pieces are never held beside the whole."""
        call, pieces, done = self.call, self._pieces, 0
        self._whole, self._pieces = [], []
        for k, y in enumerate(like):
            dtype = reduce(torch.promote_types, (own[k].dtype for own in pieces), y.dtype)
            shape = list(y.shape)
            shape[call.dim] = call.steps
            self._whole.append(y.new_empty(shape, dtype=dtype))
        for piece in pieces if like else ():
            self._keep(done, steps := piece[0].shape[call.dim], piece)
            done += steps

    def _keep(self, start: int, steps: int, ys: Sequence[Tensor]) -> None:
        if self._whole is None:
            self._pieces.append(ys)
            return
        time = self.call.span(start, start + steps).start
        for whole, y in zip(self._whole, ys, strict=True):
            whole.narrow(self.call.dim, time, steps).copy_(y)

    def step(self, context: AbstractContextManager[Any] | None = None) -> None:
        """Run one step, within a context if there is one."""
        frame = self.frame()
        with context or nullcontext():
            carry, y = self.call.apply(self.carry, frame)
            ends = self.call.ends(carry)
        self.advance(carry, y, ends)

    def run(self, steps: int) -> None:
        """Run so many steps, or those that remain."""
        call, steps = self.call, min(steps, self.remaining)
        if not steps:
            return
        span, order = call.span(self.done, self.done + steps), -1 if call.reverse else 1
        if self._columns:
            columns = [column[span][::order] for column in self._columns]
        else:
            xs = self._during(span)
            if self._real is not None:
                xs = without_padding(call, self._real[span], xs)
            columns = [x.unbind()[::order] for x in xs]
        if call.rows is None and columns:
            self._run_bare(call.x_tree.each(columns))
        elif call.rows is None:
            self._run_bare(call.x_tree.filled(()) for _ in range(steps))
        else:
            self._run_masked(zip(*columns, strict=True) if columns else repeat((), steps))

    def _run_masked(self, frames: Iterable[Sequence[Tensor]]) -> None:
        call = self.call
        for x in frames:
            if self._time() >= self._unpadded:
                self._before = [*map(Tensor.clone, self.carry)]
            carry, y = call.apply(self.carry, x)
            self.advance(carry, y, call.ends(carry))
            if self.has_ended:
                break

    def _run_bare(self, frames: Iterable[Any]) -> None:
        """Run steps that have no masks, with as little as can be between them."""
        call, before, frames = self.call, len(self.outputs), iter(frames)
        step, until, outputs = call.step, call.until, self.outputs
        carry, y = pair(step(call.carry_tree.filled(self.carry), next(frames)))
        carry = call.carry_tree.filled(call.checked_carry(carry))
        outputs.append(self.outputs_of(y))
        is_alone, leaves = isinstance(y, Tensor), self.y_tree.leaves
        self.has_ended = bool(until and until(carry))
        for x in () if self.has_ended else frames:
            carry, y = step(carry, x)
            ys = (y,) if is_alone else leaves(y)
            outputs.append(self.outputs_of(y) if ys is None else ys)  # which raises
            if until and until(carry):
                self.has_ended = True
                break
        self.carry, self.done = call.checked_carry(carry), self.done + len(outputs) - before

    def finish(self) -> Result:
        """Run the steps that remain, and return the results of all."""
        while self.remaining:
            self.run(max(_FIRST_FRAMES, self.done) if self.call.until else self.remaining)
        self._stack()
        if self._whole is not None or len(self._pieces) == 1:
            return (
                self.carry,
                self.y_tree,
                [*(self._pieces[0] if self._pieces else self._whole or ())],
            )
        columns = zip(*(self._pieces[::-1] if self.call.reverse else self._pieces), strict=True)
        return self.carry, self.y_tree, [torch.cat(own, self.call.dim) for own in columns]

    def _stack(self) -> None:
        if outputs := self.outputs[::-1] if self.call.reverse else self.outputs:
            stacked = [torch.stack(own, self.call.dim) for own in zip(*outputs, strict=True)]
            self._keep(self.done - len(outputs), len(outputs), stacked)
            self.outputs = []
