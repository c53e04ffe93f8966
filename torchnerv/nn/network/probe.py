"""Tries each layer on a few rows, to learn its results' shapes and how it treats its arguments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchnerv._compat.modes import uncached_weights
from torchnerv._compat.tensors import version
from torchnerv.errors import UserError
from torchnerv.nn.network.graph import Edge, Graph, Group, Port
from torchnerv.nn.network.kept_state import kept_state, undone
from torchnerv.nn.network.layers import (
    Layers,
    flagged_in_place,
    is_sequence_layer,
    is_stock,
    on_rows,
    on_sequences,
)
from torchnerv.nn.wiring import Add, Multiply, Scale

_ROWS = 3


class Row(NamedTuple):
    shape: tuple[int, ...]
    integer: torch.dtype | None = None  # the dtype, unless it is a float

    def __str__(self) -> str:
        if self.integer and not self.shape:
            return "token ids"
        return f"width {self.shape[0]}" if len(self.shape) == 1 else f"shape {list(self.shape)}"


TOKENS = Row((), torch.int64)


@contextmanager
def _evaluating(layer: nn.Module) -> Iterator[None]:
    """In evaluation mode, no statistics move and no random numbers are drawn."""
    modes = [(module, module.training) for module in layer.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.inference_mode(False), torch.no_grad(), uncached_weights():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _sample(row: Row, layer: nn.Module) -> Tensor:
    floats = (t for t in chain(layer.parameters(), layer.buffers()) if t.is_floating_point())
    like = next(floats, None)
    dtype, device = (None, None) if like is None else (like.dtype, like.device)
    return torch.full(
        (_ROWS, *row.shape), 0 if row.integer else 0.5, dtype=row.integer or dtype, device=device
    )


def _writes(layer: nn.Module, rows: list[Row]) -> bool:
    """Whether a layer of the user's writes to an argument in training mode."""
    if is_sequence_layer(layer) or is_stock(layer):
        return False
    arguments = [_sample(row, layer) for row in rows]
    buffers = [(buffer, buffer.clone()) for buffer in layer.buffers()]
    for module in layer.modules():
        module.training = True
    gpus = [arguments[0].device] if arguments[0].is_cuda else []
    with torch.random.fork_rng(gpus), suppress(Exception):
        on_rows(layer, arguments, copy=False)  # it may need more rows to train on
    for module in layer.modules():
        module.training = False
    for buffer, before in buffers:
        buffer.copy_(before)
    return any(map(version, arguments))


def _kept_state(layer: nn.Module, rows: list[Row]) -> str | None:
    """Return where a layer keeps something that outlasts a call, within `_evaluating`."""
    if is_sequence_layer(layer) or is_stock(layer):
        return None
    return kept_state(layer, lambda: [_sample(row, layer) for row in rows])


def stateful_layers(graph: Graph, layers: Layers, rows: Mapping[Port, Row]) -> dict[str, str]:
    """Return `Traits.stateful` for layers that are known to fit together, and may have run."""
    found = {}
    for name, edges in graph.arguments.items():
        layer, given = layers[name], [rows[edge.port] for edge in edges]
        if is_sequence_layer(layer) or is_stock(layer):
            continue
        with _evaluating(layer), undone(layer), torch.random.fork_rng([]), suppress(Exception):
            try:
                on_rows(layer, [_sample(row, layer) for row in given], copy=False)
            except RuntimeError:  # it holds a state for another number of rows
                found[name] = "an attribute"
        if name not in found:
            with _evaluating(layer):
                if attribute := _kept_state(layer, given):
                    found[name] = attribute
    return found


class Traits:
    """What the backends need to know of the layers. Making it checks that they fit together.

    Attributes:
        rows: Of every port.
        results: How many each layer or input has.
        in_place: The layers that write to an argument.
        mixing: The layers of cycles for which a row's result depends on the other rows.
        stateful: The layers that keep state from call to call, and where they keep it.
    """

    def __init__(
        self, graph: Graph, layers: Layers, inputs: Mapping[str, Row], sizes: Mapping[Port, Row]
    ) -> None:
        self._graph, self._layers = graph, layers
        self.rows = {Port(name): row for name, row in inputs.items()}
        self.results = dict.fromkeys(inputs, 1)
        self.in_place, self.mixing = set[str](), set[str]()
        self.stateful: dict[str, str] = {}
        self._sizes = sizes
        for group in graph.groups:
            self._resolve(group)
        for reader, edge in graph.edges():
            self._check_edge(reader, edge)
        for port, row in sizes.items():
            if self.rows.get(port) != row:
                found = self.rows.get(port, "no such result")
                raise UserError(f"sizes gives {str(port)!r} {row}, but it has {found}")
        self._check_shared_state()

    def facts(self) -> dict[str, Any]:
        """Return the attributes as plain values."""
        return {
            "rows": {tuple(port): tuple(row) for port, row in self.rows.items()},
            "results": self.results,
            "in_place": sorted(self.in_place),
            "mixing": sorted(self.mixing),
            "stateful": self.stateful,
        }

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        """Return the traits that gave these `facts`, without calling any layer."""
        traits = cls.__new__(cls)
        traits.rows = {Port(*port): Row(*row) for port, row in facts["rows"].items()}
        traits.results, traits.stateful = facts["results"], facts["stateful"]
        traits.in_place, traits.mixing = set(facts["in_place"]), set(facts["mixing"])
        return traits

    def _check_shared_state(self) -> None:
        """Only the layers of one cycle take turns, step by step."""
        first: dict[nn.Module, tuple[str, Group]] = {}
        for group in self._graph.groups:
            for name in filter(self.stateful.__contains__, group.layers):
                other, own = first.setdefault(self._layers[name], (name, group))
                if own is not group:
                    raise UserError(
                        f"layers {other!r} and {name!r} are one module, which keeps state in "
                        f"{self.stateful[name]}: give each a module of its own"
                    )

    def _check_edge(self, reader: str | None, edge: Edge) -> None:
        where = f"{'outputs' if reader is None else f'layer {reader!r}'} reads {edge.text!r}"
        name, count = edge.port.name, self.results.get(edge.port.name)
        if count is not None and (edge.port.result >= count or (count > 1 and not edge.numbered)):
            choice = (
                f"{count} results, {name}.0 to {name}.{count - 1}" if count > 1 else "one result"
            )
            raise UserError(f"{where}, but {name!r} has {choice}")
        if edge.delay and edge.port in self.rows and self.rows[edge.port].integer:
            raise UserError(f"{where}, but integers cannot be delayed: delay their embedding")

    def _resolve(self, group: Group) -> None:
        waiting, assumed = list(group.layers), dict[Port, Row]()
        if group.delay and (bad := [n for n in waiting if is_sequence_layer(self._layers[n])]):
            raise UserError(
                f"layer {bad[0]!r} runs over whole sequences, so it cannot lie on the cycle "
                f"through {', '.join(waiting)}: use a cell, or the inner network's layers, there"
            )
        while waiting:
            for name in (before := list(waiting)):
                for edge in (edges := self._graph.arguments[name]):
                    self._check_edge(name, edge)
                rows = [self.rows.get(edge.port) or assumed.get(edge.port) for edge in edges]
                if None not in rows:
                    self._try(name, [row for row in rows if row], abs(group.delay))
                    waiting.remove(name)
            if waiting == before:
                self._assume(waiting, assumed)
        for port, row in assumed.items():
            if self.rows.get(port, row) != row:
                raise UserError(
                    f"{str(port)!r} has {self.rows[port]}, but had {row} going into its cycle. If "
                    "the first is right, give it in `sizes`"
                )

    def _assume(self, waiting: list[str], assumed: dict[Port, Row]) -> None:
        """One row of a cycle that can be told without running its layer. It is checked later."""
        known = assumed | self.rows
        edges = [edge for name in waiting for edge in self._graph.arguments[name]]
        unknown = [e for e in edges if e.port not in known]
        for tell in (self._sizes.get, self._stated, lambda port: self._passed_on(port, known)):
            for edge in unknown:
                if row := tell(edge.port):
                    assumed[edge.port] = row
                    return
        port = next((edge for edge in unknown if edge.delay), unknown[0]).port
        raise UserError(
            f"the width of {str(port)!r} cannot be inferred, since it depends on itself: give it, "
            f"as in sizes={{{str(port)!r}: 64}}"
        )

    def _stated(self, port: Port) -> Row | None:
        layer = self._layers[port.name]
        if isinstance(layer, Scale):
            return Row((layer.size,))
        width = getattr(layer, "out_features", None) or getattr(layer, "hidden_size", None)
        return Row((width,)) if isinstance(width, int) else None

    def _passed_on(self, port: Port, known: dict[Port, Row]) -> Row | None:
        if not isinstance(self._layers[port.name], Add | Multiply):
            return None
        rows = [known[e.port] for e in self._graph.arguments[port.name] if e.port in known]
        return max(rows, key=lambda row: row.shape, default=None)

    def _call(self, name: str, arguments: list[Tensor]) -> Sequence[Tensor]:
        if not is_sequence_layer(layer := self._layers[name]):
            return on_rows(layer, arguments, copy=False)
        return [result[0] for result in _without_kernel(name, layer, [a[None] for a in arguments])]

    def _try(self, name: str, rows: list[Row], delay: int) -> None:
        layer, edges = self._layers[name], self._graph.arguments[name]
        given = ", ".join(f"{edge.text!r} ({row})" for edge, row in zip(edges, rows, strict=True))
        with _evaluating(layer), ExitStack() as afterwards:
            if attribute := _kept_state(layer, rows):
                self.stateful[name] = attribute
                afterwards.enter_context(undone(layer))
            arguments = [_sample(row, layer) for row in rows]
            try:
                results = self._call(name, arguments)
            except Exception as error:  # a module can refuse its arguments in any way
                raise UserError(
                    f"layer {name!r}, {type(layer).__name__}({layer.extra_repr()}), cannot take "
                    f"{given}: {error}"
                ) from error
            if not isinstance(results, tuple | list) or not all(
                isinstance(result, Tensor) and result.shape[:1] == (_ROWS,) for result in results
            ):
                raise UserError(
                    f"layer {name!r} must give a tensor or a tuple of them, with a row for each "
                    f"row of {given}"
                )
            written = any(map(version, arguments))
            if written or any(map(flagged_in_place, layer.modules())) or _writes(layer, rows):
                self.in_place.add(name)
            if delay > 1 and not attribute and self._mixes(name, rows, results):
                self.mixing.add(name)
        self.results[name] = len(results)
        for i, result in enumerate(results):
            integer = None if result.is_floating_point() or result.is_complex() else result.dtype
            self.rows[Port(name, i)] = Row(tuple(result.shape[1:]), integer)

    def _mixes(self, name: str, rows: list[Row], results: Sequence[Tensor]) -> bool:
        layer = self._layers[name]
        if results[0].is_meta or any(hasattr(module, "running_mean") for module in layer.modules()):
            return True
        arguments = [_sample(row, layer) for row in rows]
        for argument in arguments:
            if argument.is_floating_point():
                argument[1] = 1.25
        pairs = zip(results, self._call(name, arguments), strict=True)
        return not all(torch.allclose(a[0], b[0], equal_nan=True) for a, b in pairs)


def _without_kernel(name: str, layer: nn.Module, arguments: list[Tensor]) -> Sequence[Tensor]:
    """One step of a sequence layer. Its kernel is not compiled, or refused, for that."""
    layers: list[Any] = [
        m
        for m in layer.modules()
        if is_sequence_layer(m) and isinstance(vars(m).get("backend"), str)
    ]
    backends = [module.backend for module in layers]
    try:
        for module in layers:
            module.backend = "reference"
        return on_sequences(name, layer, arguments, {}, None, None)[0]
    finally:
        for module, before in zip(layers, backends, strict=True):
            module.backend = before
