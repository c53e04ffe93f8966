"""A step and its backward pass as a list of operations, with no writes in place.

The backward pass is the one that autograd runs, so `detach` and a custom `Function` hold.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat import written_arguments
from torchnerv.ops.fused.cell import Cell, Unsupported, within
from torchnerv.ops.fused.guard import Calls, PureRecorder
from torchnerv.ops.fused.recorder import Node, Recorder, play
from torchnerv.utils.trees import mapped

MAX_OPERATIONS = 4_000


class Trace(NamedTuple):
    """
    Attributes:
        nodes: Those of the weights, the arguments and the cotangents come first, in that order.
        gradients: Of the weights and the arguments. None where there is none.
        functions: Of torch, as the step's Python called them.
    """

    nodes: list[Node]
    results: list[Node]
    gradients: list[Node | None]
    batch: int
    functions: list[Any]

    @property
    def sources(self) -> int:
        return len(self.gradients) + len(self.results)

    def sizes(self) -> set[int]:
        """Of all axes."""
        sizes = set[int]()
        mapped(lambda x: sizes.update(x.shape), Tensor, [node.example for node in self.nodes])
        return sizes

    def outline(self) -> Hashable:
        """Equal for two traces that do the same, with the same tensors from outside."""
        names: dict[Node, Any] = {node: number for number, node in enumerate(self.nodes)}
        calls = []
        for node in self.nodes[self.sources :]:
            if node.op is None:
                tensor = node.example
                names[node] = id(tensor), tensor.shape, tensor.dtype
            elif node.op is torch.ops.aten.lift_fresh.default:  # made by `torch.tensor`
                calls.append((node.op, repr(node.example.tolist())))
            else:
                calls.append((node.op, repr(mapped(names.get, Node, (node.args, node.kwargs)))))
        return *calls, repr(mapped(names.get, Node, (self.results, self.gradients)))


class _Seed(torch.autograd.Function):
    """A loss with the given gradients. Handing those to `grad` takes a second to import SymPy."""

    @staticmethod
    def forward(ctx: Any, cotangents: list[Tensor], *results: Tensor) -> Tensor:
        ctx.cotangents = cotangents
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.cotangents


def record(cell: Cell, weights: dict[str, Tensor], dtype: torch.dtype, batch: int) -> Trace:
    """The operations as PyTorch runs them. Without grad mode there is no backward pass."""
    generator = torch.Generator().manual_seed(batch)
    rows, cotangents = (
        [torch.rand(batch, *shape, dtype=dtype, generator=generator) for shape in shapes]
        for shapes in (cell.arguments, cell.results)
    )
    leaves = [*weights.values(), *(row.requires_grad_() for row in rows)]
    with PureRecorder(weights, [*rows, *cotangents]) as recorder:
        with Calls(batch) as calls:
            results = cell.step(*rows)
        if odd := [result.dtype for result in results if result.dtype != dtype]:
            raise Unsupported(f"the cycle gives {odd[0]} as well as {dtype}")
        loss = _Seed.apply(cotangents, *results)
        wanted = [leaf for leaf in leaves if leaf.requires_grad and loss.requires_grad]
        with within("the backward pass"):
            gradients = (
                torch.autograd.grad(loss, wanted, None, True, allow_unused=True) if wanted else ()
            )
    if len(recorder.nodes) > MAX_OPERATIONS:
        raise Unsupported(f"a step has {len(recorder.nodes):,} operations, over {MAX_OPERATIONS:,}")
    outside = {n for n in recorder.nodes[len(leaves) + len(cotangents) :] if n.op is None}
    for node in recorder.nodes:
        if any(other in outside and other.example.requires_grad for other in node.inputs):
            who = node.origin[0]
            raise Unsupported(
                f"{who} uses a tensor that needs a gradient, but is not its attribute"
            )
    found = dict(zip(wanted, gradients, strict=True))
    made = mapped(recorder.node, Tensor, (results, [found.get(leaf) for leaf in leaves]))
    return Trace(recorder.nodes, made[0], made[1], batch, calls.functions)


def _again(trace: Trace, functional: bool) -> Trace:
    """Record a replay: either with writes turned into new tensors, or with the table's rewrites."""

    def replay(*tensors: Tensor) -> Any:
        known: dict[Node, Any] = dict(zip(trace.nodes, tensors, strict=False))
        play(trace.nodes, known, recorder)
        return mapped(known.get, Node, (trace.results, trace.gradients))

    tensors = [node.example.detach().clone() for node in trace.nodes[: trace.sources]]
    with torch.no_grad(), Recorder(tensors, rewrite=not functional) as recorder:
        made = (torch.func.functionalize(replay) if functional else replay)(*tensors)
    results, gradients = mapped(recorder.node, Tensor, made)
    return trace._replace(nodes=recorder.nodes, results=results, gradients=gradients)


def simplified(trace: Trace) -> Trace:
    """In the operations of the table."""
    if any(written_arguments(n.op) for n in trace.nodes):
        trace = _again(trace, functional=True)
    return _again(trace, functional=False)
