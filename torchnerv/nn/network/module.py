"""The `Network` module: its construction, and the checks on a call."""

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnerv._compat.modes import constant_when_compiled
from torchnerv.compiler.backends.registry import BACKENDS
from torchnerv.errors import UserError
from torchnerv.nn.network import describe, passes, pickling, reference, stream
from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.graph import Graph
from torchnerv.nn.network.layers import (
    Layers,
    Nested,
    State,
    flagged_in_place,
    state_shapes,
    watched,
)
from torchnerv.nn.network.probe import TOKENS, Row, Traits
from torchnerv.utils.arguments import Lengths, as_lengths, as_resets, is_integer, positive
from torchnerv.utils.ranges import require_lengths
from torchnerv.utils.transfer import on_host

Size = int | Sequence[int]


class _Analysis(NamedTuple):
    """Some stored networks hold one, and read its traits, modules and `in_place` by position."""

    traits: Traits
    passes: list[passes.Pass]
    # What those hold for:
    settings: tuple[float, bool]  # the fill, and whether the backend is "stepped"
    modules: list[nn.Module]
    in_place: list[bool]
    kinds: list[tuple[type[nn.Module], bool]]  # each layer's class, and whether it is `watched`


def _row(where: str, size: Size) -> Row:
    return Row(tuple(positive(where, n) for n in (size if isinstance(size, Sequence) else [size])))


@constant_when_compiled
def _analyse_untraced(network: "Network") -> None:
    """Dynamo runs this as it is, and so need not trace the making of new passes."""
    network._analyse()


class Network(Nested):
    """Runs a graph of layers whose edges may reach back or ahead in time.

    `a@-d` is `a` d steps ago, if that step is in the same sequence, in this chunk or an earlier
    one. `a@+d` is `a` d steps on, if that step is in the same sequence and in this chunk. Else
    either is `fill`. Each layer is tried on a few rows, so that mistakes show at construction.

    Args:
        inputs: The width of each input by its name, or None for token ids.
        layers: Modules that map rows to rows, or a `GRU`, `LSTM`, `RNN` or `Network`. Another
            layer's name in place of a module shares its weights.
        connections: The sources of each layer's arguments: `name`, or `name.1` for one of several
            results, with an optional delay such as `@-2` or `@+1`.
        outputs: The sources to return, which are also the keys of the result.
        sizes: Widths on a cycle that cannot be inferred.
        fill: The value that a delayed edge reads where there is no such step.
        backend: `"reference"` is the definition. `"stepped"` runs the passes that `plan()` shows.
            `"fused"` also compiles each cycle into kernels, `"cpu"` into the CPU's, `"triton"` into
            those for a GPU or for Triton's interpreter, and `"auto"` does so where it can.

    Raises:
        UserError: A source is unknown, a cycle has no delay or has delays in both directions, or a
            layer cannot take its arguments.

    Example:
        >>> from torchnerv.nn import Concat
        >>> net = Network(
        ...     inputs={"x": 40},
        ...     layers={"join": Concat(), "mix": nn.Linear(104, 64), "h": nn.Tanh()},
        ...     connections={"join": ["x", "h@-1"], "mix": "join", "h": "mix"},
        ...     outputs=["h"],
        ... )
        >>> outputs, state = net({"x": torch.randn(5, 4, 40)})
        >>> outputs["h"].shape, state["h@-1"].shape
        (torch.Size([5, 4, 64]), torch.Size([1, 4, 64]))
    """

    _like: Tensor

    def __init__(
        self,
        inputs: Mapping[str, Size | None],
        layers: Mapping[str, nn.Module | str],
        connections: Mapping[str, str | Sequence[str]],
        outputs: str | Sequence[str],
        sizes: Mapping[str, Size] | None = None,
        fill: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if isinstance(fill, str | None):
            raise UserError(f"fill must be a number, got {fill!r}")
        dicts = {"inputs": inputs, "layers": layers, "connections": connections}
        for name, given in (dicts | {"sizes": sizes or {}}).items():
            if not isinstance(given, Mapping):
                raise UserError(f"{name} must be a dict by name, got {type(given).__name__}")
        self.fill, self.backend = float(fill), backend
        self._require_backend()
        self.graph, self.layers = Graph(inputs, layers, connections, outputs), Layers(layers)
        self._inputs = {
            n: TOKENS if w is None else _row(f"input {n!r}", w) for n, w in inputs.items()
        }
        self._sizes = {
            self.graph.port(text, "sizes"): _row(f"sizes[{text!r}]", size)
            for text, size in (sizes or {}).items()
        }
        self.register_buffer("_like", torch.empty(0), persistent=False)  # follows `.to()`
        self._analysis: _Analysis | None = None
        self._analyse()

    def arguments(self) -> dict[str, Any]:
        """Return arguments from which `Network(**arguments)` builds this graph on these layers."""
        graph = self.graph
        return {
            "inputs": {n: None if r == TOKENS else r.shape for n, r in self._inputs.items()},
            "layers": self.layers.as_declared(),
            "connections": {n: [e.text for e in edges] for n, edges in graph.arguments.items()},
            "outputs": [edge.text for edge in graph.outputs],
            "sizes": {str(port): row.shape for port, row in self._sizes.items()},
            "fill": self.fill,
            "backend": self.backend,
        }

    def __getstate__(self) -> dict[str, Any]:
        return pickling.to_state(super().__getstate__(), self._known_traits())

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, traits = pickling.from_state(state)
        super().__setstate__(attributes)
        if traits:
            self._analyse(traits)

    def _require_backend(self) -> None:
        if self.backend not in (names := ("auto", "reference", "stepped", "fused", *BACKENDS)):
            raise UserError(f"backend must be one of {', '.join(names)}, got {self.backend!r}")

    def _known_traits(self) -> Traits | None:
        """Return the last traits, unless a module within or its `inplace` has changed since."""
        old, modules = self._analysis, self.layers.modules_within()
        if not old or old.in_place != [*map(flagged_in_place, modules)]:
            return None
        return old.traits if all(map(operator.is_, modules, old.modules)) else None

    def _analyse(self, traits: Traits | None = None) -> _Analysis:
        """Return the passes, which are made anew if a layer, its class or its hooks change."""
        settings = self.fill, self.backend == "stepped"
        layers = [self.layers[name] for name in self.graph.arguments]
        kinds = [(type(layer), watched(layer)) for layer in layers]
        traits = traits or self._known_traits()  # a new hook must not see its layer being tried
        if traits and (old := self._analysis) and (old.kinds, old.settings) == (kinds, settings):
            return old
        traits = traits or Traits(self.graph, self.layers, self._inputs, self._sizes)
        modules = self.layers.modules_within()
        in_place = [*map(flagged_in_place, modules)]
        parts = passes.cut(self.graph, self.layers, traits, *settings)
        self._analysis = _Analysis(traits, parts, settings, modules, in_place, kinds)
        return self._analysis

    @property
    def looks_ahead(self) -> bool:
        """Whether it reads later steps, so that its outputs depend on where chunks end."""
        return any(
            any(edge.delay > 0 for _, edge in m.graph.edges())
            if isinstance(m, Network)
            else getattr(m, "bidirectional", False)
            for m in self.modules()
        )

    def _prototype(self, *inputs: Tensor) -> Tensor:
        """A tensor of the dtype and device that the state has."""
        found = (t for t in chain(self.parameters(), inputs) if t.is_floating_point())
        return next(found, self._like)

    def _shapes(self, traits: Traits, batch_size: int) -> dict[str, tuple[int, ...]]:
        graph = self.graph
        shapes = {
            graph.state_key(port): (depth, batch_size, *traits.rows[port].shape)
            for port, depth in graph.history.items()
        }
        for name in graph.arguments:
            shapes |= state_shapes(name, self.layers[name], batch_size)
        return shapes

    def state_shapes(self, batch_size: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor of the state by its key, for `batch_size` rows."""
        return self._shapes(self._analyse().traits, batch_size)

    def initial_state(self, batch_size: int) -> State:
        """Return what `state=None` stands for: `fill` before the first step, or a layer's zeros."""
        return self._initial_state(self._analyse().traits, batch_size, self._prototype())

    def _initial_state(self, traits: Traits, batch_size: int, like: Tensor) -> State:
        state = {
            key: like.new_full(shape, self.fill if "@" in key else 0)
            for key, shape in self._shapes(traits, batch_size).items()
        }
        for name in self.graph.arguments:
            if isinstance(inner := self.layers[name], Network):  # which has a fill of its own
                own = inner._initial_state(inner._analyse().traits, batch_size, like)
                state |= {f"{name}/{key}": value for key, value in own.items()}
        return state

    def _checked_inputs(self, inputs: Mapping[str, Tensor] | Tensor) -> dict[str, Tensor]:
        if isinstance(inputs, Tensor) and len(self._inputs) == 1:
            inputs = dict.fromkeys(self._inputs, inputs)
        if not isinstance(inputs, Mapping) or inputs.keys() != self._inputs.keys():
            found = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise UserError(f"the inputs are a dict of {list(self._inputs)}, got {found}")
        first = next(iter(self._inputs))
        for name, row in self._inputs.items():
            if not isinstance(x := inputs[name], Tensor):
                raise UserError(f"input {name!r} must be a tensor, got {type(x).__name__}")
            if x.dim() < 2 or x.shape[2:] != row.shape or is_integer(x) != (row == TOKENS):
                kind = "integer ids" if row == TOKENS else "floats"
                axes = ", ".join(map(str, ("T", "B", *row.shape)))
                raise UserError(
                    f"input {name!r} must be {kind} [{axes}], got {x.dtype} {list(x.shape)}"
                )
            if x.shape[:2] != (sizes := inputs[first].shape[:2]):
                raise UserError(
                    f"input {name!r} has {list(x.shape[:2])} steps and rows, and another "
                    f"{list(sizes)}"
                )
        return {name: inputs[name] for name in self._inputs}

    @staticmethod
    def _check_state(state: Any, shapes: dict[str, tuple[int, ...]]) -> None:
        if not isinstance(state, Mapping) or state.keys() != shapes.keys():
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise UserError(f"this network's state is a dict of {list(shapes)}, got {found}")
        for key, shape in shapes.items():
            if (given := state[key].shape) != shape:
                batch = len(given) > 1 and given[1] != shape[1]
                cause = (
                    f": it is for batch size {given[1]}, and the input's is {shape[1]}"
                    if batch
                    else ""
                )
                raise UserError(f"state[{key!r}] must be {list(shape)}, got {list(given)}{cause}")

    def forward(
        self,
        inputs: Mapping[str, Tensor] | Tensor,
        state: Mapping[str, Tensor] | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> Result:
        """Run the graph over one chunk of a batch of sequences.

        Args:
            inputs: Each input by its name. A single one needs no dict.
            state: The state after the chunk before. By default it is `Network.initial_state`.
            lengths: The real steps of each row, 0 to T. Later steps give zero output and leave the
                state alone.
            resets: True starts a new sequence at that step, and no edge crosses the border.

        Returns:
            A dict of the outputs by their sources, and a dict of the state to go on from, which is
            attached to autograd.

        Shape:
            - inputs: `[T, B, width]` each, or `[T, B]` of ids.
            - outputs: `[T, B, ...]` each.
            - state: The batch is on axis 1 of every tensor, as `Network.state_shapes` shows.
            - lengths: `[B]`.
            - resets: `[T, B]`.

        Raises:
            UserError: The inputs or the state do not have this network's names and shapes, or
                a layer keeps state of a kind that `lengths` or `resets` cannot reach.
            ValueError: `lengths` or `resets` do not fit the inputs.
            BackendError: `backend="fused"`, `"cpu"` or `"triton"` cannot serve the call.

        Example:
            >>> from torchnerv.nn import Add
            >>> net = Network({"x": 1}, {"sum": Add()}, {"sum": ["x", "sum@-1"]}, "sum")
            >>> outputs, state = net(torch.ones(3, 1, 1))
            >>> outputs["sum"].flatten()
            tensor([1., 2., 3.])
            >>> outputs, state = net(torch.ones(3, 1, 1), state)
            >>> outputs["sum"].flatten()
            tensor([4., 5., 6.])
        """
        if lengths is None and (results := stream.repeated(self, inputs, state, resets)):
            return results
        self._require_backend()
        if torch.compiler.is_dynamo_compiling():
            _analyse_untraced(self)
        traits, parts, *_ = self._analyse()
        inputs, given_resets = self._checked_inputs(inputs), resets
        first, like = next(iter(inputs.values())), self._prototype(*inputs.values())
        steps, batch = first.shape[:2]
        if state is None:
            state = self._initial_state(traits, batch, like)
        else:
            self._check_state(state, self._shapes(traits, batch))
        if lengths is not None:
            (lengths,) = on_host(as_lengths(lengths, batch, first.device))
        if resets is not None:
            resets = as_resets(resets, first.shape[:2], first.device)
        settings = self.graph, self.layers, traits, self.fill, self.backend
        call = Call(*settings, like, inputs, dict(state), lengths, resets)
        if call.is_exported:
            if torch.jit.is_tracing():
                raise RuntimeError("a Network exports to ONNX only with dynamo=True")
            return passes.run(call.with_own_arguments(), parts)
        if batch and (results := stream.run(self, call, given_resets)):
            return results
        call = call.with_own_arguments()
        if lengths is not None:
            require_lengths(lengths, steps)
        longest = 0 if batch == 0 else steps if lengths is None else int(lengths.max())
        has_masks = lengths is not None or resets is not None
        if longest == 0:
            outputs = {e.text: call.zeros(e.port, steps, batch) for e in self.graph.outputs}
            after = call.state
        elif self.backend != "reference":
            has_lengths = lengths is not None and torch.compiler.is_dynamo_compiling()
            run = torch.compiler.disable(passes.run) if has_lengths else passes.run
            outputs, after = run(call, parts)
        elif has_masks and any(map(traits.kept_state, self.layers)):  # only `scan` can reach that
            outputs, after = passes.run(call._replace(backend="stepped"), parts)
        else:
            outputs, after = reference.run(call)
        return self._reaching_all(outputs) if longest <= self.graph.reach else outputs, after

    def _reaching_all(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """In so few steps a layer may have no effect yet, but DDP waits for every gradient."""
        parameters = [p for p in self.parameters() if p.requires_grad]
        if not (parameters and self.training and torch.is_grad_enabled()):
            return outputs
        zero = torch.stack([p.flatten()[:0].sum().float() for p in parameters]).sum()
        return {k: v + zero if v.is_floating_point() else v for k, v in outputs.items()}

    def _without_steps(self) -> Call:
        settings = self.graph, self.layers, self._analyse().traits, self.fill, self.backend
        return Call(*settings, self._prototype(), {}, {}, None, None)

    def plan(self) -> str:
        """Describe the passes over time in which the layers run.

        Returns:
            Text that lists the passes and the state. It says which cycles are fused, and why any
            other is not.

        Example:
            >>> from torchnerv.nn import Add
            >>> net = Network({"x": 8}, {"sum": Add()}, {"sum": ["x", "sum@-1"]}, "sum")
            >>> print(net.plan())
            cycle, forwards, fused, with 0 products in the loop:
              sum = Add(x, sum@-1)
            state: sum@-1
        """
        return describe.plan(self._without_steps(), self._analyse().passes, self.state_shapes(1))

    def source(self) -> str:
        """Show the code that is generated for the cycles.

        Returns:
            The source of each cycle's kernels, or a comment on why it has none. Without a cycle the
            text is empty.

        Example:
            >>> from torchnerv.nn import Add
            >>> net = Network({"x": 8}, {"sum": Add()}, {"sum": ["x", "sum@-1"]}, "sum")
            >>> net.source().splitlines()[0]
            '# Cycle 1, forward'
        """
        return describe.source(self._without_steps(), self._analyse().passes)

    def mermaid(self) -> str:
        """Return the graph as the text of a Mermaid flowchart, with delays on dotted edges."""
        return describe.mermaid(self.graph, self.layers, self._analyse().traits)

    def extra_repr(self) -> str:
        return f"inputs={list(self._inputs)}, outputs={[edge.text for edge in self.graph.outputs]}"
