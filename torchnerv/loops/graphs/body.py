"""The step of a compiled call, as the graph that Dynamo has traced."""

import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchnerv._compat.modes import unknown_numbers_allowed
from torchnerv._compat.tensors import version
from torchnerv.compiler.frontend.recording.recorder import tensors_in
from torchnerv.loops.call import Call, checked
from torchnerv.loops.graphs.graph_effects import Trial, are_aliased
from torchnerv.loops.graphs.graph_runner import GraphRunner
from torchnerv.loops.masks.row_state import refusal
from torchnerv.loops.reference import PlainLoop
from torchnerv.loops.trees import Tree

BODIES: dict[str, "Body"] = {}


class Options(NamedTuple):
    """The arguments of `scan` that a graph is compiled for.

    Attributes:
        masks: Which of `lengths` and `resets` the call has, in words.
    """

    dim: int
    reverse: bool
    backend: str
    warn: bool
    masks: str


def fake_results(
    carry: Sequence[Tensor], ys: Sequence[Tensor], steps: int, dim: int, ends_early: bool
) -> list[Tensor]:
    """Return the results of a call on fake tensors, given those of one step."""
    length = torch.library.get_ctx().new_dynamic_size(min=1) if ends_early and ys else steps
    stacked = (y.new_empty(length, *y.shape).movedim(0, dim) for y in ys)
    return [x.new_empty(x.shape) for x in (*carry, *stacked)]


def _type_of(example: Any) -> type:
    if isinstance(example, Tensor):
        return Tensor
    if isinstance(example, bool | torch.SymBool):
        return bool
    return float if isinstance(example, float | torch.SymFloat) else int


def _is_weight(x: Tensor) -> bool:
    return x.is_leaf and x.requires_grad


def _has_unknown_sizes(module: fx.GraphModule) -> bool:
    """Whether a size within a graph depends on the data, as after selecting by a mask."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    graphs = (own.graph for own in module.modules() if isinstance(own, fx.GraphModule))
    examples = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    return any(has_free_unbacked_symbols(x) for x in tensors_in(examples))


class Body:
    """A step whose operands are the call's first carry, its sequences, and the free ones.

    Args:
        step: Takes the carries, the frames and the free operands, and returns `(carry, ys)`.
        until: Takes the next carries and the free operands.
        examples: Dynamo's fake operands.

    Attributes:
        name: Unique, so that no cache of the compiler's takes another process's step for this one.
        written: The numbers of the operands to which the loop writes.
        obstacle: What the step does that an operator cannot do in its place, if anything.
        kinds: The rank, dtype and device of each tensor among the operands.
        unchanged: For each of those, whether nothing in the whole graph writes to it.
        weights: The numbers of the written operands that take writes only without gradients.
        statistics: Those of a batch norm's running statistics, whose writes autograd must not see.
    """

    def __init__(
        self,
        step: fx.GraphModule,
        until: fx.GraphModule | None,
        carries: int,
        frames: int,
        examples: list[Any],
        options: Options,
    ) -> None:
        self._step, self._until, self._options = step, until, options
        self._carries, self._own, self.ends_early = carries, carries + frames, until is not None
        self._types, tensors = [*map(_type_of, examples)], tensors_in(examples)
        init, xs = tuple(examples[:carries]), tuple(examples[carries : self._own])
        self._trees = Tree.of("init", init)[0], Tree.of("xs", xs)[0]
        self.kinds = [(x.dim(), x.dtype, x.device) for x in tensors]
        self.unchanged = [not x.is_inference() and not version(x) for x in tensors]
        device = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        nodes = step.graph.find_nodes(op="placeholder")
        self._examples = given = [node.meta["example_value"] for node in nodes]
        trial = Trial(step, given, [getattr(x, "requires_grad", False) for x in given])
        written = trial.written()
        self.weights = {k for k in written if _is_weight(examples[k])}
        self.statistics = written & trial.statistics()
        state = (examples[k] for k in written - self.weights - self.statistics if k >= self._own)
        if options.masks and any(x.dim() for x in state):
            raise refusal(options.masks, "it writes to a tensor in place")
        self.written, self.obstacle = sorted(written), trial.obstacle()
        if are_aliased(self.written, examples):
            self.obstacle = "writes to a tensor that it also has in another place"
        remembers = not any(map(_has_unknown_sizes, filter(None, (step, until))))
        self._runner = GraphRunner(options.backend, options.warn, bool(written), remembers)
        self.name = uuid.uuid4().hex
        BODIES[self.name] = self

    def gradient_flow(self, needs: Sequence[bool]) -> list[set[int]]:
        """Return for each of the operator's results the tensors that get a gradient from it.

        Args:
            needs: Whether each tensor among the operands requires one.
        """
        numbers = [k for k, own in enumerate(self._types) if own is Tensor]
        wanted = {k: place for place, k in enumerate(numbers) if needs[place]}
        trained = [
            k in wanted or (k < self._carries and (x.is_floating_point() or x.is_complex()))
            for k, x in enumerate(self._examples)
        ]
        while (trial := Trial(self._step, self._examples, trained)).trained() != trained:
            trained = trial.trained()  # it has written a trained value to one of them
        flow = trial.gradient_flow(self.written)
        return [{wanted[k] for k in found if k in wanted} for found in flow]

    def sorted_operands(self, operands: list[Any]) -> tuple[list[Tensor], list[int], list[Tensor]]:
        """Return the tensors, the integers, and the other numbers, each in a tensor of its own.

        An operator takes no floats that vary from call to call.
        """
        tensors, integers, others = (
            [x for x, own in zip(operands, self._types, strict=True) if own in types]
            for types in ([Tensor], [int], [float, bool])
        )
        scalars = [torch.scalar_tensor(x, dtype=torch.float64, device="cpu") for x in others]
        return tensors, integers, scalars

    def operands(
        self, tensors: list[Tensor], integers: list[int], scalars: list[Tensor] | None
    ) -> list[Any]:
        """Undo `sorted_operands`. Without `scalars`, those numbers are the ones that Dynamo saw."""
        if len(tensors) == len(self._types):
            return tensors
        known, others = {Tensor: iter(tensors), int: iter(integers)}, iter(scalars or ())
        return [
            next(known[own]) if own in known else own(next(others)) if scalars else example
            for own, example in zip(self._types, self._examples, strict=True)
        ]

    def run(
        self, operands: list[Any], lengths: Tensor | None, steps: int, unrolled: bool = False
    ) -> list[Tensor]:
        """Return the last carries and the outputs."""
        init, xs = operands[: self._carries], operands[self._carries : self._own]
        free, forward = operands[self._own :], self._step.forward
        dim, reverse, *_ = self._options

        def step(carry: Any, x: Any) -> Any:
            after, ys = forward(*carry, *x, *free)
            return tuple(after), tuple(ys)

        if lengths is None:
            call = Call(step, *self._trees, init, xs, steps, dim, reverse)
        else:
            call = checked(step, tuple(init), tuple(xs), steps, 0, reverse, lengths)
            call = call._replace(dim=dim)
        if (until := self._until) is not None:
            call = call._replace(until=lambda carry: until.forward(*carry, *free))
        device, _, casts = self._autocast
        is_off = not (casts or torch.is_autocast_enabled(device))
        with nullcontext() if is_off else torch.autocast(*self._autocast):
            carry, _, ys = PlainLoop(call).finish() if unrolled else self._runner.run(call, free)
        return [*carry, *ys]

    def with_copies(self, operands: list[Any]) -> list[Any]:
        """Return the operands with copies of those that are written to."""
        return [x.clone() if k in self.written else x for k, x in enumerate(operands)]

    def fake_results(self, operands: list[Any], steps: int) -> list[Tensor]:
        """Return the last carries, the outputs, and the operands that are written to."""
        with torch.autocast(*self._autocast), torch.no_grad(), unknown_numbers_allowed(operands):
            given = self.with_copies(operands)
            frames = (x.new_empty(x.shape[1:]) for x in given[self._carries : self._own])
            carry, ys = self._step(*given[: self._carries], *frames, *given[self._own :])
        results = fake_results(carry, ys, steps, self._options.dim, self.ends_early)
        return results + [operands[k].new_empty(operands[k].shape) for k in self.written]
