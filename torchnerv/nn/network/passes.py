"""Cuts a graph into passes over time, and runs them one after another.

A pass is one step function. The usual graph is a single pass, which `scan` makes one kernel of. It
is cut where a layer needs whole sequences, or could tell that it sees one step at a time. Such a
layer is promised all real frames as one batch, so its step is called once, on those.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchnerv.loops.embedded import gets_kernel
from torchnerv.nn.network import loop
from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.graph import Edge, Graph, Port
from torchnerv.nn.network.layers import Layers, is_sequence_layer, on_sequences, works_on_last_axis
from torchnerv.nn.network.nodes import Node, nodes_of
from torchnerv.nn.network.probe import Traits
from torchnerv.nn.network.step import Step
from torchnerv.nn.network.values import Values
from torchnerv.nn.wiring import DuplicateLayer, Split

_MOST_MOVED = 2**17
"""A step moves the whole past of an edge that it carries. Where that comes to more numbers for a
row within one delay, it is quicker to start a new scan that often, with the edge as an input."""

_MOST_LAYERS, _MOST_WEIGHTS = 64, 2**20
"""Of groups that share a kernel, which must compile quickly and keep its weights in the cache."""

FEWEST_ROWS, FEWEST_FRAMES = 8, 512
"""Of a call in which they do. It must repay packing the weights, and loading them at each step."""

_VIEWS = DuplicateLayer, Split, nn.Identity  # whose results a kernel would copy

Group = tuple[list[Node], int]


class Pass(NamedTuple):
    """One or more groups of the graph, as a step.

    Attributes:
        direction: 1 for a loop that runs forwards, -1 for one that runs backwards, and else 0.
        frees: The ports that no later pass reads.
        parts: If it has several groups, a pass for each. Those run where it would get no kernel,
            so that the plain loop has only the cycles.
    """

    step: Step
    direction: int
    frees: tuple[Port, ...]
    parts: tuple["Pass", ...] = ()


def _is_carried(traits: Traits, edge: Edge) -> bool:
    width = math.prod(traits.rows[edge.port].shape)
    return abs(edge.delay) == 1 or edge.delay**2 * width <= _MOST_MOVED


def _runs(groups: list[Group], traits: Traits) -> list[list[Group]]:
    """Return the groups in runs, each of which can be one step that goes forwards."""
    runs, layers, weights = list[list[Group]](), math.inf, 0
    for nodes, delay in groups:
        delayed = (edge for node in nodes for edge in node.arguments if edge.delay)
        may_share = all(edge.delay < 0 and _is_carried(traits, edge) for edge in delayed) and all(
            works_on_last_axis(layer) and not function and (delay or type(layer) not in _VIEWS)
            for _, layer, _, _, function, _ in nodes
        )
        own = sum(p.numel() for node in nodes for p in node.layer.parameters()) if may_share else 0
        layers, weights = layers + len(nodes), weights + own
        if not may_share or layers > _MOST_LAYERS or weights > _MOST_WEIGHTS:
            runs.append([])
            layers, weights = len(nodes) if may_share else math.inf, own
        runs[-1].append((nodes, delay))
    return runs


def cut(graph: Graph, layers: Layers, traits: Traits, fill: float, is_stepped: bool) -> list[Pass]:
    """Return the passes, each after all that it reads."""
    is_carried, later = partial(_is_carried, traits), {edge.port for edge in graph.outputs}

    def pass_of(nodes: list[Node], direction: int) -> Pass:
        made = dict.fromkeys(port for node in nodes for port in node.results)
        edges = [edge for node in nodes for edge in node.arguments]
        inner = [edge for edge in edges if edge.delay and edge.port in made]
        distant = {edge.port for edge in inner if not is_carried(edge)}
        carried = {edge.source for edge in inner if is_carried(edge)}
        # A port's next state is its carry, if that goes back far enough.
        kept = (p for p in made if p in graph.history and (p, -graph.history[p]) not in carried)
        wanted = {*kept, *distant}
        outputs = [Edge(port, 0, str(port)) for port in made if port in later or port in wanted]
        used = dict.fromkeys(edge.port for edge in (*edges, *outputs))
        frees = tuple(port for port in used if port not in later)
        return Pass(Step(nodes, outputs, traits, fill, is_carried), direction, frees)

    passes = []
    for groups in reversed(_runs(nodes_of(graph, layers, traits, is_stepped), traits)):
        parts = list[Pass]()
        whole = pass_of([n for nodes, _ in groups for n in nodes], 1) if len(groups) > 1 else None
        for nodes, delay in reversed(groups):
            parts.append(pass_of(nodes, (delay < 0) - (delay > 0)))
            later.update(edge.port for node in nodes for edge in node.arguments)
        is_loop = whole and whole.step.depths
        passes += [whole._replace(parts=tuple(parts[::-1]))] if whole and is_loop else parts
    return passes[::-1]


def apart(passes: list[Pass]) -> list[Pass]:
    """Return a pass for each group."""
    return [part for own in passes for part in own.parts or (own,)]


def _run_pass(call: Call, step: Step, direction: int, values: Values) -> None:
    name, layer, edges, ports, *_ = step.nodes[0]
    if is_sequence_layer(layer):
        sequences = [values.read(edge) for edge in edges]
        results, own = on_sequences(name, layer, sequences, call.state, call.lengths, call.resets)
        values.state |= own
        for port, result in zip(ports, results, strict=True):
            values.add(port, result)
        return

    def on_all_frames() -> Sequence[Tensor]:
        return step((), tuple(values.rows(edge) for edge in step.inputs))[1]

    if not direction and not call.traits.habit(name, layer).state:
        arguments = [values.rows(edge) for edge in edges]
        ys = call.traits.unless_stateful(name, layer, arguments, on_all_frames, call.backend)
        if ys is not None:
            for edge, y in zip(step.outputs, ys, strict=True):
                values.add_rows(edge.port, y)
            return
    if not direction and call.backend != "stepped":  # a backend insists only on cycles
        call = call._replace(backend="auto")
    loop.run(call, step, direction < 0, values)


def run(call: Call, passes: list[Pass]) -> Result:
    """Return the results of a call that has a real step."""
    values = Values(trimmed := call.trimmed())
    (steps, batch), like = trimmed.like.shape[:2], call.prototype
    is_large = not call.is_exported and batch >= FEWEST_ROWS and steps * batch >= FEWEST_FRAMES
    shares = is_large and gets_kernel(like, steps, call.backend)
    for step, direction, frees, _ in passes if shares else apart(passes):
        _run_pass(trimmed, step, direction, values)
        for port in frees:
            values.free(port)
    outputs = {edge.text: values.output(edge) for edge in call.graph.outputs}
    if trimmed is not call and (rest := len(call.like) - steps):
        outputs = {k: torch.cat([y, y.new_zeros(rest, *y.shape[1:])]) for k, y in outputs.items()}
    return outputs, values.state
