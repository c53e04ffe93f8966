"""The layers as a step calls them, with one-hot rows looked up and never built.

A `Linear` on a `OneHot`, also through a `Concat`, becomes two nodes. One looks up the columns of
the weight, and lies on no cycle. The other adds the product with the remaining parts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat.modes import constant_when_compiled
from torchnerv._compat.modules import has_hooks
from torchnerv.nn.gru import GRU
from torchnerv.nn.lstm import LSTM
from torchnerv.nn.network.graph import Edge, Graph, Port
from torchnerv.nn.network.layers import Layers
from torchnerv.nn.network.probe import Traits
from torchnerv.nn.one_hot import OneHot
from torchnerv.nn.recurrent.layer import RecurrentLayer
from torchnerv.nn.rnn import RNN
from torchnerv.nn.wiring import Concat
from torchnerv.utils.operators import product_dtype
from torchnerv.utils.ranges import checked_ids

_TAKE_IDS = GRU, LSTM, RNN


class Node(NamedTuple):
    """One call in a step: of a layer, or of a `function` in its place."""

    name: str
    layer: nn.Module
    arguments: tuple[Edge, ...]
    results: tuple[Port, ...]
    function: Callable[..., Any] | None = None


@constant_when_compiled
def _is_patched(kind: type[nn.Module]) -> bool:
    """Whether it is a class that may be passed over, with another `forward`."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__")
    if kind in _TAKE_IDS:
        return home != RecurrentLayer.__module__
    return kind in (nn.Linear, Concat, OneHot) and home != kind.__module__


def watched(layer: nn.Module) -> bool:
    """Whether someone would notice if the layer were not called."""
    return has_hooks(layer) or "forward" in vars(layer) or _is_patched(type(layer))


def _look_up(layer: nn.Linear, columns: list[slice], *ids: Tensor) -> Tensor:
    total: Any = 0 if layer.bias is None else layer.bias
    for own, part in zip(columns, ids, strict=True):
        table = layer.weight[:, own].t()
        total = F.embedding(checked_ids(part.long(), len(table)), table) + total
    return total.to(product_dtype(layer.weight))


def _add_product(layer: nn.Linear, columns: list[slice], total: Tensor, *parts: Tensor) -> Tensor:
    weight = torch.cat([layer.weight[:, own] for own in columns], 1)
    return total + F.linear(torch.cat(parts, 1), weight)


def nodes_of(graph: Graph, layers: Layers, traits: Traits) -> list[tuple[list[Node], int]]:
    """Return the nodes of each of the graph's groups, with the group's delay."""

    def is_plain(name: str, *kinds: type) -> bool:
        return name in graph.arguments and type(layers[name]) in kinds and not watched(layers[name])

    def through(edge: Edge, kind: type) -> tuple[Edge, ...]:
        is_direct = not edge.delay and is_plain(edge.port.name, kind)
        return graph.arguments[edge.port.name] if is_direct else ()

    def ids_of(edge: Edge, cycle: tuple[str, ...]) -> tuple[Edge, ...]:
        ids = () if edge.port.name in cycle else through(edge, OneHot)
        return ids if ids and not traits.rows[ids[0].port].shape else ()

    def rewritten(node: Node, cycle: tuple[str, ...]) -> list[Node]:
        first = node.arguments[0]
        if is_plain(node.name, *_TAKE_IDS):
            return [node._replace(arguments=ids_of(first, cycle) or node.arguments)]
        if not is_plain(node.name, nn.Linear) or len(traits.rows[first.port].shape) != 1:
            return [node]
        hot, others, stop = list[Any](), list[Any](), 0
        for part in through(first, Concat) or (first,):
            columns = slice(stop, stop := stop + traits.rows[part.port].shape[0])
            ids = ids_of(part, cycle)
            (hot if ids else others).append((ids[0] if ids else part, columns))
        if not hot:
            return [node]
        edges, slices = zip(*hot, strict=True)
        found = node._replace(arguments=edges, function=partial(_look_up, node.layer, slices))
        if not others:
            return [found]
        (edges, slices), port = zip(*others, strict=True), Port(f"{node.name}/ids")
        rest = partial(_add_product, node.layer, slices)
        return [
            found._replace(name=port.name, results=(port,)),
            node._replace(arguments=(Edge(port, 0, port.name), *edges), function=rest),
        ]

    groups: list[tuple[list[Node], int]] = []
    for names, delay in graph.groups:
        nodes = []
        for name in names:
            ports = tuple(Port(name, k) for k in range(traits.results[name]))
            *before, node = rewritten(Node(name, layers[name], graph.arguments[name], ports), names)
            groups += (([own], 0) for own in before)
            nodes.append(node)
        groups.append((nodes, delay))

    wanted = {port.name for port in (*(edge.port for edge in graph.outputs), *graph.history)}
    replaceable = {edge.port.name for _, edge in graph.edges()} - wanted
    while unread := replaceable - {e.port.name for g, _ in groups for n in g for e in n.arguments}:
        groups = [([n for n in nodes if n.name not in unread], delay) for nodes, delay in groups]
        replaceable -= unread
    return [group for group in groups if group[0]]
