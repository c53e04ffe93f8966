"""The loop over the steps of one cycle, in torch operations."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import transforms_active
from torchnerv.nn.network.call import Call
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.product import LoopProduct
from torchnerv.nn.network.schedule import Stage
from torchnerv.nn.network.timeline import Timeline, joined, where
from torchnerv.nn.network.values import Values


class _Feedback:
    """The delayed edges within a cycle. It keeps their ports' values step by step."""

    def __init__(self, call: Call, line: Timeline, edges: list[Edge], turns: list[range]) -> None:
        self._call, self._counts, self._turns = call, line.counts, turns
        self.steps: dict[Port, dict[int, Tensor]] = {edge.port: {} for edge in edges}
        for port in self.steps if edges[0].delay < 0 else ():
            history = line.in_order(call.state[call.graph.state_key(port)])
            self.steps[port].update(enumerate(history, -len(history)))
        sizes = [sum(line.counts[t] for t in turn) for turn in turns]
        self._masks = {edge.delay: _masks(line.unbroken(edge.delay), sizes) for edge in edges}

    def _at(self, port: Port, then: int, rows: int) -> Tensor:
        value = self.steps[port].get(then)
        if value is None:
            return self._call.filled(port, rows)
        if (found := value.shape[0]) < rows:
            return torch.cat(
                [value, value.new_full((rows - found, *value.shape[1:]), self._call.fill)]
            )
        return value if found == rows else value[:rows]

    def read(self, edge: Edge, turn: int) -> Tensor:
        rows = joined(
            [self._at(edge.port, t + edge.delay, self._counts[t]) for t in self._turns[turn]]
        )
        mask = self._masks[edge.delay][turn]
        return rows if mask is None else where(mask, rows, self._call.fill)

    def write(self, port: Port, turn: int, rows: Tensor) -> None:
        rows = self._call.widened(rows)
        if len(times := self._turns[turn]) == 1:
            self.steps[port][times[0]] = rows
        else:
            self.steps[port].update(
                zip(times, rows.split([self._counts[t] for t in times]), strict=True)
            )


def _masks(valid: Tensor | None, sizes: list[int]) -> list[Tensor | None]:
    """For each turn. On the host, looking costs nothing, and spares most turns the masking."""
    if valid is None:
        return [None] * len(sizes)
    look = valid.is_cpu and not torch.compiler.is_compiling() and not transforms_active()
    return [None if look and mask.all() else mask for mask in valid.split(sizes)]


def run_cycle(
    call: Call, stage: Stage, values: Values, done: Sequence[dict[Port, Tensor]] = ()
) -> dict[Port, Tensor]:
    """Return the rows of the ports that the stage keeps.

    Args:
        done: What the layers have given at each of the first steps, if those have run already.
    """
    line, stride, members = values.line, abs(stage.stride), {step.layer for step in stage.steps}
    first, stop = (len(done), line.steps) if stage.stride > 0 else (0, line.steps - len(done))
    cuts = [*range(first), *range(first, stop, stride), *range(stop, line.steps + 1)]
    turns = [range(*ends) for ends in pairwise(cuts)]
    sizes = [sum(line.counts[t] for t in turn) for turn in turns]
    program: list[tuple[Any, list[Any], list[Port]]] = []
    outer: dict[Any, tuple[Tensor, ...]] = {}
    delayed: dict[Any, Edge] = {}
    for name, edges, product in stage.steps:
        layer: Any = call.layers[name]
        if product:
            layer = LoopProduct(layer, product, values, sizes)
            edges = tuple(p.edge for p in product.inner)
        slots = [(edge.port, edge.delay) if edge.delay else edge.port for edge in edges]
        for slot, edge in zip(slots, edges, strict=True):
            if edge.port.name not in members and slot not in outer:
                # Slices would each get a gradient of the full size.
                outer[slot] = values.read(edge).split(sizes)
            elif edge.port.name in members and edge.delay:
                delayed[slot] = edge
        results = [Port(name, i) for i in range(call.traits.results[name])]
        program.append((layer if product else name, slots, results))

    feedback = _Feedback(call, line, list(delayed.values()), turns)
    kept: dict[Port, list[Any]] = {port: [None] * len(turns) for port in stage.keeps}

    def advance(turn: int) -> dict[Any, Tensor]:
        now = {slot: parts[turn] for slot, parts in outer.items()}
        for slot, edge in delayed.items():
            now[slot] = feedback.read(edge, turn)
        for layer, slots, results in program:
            arguments = [now[slot] for slot in slots]
            if isinstance(layer, str):
                now.update(zip(results, call.on_rows(layer, arguments), strict=True))
            else:
                now[results[0]] = layer(turn, arguments)
        return now

    for k, turn in enumerate(range(len(turns))[:: 1 if stage.stride > 0 else -1]):
        now = done[k] if k < len(done) else advance(turn)
        for port in feedback.steps:
            feedback.write(port, turn, now[port])
        for port, parts in kept.items():
            parts[turn] = now[port]
    return {port: joined(parts) for port, parts in kept.items()}
