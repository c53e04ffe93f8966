"""The layers as a step calls them.

A `Linear` on a `Concat` is a sum with a product for each part, so it can become two nodes. The
first lies on no cycle, and looks up the parts that are one-hot rows, which are then never built.
The second adds the product with the remaining parts.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv.nn.network.graph import Edge, Graph, Port
from torchnerv.nn.network.layers import TAKE_IDS, Layers, watched
from torchnerv.nn.network.probe import Traits
from torchnerv.nn.one_hot import OneHot
from torchnerv.nn.wiring import Concat
from torchnerv.utils.operators import product_dtype
from torchnerv.utils.ranges import checked_ids


class Node(NamedTuple):
    """One call in a step: of a layer, or of a `function` in its place.

    Attributes:
        weight: Returns that function's first argument, which is the same at every step.
    """

    name: str
    layer: nn.Module
    arguments: tuple[Edge, ...]
    results: tuple[Port, ...]
    function: Callable[..., Any] | None = None
    weight: Callable[[], Tensor] | None = None


def _part(layer: Any, columns: slice, x: Tensor) -> Tensor:
    """Return the product with a part's rows, or with the one-hot rows of its ids."""
    table = layer.weight[:, columns].t()
    return x @ table if x.dim() > 1 else F.embedding(checked_ids(x.long(), len(table)), table)


def _sum_of_parts(layer: Any, columns: Sequence[slice], *parts: Tensor) -> Tensor:
    total = reduce(torch.add, map(partial(_part, layer), columns, parts))
    return (total if layer.bias is None else total + layer.bias).to(product_dtype(layer.weight))


def _columns(layer: Any, columns: Sequence[slice]) -> Tensor:
    return torch.cat([layer.weight[:, own] for own in columns], 1)


def _add_product(weight: Tensor, total: Tensor, *parts: Tensor) -> Tensor:
    return torch.addmm(total, torch.cat(parts, 1) if parts[1:] else parts[0], weight.t())


def nodes_of(
    graph: Graph, layers: Layers, traits: Traits, hoists: bool = False
) -> list[tuple[list[Node], int]]:
    """Return the nodes of each of the graph's groups, with the group's delay.

    Args:
        hoists: Whether the first node also takes the parts from outside the layer's cycle, as the
            compiler does in a kernel.
    """

    def is_plain(name: str, *kinds: type) -> bool:
        return name in graph.arguments and type(layers[name]) in kinds and not watched(layers[name])

    def through(edge: Edge, kind: type) -> tuple[Edge, ...]:
        is_direct = not edge.delay and is_plain(edge.port.name, kind)
        return graph.arguments[edge.port.name] if is_direct else ()

    def ids_of(edge: Edge, cycle: set[str]) -> tuple[Edge, ...]:
        ids = () if edge.port.name in cycle else through(edge, OneHot)
        return ids if ids and not traits.rows[ids[0].port].shape else ()

    def rewritten(node: Node, cycle: set[str]) -> list[Node]:
        first = node.arguments[0]
        if is_plain(node.name, *TAKE_IDS):
            return [node._replace(arguments=ids_of(first, cycle) or node.arguments)]
        if not is_plain(node.name, nn.Linear) or len(traits.rows[first.port].shape) != 1:
            return [node]
        early, others, stop = list[Any](), list[Any](), 0
        for part in through(first, Concat) or (first,):
            columns = slice(stop, stop := stop + traits.rows[part.port].shape[0])
            ids = ids_of(part, cycle)
            is_outer = hoists and first.port.name in cycle and part.port.name not in cycle
            (early if ids or is_outer else others).append((ids[0] if ids else part, columns))
        if not early:
            return [node]
        edges, slices = zip(*early, strict=True)
        found = node._replace(arguments=edges, function=partial(_sum_of_parts, node.layer, slices))
        if not others:
            return [found]
        (edges, slices), port = zip(*others, strict=True), Port(f"{node.name}/before")
        rest = node._replace(function=_add_product, weight=partial(_columns, node.layer, slices))
        return [
            found._replace(name=port.name, results=(port,)),
            rest._replace(arguments=(Edge(port, 0, port.name), *edges)),
        ]

    groups: list[tuple[list[Node], int]] = []
    for names, delay in graph.groups:
        nodes, cycle = [], set(names)
        for name in names:
            ports = tuple(Port(name, k) for k in range(traits.results[name]))
            *before, node = rewritten(Node(name, layers[name], graph.arguments[name], ports), cycle)
            groups += (([own], 0) for own in before)
            nodes.append(node)
        groups.append((nodes, delay))

    wanted = {port.name for port in (*(edge.port for edge in graph.outputs), *graph.history)}
    replaceable = {edge.port.name for _, edge in graph.edges()} - wanted
    while unread := replaceable - {e.port.name for g, _ in groups for n in g for e in n.arguments}:
        groups = [([n for n in nodes if n.name not in unread], delay) for nodes, delay in groups]
        replaceable -= unread
    return [group for group in groups if group[0]]
