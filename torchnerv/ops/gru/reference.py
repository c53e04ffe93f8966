"""The definition of the GRU, in torch operations. Every other backend is tested against it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.checks import checked_ids
from torchnerv.ops.gru.call import Weights
from torchnerv.ops.masks import step_masks, without_padding


def project(input: Tensor, w_ih: Tensor, b_ih: Tensor | None) -> Tensor:
    """`W_i x + b_i` for all gates and steps. For a one-hot x, the product is a column of W_i."""
    if input.is_floating_point():
        return F.linear(input, w_ih, b_ih)
    columns = F.embedding(checked_ids(input, w_ih.shape[1]), w_ih.t())
    return columns if b_ih is None else columns + b_ih


def step(
    projected: Tensor, h: Tensor, w_hh: Tensor, b_hh: Tensor | None, reset_after: bool
) -> Tensor:
    """The next state, from this one and the projected input."""
    i_r, i_z, i_n = projected.chunk(3, dim=-1)
    if reset_after:
        h_r, h_z, h_n = F.linear(h, w_hh, b_hh).chunk(3, dim=-1)
        r = torch.sigmoid(i_r + h_r)
        n = torch.tanh(i_n + r * h_n)
    else:
        w_rz, w_n = w_hh.split(2 * h.shape[-1])
        b_rz, b_n = (None, None) if b_hh is None else b_hh.split(2 * h.shape[-1])
        h_r, h_z = F.linear(h, w_rz, b_rz).chunk(2, dim=-1)
        r = torch.sigmoid(i_r + h_r)
        n = torch.tanh(i_n + F.linear(r * h, w_n, b_n))
    z = torch.sigmoid(i_z + h_z)
    return (1 - z) * n + z * h


def layer(
    input: Tensor,
    h: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
) -> tuple[Tensor, Tensor]:
    """One layer in one direction: the outputs `[T, B, H]` and the last state `[B, H]`."""
    steps = input.shape[0]
    real, fresh, _ = step_masks(lengths, resets, steps, reverse)
    projected = project(without_padding(input, lengths), weights.w_ih, weights.b_ih)
    if steps == 0:
        return step(projected, h.expand(0, -1, -1), weights.w_hh, weights.b_hh, reset_after), h

    outputs = list(projected.unbind())
    for t in reversed(range(steps)) if reverse else range(steps):
        entering = h if fresh is None else torch.where(fresh[t, :, None], 0, h)
        outputs[t] = step(outputs[t], entering, weights.w_hh, weights.b_hh, reset_after)
        h = outputs[t] if real is None else torch.where(real[t, :, None], outputs[t], h)
    return without_padding(torch.stack(outputs), lengths), h
