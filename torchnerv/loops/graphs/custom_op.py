"""The operators that stand for a whole scan in a compiled graph, forward and backward.

The forward one runs `scan` with autograd on, and keeps that graph for as long as its token lives.
It writes to no operand: it returns the last values of those that the step writes to, such as a
batch norm's statistics, and the graph copies them back.
"""

import weakref
from itertools import compress, count, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchnerv._compat.dynamo import gradients_of, is_graph_input, shares_memory
from torchnerv._compat.modes import autograd_within_operator, tracing_with_fakes
from torchnerv.errors import UserError
from torchnerv.loops.graphs.body import BODIES, Body
from torchnerv.utils.operators import define

_GRAPHS: dict[int, tuple[list[Tensor], list[GradientEdge | None]]] = {}
_TOKENS = count()
_TOKEN: dict[str, Any] = {"dtype": torch.int64, "device": "cpu"}


def _owned(tensors: list[Tensor]) -> list[Tensor]:
    """Replace the tensors in a list by dense ones that the compiler may overwrite, and return it.

    One is copied only if something else has its memory, as autograd has of what it has saved.
    """
    tensors[:] = map(Tensor.detach, tensors)
    for k, x in enumerate(tensors):
        if x.storage_offset() or not x.is_contiguous() or shares_memory(x):
            tensors[k] = x.clone(memory_format=torch.contiguous_format)
    return tensors


def _run(body: Body, operands: list[Any], lengths: Tensor | None, steps: int) -> list[Tensor]:
    operands = body.with_copies(operands) if body.written else operands
    return body.run(operands, lengths, steps) + [operands[k] for k in body.written]


def _forward(
    name: str,
    tensors: list[Tensor],
    numbers: list[int],
    scalars: list[Tensor],
    lengths: Tensor | None,
    steps: int,
    needs: list[bool],
    lasting: list[bool],
) -> list[Tensor]:
    """Return the last carries, the outputs, the operands that are written to, and any token.

    Args:
        lasting: Whether each tensor stays as it is. The compiler may reuse the memory of any other
            before the backward pass.
    """
    body = BODIES[name]
    if not any(needs):
        with autograd_within_operator(), torch.no_grad():
            return _owned(_run(body, body.operands(tensors, numbers, scalars), lengths, steps))
    with autograd_within_operator(), torch.enable_grad():
        tensors = [
            (x.detach() if lasts else x.detach().clone()).requires_grad_(needed)
            for x, needed, lasts in zip(tensors, needs, lasting, strict=True)
        ]
        results = _run(body, body.operands(tensors, numbers, scalars), lengths, steps)
        edges = [get_gradient_edge(y) if y.requires_grad else None for y in results]
    token = torch.scalar_tensor(number := next(_TOKENS), **_TOKEN)
    _GRAPHS[number] = list(compress(tensors, needs)), edges
    weakref.finalize(token.untyped_storage(), _GRAPHS.pop, number, None)
    return [*_owned(results), token]


def _fake_forward(
    name: str, tensors: list[Tensor], numbers: list[int], *others: Any
) -> list[Tensor]:
    _, _, steps, needs, _ = others
    body = BODIES[name]
    results = body.fake_results(body.operands(tensors, numbers, None), steps)
    return [*results, torch.empty((), **_TOKEN)] if any(needs) else results


def _backward(
    name: str, token: Tensor, cotangents: list[Tensor | None], sizes: list[int], needs: list[bool]
) -> list[Tensor]:
    wanted, edges = _GRAPHS[int(token)]
    pairs = zip(edges, cotangents, strict=True)
    live = [(edge, g) for edge, g in pairs if g is not None and edge is not None]
    if not live:
        return [x.new_zeros(x.shape) for x in wanted]
    ys, given = zip(*live, strict=True)
    with autograd_within_operator():
        gradients = [
            x.new_zeros(x.shape) if gradient is None else gradient
            for x, gradient in zip(wanted, gradients_of(ys, given, wanted), strict=True)
        ]
    return _owned(gradients)


def _fake_backward(
    name: str, token: Tensor, _: Any, sizes: list[int], needs: list[bool]
) -> list[Tensor]:
    each, kinds = iter(sizes), compress(BODIES[name].kinds, needs)
    return [
        torch.empty([*islice(each, rank)], dtype=dtype, device=device)
        for rank, dtype, device in kinds
    ]


# The first may draw random numbers, so the compiler must not repeat it. Both decide on the host.
_TAGS = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe
_FORWARD = define("scan", _forward, _fake_forward, _TAGS)
_BACKWARD = define("scan_backward", _backward, _fake_backward, _TAGS[1:])


class _CompiledScan(torch.autograd.Function):
    """Joins the two operators to autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        name: str,
        numbers: list[int],
        scalars: list[Tensor],
        lengths: Tensor | None,
        steps: int,
        needs: list[bool],
        lasting: list[bool],
        flow: list[set[int]],
        *tensors: Tensor,
    ) -> Any:
        *results, token = _FORWARD(
            name, list(tensors), numbers, scalars, lengths, steps, needs, lasting
        )
        ctx.name, ctx.needs, ctx.flow = name, needs, flow
        ctx.sizes = [size for x in compress(tensors, needs) for size in x.shape]
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, own in zip(results, flow, strict=False) if not own))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = iter(
            _BACKWARD(ctx.name, *ctx.saved_tensors, list(cotangents), ctx.sizes, ctx.needs)
        )
        found = [next(gradients) if needed else None for needed in ctx.needs]
        reached = set().union(*compress(ctx.flow, (g is not None for g in cotangents)))
        return *[None] * 8, *(g if k in reached else None for k, g in enumerate(found))


def call_body(body: Body, operands: list[Any], lengths: Tensor | None, steps: int) -> list[Tensor]:
    """Return a scan's last carries and its outputs, from within a graph that is traced or run."""
    if not tracing_with_fakes():
        return body.run(operands, lengths, steps)
    if body.obstacle and body.ends_early:
        raise UserError(
            f"torch.compile cannot take this scan with until, since the step {body.obstacle}. "
            "Call it in a function under torch.compiler.disable"
        )
    if body.obstacle:
        return body.run(operands, lengths, int(steps), unrolled=True)
    tensors, numbers, scalars = body.sorted_operands(operands)
    needs = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    lasting = [
        unchanged and (isinstance(x, nn.Parameter) or is_graph_input(x))
        for x, unchanged in zip(tensors, body.unchanged, strict=True)
    ]
    if any(needs):
        flow = body.gradient_flow(needs)
        options = body.name, numbers, scalars, lengths, steps, needs, lasting, flow
        results = _CompiledScan.apply(*options, *tensors)
    else:
        results = _FORWARD(body.name, tensors, numbers, scalars, lengths, steps, needs, lasting)
    own = len(results) - len(body.written)
    for k, value in zip(body.written, results[own:], strict=True):
        with torch.set_grad_enabled(torch.is_grad_enabled() and k not in body.weights):
            (operands[k].data if k in body.statistics else operands[k]).copy_(value)
    return list(results[:own])
