"""The definition of a layer, in torch operations. Every other backend is tested against it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.rnn.cells import CELLS, Math, TorchMath, Weights, joined
from torchnerv.utils.arguments import is_integer
from torchnerv.utils.masks import step_masks, without_padding
from torchnerv.utils.ranges import checked_ids


def project(input: Tensor, w_ih: Tensor, b_ih: Tensor | None) -> Tensor:
    """`W_i x + b_i` for all gates and steps. For a one-hot x, the product is a column of W_i."""
    if not is_integer(input):
        return F.linear(input, w_ih, b_ih)
    columns = F.embedding(checked_ids(input, w_ih.shape[1]), w_ih.t())
    return columns if b_ih is None else columns + b_ih


def layer(
    input: Tensor,
    h: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
) -> tuple[Tensor, Tensor]:
    """Run one layer in one direction. Return the outputs `[T, B, P]` and the state `[B, S]`."""
    projected = project(without_padding(input, lengths), weights.w_ih, weights.b_ih)
    return recurrence(TorchMath, projected, h, weights, lengths, resets, reverse, cell)


def recurrence(
    math: Math,
    projected: Tensor,
    h: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
) -> tuple[Tensor, Tensor]:
    """Run the time loop of `layer`, given what `project` has made of its input."""
    steps, kind = projected.shape[0], CELLS[cell]
    real, fresh, _ = step_masks(lengths, resets, steps, reverse)
    state = kind.parts(h, weights.w_hh)
    if steps == 0:
        return kind.step(math, projected, weights, *(x.expand(0, -1, -1) for x in state))[0], h

    outputs = list(projected.unbind())
    for t in reversed(range(steps)) if reverse else range(steps):
        entering = state if fresh is None else [torch.where(fresh[t, :, None], 0, x) for x in state]
        after: Sequence[Tensor] = kind.step(math, outputs[t], weights, *entering)
        after = [x if x.dtype == h.dtype else x.to(h.dtype) for x in after]  # under autocast
        outputs[t] = after[0]
        if real is not None:
            after = [
                torch.where(real[t, :, None], *pair) for pair in zip(after, state, strict=True)
            ]
        state = after
    return without_padding(torch.stack(outputs), lengths), joined(state)
