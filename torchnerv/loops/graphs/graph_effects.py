"""Finds what a step that Dynamo has traced does to its operands, by trying it on fake tensors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchnerv._compat.modes import without_modes
from torchnerv._compat.tensors import version
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.frontend.recording.recorder import Recorder


def _needs_a_copy(example: Any) -> bool:
    """A float that varies between calls comes as a scalar, whose copy would not know its value."""
    if not isinstance(example, Tensor):
        return False
    is_number = example.dtype == torch.float64 and not (example.dim() or example.requires_grad)
    return not is_number or example.is_inference() or bool(version(example))


class Trial:
    """One step on copies of the fake `examples`, which start with the carry.

    Args:
        trained: For each example, whether its copy requires a gradient.
    """

    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], trained: Sequence[bool]
    ) -> None:
        self._recorder, self._trained = Recorder(), trained
        with without_modes(tensors_in(list(examples))):
            self._copies = [
                x.detach().requires_grad_(own).clone() if own or _needs_a_copy(x) else x
                for x, own in zip(examples, trained, strict=True)
            ]
            self._starts = {x.grad_fn: k for k, x in enumerate(self._copies) if trained[k]}
            with self._recorder.listening():
                self._carry, self._ys = module(*self._copies)
        copies = enumerate(self._copies)
        self._numbers = {storage_of(x): k for k, x in copies if isinstance(x, Tensor)}

    def _operands(self, tensors: Sequence[Tensor]) -> set[int]:
        """Return the numbers of the operands that these tensors are, or are views of."""
        return {self._numbers[own] for own in map(storage_of, tensors) if own in self._numbers}

    def written(self) -> set[int]:
        """Return the numbers of the operands to which this step or a later one writes."""
        events = self._recorder.events
        found = self._operands([x for e in events for x in e.operator.written(e.args, e.kwargs)])
        for _ in self._carry:  # an operand that is returned is the next step's carry
            found |= self._operands([x for k, x in enumerate(self._carry) if k in found])
        return found

    def statistics(self) -> set[int]:
        """Return the numbers of the operands that a batch norm takes for its running statistics."""
        norms = (e.args for e in self._recorder.events if "batch_norm" in e.operator.name)
        found = [x for args in norms for x in tensors_in(args[3:5])]
        hidden = (x for x in self._copies if id(x) in self._recorder.running_statistics)
        return self._operands([*found, *hidden])

    def trained(self) -> list[bool]:
        """Return whether each operand requires a gradient, before the step or after it."""
        pairs = zip(self._trained, self._copies, strict=True)
        return [own or getattr(x, "requires_grad", False) for own, x in pairs]

    def _sources(self, result: Tensor) -> set[int]:
        """Return the numbers of the operands to which this step passes a result's gradient."""
        seen, nodes = set(), [result.grad_fn]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += (other for other, _ in node.next_functions)
        return {self._starts[node] for node in seen if node in self._starts}

    def gradient_flow(self, written: Sequence[int]) -> list[set[int]]:
        """Return the operands that get a gradient from each result of a loop of such steps.

        The results are the carries, the outputs, and the operands that are `written` to.
        """
        carries = [self._sources(x) | {k} for k, x in enumerate(self._carry)]
        finals = {k: self._sources(self._copies[k]) for k in written}
        of_carries = [own for k, own in finals.items() if k < len(carries)]
        for k in self._operands(self._carry) & finals.keys():  # it takes a later step's writes
            finals[k] = finals[k].union(*of_carries)
        flow = [*carries, *map(self._sources, self._ys), *finals.values()]
        for found in flow:
            for _ in range(len(carries) + len(finals)):
                found.update(
                    *(own for k, own in (*enumerate(carries), *finals.items()) if k in found)
                )
        return flow

    def obstacle(self) -> str | None:
        """Return what the step does that an operator cannot do in its place."""
        if any(own.function is Tensor.register_hook for own in self._recorder.readings):
            return "sets a hook on a tensor"
        moved = (e.args[0] for e in self._recorder.events if e.operator.restrides)
        if not {*map(id, self._copies)}.isdisjoint(map(id, moved)):
            return "changes the shape or the memory of a tensor outside it"
        return None


def are_aliased(numbers: Sequence[int], operands: Sequence[Any]) -> bool:
    """Whether one of these operands shares its memory with any other."""
    users = Counter(map(storage_of, tensors_in(list(operands))))
    return any(users[storage_of(operands[k])] > 1 for k in numbers)
