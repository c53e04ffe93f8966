"""The definition of a layer, in torch operations. Every other backend is tested against it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnerv.ops.rnn.call import LayerCall
from torchnerv.ops.rnn.cells import CELLS, Math, TorchMath, joined
from torchnerv.utils.masks import step_masks, without_padding


def layer(call: LayerCall, math: Math = TorchMath) -> tuple[Tensor, Tensor]:
    """Run one layer in one direction. Return the outputs `[T, B, P]` and the state `[B, S]`."""
    input, h, weights, lengths, resets, reverse, cell = call
    projected = math.project(without_padding(input, lengths), weights.w_ih, weights.b_ih)
    steps, kind = projected.shape[0], CELLS[cell]
    real, fresh = step_masks(lengths, resets, steps, reverse)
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
