"""Joins a program's kernels to autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import keeps_graph, saving_with_hooks
from torchnerv._compat.tensors import has_storage, version
from torchnerv.compiler.frontend.lowering.lower import Lowered
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.runtime import self_check
from torchnerv.compiler.runtime.launch import Launch
from torchnerv.utils.operators import recomputed_gradients


def _recomputed(
    ctx: Any, tensors: list[Any], cotangents: dict[Value, Tensor]
) -> list[Tensor | None]:
    """Return the gradients by the interpreter, which has derivatives of them and takes batches."""
    for k, (tensor, then) in ctx.unsaved.items():
        if not tensor.is_inference() and version(tensor) != then:
            raise RuntimeError(
                "a tensor that a fused scan has read has been modified by an inplace operation, "
                "and this backward pass needs it as it was"
            )
        tensors[k] = tensor

    needs = ctx.needs_input_grad[2:]
    return recomputed_gradients(
        partial(self_check.interpreted, ctx.launch, cotangents),
        tensors,
        needs,
        [*cotangents.values()],
    )


class FusedScan(torch.autograd.Function):
    """One node of the graph, whose two passes are a launch's kernels."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, checks: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        executable, loop = launch.executable, launch.program.loop
        results, ctx.plan, kept = launch.forward(tensors)
        ctx.launch, ctx.checks = launch, checks
        # As in the plain loop, what the backward pass does not read may be changed before it.
        everything, ctx.unsaved = saving_with_hooks(), {}
        saved: list[Tensor | None] = []
        for k, (leaf, tensor) in enumerate(zip(launch.leaves, tensors, strict=True)):
            is_read = leaf in executable.read_back
            is_state = leaf in executable.reread and not (tensor.requires_grad and tensor.is_leaf)
            is_copied = (is_state or leaf in executable.copied) and not everything
            if (everything or is_read) and not (is_copied or tensor.is_inference()):
                saved.append(tensor)
                continue
            saved.append(tensor.clone() if is_read else None)
            if is_copied or not is_read:
                ctx.unsaved[k] = tensor, tensor.is_inference() or version(tensor)
        ctx.save_for_backward(*saved, *kept)
        ctx.shapes = [tensor.shape for tensor in tensors]
        ctx.set_materialize_grads(False)
        padded = launch.extent.lengths is not None  # a row of no steps hands its carry on
        if len(executable.differentiable) < len(results):
            ctx.mark_non_differentiable(
                *(
                    result
                    for place, result in zip((*loop.carries, *loop.results), results, strict=True)
                    if place not in executable.differentiable
                    and not (padded and place in executable.active)
                )
            )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.shapes)
        tensors, kept = list(saved[:count]), saved[count:]
        loop = ctx.launch.program.loop
        places = zip((*loop.carries, *loop.results), given, strict=True)
        cotangents = {place: g for place, g in places if g is not None}
        if not cotangents:
            return (None,) * (2 + len(tensors))
        plain = torch.is_grad_enabled() or not all(map(has_storage, cotangents.values()))
        if ctx.checks and not plain:
            whole = [ctx.unsaved[k][0] if x is None else x for k, x in enumerate(tensors)]
            plain = not self_check.is_trusted(ctx.launch, lambda: whole, frozenset(cotangents))
        if plain:
            return None, None, *_recomputed(ctx, tensors, cotangents)
        if not keeps_graph():  # as autograd frees what was saved
            ctx.unsaved = {}
        return None, None, *ctx.launch.backward(ctx.plan, kept, tensors, ctx.shapes, cotangents)


def leaf_tensors(
    lowered: Lowered, given: Sequence[Tensor], outside: Sequence[Tensor], device: torch.device
) -> dict[Value, Tensor]:
    """Return the tensor of each leaf, given the first carries and `xs`, and those from outside."""
    rows, layouts = lowered.rows, lowered.given
    tensors = {}
    for k, carry in enumerate(lowered.loop.carries):
        tensors[carry] = layouts[k].enter(given[k], rows, 0)
    for leaf, k in lowered.inputs.items():
        tensors[leaf] = layouts[k].enter(given[k], rows, 1)
    if outside:
        tensors.update(zip(lowered.sources, outside, strict=True))
    if lowered.row_numbers:
        tensors[lowered.row_numbers] = torch.arange(rows, device=device)
    return tensors


def run_kernels(
    lowered: Lowered, launch: Launch, tensors: list[Tensor], checks: bool
) -> list[Tensor]:
    """Return the last carries, the outputs, and then those that show what the kernel assumed.

    Args:
        checks: Whether a backward kernel is used only once it has agreed with the plain loop.
    """
    carries, rows = len(lowered.loop.carries), lowered.rows
    if launch.executable.active:
        results = list(FusedScan.apply(launch, checks, *tensors))
    else:
        results = launch.forward(tensors)[0]
    for k, layout in enumerate(lowered.results):
        results[k] = layout.leave(results[k], rows, 0 if k < carries else 1)
    return results
