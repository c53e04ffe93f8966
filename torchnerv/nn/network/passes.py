"""Cuts a graph into passes over time, and runs them one after another.

A pass is one step function. That of a cycle, or of a layer that keeps state, goes to `scan`. Any
other layer is promised all real frames as one batch, so its step is called once, on those.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchnerv.nn.network import loop
from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.graph import Edge, Graph, Port
from torchnerv.nn.network.layers import Layers, is_sequence_layer, on_sequences
from torchnerv.nn.network.lookups import nodes_of
from torchnerv.nn.network.probe import Traits
from torchnerv.nn.network.step import Step
from torchnerv.nn.network.values import Values

_MOST_MOVED = 2**17
"""A step moves the whole past of an edge that it carries. Where that comes to more numbers for a
row within one delay, it is quicker to start a new scan that often, with the edge as an input."""


class Pass(NamedTuple):
    """A group of the graph, as a step.

    Attributes:
        direction: 1 for a cycle that runs forwards, -1 for one that runs backwards, and else 0.
        frees: The ports that no later pass reads.
    """

    step: Step
    direction: int
    frees: tuple[Port, ...]


def cut(graph: Graph, layers: Layers, traits: Traits, fill: float) -> list[Pass]:
    """Return the passes, each after all that it reads."""

    def is_carried(edge: Edge) -> bool:
        width = math.prod(traits.rows[edge.port].shape)
        return abs(edge.delay) == 1 or edge.delay**2 * width <= _MOST_MOVED

    passes, later = [], {edge.port for edge in graph.outputs}
    for nodes, delay in reversed(nodes_of(graph, layers, traits)):
        made = [port for node in nodes for port in node.results]
        edges = [edge for node in nodes for edge in node.arguments]
        inner = [edge for edge in edges if edge.delay and edge.port in made]
        distant = {edge.port for edge in inner if not is_carried(edge)}
        carried = {edge.source for edge in inner if is_carried(edge)}
        # A port's next state is its carry, if that goes back far enough.
        kept = (p for p in made if p in graph.history and (p, -graph.history[p]) not in carried)
        wanted = {*kept, *distant}
        outputs = [Edge(port, 0, str(port)) for port in made if port in later or port in wanted]
        used = dict.fromkeys(edge.port for edge in (*edges, *outputs))
        step = Step(nodes, outputs, traits, fill, is_carried)
        frees = tuple(port for port in used if port not in later)
        passes.append(Pass(step, (delay < 0) - (delay > 0), frees))
        later |= used.keys()
    return passes[::-1]


def _run_pass(call: Call, step: Step, direction: int, values: Values) -> None:
    name, layer, edges, ports, _ = step.nodes[0]
    if is_sequence_layer(layer):
        sequences = [values.read(edge) for edge in edges]
        results, own = on_sequences(name, layer, sequences, call.state, call.lengths, call.resets)
        values.state |= own
        for port, result in zip(ports, results, strict=True):
            values.add(port, result)
        return

    def on_all_frames() -> Sequence[Tensor]:
        return step.on_rows([values.rows(edge) for edge in step.inputs])

    if not direction and not call.traits.habit(name, layer).state:
        arguments = [values.rows(edge) for edge in edges]
        ys = call.traits.unless_stateful(name, layer, arguments, on_all_frames, call.backend)
        if ys is not None:
            for edge, y in zip(step.outputs, ys, strict=True):
                values.add_rows(edge.port, y)
            return
    loop.run(call, step, direction < 0, values)


def run(call: Call, passes: list[Pass]) -> Result:
    """Return the results of a call that has a real step."""
    values = Values(trimmed := call.trimmed())
    for step, direction, frees in passes:
        _run_pass(trimmed, step, direction, values)
        for port in frees:
            values.free(port)
    outputs = {edge.text: values.output(edge) for edge in call.graph.outputs}
    if trimmed is not call:
        outputs = {text: loop.padded(y, 0, len(call.like)) for text, y in outputs.items()}
    return outputs, values.state
