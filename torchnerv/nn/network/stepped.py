"""Runs a schedule. Every value is the packed rows of all real frames, shared by its readers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.cycle import run_cycle
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.layers import is_sequence_layer, on_rows, on_sequences
from torchnerv.nn.network.product import outer_sum
from torchnerv.nn.network.schedule import Stage, Step
from torchnerv.nn.network.timeline import Timeline


class _Run:
    def __init__(self, call: Call) -> None:
        self.call, self.line = call, Timeline(call.like, call.lengths, call.resets)
        self.values: dict[Port, dict[int, Tensor]] = {}  # by delay
        self.state = dict(call.state)
        for name, dense in call.inputs.items():
            self.add(Port(name), self.line.pack(dense))

    def _history(self, port: Port) -> Tensor | None:
        graph = self.call.graph
        return self.call.state[graph.state_key(port)] if port in graph.history else None

    def add(self, port: Port, rows: Tensor) -> None:
        self.values[port] = {0: rows}
        if (history := self._history(port)) is not None:
            key = self.call.graph.state_key(port)
            self.state[key] = self.line.history_after(rows, history, self.call.fill)

    def read(self, edge: Edge) -> Tensor:
        known = self.values[edge.port]
        if edge.delay not in known:
            history = self._history(edge.port)
            known[edge.delay] = self.line.delayed(known[0], edge.delay, history, self.call.fill)
        return known[edge.delay]

    def _once(self, step: Step) -> Sequence[Tensor]:
        line, call = self.line, self.call
        layer: Any = call.layers[step.layer]
        if step.product:
            return (outer_sum(layer, step.product, self.read, sum(line.counts)),)
        arguments = [self.read(edge) for edge in step.arguments]
        if not is_sequence_layer(layer):
            return on_rows(layer, arguments, step.layer in call.traits.in_place)
        dense = [line.unpack(rows, padded=False) for rows in arguments]
        results, own = on_sequences(step.layer, layer, dense, call.state, line.lengths, line.resets)
        self.state |= own
        return [line.pack(result) for result in results]

    def advance(self, stage: Stage) -> None:
        if stage.stride:
            made = run_cycle(self.call, self.line, stage, self.read)
        else:
            (step,) = stage.steps
            made = {Port(step.layer, i): rows for i, rows in enumerate(self._once(step))}
        for port in stage.keeps:
            self.add(port, made[port])
        for port in stage.frees:
            self.values.pop(port, None)


def run(call: Call, stages: list[Stage]) -> Result:
    running = _Run(call)
    for stage in stages:
        running.advance(stage)
    outputs = {
        e.text: running.line.unpack(running.read(e), padded=True) for e in call.graph.outputs
    }
    return outputs, running.state
