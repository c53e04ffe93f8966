"""A network for ONNX. Values stay `[T, B, ...]`, so B is free, and without a cycle so is T."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.graph import Edge, Group, Port
from torchnerv.nn.network.layers import is_sequence_layer, on_rows, on_sequences
from torchnerv.ops.library import refused_by_onnx

_refuse = refused_by_onnx("onnx_network_has_no_lengths_or_resets")


def _cycle(call: Call, group: Group, read: Callable[[Edge], Tensor]) -> dict[Port, Tensor]:
    """Unrolled, which fixes T."""
    (steps, batch), graph = call.like.shape[:2], call.graph
    edges = {edge for name in group.layers for edge in graph.arguments[name]}
    outer = {edge: read(edge) for edge in edges if edge.port.name not in group.layers}
    made: dict[Port, dict[int, Tensor]] = {}

    def at(edge: Edge, t: int) -> Tensor:
        if edge in outer:
            return outer[edge][t]
        if (then := t + edge.delay) < 0:
            return call.state[graph.state_key(edge.port)][then]
        return made[edge.port][then] if then < steps else call.filled(edge.port, batch)

    for t in range(steps) if group.delay < 0 else reversed(range(steps)):
        for name in group.layers:
            arguments = [at(edge, t) for edge in graph.arguments[name]]
            results = on_rows(call.layers[name], arguments, name in call.traits.in_place)
            for i, rows in enumerate(results):
                made.setdefault(Port(name, i), {})[t] = rows
    return {port: torch.stack([rows[t] for t in range(steps)]) for port, rows in made.items()}


def run(call: Call) -> Result:
    graph, sizes, after = call.graph, call.like.shape[:2], dict(call.state)
    values = {Port(name): x for name, x in call.inputs.items()}
    if call.lengths is not None or call.resets is not None:
        values = {port: _refuse(x) for port, x in values.items()}

    def with_past(port: Port) -> Tensor:
        return torch.cat([call.state[graph.state_key(port)], values[port]])

    def read(edge: Edge) -> Tensor:
        x = values[edge.port]
        if edge.delay < 0:
            return with_past(edge.port)[graph.history[edge.port] + edge.delay : edge.delay]
        if edge.delay > 0:
            return torch.cat([x, x.new_full((edge.delay, *x.shape[1:]), call.fill)])[edge.delay :]
        return x

    def once(name: str) -> Sequence[Tensor]:
        layer, arguments = call.layers[name], [read(edge) for edge in graph.arguments[name]]
        if is_sequence_layer(layer):
            results, own = on_sequences(name, layer, arguments, call.state, None, None)
            after.update(own)
            return results
        rows = on_rows(layer, [a.flatten(0, 1) for a in arguments], name in call.traits.in_place)
        return [result.unflatten(0, sizes) for result in rows]

    for group in graph.groups:
        if group.delay:
            values |= _cycle(call, group, read)
        else:
            values |= {Port(group.layers[0], i): x for i, x in enumerate(once(group.layers[0]))}
    for port, depth in graph.history.items():
        after[graph.state_key(port)] = with_past(port)[-depth:]
    return {edge.text: read(edge) for edge in graph.outputs}, after
