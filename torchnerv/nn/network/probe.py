"""Tries each layer on a few rows, to learn its results' shapes and how it treats its arguments."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from torchnerv._compat.modes import uncached_weights
from torchnerv._compat.modules import has_hooks, without_hooks
from torchnerv._compat.tensors import version
from torchnerv.errors import UserError
from torchnerv.nn.network.graph import Edge, Graph, Group, Port
from torchnerv.nn.network.kept_state import Habit, HoldsIterator, WatchedCall, attempts, examine
from torchnerv.nn.network.layers import (
    Layers,
    flagged_in_place,
    is_sequence_layer,
    is_stock,
    on_rows,
    on_sequences,
    on_shared_rows,
)
from torchnerv.nn.wiring import Add, Multiply, Scale
from torchnerv.utils.operators import recording
from torchnerv.utils.transfer import traced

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
def _in_mode(layer: nn.Module, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in layer.modules()]
    try:
        for module, _ in modes:
            module.training = training
        with torch.inference_mode(False), torch.no_grad(), uncached_weights():
            yield
    finally:
        for module, before in modes:
            module.training = before


def _sample(row: Row, layer: nn.Module) -> Tensor:
    floats = (t for t in chain(layer.parameters(), layer.buffers()) if t.is_floating_point())
    like = next(floats, None)
    dtype, device = (None, None) if like is None else (like.dtype, like.device)
    return torch.full(
        (_ROWS, *row.shape), 0 if row.integer else 0.5, dtype=row.integer or dtype, device=device
    )


def runs_own_code(layer: nn.Module) -> bool:
    """Whether it runs the user's code on rows, which may do anything."""
    return not (is_sequence_layer(layer) or is_stock(layer))


def _has_statistics(module: nn.Module) -> bool:
    """Whether one of torch's modules takes statistics of its batch, or updates its buffers."""
    is_norm = hasattr(module, "running_mean")
    if module.training:
        return is_norm or any(x.numel() for x in module.buffers(recurse=False))
    return is_norm and module.running_mean is None


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def _size_lazy_modules(layer: nn.Module, arguments: list[Tensor]) -> None:
    """Call a layer for the sake of its lazy modules, and let the others keep their attributes."""
    others = [module for module in layer.modules() if not _is_lazy(module)]
    tables = [own for m in others for own in (vars(m), *vars(m).values()) if type(own) is dict]
    copies = [*map(dict, tables)]
    with suppress(Exception):  # the try proper says what is wrong
        on_rows(layer, arguments, copy=False)
    for table, before in zip(tables, copies, strict=True):
        table.clear()
        table.update(before)


def _writes(layer: nn.Module, rows: list[Row]) -> bool:
    """Whether a layer writes to an argument in training mode, for which it may need more rows."""
    with _in_mode(layer, True), without_hooks(layer), attempts(layer) as attempt:
        arguments = [_sample(row, layer) for row in rows]
        with suppress(Exception, HoldsIterator):
            attempt(arguments)
    return any(map(version, arguments))


def habits_of(layer: nn.Module, rows: list[Row], otherwise: Habit) -> tuple[Habit, Habit]:
    """Return a layer's habits in evaluation and in training, or `otherwise` if it raises."""
    found = [otherwise, otherwise]
    for training in (False, True):
        with _in_mode(layer, training), suppress(Exception):
            found[training] = examine(layer, [_sample(row, layer) for row in rows])
    return found[0], found[1] if found[1].state or not found[0].state else found[0]


class Traits:
    """What the backends need to know of the layers. Making it checks that they fit together.

    Attributes:
        rows: Of every port.
        results: How many each layer or input has.
        in_place: The layers that write to an argument.
        habits: Of each layer that runs the user's code, in evaluation and in training.
    """

    def __init__(
        self, graph: Graph, layers: Layers, inputs: Mapping[str, Row], sizes: Mapping[Port, Row]
    ) -> None:
        self._graph, self._layers = graph, layers
        self.rows = {Port(name): row for name, row in inputs.items()}
        self.results = dict.fromkeys(inputs, 1)
        self.in_place = set[str]()
        self.habits: dict[str, tuple[Habit, Habit]] = {}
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
            "habits": {name: [*map(tuple, own)] for name, own in self.habits.items()},
        }

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        """Return the traits that gave these `facts`, without calling any layer."""
        traits = cls.__new__(cls)
        traits.rows = {Port(*port): Row(*row) for port, row in facts["rows"].items()}
        traits.results, traits.in_place = facts["results"], set(facts["in_place"])
        traits.habits = {k: (Habit(*a), Habit(*b)) for k, (a, b) in facts["habits"].items()}
        return traits

    def habit(self, name: str, layer: nn.Module) -> Habit:
        """Return what a layer does in its present mode."""
        if name in self.habits:
            return self.habits[name][any(module.training for module in layer.modules())]
        return Habit(uses_batch=any(map(_has_statistics, layer.modules())))

    def kept_state(self, name: str) -> str | None:
        """Return where a layer keeps state, in either mode."""
        own = self.habits.get(name)
        return None if own is None else own[0].state or own[1].state

    def on_rows(self, name: str, layer: nn.Module, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a layer's results for rows that others read too."""
        results = on_shared_rows(layer, arguments, name in self.in_place)
        if not self.kept_state(name):
            return results
        for k, y in enumerate(results):
            if y.shape[1:] != (row := self.rows.get(Port(name, k), Row(y.shape[1:]))).shape:
                raise UserError(
                    f"layer {name!r} keeps state, and was taken to give {row}, but it gives "
                    f"{Row(tuple(y.shape[1:]))}: say that in `sizes`"
                )
        return [y.clone() for y in results]  # one may be the state, which changes in place

    def unless_stateful(
        self,
        name: str,
        layer: nn.Module,
        arguments: Sequence[Tensor],
        run: Callable[[], Sequence[Tensor]],
        backend: str,
    ) -> Sequence[Tensor] | None:
        """Return what `run` gives, which calls a layer, unless that turns out to keep state.

        The trial cannot show all state, since a setting or the data may switch it on. So the call
        is watched, and undone if need be.
        """
        if name not in self.habits or traced() or recording() or self.habit(name, layer).uses_batch:
            return run()
        is_debugged = sys.gettrace() is not None and backend in ("stepped", "reference")
        if is_debugged or any(map(has_hooks, layer.modules())):
            return run()
        watch = WatchedCall(layer, is_trial=False)
        with suppress(HoldsIterator):
            with watch:
                results = run()
            if not watch.state():
                return results
        watch.undo()
        habit, habits = examine(layer, arguments), [*self.habits[name]]
        habits[any(module.training for module in layer.modules())] = habit
        self.habits[name] = habits[0], habits[1]
        return None if habit.state else run()

    def _check_shared_state(self) -> None:
        """Only the layers of one cycle take turns, step by step."""
        first: dict[nn.Module, tuple[str, Group]] = {}
        for group in self._graph.groups:
            for name in filter(self.kept_state, group.layers):
                other, own = first.setdefault(self._layers[name], (name, group))
                if own is not group:
                    raise UserError(
                        f"layers {other!r} and {name!r} are one module, which keeps state in "
                        f"{self.kept_state(name)}: give each a module of its own"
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
                    self._try(name, [row for row in rows if row])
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
        if is_sequence_layer(layer := self._layers[name]):
            return [y[0] for y in _without_kernel(name, layer, [x[None] for x in arguments])]
        if not self.kept_state(name):
            return on_rows(layer, arguments, copy=False)
        with suppress(HoldsIterator), attempts(layer) as attempt:
            return attempt(arguments)[0]
        # It cannot be called without a mark, so its results are as stated, or like its argument.
        read = (edge.port.result for _, edge in self._graph.edges() if edge.port.name == name)
        ports = [Port(name, k) for k in range(max(read, default=0) + 1)]
        rows = (self._sizes.get(port) or self._stated(port) for port in ports)
        return [_sample(row, layer) if row else arguments[0] for row in rows]

    def _try(self, name: str, rows: list[Row]) -> None:
        layer, edges = self._layers[name], self._graph.arguments[name]
        given = ", ".join(f"{edge.text!r} ({row})" for edge, row in zip(edges, rows, strict=True))
        with _in_mode(layer, False):  # in which no statistics move and nothing is drawn
            if runs_own_code(layer):
                if any(map(_is_lazy, layer.modules())):
                    _size_lazy_modules(layer, [_sample(row, layer) for row in rows])
                self.habits[name] = habits_of(layer, rows, Habit())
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
                f"layer {name!r} must give a tensor or a tuple of them, with a row for each row of "
                f"{given}"
            )
        writes = any(map(version, arguments)) or any(map(flagged_in_place, layer.modules()))
        if writes or (runs_own_code(layer) and _writes(layer, rows)):
            self.in_place.add(name)
        self.results[name] = len(results)
        for i, result in enumerate(results):
            integer = None if result.is_floating_point() or result.is_complex() else result.dtype
            self.rows[Port(name, i)] = Row(tuple(result.shape[1:]), integer)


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
