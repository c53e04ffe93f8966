"""Prepares tensors and scratch memory for the kernels, which check nothing themselves."""

from functools import lru_cache
from types import EllipsisType

import torch
from torch import Tensor

from torchnerv.ops.checks import require_ids, require_lengths
from torchnerv.ops.cpu import kernel, memory
from torchnerv.ops.cpu.job import NO_FRAMES, NO_MATRIX, NO_ROW, require
from torchnerv.ops.cpu.matmul import packed_shape
from torchnerv.ops.cpu.teams import row_order
from torchnerv.ops.gru.call import Weights
from torchnerv.ops.gru.cpu import backward as backward_kernel
from torchnerv.ops.gru.cpu import forward as forward_kernel
from torchnerv.ops.gru.cpu.schedule import Schedule, plan
from torchnerv.ops.gru.slots import HN, SAVED, N, R, Z
from torchnerv.ops.masks import without_padding

_PACKING_FRAMES = 4  # from this many frames on, packing the weights costs less than it saves


def _matrices(weights: Weights, state: Tensor) -> tuple[Tensor, Tensor]:
    hidden = state.shape[1]
    return (
        require("weight_ih", weights.w_ih, (3 * hidden, weights.w_ih.shape[-1]), state.dtype),
        require("weight_hh", weights.w_hh, (3 * hidden, hidden), state.dtype),
    )


@lru_cache(maxsize=8)  # the other layers and the backward pass ask again
def _checked_order(lengths: tuple[int, ...], steps: int, groups: int) -> Tensor:
    if min(lengths, default=0) < 0 or max(lengths, default=0) > steps:
        require_lengths(torch.tensor(lengths, device="cpu"), steps)
    return torch.tensor(row_order(lengths, groups), dtype=torch.int64, device="cpu")


def _schedule(
    input: Tensor, state: Tensor, lengths: Tensor | None, resets: Tensor | None, reverse: bool
) -> Schedule:
    steps, (batch, hidden) = input.shape[0], state.shape
    features = input.shape[2] if input.dim() == 3 else 0
    chosen = plan(steps, batch, features, hidden, state.itemsize, torch.get_num_threads())
    if lengths is not None:
        lengths = require("lengths", lengths, (batch,), torch.int64)
        order = _checked_order(tuple(lengths.tolist()), steps, chosen.groups)
    return Schedule(
        chosen,
        steps,
        batch,
        hidden,
        reverse,
        NO_ROW if lengths is None else lengths,
        NO_ROW if lengths is None else order,
        NO_MATRIX if resets is None else require("resets", resets, (steps, batch), torch.bool),
        NO_MATRIX if chosen.parts == 1 else memory.zeros((chosen.groups, 1), torch.int64),
    )


def _used_ids(
    ids: Tensor, lengths: Tensor | None, schedule: Schedule, vocab_size: int
) -> tuple[Tensor | EllipsisType, Tensor]:
    """The columns of `w_ih` that a call needs, and its ids as positions among them."""
    require("token ids", ids, (schedule.steps, schedule.batch), torch.int64)
    ids = without_padding(ids, lengths)
    require_ids(ids, vocab_size)
    if ids.numel() >= vocab_size:
        return ..., ids
    columns, positions = ids.unique(return_inverse=True)
    return columns, positions


def forward(
    input: Tensor,
    hx: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the last state, and what `backward` needs if `save` is set."""
    schedule = _schedule(input, hx, lengths, resets, reverse)
    steps, batch, hidden, dtype = schedule.steps, schedule.batch, schedule.hidden, hx.dtype
    w_ih, w_hh = _matrices(weights, hx)
    output = memory.empty((steps, batch, hidden), dtype)
    saved = memory.empty((steps, batch, SAVED, hidden if save else 0), dtype)
    h_n = memory.empty((batch, hidden), dtype)

    if input.dim() == 2:
        columns, ids = _used_ids(input, lengths, schedule, w_ih.shape[1])
        inputs, w_ih = 0, w_ih.t()[columns].contiguous()
    else:
        inputs = w_ih.shape[1]
        input = require("input", input, (steps, batch, inputs), dtype)
    groups, _, rows, units, _, chunk = schedule.plan
    threads, frames, packed = schedule.plan.threads, rows * chunk, rows * steps >= _PACKING_FRAMES
    _block, scratch = memory.scratch(
        dtype,
        reals=(
            (groups, 3, rows, hidden),
            (threads, 3, *packed_shape(inputs, units * packed, dtype.itemsize)),
            (threads, 3, *packed_shape(hidden, units * packed, dtype.itemsize)),
            (threads, frames, inputs),
            (threads, frames, 3, units),
            (threads, rows, 3, units),
            (threads, 4, units),
        ),
        indices=((threads, frames, 3), (threads, chunk + 1)),
    )
    job = forward_kernel.Forward(
        schedule,
        reset_after,
        packed,
        input if inputs else NO_FRAMES,
        NO_MATRIX if inputs else ids,
        require("hx", hx, (batch, hidden), dtype),
        w_ih,
        w_hh,
        NO_ROW if weights.b_ih is None else require("bias_ih", weights.b_ih, (3 * hidden,), dtype),
        NO_ROW if weights.b_hh is None else require("bias_hh", weights.b_hh, (3 * hidden,), dtype),
        output,
        h_n,
        saved,
        *scratch,
    )
    if batch:
        kernel.launch(forward_kernel.forward, job, dtype, threads)
    return output, h_n, saved


def _over_groups(sums: Tensor) -> Tensor:
    return sums[0].contiguous() if len(sums) == 1 else sums.sum(0)


def backward(
    d_output: Tensor,
    d_h_n: Tensor,
    saved: Tensor,
    input: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    want_input: bool,
    want_weights: bool,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The gradients of the input (with no features if unwanted), `hx`, and the weights or none."""
    schedule = _schedule(input, d_h_n, lengths, resets, reverse)
    steps, batch, hidden, dtype = schedule.steps, schedule.batch, schedule.hidden, d_h_n.dtype
    w_ih, w_hh = _matrices(weights, d_h_n)
    groups, _, rows, units, own_inputs, chunk = schedule.plan
    threads, frames, sums = schedule.plan.threads, rows * chunk, groups * want_weights

    if input.dim() == 2:
        columns, ids = _used_ids(input, lengths, schedule, w_ih.shape[1])
        inputs, used = 0, w_ih.shape[1] if columns is ... else len(columns)
        d_w_ih = memory.zeros((sums, used, 3, hidden), dtype)
    else:
        inputs = w_ih.shape[1]
        input = require("input", input, (steps, batch, inputs), dtype)
        d_w_ih = memory.zeros((sums, 3, hidden, inputs), dtype)
    d_w_hh = memory.zeros((sums, 3, hidden, hidden), dtype)
    d_biases = memory.zeros((sums, 4, hidden), dtype)
    d_input = memory.empty((steps, batch, inputs * want_input), dtype)
    d_hx = memory.empty((batch, hidden), dtype)
    _block, scratch = memory.scratch(
        dtype,
        reals=(
            (groups, frames, 4, hidden),
            (threads, 3, *packed_shape(hidden, own_inputs * want_input, dtype.itemsize)),
            (threads, 3, *packed_shape(hidden, units, dtype.itemsize)),
            (threads, *packed_shape(frames, max(inputs, hidden), dtype.itemsize)),
            (threads, rows, units),
            (threads, rows, units),
            (threads, frames, own_inputs * want_input),
        ),
        indices=((threads, frames, 3), (threads, chunk + 1)),
    )
    job = backward_kernel.Backward(
        schedule,
        reset_after,
        input if inputs else NO_FRAMES,
        NO_MATRIX if inputs else ids,
        w_ih,
        w_hh,
        require("saved", saved, (steps, batch, SAVED, hidden), dtype),
        require("the output's gradient", d_output, (steps, batch, hidden), dtype),
        require("the state's gradient", d_h_n, (batch, hidden), dtype),
        d_input,
        d_hx,
        d_w_ih,
        d_w_hh,
        d_biases,
        *scratch,
    )
    if batch:
        kernel.launch(backward_kernel.backward, job, dtype, threads)
    if not want_weights:
        return d_input, d_hx, []

    d_w_ih, d_w_hh, d_biases = map(_over_groups, (d_w_ih, d_w_hh, d_biases))
    if not inputs:
        d_columns, d_w_ih = d_w_ih.flatten(1), w_ih.new_zeros(w_ih.shape)
        d_w_ih.t()[columns] = d_columns
    d_b_ih, d_b_hh = (torch.cat([d_biases[R], d_biases[Z], d_biases[last]]) for last in (N, HN))
    return d_input, d_hx, [d_w_ih.view(w_ih.shape), d_w_hh.view(w_hh.shape), d_b_ih, d_b_hh]
