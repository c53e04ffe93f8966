"""Hands a step to `scan`, with the state, the sequences and the masks of a call."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.modules import has_hooks
from torchnerv.errors import BackendError, UserError
from torchnerv.loops.embedded import treats_rows_alone
from torchnerv.loops.masks.row_state import MasksRefused
from torchnerv.loops.scan import scan
from torchnerv.nn.network.call import Call
from torchnerv.nn.network.layers import is_stock, widened
from torchnerv.nn.network.step import Step, Tensors
from torchnerv.nn.network.values import Values
from torchnerv.utils.masks import where
from torchnerv.utils.transfer import to_device

Results = tuple[Tensors, Tensors]


def hooked_layer(step: Step) -> str | None:
    """Return the first of a step's layers in which a module has a hook."""
    return next((n.name for n in step.nodes if any(map(has_hooks, n.layer.modules()))), None)


class _Loop(NamedTuple):
    """A step, and how `scan` is to run it.

    Attributes:
        function: The step, prepared for this call.
        masks_state: Whether `scan` gets the masks in any case, for state in the layers' attributes.
        start: What a reset makes of that state. With None, `scan` finds that out or refuses.
    """

    step: Step
    function: Callable[..., Results]
    reverse: bool
    backend: str
    is_exported: bool
    masks_state: bool
    start: float | None

    def _scan(self, carry: Tensors, xs: Tensors, steps: int, **masks: Any) -> Results:
        options: Any = {"reverse": self.reverse, "reset_to": self.start, "backend": self.backend}
        return scan(self.function, carry, xs, length=steps, **options, **masks)

    def _may_pad(self, carry: Tensors, xs: Tensors, steps: int, lengths: Tensor) -> bool:
        """Whether the step may see rows that have ended, as it does in a `scan` with lengths."""
        if self.masks_state or self.is_exported:
            return True
        if self.backend == "stepped":
            return False
        return self.step.is_row_wise or (
            treats_rows_alone(self.function, carry, xs, steps, lengths, self.backend)
        )

    def run(
        self, carry: Tensors, xs: Tensors, steps: int, lengths: Tensor | None, resets: Tensor | None
    ) -> Results:
        """Return the last carry and the outputs."""
        if lengths is None or self._may_pad(carry, xs, steps, lengths):
            return self._scan(carry, xs, steps, lengths=lengths, resets=resets)

        # One scan from each row's end to the next, on the rows that are still running.
        ends, device = sorted({0, *lengths.tolist()}), (*carry, *xs)[0].device
        sizes, found = [stop - start for start, stop in pairwise(ends)], []
        pieces = [x.split(sizes) for x in (xs if resets is None else (*xs, resets))]
        for k in range(len(sizes))[:: -1 if self.reverse else 1]:
            rows = to_device((lengths > ends[k]).nonzero()[:, 0], device)
            own = tuple(past.index_select(0, rows) for past in carry)
            given = [x[k].index_select(1, rows) for x in pieces]
            mask = None if resets is None else given.pop()
            own, ys = self._scan(own, tuple(given), sizes[k], resets=mask)
            carry = tuple(a.to(b).index_copy(0, rows, b) for a, b in zip(carry, own, strict=True))
            zeros = (y.new_zeros(len(y), len(lengths), *y.shape[2:]) for y in ys)
            found.append([a.index_copy_(1, rows, y) for a, y in zip(zeros, ys, strict=True)])
        return carry, self.joined(found)

    def joined(self, pieces: Sequence[Sequence[Tensor]]) -> Tensors:
        """Return the outputs of several scans, given in the order in which those have run."""
        return tuple(map(torch.cat, zip(*pieces[:: -1 if self.reverse else 1], strict=True)))


def _taken(line: deque[Tensor], steps: int) -> Tensor:
    """Remove so many steps from the front of a delay line, and return them."""
    found = []
    while steps:
        if len(part := line.popleft()) > steps:
            part, rest = part.split([steps, len(part) - steps])
            line.appendleft(rest)
        found.append(part)
        steps -= len(part)
    return torch.cat(found)


def _in_blocks(
    call: Call, loop: _Loop, values: Values, carry: Tensors, masks: Tensors, resets: Tensor | None
) -> Results:
    """Run blocks of steps that are so short that each distant edge reads only earlier blocks."""
    step, steps, made = loop.step, len(call.like), [edge.port for edge in loop.step.outputs]
    distant = [edge for edge in step.inputs if edge.port in made]
    size = min(abs(edge.delay) for edge in distant)

    def in_order(x: Tensor) -> Tensor:  # of running, or from that back to the order of time
        return x.flip(0) if loop.reverse else x

    lines, unbroken = {}, {edge: values.unbroken(edge.delay) for edge in distant}
    for edge in distant:
        if loop.reverse:
            before = call.filled(edge.port, min(edge.delay, steps), call.like.shape[1])
        else:
            before = call.past(edge.port)[edge.delay :][:steps]
        lines[edge] = deque(before.split(size))
    outer = {edge: values.read(edge).split(size) for edge in step.inputs if edge not in lines}
    found = []
    for start in range(0, steps, size)[:: -1 if loop.reverse else 1]:
        span, count = slice(start, start + size), min(size, steps - start)
        given = {edge: parts[start // size] for edge, parts in outer.items()}
        for edge, line in lines.items():
            x, mask = in_order(_taken(line, count)), unbroken[edge]
            given[edge] = x if mask is None else where(mask[span], x, call.fill)
        xs = (*(given[edge] for edge in step.inputs), *(mask[span] for mask in masks))
        lengths = None if call.lengths is None else (call.lengths - start).clamp(0, count)
        lengths = lengths if lengths is not None and lengths.min() < count else None
        carry, ys = loop.run(carry, xs, count, lengths, None if resets is None else resets[span])
        for edge, line in lines.items():
            line.append(in_order(widened(ys[made.index(edge.port)], call.prototype.dtype)))
        found.append(ys)
    return carry, loop.joined(found)


def _first_carry(call: Call, step: Step, reverse: bool, batch: int) -> Tensors:
    """Return the carry of a step before a call."""
    carry = []
    for port, depth in step.depths.items():
        past = call.filled(port, depth, batch) if reverse else call.past(port)
        past = past if past.shape[0] == depth else past[-depth:]
        carry.append(past.squeeze(0) if depth == 1 else past.transpose(0, 1))
    return tuple(carry)


def _refusal(names: Sequence[str], call: Call, cause: str) -> UserError:
    return UserError(
        f"layer {names[0]!r} keeps state in {call.traits.kept_state(names[0])}, which {cause}. Let "
        f'it take and return its state, and feed that back by an edge such as "{names[0]}.1@-1"'
    )


def _loop_for(call: Call, step: Step, reverse: bool) -> tuple[_Loop, Tensor | None]:
    """Return how a step is run, and the resets that `scan` must apply to its layers' own state.

    `scan` finds such state by itself. But it would take running statistics or a hook's records for
    state too, and it shows the padding to the step. So where a layer has either of those, `scan`
    gets the masks only if the trial has found a state for each row.
    """
    if step.is_row_wise and not call.is_exported:
        return _Loop(step, step.prepared(), reverse, call.backend, False, False, None), None
    habits = {node.name: call.traits.habit(node.name, node.layer) for node in step.nodes}
    stateful = [name for name, habit in habits.items() if habit.state]
    of_rows = [name for name in stateful if habits[name].has_rows]
    uses_batch = [name for name, habit in habits.items() if habit.uses_batch]
    if (hooked := hooked_layer(step)) and call.backend not in ("auto", "stepped"):
        raise BackendError(f"layer {hooked!r} has a hook, which must see every step")
    is_plain = not (hooked or uses_batch)
    searched = of_rows or (is_plain and not all(is_stock(node.layer) for node in step.nodes))
    resets, starts = call.resets if searched else None, {habits[name].start for name in of_rows}
    if stateful and call.is_exported:
        raise _refusal(stateful, call, "an exported graph cannot carry")
    if of_rows and uses_batch and call.lengths is not None:
        cause = f"unequal `lengths` cannot stop, since {uses_batch[0]!r} must not see the padding"
        raise _refusal(of_rows, call, cause)
    if of_rows and resets is not None and not resets.any():
        resets = None
    if resets is not None and (None in starts or len(starts) > 1):
        raise _refusal(of_rows, call, "`resets` cannot start anew")
    backend = "stepped" if hooked or call.is_exported else call.backend
    masks_state, start = bool(of_rows or (stateful and is_plain)), next(iter(starts), None)
    loop = _Loop(step, step.prepared(), reverse, backend, call.is_exported, masks_state, start)
    return loop, resets


def _results(
    call: Call, step: Step, reverse: bool, values: Values
) -> tuple[Step, Tensors, Tensors]:
    loop, resets = _loop_for(call, step, reverse)
    made = {edge.port for edge in step.outputs}
    has_blocks = any(edge.port in made for edge in step.inputs)
    if has_blocks and (call.is_exported or (reverse and resets is not None and loop.masks_state)):
        step = Step(step.nodes, step.outputs, call.traits, call.fill, lambda edge: True)
        loop, has_blocks = loop._replace(step=step, function=step.prepared()), False
    carry = _first_carry(call, step, reverse, call.like.shape[1])
    goes_on = values.unbroken(1 if reverse else -1) if carry and call.resets is not None else None
    masks = () if goes_on is None else (goes_on,)
    if has_blocks:
        return step, *_in_blocks(call, loop, values, carry, masks, resets)
    xs = (*(values.read(edge) for edge in step.inputs), *masks)
    return step, *loop.run(carry, xs, call.like.shape[0], call.lengths, resets)


def run(call: Call, step: Step, reverse: bool, values: Values) -> None:
    """Run a step over all of time, and add what it gives to the values."""
    try:
        step, carry, ys = _results(call, step, reverse, values)
    except BackendError as error:
        raise BackendError(
            f'backend="{call.backend}" cannot run the cycle through {step.nodes[0].name!r}: {error}'
        ) from None
    except MasksRefused as error:
        names = [node.name for node in step.nodes if call.traits.kept_state(node.name)]
        if not names:
            raise
        masks = " and ".join(f"`{name}`" for name in error.masks.split(" and "))
        raise _refusal(names, call, f"{masks} cannot reach, since {error.cause}") from None
    states = {}
    for (port, depth), past in zip(step.depths.items(), carry, strict=True):
        if not reverse and depth == call.graph.history[port]:
            past = past[None] if depth == 1 else past.transpose(0, 1)
            states[port] = past.clone(memory_format=torch.contiguous_format)
            values.state[call.graph.state_key(port)] = states[port]
    for edge, y in zip(step.outputs, ys, strict=True):
        values.add(edge.port, y, states.get(edge.port))
