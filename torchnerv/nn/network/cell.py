"""A cycle as the compiler takes it: one module from all that a step reads to all that it gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv.nn.gru_cell import GRUCell
from torchnerv.nn.network.call import Call
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.layers import on_rows
from torchnerv.nn.network.product import columns_of, outer_sum
from torchnerv.nn.network.schedule import Product, Stage, Step
from torchnerv.nn.network.timeline import joined
from torchnerv.nn.network.values import Values
from torchnerv.ops.fused.cell import Carry, Cell, within

Slot = tuple[Port, int] | str  # a port at a delay, or the name of a layer for what it looks up


def _slot(edge: Edge) -> Slot:
    return edge.port, edge.delay


def _edges(step: Step) -> list[Edge]:
    """The floats that a step reads, in the order of its layer's arguments or columns."""
    if not step.product:
        return list(step.arguments)
    parts = sorted(step.product.outer + step.product.inner, key=lambda part: part.columns.start)
    return [part.edge for part in parts]


@contextmanager
def _without_kernels(layer: nn.Module) -> Iterator[None]:
    cells = [m for m in layer.modules() if isinstance(m, GRUCell) and m.backend == "auto"]
    try:
        for cell in cells:
            cell.backend = "reference"
        yield
    finally:
        for cell in cells:
            cell.backend = "auto"


class Wiring:
    """
    Attributes:
        outer: What a step reads from outside its cycle.
        carried: What it reads from other steps of its cycle.
        states: For each port whose next state is a carry's, the index of that carry.
        outputs: The ports whose every row is needed.
    """

    def __init__(self, call: Call, stage: Stage) -> None:
        members, rows = {step.layer for step in stage.steps}, call.traits.rows
        self.steps = [
            (step, _edges(step), step.layer in call.traits.in_place) for step in stage.steps
        ]
        edges = {_slot(edge): edge for _, some, _ in self.steps for edge in some}
        self.outer = [edge for edge in edges.values() if edge.port.name not in members]
        self.looking = [s for s in stage.steps if s.product and s.product.looked_up]
        self.carried = [e for e in edges.values() if e.port.name in members and e.delay]
        self.states = {
            edge.port: k
            for k, edge in enumerate(self.carried)
            if -edge.delay == call.graph.history.get(edge.port)
        }
        done = self.states.keys() & set(stage.frees)
        self.outputs = [port for port in stage.keeps if port not in done]
        self.ports = list(dict.fromkeys([*self.outputs, *(edge.port for edge in self.carried)]))
        self.slots = [
            *map(_slot, self.outer),
            *(s.layer for s in self.looking),
            *map(_slot, self.carried),
        ]
        read = [*(edge.port for edge in self.outer), *(Port(s.layer) for s in self.looking)]
        self.integers = [port for port in (*read, *self.ports) if rows[port].integer]
        self.cell = Cell(
            _Cycle(self, [call.layers[step.layer] for step in stage.steps]),
            tuple(rows[port].shape for port in read),
            tuple(rows[port].shape for port in self.ports),
            tuple(Carry(self.ports.index(edge.port), abs(edge.delay)) for edge in self.carried),
            tuple(map(self.ports.index, self.outputs)),
        )

    def inputs(self, call: Call, values: Values) -> list[Tensor]:
        found = [values.read(edge) for edge in self.outer]
        for name, _, product in self.looking:
            layer: Any = call.layers[name]
            found.append(outer_sum(layer, Product(product.looked_up, (), ()), values))  # type: ignore[union-attr]
        return found


class _Cycle(nn.Module):
    def __init__(self, wiring: Wiring, layers: list[nn.Module]) -> None:
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(dict.fromkeys(layers))
        self._order = [list(self.layers).index(layer) for layer in layers]

    def forward(self, *rows: Tensor) -> list[Tensor]:
        now: dict[Slot, Tensor] = dict(zip(self.wiring.slots, rows, strict=True))
        for ((name, _, product), edges, copy), k in zip(
            self.wiring.steps, self._order, strict=True
        ):
            layer: Any = self.layers[k]
            arguments = [now[_slot(edge)] for edge in edges]
            with within(f"layer {name!r}"), _without_kernels(layer):
                if product and product.looked_up:
                    parts = sorted(product.outer + product.inner, key=lambda p: p.columns.start)
                    weight = columns_of(layer.weight, parts)
                    results: Any = [F.linear(joined(arguments, 1), weight) + now[name]]
                else:
                    results = on_rows(layer, [joined(arguments, 1)] if product else arguments, copy)
            now.update(((Port(name, i), 0), result) for i, result in enumerate(results))
        return [now[port, 0] for port in self.wiring.ports]
