"""Who reads whom and how long ago, and the order that follows. It knows nothing of the layers."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from torchnerv.errors import UserError
from torchnerv.utils.graphs import components

MAX_LAYERS, MAX_DELAY = 10_000, 65_536

_NAME = r"[^\s.@/]+"
_SOURCE = re.compile(rf"({_NAME})(?:\.(\d+))?(?:@([+-]\d+|0))?")


class Port(NamedTuple):
    """An input, or one result of a layer."""

    name: str
    result: int = 0

    def __str__(self) -> str:
        return f"{self.name}.{self.result}" if self.result else self.name


class Edge(NamedTuple):
    """Step t reads `port` at step `t + delay`."""

    port: Port
    delay: int
    text: str  # as it was declared

    @property
    def source(self) -> tuple[Port, int]:
        """What it reads, however that was written."""
        return self.port, self.delay

    @property
    def numbered(self) -> bool:
        return "." in self.text


class Group(NamedTuple):
    """A layer that lies on no cycle, or all that lie on cycles with each other.

    Attributes:
        layers: Each after those that it reads without a delay.
        delay: The shortest between them, with its sign. 0 without a cycle.
    """

    layers: tuple[str, ...]
    delay: int


def _listed(sources: Any, where: str) -> list[Any]:
    listed = [sources] if isinstance(sources, str) else sources
    if not isinstance(listed, Sequence) or not listed:
        raise UserError(f"{where} needs a source or a list of them, got {sources!r}")
    return list(listed)


def hint(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), list(known), 1, 0.5)
    return f": did you mean {close[0]!r}?" if close else ""


class Graph:
    """
    Attributes:
        arguments: Of each layer.
        groups: Each after all that it reads.
        reach: No path from a layer to an output need be delayed by more steps.
        history: How many past steps of a port are read, and so kept in the state.
    """

    def __init__(
        self, inputs: Iterable[str], layers: Iterable[str], connections: Mapping, outputs: Any
    ) -> None:
        self.inputs, layers = tuple(inputs), tuple(layers)
        if not self.inputs:
            raise UserError("a Network needs an input")
        if len(layers) > MAX_LAYERS:
            raise UserError(f"{len(layers):,} layers are over the limit of {MAX_LAYERS:,}")
        self._names = dict.fromkeys((*self.inputs, *layers))
        for name in self._names:
            if not isinstance(name, str) or not re.fullmatch(_NAME, name):
                raise UserError(f"{name!r} cannot be a name: use text without spaces, . @ or /")
        if both := [name for name in layers if name in self.inputs]:
            raise UserError(f"{both[0]!r} is both an input and a layer")
        if unknown := connections.keys() - set(layers):
            name = min(unknown, key=str)
            raise UserError(f"connections has {name!r}, which is no layer{hint(name, layers)}")
        self.arguments = {
            name: self._edges(connections.get(name), f"layer {name!r}") for name in layers
        }
        self.outputs = self._edges(outputs, "outputs")
        sources = {name: [e.port.name for e in edges] for name, edges in self.arguments.items()}
        self.groups = [self._group(members) for members in components(sources)]
        by_length = sorted((edge for _, edge in self.edges()), key=lambda edge: abs(edge.delay))
        # Such a path leaves each port once at the most.
        self.reach = sum({edge.port: abs(edge.delay) for edge in by_length}.values())
        self.history: dict[Port, int] = {}
        for _, edge in self.edges():
            if edge.delay < 0:
                self.history[edge.port] = max(self.history.get(edge.port, 0), -edge.delay)

    def edges(self) -> list[tuple[str | None, Edge]]:
        """Each with the layer that reads it, or None for an output."""
        readers = [*self.arguments.items(), (None, self.outputs)]
        return [(name, edge) for name, edges in readers for edge in edges]

    def port(self, text: str, where: str) -> Port:
        return self._edges(text, where)[0].port

    def state_key(self, port: Port) -> str:
        return f"{port}@-{self.history[port]}"

    def _edges(self, sources: Any, where: str) -> tuple[Edge, ...]:
        edges = []
        for text in _listed(sources, where):
            if not (match := _SOURCE.fullmatch(text) if isinstance(text, str) else None):
                raise UserError(
                    f"{where} reads {text!r}, but a source is like h, split.1, h@-2 (two steps "
                    "ago) or h@+1 (the next step)"
                )
            name, result, delay = match.groups()
            if name not in self._names:
                raise UserError(
                    f"{where} reads {text!r}, but there is no {name!r}{hint(name, self._names)}"
                )
            if abs(int(delay or 0)) > MAX_DELAY:
                raise UserError(f"{where} reads {text!r}, over the limit of {MAX_DELAY:,} steps")
            edges.append(Edge(Port(name, int(result or 0)), int(delay or 0), text))
        return tuple(edges)

    def _group(self, members: list[str]) -> Group:
        inside = set(members)
        inner = {n: [e for e in self.arguments[n] if e.port.name in inside] for n in members}
        at_once = {n: [e.port.name for e in edges if not e.delay] for n, edges in inner.items()}
        try:
            order = tuple(TopologicalSorter(at_once).static_order())
        except CycleError as error:
            loop = error.args[1]
            raise UserError(
                f"the loop {' -> '.join(loop)} has no delay: give one of its edges one, as in "
                f"{loop[0]}@-1"
            ) from None
        delayed = [
            (edge.delay, name, edge.text) for name in order for edge in inner[name] if edge.delay
        ]
        if delayed and min(delayed)[0] < 0 < max(delayed)[0]:
            past, future = (
                "{1!r} reads {2!r}".format(*edge) for edge in (min(delayed), max(delayed))
            )
            raise UserError(
                f"the delays among {', '.join(order)} must all point the same way, since those "
                f"layers depend on each other, but {past} and {future}"
            )
        return Group(order, min((delay for delay, *_ in delayed), key=abs, default=0))
