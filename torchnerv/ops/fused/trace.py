"""A step and its backward pass as a list of operations, with no writes in place.

The backward pass is the one that autograd runs, so `detach` and a custom `Function` hold.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnerv.ops.fused.cell import Cell, Unsupported, subject, within
from torchnerv.ops.fused.recorder import Node, Recorder, mapped, play

MAX_OPERATIONS = 4_000

_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Trace(NamedTuple):
    """
    Attributes:
        nodes: Those of the weights, the arguments and the cotangents come first, in that order.
        gradients: Of the weights and the arguments. None where there is none.
    """

    nodes: list[Node]
    results: list[Node]
    gradients: list[Node | None]
    batch: int


class _NoReading(TorchFunctionMode):
    """Refuses the ways to a tensor's values that pass the dispatcher by."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS or func == Tensor.data.__set__:  # type: ignore[attr-defined]
            name = func.__name__.replace("__set__", "data")
            raise Unsupported(f"{subject()} reaches a tensor's values from Python ({name})")
        return func(*args, **(kwargs or {}))


def _require_pure(nodes: Sequence[Node]) -> None:
    """Of all operations, also those whose results go unused."""
    for node in nodes:
        (who, name), tags = node.origin, set(getattr(node.op, "tags", ()))
        if torch.Tag.nondeterministic_seeded in tags:
            raise Unsupported(f"{who} draws random numbers, as dropout does ({name})")
        if tags & _DATA_DEPENDENT:
            name = name.replace("_local_scalar_dense", "item or bool")
            raise Unsupported(f"{who} has data-dependent control flow or shapes ({name})")
        if name == "native_batch_norm" and node.op is not None and node.args[5:6] == [True]:
            raise Unsupported(f"{who} uses batch statistics ({name})")
    if len(nodes) > MAX_OPERATIONS:
        raise Unsupported(f"a step has {len(nodes):,} operations, over {MAX_OPERATIONS:,}")


def _writes(node: Node) -> bool:
    return hasattr(node.op, "_schema") and node.op._schema.is_mutable


def _require_constant(outside: Sequence[Node], nodes: Sequence[Node]) -> None:
    """Of tensors that are no module's attributes."""
    if any(node.example.requires_grad for node in outside):
        raise Unsupported("a layer uses a tensor that needs a gradient, but is not its attribute")
    for node in filter(_writes, nodes):
        written = node.inputs[0].example.untyped_storage()
        if any(written is other.example.untyped_storage() for other in outside):
            raise Unsupported(f"{node.origin[0]} changes a tensor outside it ({node.origin[1]})")


def _again(trace: Trace, sources: int, functional: bool) -> Trace:
    """Record a replay: either with writes turned into new tensors, or with the table's rewrites."""

    def replay(*tensors: Tensor) -> Any:
        known: dict[Node, Any] = dict(zip(trace.nodes, tensors, strict=False))
        play(trace.nodes, known, recorder)
        return mapped(known.get, Node, (trace.results, trace.gradients))

    tensors = [node.example.detach().clone() for node in trace.nodes[:sources]]
    with torch.no_grad(), Recorder(tensors, rewrite=not functional) as recorder:
        made = (torch.func.functionalize(replay) if functional else replay)(*tensors)
    results, gradients = mapped(recorder.node, Tensor, made)
    return Trace(recorder.nodes, results, gradients, trace.batch)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)


def trace(cell: Cell, weights: Mapping[str, Tensor], dtype: torch.dtype, batch: int) -> Trace:
    """It runs on copies of the weights. It needs grad mode, and may draw random numbers."""
    generator, own = torch.Generator().manual_seed(batch), {k: _copy(w) for k, w in weights.items()}
    rows, cotangents = (
        [torch.rand(batch, *shape, dtype=dtype, generator=generator) for shape in shapes]
        for shapes in (cell.arguments, cell.results)
    )
    leaves = [*own.values(), *(row.requires_grad_() for row in rows)]
    with Recorder([*leaves, *cotangents]) as recorder:
        with _NoReading():
            results = torch.func.functional_call(cell.step, own, tuple(rows))
        _require_pure(recorder.nodes)
        if odd := [result.dtype for result in results if result.dtype != dtype]:
            raise Unsupported(f"the cycle gives {odd[0]} as well as {dtype}")
        live = [i for i, result in enumerate(results) if result.requires_grad]
        wanted, found = [leaf for leaf in leaves if leaf.requires_grad], {}
        with within("the backward pass"):
            ys, ds = [results[i] for i in live], [cotangents[i] for i in live]
            found = dict(
                zip(wanted, torch.autograd.grad(ys, wanted, ds, allow_unused=True), strict=True)
            )
    _require_pure(recorder.nodes)

    sources = len(leaves) + len(cotangents)
    _require_constant(
        [node for node in recorder.nodes[sources:] if node.op is None], recorder.nodes
    )
    for name, weight in weights.items():
        if own[name]._version or not _same(own[name], weight):
            raise Unsupported(f"a layer changes its own {name.rpartition('.')[2]}")
    with torch.no_grad():
        repeated = torch.func.functional_call(cell.step, own, tuple(rows))
    if not all(map(_same, results, repeated)):
        raise Unsupported("a layer gives other results when it is called again without gradients")

    made = mapped(recorder.node, Tensor, (results, [found.get(leaf) for leaf in leaves]))
    traced = Trace(recorder.nodes, made[0], made[1], batch)
    if any(map(_writes, traced.nodes)):
        traced = _again(traced, sources, functional=True)
    return _again(traced, sources, functional=False)
