"""cuDNN's backward pass cannot be differentiated, so the reference's stands in where needed."""

from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import transforms_active
from torchnerv.ops.rnn import reference
from torchnerv.ops.rnn.call import Call
from torchnerv.ops.rnn.cells import Weights
from torchnerv.ops.rnn.cudnn import run
from torchnerv.ops.rnn.stack import run_stack, with_dropout
from torchnerv.utils.operators import recomputed_gradients


class _Differentiable(torch.autograd.Function):
    """Passes gradients on to cuDNN, or past it by the reference if they must be differentiable."""

    @staticmethod
    def forward(
        ctx: Any, options: dict[str, Any], output: Tensor, h_n: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        return output.detach(), h_n.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        if not torch.is_grad_enabled() and not transforms_active():
            return None, *cotangents, *[None] * len(needs)

        def stack(input: Tensor, hx: Tensor, lengths: Any, resets: Any, *tensors: Any) -> Any:
            each = len(Weights._fields)
            weights = [Weights(*tensors[i : i + each]) for i in range(0, len(tensors), each)]
            call = Call(input, hx, weights, lengths, resets, **ctx.options)
            return run_stack(reference.layer, call)

        return None, None, None, *recomputed_gradients(stack, ctx.saved_tensors, needs, cotangents)


def _differentiable(call: Call) -> tuple[Tensor, Tensor]:
    output, h_n = run.layers(call)
    if not output.requires_grad and not h_n.requires_grad:
        return output, h_n
    options = {"directions": call.directions, "mode": call.mode}
    weights = [tensor for layer in call.weights for tensor in layer]
    tensors = call.input, call.hx, call.lengths, call.resets, *weights
    return _Differentiable.apply(options, output, h_n, *tensors)


def differentiable(call: Call) -> tuple[Tensor, Tensor]:
    """Do what `run.layers` does, with dropout and second derivatives."""
    if call.dropout and call.resets is not None:  # so that one wait serves all layers
        call = run.with_host_masks(call)
    return with_dropout(_differentiable, call)
