"""Runs those parts of a split step that are no kernels, by the operators that torch has recorded.

A list holds the value of each slot. Those that vary are stacked, with the steps on a first axis.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering.rerun import decoded
from torchnerv.compiler.frontend.recording.custom_functions import Custom
from torchnerv.compiler.frontend.recording.events import tensors_in
from torchnerv.compiler.frontend.recording.trace import Operation, Slot
from torchnerv.compiler.frontend.split.dataflow import Item, slots_read
from torchnerv.compiler.frontend.split.parts import Carry, Part, Split
from torchnerv.compiler.runtime import batching
from torchnerv.compiler.runtime.assumptions import BrokenAssumption

Apply = Callable[[Operation, list[Any]], None]


class Draws:
    """The random numbers of some steps, which are the same if those steps are run again.

    Attributes:
        first: The step among them at which the present run starts.
    """

    def __init__(self) -> None:
        self.first = 0
        self.known: dict[Hashable, Any] = {}

    def repeat(self, operation: Operation, step: int | None, results: Sequence[Tensor]) -> None:
        """Remember the results of a random operation, or else put the earlier ones in their place.

        Args:
            step: That of the results, or None if they are stacked.
        """
        key = id(operation), None if step is None else self.first + step
        if (earlier := self.known.setdefault(key, results)) is results:
            return
        if step is None and (drawn := len(earlier[0]) - self.first) < len(results[0]):
            pairs = zip(earlier, results, strict=True)  # the last run has stopped short of this one
            earlier = self.known[key] = [torch.cat([old, new[drawn:]]) for old, new in pairs]
        for new, old in zip(results, earlier, strict=True):
            new.data.copy_(old if step is not None else old[self.first :][: len(new)])

    def at(self, operation: Operation, step: int) -> Sequence[Tensor] | None:
        """Return an operation's results at one step, if it has run there."""
        if stacked := self.known.get((id(operation), None)):
            return [x[step] for x in stacked] if step < len(stacked[0]) else None
        return self.known.get((id(operation), step))


class _RecordedFunction(torch.autograd.Function):
    """Gives the results of a custom `Function` the backward pass that was recorded for it."""

    @staticmethod
    def forward(
        ctx: Any, custom: Custom, apply: Apply, values: list[Any], *_: Tensor
    ) -> tuple[Tensor, ...]:
        results = {slot: values[slot.number].clone() for slot in custom.results}
        read = {slot: results.get(slot, values[slot.number]) for slot in slots_read(custom)}
        ctx.saved = [slot for slot, x in read.items() if isinstance(x, Tensor)]
        ctx.save_for_backward(*map(read.get, ctx.saved))
        ctx.values = [None if isinstance(x, Tensor) else x for x in values]
        ctx.custom, ctx.run = custom, apply
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        custom, values = ctx.custom, list(ctx.values)
        slots, tensors = (*ctx.saved, *custom.cotangents), (*map(Tensor.clone, cotangents),)
        for slot, tensor in zip(slots, (*ctx.saved_tensors, *tensors), strict=True):
            values[slot.number] = tensor
        for operation in custom.operations:
            ctx.run(operation, values)
        return None, None, None, *(values[slot.number] for _, slot in custom.gradients)


def _with_custom_gradient(custom: Custom, apply: Apply, values: list[Any]) -> None:
    sources = (values[source.number] for source, _ in custom.gradients)
    results = _RecordedFunction.apply(custom, apply, values, *sources)
    for slot, tensor in zip(custom.results, results, strict=True):
        values[slot.number] = tensor


def _failures(operation: Operation, values: list[Any]) -> Tensor | None:
    """Return where a test has had another answer, or a routine of `linalg` has failed."""
    operator, encoded, *_, results = operation
    if operator.is_test:
        return encoded[0] and values[encoded[0].number] != encoded[1].value
    return values[results[-1].number] != 0 if operator.name.endswith("_ex") else None


def _slots_of(item: Item | Carry) -> list[Slot]:
    if isinstance(item, Carry):
        return [item.after]
    return slots_read(item) if isinstance(item, Custom) else [*slots_read(item), *item[4]]


class TorchPart:
    """A part of a split step that is no kernel, with what has been learnt about running it."""

    def __init__(self, split: Split, part: Part) -> None:
        self._split, self._part = split, part
        self._rules: dict[int, batching.Rule] = {}
        customs = [item for item in part.items if isinstance(item, Custom)]
        backward = (x for own in customs for operation in own.operations for x in operation[4])
        self._varying = split.varying.union(backward, *(own.cotangents for own in customs))
        kept = {*part.outputs, *split.outputs, *part.inputs}
        last_uses = {
            slot: k
            for k, item in enumerate(part.items)
            for slot in _slots_of(item)
            if slot in split.varying and slot not in kept
        }
        self._spent = [list[int]() for _ in part.items]  # what to let go of after each item
        for slot, k in last_uses.items():
            self._spent[k].append(slot.number)

    def _apply(
        self, operation: Operation, values: list[Any], run: Callable[..., list[Tensor]]
    ) -> None:
        operator, encoded, named, grad_enabled, slots = operation
        if operator.is_test:
            return
        args, kwargs = decoded(encoded, values), {key: decoded(x, values) for key, x in named}
        if grad_enabled:
            results = run(args, kwargs)
        else:
            with torch.no_grad():
                results = run(args, kwargs)
            results = [*map(Tensor.detach, results)] if operator.is_view else results
        for slot, tensor in zip(slots, results, strict=True):
            values[slot.number] = tensor

    def _apply_stacked(
        self, operation: Operation, values: list[Any], steps: int, draws: Draws | None = None
    ) -> None:
        def run(args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
            stacked = {id(values[x.number]) for x in slots_read(operation) if x in self._varying}
            examples: Any = [self._split.examples[slot.number] for slot in operation[4]]
            use = batching.Use(operation[0], args, kwargs, stacked, steps, examples)
            if (rule := self._rules.get(id(operation))) is None:
                rule = self._rules[id(operation)] = batching.rule_for(use)
            if not (draws and operation[0].is_random):
                return rule(use)
            if rule is batching.looped:
                return batching.looped(use, lambda k, own: draws.repeat(operation, k, own))
            draws.repeat(operation, None, results := rule(use))
            return results

        self._apply(operation, values, run)

    def _apply_to_step(self, operation: Operation, values: list[Any]) -> None:
        operator = operation[0]

        def run(args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
            if operator.name in ("view", "_unsafe_view") and type(args[1]) is list:
                return [args[0].reshape(args[1])]  # it may have other strides than in the record
            return tensors_in(operator.op(*args, **kwargs))

        self._apply(operation, values, run)

    def stacked(self, slot: Slot, values: list[Any], steps: int) -> Tensor:
        """Return a slot's value at each step."""
        x: Tensor = values[slot.number]
        return x if slot in self._varying else x.expand(steps, *x.shape)

    def _delay(self, carry: Carry, values: list[Any], steps: int, first: Tensor) -> Tensor:
        """Give a carry that lies on no cycle its value at each step, and return its last."""
        if carry.after is carry.before:
            values[carry.before.number] = first.expand(steps, *first.shape)
            return first
        earlier, last = self.stacked(carry.after, values, steps).split([steps - 1, 1])
        values[carry.before.number] = torch.cat([first[None], earlier])
        return last[0].clone()

    def run_at_once(self, values: list[Any], state: list[Tensor], steps: int, draws: Draws) -> None:
        """Run a part that has no cycle. Its outputs go into `values`, and its carries into `state`.

        Raises:
            BrokenAssumption: The steps from some step on must be left to the plain loop.
        """

        def in_backward(operation: Operation, values: list[Any]) -> None:
            self._apply_stacked(operation, values, steps)

        # What is stacked is told by identity, and the step may also read a sequence as a whole.
        for slot in self._part.inputs:
            values[slot.number] = values[slot.number].view_as(values[slot.number])
        for item, spent in zip(self._part.items, self._spent, strict=True):
            if isinstance(item, Carry):
                state[item.number] = self._delay(item, values, steps, state[item.number])
            elif isinstance(item, Custom):
                _with_custom_gradient(item, in_backward, values)
            else:
                self._apply_stacked(item, values, steps, draws)
                if (failed := _failures(item, values)) is not None and failed.any():
                    raise BrokenAssumption(int(failed.reshape(steps, -1).any(1).nonzero()[0]))
            for number in spent:
                values[number] = None

    def run_stepped(self, values: list[Any], state: list[Tensor], steps: int, draws: Draws) -> None:
        """Do the same for a part that has cycles, a step at a time."""
        part, own = self._part, list(values)
        inputs = [(slot.number, values[slot.number].unbind()) for slot in part.inputs]
        outputs = [(slot.number, list[Tensor]()) for slot in part.outputs]
        for step in range(steps):
            for carry in part.carries:
                own[carry.before.number] = state[carry.number]
            for number, frames in inputs:
                own[number] = frames[step]
            for item in part.items:
                if isinstance(item, Custom):
                    _with_custom_gradient(item, self._apply_to_step, own)
                    continue
                assert not isinstance(item, Carry)
                self._apply_to_step(item, own)
                if item[0].is_random:
                    draws.repeat(item, step, [own[slot.number] for slot in item[4]])
                if (failed := _failures(item, own)) is not None and failed.any():
                    raise BrokenAssumption(step)
            for carry in part.carries:
                state[carry.number] = own[carry.after.number]
            for number, kept in outputs:
                kept.append(own[number])
        for number, kept in outputs:
            values[number] = torch.stack(kept)
