"""Lets `lengths` and `resets` reach a carry whose batch is not first, such as `[layers, B, width]`.

Their masks work on the first axis. So the loop runs on a carry that has its batch moved there, and
a wrapper hands the step what it expects. In a kernel those moves cost nothing.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.errors import UserError
from torchnerv.loops.call import Call, batch_axes, pair
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.reference import PlainLoop
from torchnerv.loops.trees import Tree

Axes = Sequence[int]
"""Where each tensor of a carry has its batch."""

_MOST_TRIES = 8


def _to_front(tensors: Iterable[Tensor], axes: Axes) -> list[Tensor]:
    return [x.movedim(a, 0).contiguous() if a else x for x, a in zip(tensors, axes, strict=True)]


def from_front(tensors: Iterable[Tensor], axes: Axes) -> list[Tensor]:
    return [x.movedim(0, a).contiguous() if a else x for x, a in zip(tensors, axes, strict=True)]


def _axis_of_output(call: Call, axes: Axes, y: Tensor, name: str) -> int:
    """Return that of a carry which starts with the same sizes, or else the first."""
    possible, pairs = batch_axes(y.shape, call.rows), zip(call.init, axes, strict=True)
    alike = [(x, a) for x, a in pairs if a and a in possible and x.shape[:a] == y.shape[:a]]
    if not alike:
        return 0
    if 0 not in possible or call.lengths is None:  # which alone mask it
        return alike[0][1]
    for x, axis in alike:
        if x.shape == y.shape:
            return axis
    raise UserError(
        f"{name} is {list(y.shape)}, where lengths cannot tell which axis is the batch of "
        f"{call.rows} rows. Flatten it behind its batch"
    )


def with_batch_first(call: Call, axes: Axes, moves_outputs: bool = True) -> Call:
    """Return the call on a carry that has the batch first.

    Args:
        moves_outputs: Whether `y` is moved too. It is then a pair, which `as_returned` takes.
    """

    def given(carry: Sequence[Tensor]) -> Any:
        return call.carry_tree.filled(from_front(carry, axes))

    def step(carry: Sequence[Tensor], x: Any) -> tuple[tuple[Tensor, ...], Any]:
        after, y = pair(call.step(given(carry), x))
        if moves_outputs:
            tree, ys = Tree.of("y", y)
            own = [_axis_of_output(call, axes, one, tree.path(k)) for k, one in enumerate(ys)]
            call.check_output(tree, ys := _to_front(ys, own))
            # A step may change nothing outside it, so the axes leave it as a structure of Nones.
            y = tree.filled(ys), [[None] * axis for axis in own]
        return tuple(_to_front(call.checked_carry(after), axes)), y

    def until(carry: Sequence[Tensor]) -> Any:
        return call.until and call.until(given(carry))

    tree, init = Tree.of("init", tuple(_to_front(call.init, axes)))
    moved = call._replace(step=step, carry_tree=tree, init=init, until=call.until and until)
    if call.reset_to is None:
        return moved
    triples = zip(call.reset_to, call.init, axes, strict=True)
    starts = [to[(None,) * (x.dim() - to.dim())] if axis else to for to, x, axis in triples]
    return moved._replace(reset_to=_to_front(starts, axes))


def as_returned(call: Call, axes: Axes, carry: Sequence[Tensor], y: Any) -> tuple[Any, Any]:
    """Return the results of a call, given those that it has had `with_batch_first`."""
    last = call.carry_tree.filled(from_front(carry, axes))
    if y is None:  # no step has run
        return last, None
    tree, ys = Tree.of("y", y[0])
    moved = [
        one.movedim(call.dim, -1).movedim(0, len(axis)).movedim(-1, call.dim).contiguous()
        if axis
        else one
        for one, axis in zip(ys, y[1], strict=True)
    ]
    return last, tree.filled(moved)


def _takes_one_more_row(call: Call, axes: Axes, roots: Sequence[Any]) -> bool:
    """Whether the step runs, and keeps the shapes of its carry, with a larger batch there."""

    def longer(x: Tensor, axis: int) -> Tensor:
        return torch.cat([x, x.narrow(axis, 0, 1)], axis)

    frame = PlainLoop(call).frame()[: None if call.reset_to is None else -1]
    # A step that is given what it does not expect can fail in any way.
    with suppress(Exception), dispatch.leaving_no_mark(roots) as new_watch:
        with Recorder(dry_run=True).listening():
            larger = call._replace(init=[*map(longer, call.init, axes)], reset_to=None)
            frame = [longer(x, 0) if x.shape[:1] == (call.rows,) else x for x in frame]
            with new_watch():
                larger.apply(larger.init, frame)
        return True
    return False


def _keeps_rows_apart(call: Call, axes: Axes, roots: Sequence[Any]) -> bool:
    """Whether the compiler finds that no row reads another, if the rows are there."""
    moved = with_batch_first(call._replace(lengths=None), axes)
    with suppress(Exception):  # as above, or the step cannot be fused
        body = dispatch.dry_run(moved, roots).fusable.body
        return isinstance(body, FusedStep) and body.lowered.rows == call.rows
    return False


def possible_axes(call: Call, known: int = 0) -> list[list[int]]:
    """Return the axes of each tensor of the carry that are as long as the batch.

    Args:
        known: So many of the first tensors have their batch first.
    """
    return [[0]] * known + [batch_axes(x.shape, call.rows) for x in call.init[known:]]


def find_axes(call: Call, possible: list[list[int]], roots: Sequence[Any]) -> Axes:
    """Return where the carry has its batch. If the sizes leave that open, try the step."""
    first = [own[0] for own in possible]
    if all(len(own) == 1 for own in possible) or not call.steps or call.rows in (0, 1):
        return first
    if not torch.compiler.is_exporting():
        # Tensors such as an LSTM's two most often have it in the same place.
        alike = (tuple(own[min(k, len(own) - 1)] for own in possible) for k in range(3))
        choices = dict.fromkeys([*alike, *islice(product(*possible), _MOST_TRIES)])
        for fits in (_takes_one_more_row, _keeps_rows_apart):
            for axes in choices:
                if fits(call, axes, roots):
                    return axes
        if not any(first):
            return first
    k = next(k for k, own in enumerate(possible) if len(own) > 1)
    raise UserError(
        f"{call.carry_tree.path(k)} is {list(call.init[k].shape)}, where lengths and resets cannot "
        f"tell which axis is the batch of {call.rows} rows. Use another batch size"
    )
