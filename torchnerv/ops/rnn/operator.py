"""One layer in one direction as a custom operator, with its shapes for tracing and its gradient.

A compiled kernel keeps what its own backward pass needs. For the stepped loop and for cuDNN, whose
saved values have a size that a compiler cannot know, the forward pass runs again under autograd.
"""

from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import autograd_within_operator, transforms_active
from torchnerv._compat.tensors import has_storage
from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.compiler.backends.triton.backend import on_triton
from torchnerv.ops.rnn import reference, stepped
from torchnerv.ops.rnn.call import LayerCall
from torchnerv.ops.rnn.cells import CELLS, Weights
from torchnerv.ops.rnn.cudnn import run as cudnn
from torchnerv.ops.rnn.kernels import Kernels
from torchnerv.utils.operators import LIBRARY, define, recomputed_gradients
from torchnerv.utils.transfer import is_eager

STEPPED_IN = {torch.bfloat16: "stepped_bfloat16", torch.float16: "stepped_float16"}
"""The operator's names for the stepped loop on float32 tensors with products in half precision."""
_NARROW_PRODUCTS = {name: dtype for dtype, name in STEPPED_IN.items()}
_COMPILED = "cpu", "triton"
_FLOATS = 2 + len(Weights._fields)  # the arguments that can have a gradient


def kernels_of(backend: str, device: torch.device) -> Kernels:
    """Return the compiled kernels of the backend `"cpu"` or `"triton"`."""
    return Kernels(CPU if backend == "cpu" else on_triton(device))


def _differentiable(call: LayerCall, backend: str) -> tuple[Tensor, Tensor]:
    """Run a layer by cuDNN or by the stepped loop, either of which autograd can follow."""
    if backend == "cudnn":
        return cudnn.layer(call)
    with torch.autocast(call.input.device.type, enabled=False):
        return stepped.layer(call, _NARROW_PRODUCTS.get(backend))


def _require(like: Tensor, *expected: tuple[Tensor | None, Any, torch.dtype | None]) -> None:
    """Check each tensor's shape, dtype and device, since a kernel would read past its end."""
    for tensor, shape, dtype in expected:
        kind = shape, dtype or like.dtype, like.device
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != kind:
            raise ValueError(
                f"expected {kind[1]} {list(shape)} on {like.device}, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


def _check(call: LayerCall, backend: str) -> None:
    input, hx, weights, lengths, resets, _, cell = call
    (steps, batch), (stacked, width), kind = input.shape[:2], weights.w_hh.shape, CELLS[cell]
    hidden, features = stacked // kind.gates, weights.w_ih.shape[1]
    if backend == "cpu" and not (hx.is_cpu and hx.dtype in (torch.float32, torch.float64)):
        raise ValueError(f"the CPU kernel cannot take {hx.dtype} on {hx.device}")
    projects = weights.w_hr is not None and kind.states > 1
    _require(
        hx,
        (input, (steps, batch), torch.int64)
        if input.dim() == 2
        else (input, (steps, batch, features), None),
        (hx, (batch, sum(kind.widths(weights.w_hh.shape))), None),
        (weights.w_ih, (stacked, features), None),
        (weights.w_hh, (kind.gates * hidden, width if projects else hidden), None),
        (weights.b_ih, (stacked,), None),
        (weights.b_hh, (stacked,), None),
        (weights.w_hr, (width, hidden), None),
        (lengths, (batch,), torch.int64),
        (resets, (steps, batch), torch.bool),
    )


def _forward(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    w_hr: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
    save: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = Weights(w_ih, w_hh, b_ih, b_hh, w_hr)
    _check(call := LayerCall(input, hx, weights, lengths, resets, reverse, cell), backend)
    if backend in _COMPILED:
        return kernels_of(backend, hx.device).forward(call, save)
    with torch.no_grad():
        output, h_n = _differentiable(call, backend)
    return output.contiguous(), h_n.clone(memory_format=torch.contiguous_format), hx.new_empty(0)


def _saved_size(call: LayerCall, backend: str) -> int:
    return kernels_of(backend, call.hx.device).saved_size(call) if backend in _COMPILED else 0


def _fake_forward(input: Tensor, hx: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights, (*options, save, backend) = Weights(*rest[:5]), rest[5:]
    size = _saved_size(LayerCall(input, hx, weights, *options), backend) if save else 0
    output = hx.new_empty(*input.shape[:2], weights.w_hh.shape[1])
    return output, hx.new_empty(hx.shape), hx.new_empty(size)


def _backward(
    d_output: Tensor,
    d_h_n: Tensor,
    saved: Tensor,
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    w_hr: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    """Return the gradients that `needs` asks for, of the input, `hx` and the weights."""
    weights, frames = Weights(w_ih, w_hh, b_ih, b_hh, w_hr), input.shape[:2]
    _check(call := LayerCall(input, hx, weights, lengths, resets, reverse, cell), backend)
    _require(
        hx,
        (d_output, (*frames, w_hh.shape[1]), None),
        (d_h_n, hx.shape, None),
        (saved, (_saved_size(call, backend),), None),
    )
    if backend in _COMPILED:
        d_input, d_hx, d_weights = kernels_of(backend, hx.device).backward(
            call, d_output, d_h_n, saved, needs[0], any(needs[2:])
        )
        return [g for g, need in zip((d_input, d_hx, *d_weights), needs, strict=False) if need]

    def layer(input: Tensor, hx: Tensor, *own: Any) -> Any:
        return _differentiable(call._replace(input=input, hx=hx, weights=Weights(*own)), backend)

    with autograd_within_operator(), torch.no_grad():
        tensors = zip((input, hx, *weights), needs, strict=True)
        leaves = [None if t is None else t.detach().requires_grad_(need) for t, need in tensors]
        found = recomputed_gradients(layer, leaves, needs, (d_output, d_h_n))
    # Copies, because cuDNN's share one buffer and an operator's results may not.
    return [g.clone(memory_format=torch.contiguous_format) for g in found if g is not None]


def _fake_backward(d_output: Tensor, d_h_n: Tensor, saved: Tensor, *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(rest[:_FLOATS], rest[-2], strict=True) if need]


rnn_layer = define("rnn_layer", _forward, _fake_forward)
rnn_layer_backward = define("rnn_layer_backward", _backward, _fake_backward)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.reverse, ctx.cell, ctx.save, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_output: Tensor | None, d_h_n: Tensor | None, _: Any) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    input, hx, _, w_hh, *_, lengths, resets = tensors
    if d_output is None:
        d_output = hx.new_zeros(w_hh.shape[1]).expand(*input.shape[:2], -1)
    if d_h_n is None:
        d_h_n = torch.zeros_like(hx)
    needs, options = ctx.needs_input_grad, (ctx.reverse, ctx.cell)
    batched = not (has_storage(d_output) and has_storage(d_h_n))
    if torch.is_grad_enabled() or transforms_active() or batched:

        def layer(input: Tensor, hx: Tensor, *own: Any) -> tuple[Tensor, Tensor]:
            return reference.layer(LayerCall(input, hx, Weights(*own), lengths, resets, *options))

        return tuple(recomputed_gradients(layer, tensors[:_FLOATS], needs, (d_output, d_h_n)))
    if not ctx.save and ctx.backend in _COMPILED:  # traced without gradients
        saved = rnn_layer(*tensors, *options, True, ctx.backend)[2]
    arguments = d_output, d_h_n, saved, *tensors, *options, needs[:_FLOATS], ctx.backend
    run: Any = _backward if is_eager(arguments[:2]) else rnn_layer_backward
    found = iter(run(*arguments))
    return tuple(next(found) if need else None for need in needs)


torch.library.register_autograd(rnn_layer, _gradients, setup_context=_setup_context, lib=LIBRARY)


class _Eager(torch.autograd.Function):
    """The operator without the dispatcher, which would take a tenth of a small layer's time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        _setup_context(ctx, arguments, results := _forward(*arguments))
        return results

    backward = staticmethod(_gradients)


def layer(call: LayerCall, backend: str, checks: bool = False) -> tuple[Tensor, Tensor]:
    """Compute `reference.layer` by a backend's operator.

    Args:
        checks: Whether the reference takes the place of kernels that have not agreed with it.
    """
    input, hx, weights, lengths, resets, reverse, cell = call
    tensors = [input, hx, *weights]
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    save = wanted and not torch.jit.is_tracing()  # a trace is checked against one without gradients
    if checks and not kernels_of(backend, hx.device).is_trusted(call, save):
        return reference.layer(call)
    run: Any = (_Eager.apply if save else _forward) if is_eager(tensors) else rnn_layer
    return run(*tensors, lengths, resets, reverse, cell, save, backend)[:2]
