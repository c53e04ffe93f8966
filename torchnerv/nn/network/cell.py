"""A cycle as a step for `scan`, from all that it reads to all that it gives."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.compiler.frontend.recording.recorder import name_subject
from torchnerv.nn.network.call import Call
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.product import columns_of, outer_sum
from torchnerv.nn.network.schedule import Part, Product, Stage, Step
from torchnerv.nn.network.timeline import joined
from torchnerv.nn.network.values import Values

Slot = tuple[Port, int] | str  # a port at a delay, or the name of a layer for what it looks up
Tensors = tuple[Tensor, ...]


def _parts(product: Product) -> list[Part]:
    return sorted(product.outer + product.inner, key=lambda part: part.columns.start)


def _edges(step: Step) -> list[Edge]:
    """Return what a step reads, in the order of its layer's arguments or columns."""
    return [part.edge for part in _parts(step.product)] if step.product else list(step.arguments)


class Wiring:
    """How a cycle's ports become the carry, the `x` and the `y` of a scan.

    Attributes:
        outer: What a step reads from outside its cycle. With `looking`, that is its `x`.
        looking: The products that look up a part of their input.
        depths: For each port of the carry, its longest delay. If that is over 1, the carry holds
            the port's latest values as `[B, depth, ...]`, oldest first.
        states: The ports whose next state is their carry.
        outputs: The ports whose every row is needed, which are `y`.
    """

    def __init__(self, call: Call, stage: Stage) -> None:
        members, self.reverse = {step.layer for step in stage.steps}, stage.stride < 0
        self.steps = [(step, _edges(step)) for step in stage.steps]
        edges = {(edge.port, edge.delay): edge for _, some in self.steps for edge in some}
        self.outer = [edge for edge in edges.values() if edge.port.name not in members]
        self.looking = [s for s in stage.steps if s.product and s.product.looked_up]
        self.carried = [e for e in edges.values() if e.port.name in members and e.delay]
        self.depths: dict[Port, int] = {}
        for port, delay, _ in self.carried:
            self.depths[port] = max(self.depths.get(port, 0), abs(delay))
        history = {} if self.reverse else call.graph.history
        self.states = [port for port, depth in self.depths.items() if depth == history.get(port)]
        self.outputs = [p for p in stage.keeps if not (p in self.states and p in stage.frees)]
        self.slots: list[Slot] = [(e.port, e.delay) for e in self.outer]
        self.slots += [step.layer for step in self.looking]

    def inputs(self, call: Call, values: Values) -> list[Tensor]:
        """Return the packed rows of `x`."""
        found = [values.read(edge) for edge in self.outer]
        for name, _, product in self.looking:
            layer: Any = call.layers[name]
            found.append(outer_sum(layer, Product(product.looked_up, (), ()), values))  # type: ignore[union-attr]
        return found

    def init(self, call: Call, batch: int) -> Tensors:
        carry = []
        for port, depth in self.depths.items():
            if self.reverse:
                past = call.filled(port, batch).expand(depth, -1, *call.traits.rows[port].shape)
            else:
                past = call.state[call.graph.state_key(port)]
                past = past if past.shape[0] == depth else past[-depth:]
            carry.append(past.squeeze(0) if depth == 1 else past.transpose(0, 1))
        return tuple(carry)

    def next_states(self, carry: Sequence[Tensor]) -> dict[Port, Tensor]:
        """Return the state of each port in `states`, in memory of its own."""
        return {
            port: (own[None] if depth == 1 else own.transpose(0, 1)).clone(
                memory_format=torch.contiguous_format
            )
            for (port, depth), own in zip(self.depths.items(), carry, strict=True)
            if port in self.states
        }

    def turn(self, call: Call, carry: Tensors, x: Tensors) -> dict[Port, Tensor]:
        """Run the layers for one step, and return all that they give."""
        now: dict[Slot, Tensor] = dict(zip(self.slots, x, strict=True))
        pasts, made = dict(zip(self.depths, carry, strict=True)), {}
        for port, delay, _ in self.carried:
            now[port, delay] = (
                pasts[port] if self.depths[port] == 1 else pasts[port][:, -abs(delay)]
            )
        for (name, _, product), edges in self.steps:
            name_subject(f"layer {name!r}")
            layer: Any = call.layers[name]
            arguments = [now[edge.port, edge.delay] for edge in edges]
            if product and product.looked_up:
                weight = columns_of(layer.weight, _parts(product))
                results: Any = [F.linear(joined(arguments, 1), weight) + now[name]]
            else:
                arguments = [joined(arguments, 1)] if product else arguments
                results = call.on_rows(name, arguments)
            for i, result in enumerate(results):
                now[Port(name, i), 0] = made[Port(name, i)] = result
        return made

    def results(
        self, call: Call, carry: Tensors, made: dict[Port, Tensor]
    ) -> tuple[Tensors, Tensors]:
        """Return the next carry and `y`, given what the layers have made."""
        after = []
        for (port, depth), past in zip(self.depths.items(), carry, strict=True):
            new = made[port].to(past.dtype)
            after.append(new if depth == 1 else torch.cat([past[:, 1:], new[:, None]], 1))
        return tuple(after), tuple(made[port] for port in self.outputs)

    def step(self, call: Call, carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
        return self.results(call, carry, self.turn(call, carry, x))
