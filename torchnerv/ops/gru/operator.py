"""The kernels as custom operators, with their shapes for tracing and their gradient."""

from typing import Any

import torch
from torch import Tensor

from torchnerv.ops.gru import reference
from torchnerv.ops.gru.call import Weights
from torchnerv.ops.library import LIBRARY, define, transforms_active

SAVED_SLOTS = 5
"""What backward needs of each step: r, z, n, `W_hn h + b_hn` or `r * h`, and the entering h."""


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
) -> tuple[Tensor, Tensor, Tensor]:
    from torchnerv.ops.gru.cpu.launch import forward

    weights = Weights(w_ih, w_hh, b_ih, b_hh)
    return forward(input, hx, weights, lengths, resets, reverse, reset_after, save)


def _fake_forward(input: Tensor, hx: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (steps, batch), hidden, save = input.shape[:2], hx.shape[1], rest[-1]
    saved = hx.new_empty(steps, batch, SAVED_SLOTS, hidden if save else 0)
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    from torchnerv.ops.gru.cpu.launch import backward

    d_input, d_hx, d_weights = backward(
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
    want_input, want_weights = rest[-2:]
    d_input = (*input.shape[:2], w_ih.shape[1] if want_input else 0)
    d_weights = (
        [w_ih.shape, w_hh.shape, w_hh.shape[:1], w_hh.shape[:1]] if want_weights else [(0,)] * 4
    )
    return tuple(w_hh.new_empty(shape) for shape in (d_input, d_h_n.shape, *d_weights))


gru_layer = define("gru_layer", _forward, _fake_forward)
gru_layer_backward = define("gru_layer_backward", _backward, _fake_backward)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.reverse, ctx.reset_after, ctx.save = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _reference_gradients(ctx: Any, tensors: list[Any], *cotangents: Tensor) -> list[Tensor | None]:
    """Gradients that can themselves be differentiated or transformed."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Fresh nodes, or a path from the weights through an earlier chunk's `hx` would count twice.
        wanted = {i: t.view_as(t) for i, t in enumerate(tensors) if ctx.needs_input_grad[i]}
        input, hx, *weights, lengths, resets = (wanted.get(i, t) for i, t in enumerate(tensors))
        results = reference.layer(
            input, hx, Weights(*weights), lengths, resets, ctx.reverse, ctx.reset_after
        )
    live = [(y, d) for y, d in zip(results, cotangents, strict=True) if y.requires_grad]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in live],
            list(wanted.values()),
            [d for _, d in live],
            create_graph=create_graph,
            materialize_grads=True,
        )
    )
    return [next(found) if i in wanted else None for i in range(len(ctx.needs_input_grad))]


def _gradients(ctx: Any, d_output: Tensor | None, d_h_n: Tensor | None, _: Any) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    input, hx, w_ih, w_hh, _, _, lengths, resets = tensors
    if d_output is None:
        d_output = hx.new_zeros(hx.shape[1]).expand(input.shape[0], *hx.shape)
    if d_h_n is None:
        d_h_n = torch.zeros_like(hx)
    if torch.is_grad_enabled() or transforms_active():
        return tuple(_reference_gradients(ctx, tensors, d_output, d_h_n))

    if not ctx.save:  # a graph that was traced without gradients
        saved = gru_layer(*tensors, ctx.reverse, ctx.reset_after, True)[2]
    needs = ctx.needs_input_grad
    gradients = gru_layer_backward(
        d_output, d_h_n, saved, input, w_ih, w_hh, lengths, resets,
        ctx.reverse, ctx.reset_after, needs[0], any(needs[2:6]),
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
) -> tuple[Tensor, Tensor]:
    """`reference.layer` by the kernel. On the CPU, half precision is computed in float32."""
    tensors, dtype = [input, hx, *weights], hx.dtype
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    save = save and not torch.jit.is_tracing()  # a trace is checked against one without gradients
    widen = dtype.itemsize < 4
    if widen:
        tensors = [t.float() if t is not None and t.is_floating_point() else t for t in tensors]
    output, h_n, _ = gru_layer(*tensors, lengths, resets, reverse, reset_after, save)
    return (output.to(dtype), h_n.to(dtype)) if widen else (output, h_n)
