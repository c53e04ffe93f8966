"""cuDNN's backward pass cannot be differentiated, so the reference's stands in where needed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv._aliases import moved_from
from torchnerv._compat import transforms_active
from torchnerv.ops.library import recomputed_gradients
from torchnerv.ops.rnn import reference
from torchnerv.ops.rnn.call import Call, Weights
from torchnerv.ops.rnn.cudnn import run
from torchnerv.ops.rnn.stack import run_stack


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
        if ctx.options["dropout"]:
            raise RuntimeError(
                'cuDNN has no double backward with dropout between layers: use backend="stepped"'
            )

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
    dropout = call.dropout if call.layers > 1 else 0.0
    options = {"directions": call.directions, "dropout": dropout, "mode": call.mode}
    weights = [tensor for layer in call.weights for tensor in layer]
    tensors = call.input, call.hx, call.lengths, call.resets, *weights
    return _Differentiable.apply(options, output, h_n, *tensors)


def differentiable(call: Call) -> tuple[Tensor, Tensor]:
    """Do what `run.layers` does, with second derivatives."""
    if not run.needs_torchs_dropout(call):
        return _differentiable(call)
    call, x, states = run.with_host_masks(call), call.input, list[Tensor]()
    for first in range(0, len(call.weights), call.directions):
        own = slice(first, first + call.directions)
        x = F.dropout(x, call.dropout) if first else x
        x, h_n = _differentiable(
            call._replace(input=x, hx=call.hx[own], weights=call.weights[own], dropout=0.0)
        )
        states.append(h_n)
    return x, torch.cat(states)


__getattr__ = moved_from(__name__)
