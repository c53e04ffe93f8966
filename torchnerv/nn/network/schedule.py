"""The graph as the stepped backend runs it.

A `Linear` on a `Concat` is a sum of products, one for each part. So a part that comes from outside
a cycle is multiplied before the loop, and a part that is a `OneHot` is looked up. Large parts are
multiplied where they lie. A `Concat` or `OneHot` that nothing else reads is then never built.
"""

from collections import Counter
from typing import NamedTuple

from torch import nn

from torchnerv._compat.modes import constant_when_compiled
from torchnerv._compat.modules import has_hooks
from torchnerv.nn.gru import GRU
from torchnerv.nn.lstm import LSTM
from torchnerv.nn.network.graph import Edge, Graph, Group, Port
from torchnerv.nn.network.layers import Layers
from torchnerv.nn.network.probe import TOKENS, Traits
from torchnerv.nn.one_hot import OneHot
from torchnerv.nn.recurrent.layer import RecurrentLayer
from torchnerv.nn.rnn import RNN
from torchnerv.nn.wiring import Concat

_TAKE_IDS = GRU, LSTM, RNN


class Part(NamedTuple):
    edge: Edge
    columns: slice  # of the weight


class Product(NamedTuple):
    """A `Linear`, by where its input comes from."""

    looked_up: tuple[Part, ...]  # token ids
    outer: tuple[Part, ...]  # from outside its cycle
    inner: tuple[Part, ...]


class Step(NamedTuple):
    layer: str
    arguments: tuple[Edge, ...]
    product: Product | None = None


class Stage(NamedTuple):
    """
    Attributes:
        stride: Steps in each turn of the loop, negative if that runs backwards. 0 is no loop.
        keeps: Its ports that anything after it reads.
        frees: The ports that nothing after it reads.
    """

    steps: tuple[Step, ...]
    stride: int
    keeps: tuple[Port, ...] = ()
    frees: tuple[Port, ...] = ()


@constant_when_compiled
def _is_patched(kind: type[nn.Module]) -> bool:
    """Whether it is a class that the schedule may pass over, with another `forward`."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__")
    if kind in _TAKE_IDS:
        return home != RecurrentLayer.__module__
    return kind in (nn.Linear, Concat, OneHot) and home != kind.__module__


def watched(layer: nn.Module) -> bool:
    """Whether someone would notice if the layer were not called."""
    return has_hooks(layer) or "forward" in vars(layer) or _is_patched(type(layer))


class _Rewriter:
    def __init__(self, graph: Graph, layers: Layers, traits: Traits) -> None:
        self._graph, self._layers, self._traits = graph, layers, traits
        self._readers = Counter(edge.port for _, edge in graph.edges())

    def _is(self, name: str, kind: type) -> bool:
        known = name in self._graph.arguments
        return known and type(self._layers[name]) is kind and not watched(self._layers[name])

    def _through(self, edge: Edge, kind: type) -> tuple[Edge, ...] | None:
        """The arguments of the layer that an edge reads without delay, if it is of that kind."""
        direct = not edge.delay and self._is(edge.port.name, kind)
        return self._graph.arguments[edge.port.name] if direct else None

    def _ids(self, edge: Edge) -> Edge | None:
        (ids,) = self._through(edge, OneHot) or (None,)
        return ids if ids and self._traits.rows[ids.port].shape == TOKENS.shape else None

    def _product(self, edge: Edge, group: Group) -> Product:
        product: list[list[Part]] = [[], [], []]
        start = 0
        inside = edge.port.name in group.layers or not group.delay
        for part in (inside and self._through(edge, Concat)) or (edge,):
            columns = slice(start, start := start + self._traits.rows[part.port].shape[0])
            if part.port.name in group.layers:
                product[2].append(Part(part, columns))
            elif ids := self._ids(part):
                product[0].append(Part(ids, columns))
            else:
                product[1].append(Part(part, columns))
        return Product(*map(tuple, product))

    def step(self, name: str, group: Group) -> Step:
        arguments = self._graph.arguments[name]
        if any(self._is(name, kind) for kind in _TAKE_IDS) and (ids := self._ids(arguments[0])):
            return Step(name, (ids,))
        if self._is(name, nn.Linear) and len(self._traits.rows[arguments[0].port].shape) == 1:
            product = self._product(arguments[0], group)
            shared = self._readers[arguments[0].port] > 1  # then it is better built, and once
            scattered = len(product.outer) > 1 or any(part.edge.delay for part in product.outer)
            if product.looked_up or product.inner or (scattered and not shared):
                return Step(name, tuple(part.edge for parts in product for part in parts), product)
        return Step(name, arguments)


def schedule(graph: Graph, layers: Layers, traits: Traits) -> list[Stage]:
    rewriter = _Rewriter(graph, layers, traits)
    steps = {name: rewriter.step(name, group) for group in graph.groups for name in group.layers}
    wanted = {edge.port for edge in graph.outputs} | graph.history.keys()
    declared = {edge.port.name for _, edge in graph.edges()}
    while True:  # drop what the rewriting has left unread
        read = {p.name for p in wanted} | {e.port.name for s in steps.values() for e in s.arguments}
        if not (unread := (steps.keys() & declared) - read):
            break
        steps = {name: step for name, step in steps.items() if name not in unread}

    stages, later = [], {edge.port for edge in graph.outputs}
    for group in reversed(graph.groups):
        if not (own := tuple(steps[name] for name in group.layers if name in steps)):
            continue
        stride = -group.delay
        if stride and any(n in traits.mixing or n in traits.stateful for n in group.layers):
            stride //= abs(stride)
        made = [Port(step.layer, i) for step in own for i in range(traits.results[step.layer])]
        keeps = tuple(port for port in made if port in later or port in graph.history)
        used = dict.fromkeys([*keeps, *(edge.port for step in own for edge in step.arguments)])
        stages.append(Stage(own, stride, keeps, tuple(port for port in used if port not in later)))
        later |= used.keys()
    return stages[::-1]
