"""Joins a cell's kernels to autograd."""

from typing import Any

import torch
from torch import Tensor

from torchnerv._compat import has_storage
from torchnerv.ops.fused import reference
from torchnerv.ops.fused.cell import Sequences
from torchnerv.ops.fused.watch import Survey, survey
from torchnerv.ops.library import recomputed_gradients

with torch.inference_mode(False):
    UNREAD = torch.empty(0, device="cpu")  # stands in for a weight that the step does not use


def _recomputed(
    ctx: Any, tensors: list[Tensor], cotangents: list[Tensor], given: tuple[bool, ...]
) -> list[Tensor | None]:
    """By the reference, which has second derivatives and takes batches of cotangents."""
    kernels, sequences, found = ctx.call
    if survey(kernels.cell.step).settings != found.settings:
        raise RuntimeError(
            "this backward pass repeats a fused cycle, whose mode or attributes have changed since "
            'the forward pass: change them later, or use backend="stepped"'
        )
    used = [k for k, there in enumerate(given) if there]

    def plainly(*tensors: Tensor) -> list[Tensor]:
        weights, inputs, states = kernels.parted(tensors)
        named = dict(zip(found.weights, weights, strict=True))
        slots = {slot: named[name] for slot, name in found.slots.items() if named[name].numel()}
        results = reference.loop(kernels.cell, sequences, slots, inputs, states)
        return [results[k] for k in used]

    needs = ctx.needs_input_grad[3:]
    return recomputed_gradients(plainly, tensors, needs, [cotangents[k] for k in used])


class Loop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Any, sequences: Sequences, found: Survey, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results, tape, ctx.dealt = kernels.forward(sequences, tensors, whole_tape=True)
        lengths, resets = (
            None if x is None else x.clone() for x in (sequences.lengths, sequences.resets)
        )
        ctx.call = kernels, sequences._replace(lengths=lengths, resets=resets), found
        ctx.shapes = [result.shape for result in results]
        ctx.save_for_backward(tape, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *tensors = ctx.saved_tensors
        there = tuple(gradient is not None for gradient in given)
        cotangents = [
            tape.new_zeros(shape[1:]).expand(shape) if gradient is None else gradient
            for gradient, shape in zip(given, ctx.shapes, strict=True)
        ]
        if torch.is_grad_enabled() or not all(map(has_storage, cotangents)):
            return None, None, None, *_recomputed(ctx, tensors, cotangents, there)
        needs = ctx.needs_input_grad[3:]
        with torch.autocast("cpu", enabled=False):
            gradients = ctx.call[0].backward(
                ctx.dealt, tape.contiguous(), tensors, needs, cotangents, there
            )
        return None, None, None, *gradients
