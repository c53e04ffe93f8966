"""The step function of a network: its layers, called in order on one set of rows."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.loops.embedded import name_subject
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.layers import LSTM_CELLS, widened, works_on_last_axis
from torchnerv.nn.network.nodes import Node
from torchnerv.nn.network.probe import Traits

Tensors = tuple[Tensor, ...]


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Return a native function that takes these entries of a list."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


class Step(nn.Module):
    """`step(carry, x)` returns `(carry, y)`, as `scan` wants it.

    It is a module so that `scan` watches its layers, and none of its own tables.

    Args:
        nodes: Each after those that it reads without a delay.
        outputs: What `y` holds.
        is_carried: Says which of the delayed edges among those nodes go through the carry.

    Attributes:
        inputs: The other edges that it reads. `x` holds them, and after them may come a mask of the
            rows whose sequence goes on from the step before.
        output_slots: Where `apply_layers` leaves the values of `y`.
        is_row_wise: Whether all its layers are known to treat each row on its own.
        depths: The longest delay of each port in the carry. That holds a port's latest value, or
            several as `[B, depth, ...]` with the oldest first.
    """

    is_silent = True  # a network's plan says why a cycle is not fused, so `scan` need not warn

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Iterable[Edge],
        traits: Traits,
        fill: float,
        is_carried: Callable[[Edge], bool] = lambda edge: False,
    ) -> None:
        super().__init__()
        self.nodes, self.outputs, self.traits, self.fill = nodes, tuple(outputs), traits, fill
        for number, node in enumerate(nodes):
            self.add_module(str(number), node.layer)
        self.is_row_wise = all(works_on_last_axis(node.layer) for node in nodes)
        made = {node.name for node in nodes}
        read = [*(edge for node in nodes for edge in node.arguments), *self.outputs]
        edges = {e.source: e for e in read if e.delay or e.port.name not in made}.values()
        carried = {e.source: e for e in edges if e.port.name in made and is_carried(e)}
        self.inputs = [edge for edge in edges if edge.source not in carried]
        self.depths: dict[Port, int] = {}
        for port, delay in carried:
            self.depths[port] = max(self.depths.get(port, 0), abs(delay))

        # Each value has a slot in a list: first `x`, then what is carried, then all results.
        results = ((port, 0) for node in nodes for port in node.results)
        sources = [*(edge.source for edge in self.inputs), *carried, *results]
        slots = {source: number for number, source in enumerate(sources)}
        places = {port: number for number, port in enumerate(self.depths)}
        self._pasts = [(places[p], -abs(d) if self.depths[p] > 1 else None) for p, d in carried]
        self._news = [(slots[port, 0], depth) for port, depth in self.depths.items()]
        self.output_slots = [slots[edge.source] for edge in self.outputs]
        taken = ([slots[edge.source] for edge in node.arguments] for node in nodes)
        self._program = [
            (node, node.layer, own, _picker(own) if self._is_plain(node) else None)
            for node, own in zip(nodes, taken, strict=True)
        ]

    def _is_plain(self, node: Node) -> bool:
        """Whether its layer takes the arguments as they are, and its results need no copy."""
        copies = node.name in self.traits.in_place or self.traits.kept_state(node.name)
        return not (copies or node.function or isinstance(node.layer, LSTM_CELLS))

    def prepared(self) -> Callable[..., tuple[Tensors, Tensors]]:
        """Return the step for one loop, with the work done that is the same at every step."""
        weights = {node.name: node.weight() for node in self.nodes if node.weight}
        return partial(self, weights=weights) if weights else self

    def apply_layers(
        self, values: list[Any], directly: bool = False, weights: dict[str, Tensor] | None = None
    ) -> None:
        """Append all layers' results to the values that they read.

        Args:
            directly: Whether a layer's `forward` may be called without its hooks and any check.
        """
        for node, layer, slots, pick in self._program:
            if directly and pick:
                results = layer.forward(*pick(values))
            elif node.function:
                weight = [weights[node.name] if weights else node.weight()] if node.weight else []
                results = node.function(*weight, *[values[k] for k in slots])
            else:
                name_subject(f"layer {node.name!r}")
                results = self.traits.on_rows(node.name, layer, [values[k] for k in slots])
            if isinstance(results, Tensor):
                values.append(results)
            else:
                values += results

    def __call__(
        self, carry: Tensors, x: Tensors, weights: dict[str, Tensor] | None = None
    ) -> tuple[Tensors, Tensors]:
        values = list(x)
        if len(x) > len(self.inputs):
            goes_on = values.pop()
            # This reads no size, which would have to be tried at each number of rows.
            masks = (goes_on[(..., *[None] * (past.dim() - 1))] for past in carry)
            carry = tuple(x.where(mask, self.fill) for x, mask in zip(carry, masks, strict=True))
        values += [carry[k] if age is None else carry[k][:, age] for k, age in self._pasts]
        directly = self.is_row_wise and not torch.compiler.is_compiling()
        self.apply_layers(values, directly, weights)
        after = []
        for past, (slot, depth) in zip(carry, self._news, strict=True):
            new = widened(values[slot], past.dtype)
            after.append(new if depth == 1 else torch.cat([past[:, 1:], new[:, None]], 1))
        return tuple(after), tuple(values[k] for k in self.output_slots)
