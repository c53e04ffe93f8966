"""Calls of one step, which can repay neither packing the weights nor a gradient written in Python.

A few rows without gradients go to the streaming kernel, and other calls to torch's own cell.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.gru.call import Call, Weights
from torchnerv.ops.library import define

_STREAMING_ROWS = 4


@cache
def _kernel() -> Callable[..., Tensor]:
    from torchnerv.ops.gru.cpu.step import launch

    return launch


def _forward(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    reset_after: bool,
) -> Tensor:
    return _kernel()(input, hx, w_ih, w_hh, b_ih, b_hh, reset_after)


gru_step = define("gru_step", _forward, lambda input, hx, *_: hx.new_empty(hx.shape))


def choose(call: Call) -> str | None:
    """`"stream"`, `"cell"`, `"reference"`, or None for a call that is better left to a backend."""
    if (
        torch.compiler.is_compiling()  # a traced graph must take other lengths later
        or call.input.shape[0] != 1
        or call.lengths is not None
        or call.directions != 1
        or not call.hx.is_floating_point()
        or torch.jit.is_tracing()
    ):
        return None
    features, full = call.input.dim() == 3, call.hx.dtype.itemsize >= 4
    cell = features and call.reset_after
    if call.hx.is_cpu and full:
        if features and call.hx.shape[1] <= _STREAMING_ROWS and not torch.is_grad_enabled():
            return "stream"
        return "cell" if cell and not torch.is_autocast_enabled("cpu") else None
    # A backend that converts the weights would keep a copy for each step of the caller's loop.
    return "cell" if cell else None if full and not call.reset_after else "reference"


def _run(call: Call, step: Callable[[Tensor, Tensor, Weights], Tensor]) -> tuple[Tensor, Tensor]:
    x, hx = call.input, call.hx
    if call.resets is not None:
        hx = torch.where(call.resets[..., None], 0, hx)
    if len(call.weights) == 1:
        x = step(x, hx, call.weights[0])
        return x, x.clone()
    states: list[Tensor] = []
    for h, weights in zip(hx.split(1), call.weights, strict=True):
        x = step(F.dropout(x, call.dropout) if states and call.dropout else x, h, weights)
        states.append(x)
    return x, torch.cat(states)


def stream(call: Call) -> tuple[Tensor, Tensor]:
    return _run(call, lambda x, h, weights: gru_step(x, h, *weights, call.reset_after))


def _cell(x: Tensor, h: Tensor, weights: Weights) -> Tensor:
    w_ih, w_hh, b_ih, b_hh = weights
    if b_hh is None and b_ih is not None:
        b_hh = torch.zeros_like(b_ih)  # on a GPU, the cell takes both biases or neither
    return torch.gru_cell(x.squeeze(0), h.squeeze(0), w_ih, w_hh, b_ih, b_hh).unsqueeze(0)


def cell(call: Call) -> tuple[Tensor, Tensor]:
    return _run(call, _cell)
