"""A layer as a time loop, with the input projection before it and the weight gradients after it.

Those are single large products. The loop is a module like `stepped`, with `forward` and `backward`.
"""

from types import ModuleType

import torch
from torch import Tensor

from torchnerv.ops.gru import slots
from torchnerv.ops.gru.call import Weights
from torchnerv.ops.gru.masks import step_masks, without_padding
from torchnerv.ops.gru.reference import project


def _require(dtype: torch.dtype, *expected: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """A kernel would read past the end of a tensor of another size."""
    for tensor, shape in expected:
        if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype):
            raise ValueError(
                f"expected {dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
            )


class Hoisted:
    """The same two functions as the CPU kernel's `launch`, for a loop."""

    def __init__(self, loop: ModuleType) -> None:
        self.loop = loop

    def forward(
        self,
        input: Tensor,
        hx: Tensor,
        weights: Weights,
        lengths: Tensor | None,
        resets: Tensor | None,
        reverse: bool,
        reset_after: bool,
        save: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        w_ih, w_hh, b_ih, b_hh = weights
        (steps, batch), hidden = input.shape[:2], hx.shape[1]
        _require_masks(lengths, resets, steps, batch)
        masks = step_masks(lengths, resets, steps, reverse)
        with torch.autocast(hx.device.type, enabled=False):
            projected = project(without_padding(input, lengths), w_ih, b_ih)
            _require(
                hx.dtype,
                (projected, (steps, batch, 3 * hidden)),
                (hx, (batch, hidden)),
                (w_hh, (3 * hidden, hidden)),
                (b_hh, (3 * hidden,)),
            )
            return self.loop.forward(projected, hx, w_hh, b_hh, masks, reset_after, save)

    def backward(
        self,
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
        w_ih, w_hh = weights[:2]
        (steps, batch), hidden = input.shape[:2], d_h_n.shape[1]
        _require_masks(lengths, resets, steps, batch)
        _require(
            w_hh.dtype,
            (d_output, (steps, batch, hidden)),
            (d_h_n, (batch, hidden)),
            (saved, (steps, batch, slots.SAVED, hidden)),
            (w_hh, (3 * hidden, hidden)),
        )
        masks = step_masks(lengths, resets, steps, reverse)
        with torch.autocast(saved.device.type, enabled=False):
            d_gates, d_hx = self.loop.backward(d_output, d_h_n, saved, w_hh, masks, reset_after)
            d_gates, saved = d_gates.flatten(0, 1), saved.flatten(0, 1)
            d_projected = d_gates[:, :3].flatten(1)
            d_input = d_projected @ w_ih if want_input else saved.new_empty(steps * batch, 0)
            d_input = d_input.view(steps, batch, d_input.shape[1])
            if not want_weights:
                return d_input, d_hx, []

            x = without_padding(input, lengths).flatten(0, 1)
            if x.is_floating_point():
                d_w_ih = d_projected.t() @ x
            else:
                look_up = torch.ops.aten.embedding_dense_backward
                d_w_ih = look_up(d_projected, x, w_ih.shape[1], -1, False).t().contiguous()
            d_w_hh, h = w_hh.new_empty(w_hh.shape), saved[:, slots.H]
            under_n = h if reset_after else saved[:, slots.HN]
            torch.mm(d_gates[:, :2].flatten(1).t(), h, out=d_w_hh[: 2 * hidden])
            torch.mm(d_gates[:, slots.HN].t(), under_n, out=d_w_hh[2 * hidden :])
            d_r, d_z, d_n, d_hn = d_gates.sum(0)
        d_biases = [torch.cat([d_r, d_z, last]) for last in (d_n, d_hn)]
        return d_input, d_hx, [d_w_ih, d_w_hh, *d_biases]


def _require_masks(lengths: Tensor | None, resets: Tensor | None, steps: int, batch: int) -> None:
    _require(torch.int64, (lengths, (batch,)))
    _require(torch.bool, (resets, (steps, batch)))
