"""The kernels as custom operators, with their shapes for tracing and their gradient."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat import transforms_active
from torchnerv.ops.gru import reference, slots, stepped
from torchnerv.ops.gru.call import Weights
from torchnerv.ops.gru.cudnn import run as cudnn
from torchnerv.ops.gru.cudnn.gradients import gru_cudnn_backward
from torchnerv.ops.gru.hoisted import Hoisted
from torchnerv.ops.library import LIBRARY, define, recomputed_gradients

STEPPED_IN = {torch.bfloat16: "stepped_bfloat16", torch.float16: "stepped_float16"}
"""The operator's names for the stepped loop on float32 tensors with products in half precision."""
_NARROW_PRODUCTS = {name: dtype for dtype, name in STEPPED_IN.items()}


@cache
def _kernels(backend: str) -> Any:
    """A backend's `forward` and `backward`. Numba and Triton load at their first use."""
    if backend == "cpu":
        return import_module("torchnerv.ops.gru.cpu.launch")
    if backend == "triton":
        return Hoisted(import_module("torchnerv.ops.gru.triton.launch"))
    return Hoisted(stepped, _NARROW_PRODUCTS.get(backend))


def _forward(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    save: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = input, hx, Weights(w_ih, w_hh, b_ih, b_hh), lengths, resets, reverse, reset_after
    if backend != "cudnn":
        return _kernels(backend).forward(*arguments, save)
    with torch.no_grad():
        output, h_n = cudnn.layer(*arguments)
    nothing = hx.new_empty(*input.shape[:2], slots.SAVED, 0)
    return output.contiguous(), h_n.clone(memory_format=torch.contiguous_format), nothing


def _fake_forward(input: Tensor, hx: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (steps, batch), hidden, save = input.shape[:2], hx.shape[1], rest[-2]
    saved = hx.new_empty(steps, batch, slots.SAVED, hidden if save else 0)
    return hx.new_empty(steps, batch, hidden), hx.new_empty(batch, hidden), saved


def _backward(
    d_output: Tensor,
    d_h_n: Tensor,
    saved: Tensor,
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    want_input: bool,
    want_weights: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    d_input, d_hx, d_weights = _kernels(backend).backward(
        d_output, d_h_n, saved, input, Weights(w_ih, w_hh),
        lengths, resets, reverse, reset_after, want_input, want_weights,
    )  # fmt: skip
    d_w_ih, d_w_hh, d_b_ih, d_b_hh = d_weights or [w_hh.new_empty(0) for _ in range(4)]
    return d_input, d_hx, d_w_ih, d_w_hh, d_b_ih, d_b_hh


def _fake_backward(
    d_output: Tensor,
    d_h_n: Tensor,
    saved: Tensor,
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    *rest: Any,
) -> tuple[Tensor, ...]:
    want_input, want_weights = rest[-3:-1]
    d_input = (*input.shape[:2], w_ih.shape[1] if want_input else 0)
    d_weights = (
        [w_ih.shape, w_hh.shape, w_hh.shape[:1], w_hh.shape[:1]] if want_weights else [(0,)] * 4
    )
    return tuple(w_hh.new_empty(shape) for shape in (d_input, d_h_n.shape, *d_weights))


gru_layer = define("gru_layer", _forward, _fake_forward)
gru_layer_backward = define("gru_layer_backward", _backward, _fake_backward)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.reverse, ctx.reset_after, ctx.save, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_output: Tensor | None, d_h_n: Tensor | None, _: Any) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    input, hx, w_ih, w_hh, _, _, lengths, resets = tensors
    if d_output is None:
        d_output = hx.new_zeros(hx.shape[1]).expand(input.shape[0], *hx.shape)
    if d_h_n is None:
        d_h_n = torch.zeros_like(hx)
    needs, options = ctx.needs_input_grad, (ctx.reverse, ctx.reset_after)
    if torch.is_grad_enabled() or transforms_active():

        def layer(input: Tensor, hx: Tensor, *weights: Any) -> tuple[Tensor, Tensor]:
            return reference.layer(input, hx, Weights(*weights), lengths, resets, *options)

        return tuple(recomputed_gradients(layer, tensors[:6], needs, (d_output, d_h_n)))
    if ctx.backend == "cudnn":
        arguments = *tensors[:7], ctx.reverse, needs[:6], resets
        found = iter(gru_cudnn_backward(d_output, d_h_n, *arguments))
        return tuple(next(found) if need else None for need in needs)

    if not ctx.save:  # a graph that was traced without gradients
        saved = gru_layer(*tensors, *options, True, ctx.backend)[2]
    gradients = gru_layer_backward(
        d_output, d_h_n, saved, input, w_ih, w_hh, lengths, resets,
        *options, needs[0], any(needs[2:6]), ctx.backend,
    )  # fmt: skip
    return tuple(gradients[i] if need else None for i, need in enumerate(needs))


torch.library.register_autograd(gru_layer, _gradients, setup_context=_setup_context, lib=LIBRARY)


def layer(
    input: Tensor,
    hx: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """`reference.layer` by a backend's operator."""
    tensors = [input, hx, *weights]
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    # A TorchScript trace is checked against one without gradients.
    save = wanted and backend != "cudnn" and not torch.jit.is_tracing()
    return gru_layer(*tensors, lengths, resets, reverse, reset_after, save, backend)[:2]
