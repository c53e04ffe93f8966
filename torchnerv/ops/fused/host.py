"""The operations of a step that PyTorch does once for a call: before the kernels, and after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.ops.fused.cell import Unsupported
from torchnerv.ops.fused.lower import Lowered
from torchnerv.ops.fused.operations import PRODUCT, rule_of
from torchnerv.ops.fused.recorder import Node, needed, play
from torchnerv.utils.trees import mapped


class Host:
    def __init__(self, lowered: Lowered, batch: int) -> None:
        self._weights = lowered.nodes[: len(lowered.gradients)]
        self._operands, self._gradients = (lowered.vectors, lowered.matrices), lowered.gradients
        self._before = needed(lowered.nodes, self._operands, self._weights)
        self._after = needed(lowered.nodes, self._gradients, self._weights + lowered.summed)
        sources = needed(lowered.nodes, (self._operands, self._gradients), lowered.summed)
        self.reads = [node in sources for node in self._weights]
        # A sum over the batch and more is finished by doing it again, on a batch of one.
        self._sums = {
            node: None
            if rule_of(node.op) is PRODUCT
            else [1 if size == batch else size for size in node.args[0].example.shape]
            for node in lowered.summed
        }
        self._kinds = {node: (node.example.shape, node.example.dtype) for node in lowered.summed}

    def outline(self) -> str:
        """Equal for two traces if they do the same here."""
        nodes = [*self._weights, *self._sums, *self._before, *self._after]
        numbers = {node: number for number, node in enumerate(nodes)}
        calls = [(node.op, node.args, node.kwargs) for node in (*self._before, *self._after)]
        return repr(mapped(numbers.get, Node, (calls, self._operands, self._gradients)))

    def operands(self, weights: Sequence[Tensor]) -> Any:
        """The vectors and the matrices."""
        known = dict(zip(self._weights, weights, strict=True))
        play(self._before, known)
        return mapped(known.get, Node, self._operands)

    def gradients(
        self, weights: Sequence[Tensor], sums: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """A weight whose sums are all None gets none."""
        known, reached = dict(zip(self._weights, weights, strict=True)), set[Node]()
        for (node, shape), total in zip(self._sums.items(), sums, strict=True):
            if total is None:
                known[node] = torch.zeros(
                    self._kinds[node][0], dtype=self._kinds[node][1], device="cpu"
                )
                continue
            if shape is not None:
                total = node.op(total.view(shape), *node.args[1:], **node.kwargs)
            known[node] = total
            reached.add(node)
        play(self._after, known)
        if len(reached) == len(sums):
            return mapped(known.get, Node, self._gradients)
        for node in self._after:
            if not reached.isdisjoint(node.inputs):
                reached.add(node)
        return [known[node] if node in reached else None for node in self._gradients]

    def require_linear(self, dtype: torch.dtype) -> None:
        """Else it would matter that the sums are over all steps, as when a gradient is clipped."""
        weights = [node.example for node in self._weights]
        generator, shapes = torch.Generator(), (s or n.example.shape for n, s in self._sums.items())
        sums = [10 * torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]
        once, twice = (self.gradients(weights, [k * total for total in sums]) for k in (1, -2))
        for a, b in zip(once, twice, strict=True):
            if a is not None and b is not None and not torch.allclose(-2 * a, b, equal_nan=True):
                raise Unsupported("the backward pass changes a weight's gradient step by step")

    def forget_examples(self) -> None:
        """They are as large as the weights. Only tensors from outside the step are still needed."""
        nodes = [*self._weights, *self._sums, *self._before, *self._after]
        for node in nodes:
            node.example = None if node.op or node in self._weights else node.example
        for node in self._sums:
            node.args[: len(node.inputs)] = [None] * len(node.inputs)
