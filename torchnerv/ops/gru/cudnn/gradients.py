"""cuDNN's backward pass can be neither differentiated nor compiled. These stand in where needed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv._compat import autograd_within_operator, transforms_active
from torchnerv.ops.gru import reference
from torchnerv.ops.gru.call import Call, Weights
from torchnerv.ops.gru.cudnn import run
from torchnerv.ops.gru.stack import run_stack
from torchnerv.ops.library import define, recomputed_gradients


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
            weights = [Weights(*tensors[i : i + 4]) for i in range(0, len(tensors), 4)]
            call = Call(input, hx, weights, lengths, resets, **ctx.options)
            return run_stack(reference.layer, call)

        return None, None, None, *recomputed_gradients(stack, ctx.saved_tensors, needs, cotangents)


def _differentiable(call: Call) -> tuple[Tensor, Tensor]:
    output, h_n = run.gru(call)
    if not output.requires_grad and not h_n.requires_grad:
        return output, h_n
    options = {"directions": call.directions, "dropout": call.dropout if call.layers > 1 else 0.0}
    weights = [tensor for layer in call.weights for tensor in layer]
    tensors = call.input, call.hx, call.lengths, call.resets, *weights
    return _Differentiable.apply(options, output, h_n, *tensors)


def gru(call: Call) -> tuple[Tensor, Tensor]:
    """`run.gru`, with second derivatives."""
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


def _backward(
    d_output: Tensor,
    d_h_n: Tensor,
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    lengths: Tensor | None,
    reverse: bool,
    needs: list[bool],
    resets: Tensor | None = None,
) -> list[Tensor]:
    """One layer's wanted gradients, from a second forward pass.

    What cuDNN keeps from the first has a size that a compiler cannot know.
    """

    def layer(input: Tensor, hx: Tensor, *weights: Any) -> Any:
        return run.layer(input, hx, Weights(*weights), lengths, resets, reverse, True)

    with autograd_within_operator(), torch.no_grad():
        tensors = zip((input, hx, w_ih, w_hh, b_ih, b_hh), needs, strict=True)
        leaves = [None if t is None else t.detach().requires_grad_(need) for t, need in tensors]
        found = recomputed_gradients(layer, leaves, needs, (d_output, d_h_n))
    # Copies, because cuDNN's share one buffer and an operator's results may not.
    return [g.clone(memory_format=torch.contiguous_format) for g in found if g is not None]


def _fake_backward(d_output: Tensor, d_h_n: Tensor, *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(rest[:6], rest[8], strict=True) if need]


gru_cudnn_backward = define("gru_cudnn_backward", _backward, _fake_backward)
