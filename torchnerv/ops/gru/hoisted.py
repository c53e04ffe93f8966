"""A layer as a time loop, with the input projection before it and the weight gradients after it.

Those are single large products. The loop is a module like `stepped`, with `forward` and `backward`.
"""

from types import ModuleType

import torch
from torch import Tensor

from torchnerv.ops.gru import slots
from torchnerv.ops.rnn.call import Weights
from torchnerv.ops.rnn.reference import project
from torchnerv.utils.masks import step_masks, without_padding


class Hoisted:
    """The same two functions as `rnn.kernels.Kernels`, for a loop.

    Args:
        products: A narrower dtype for the factors of every product. The loop gets `w_hh` in it.
    """

    def __init__(self, loop: ModuleType, products: torch.dtype | None = None) -> None:
        self.loop, self._products = loop, products

    def _factor(self, tensor: Tensor) -> Tensor:
        return tensor if self._products is None else tensor.to(self._products)

    def _project(self, input: Tensor, w_ih: Tensor, b_ih: Tensor | None) -> Tensor:
        if self._products is None or not input.is_floating_point():
            return project(input, w_ih, b_ih)
        product = project(self._factor(input), self._factor(w_ih), None).to(w_ih.dtype)
        return product if b_ih is None else product.add_(b_ih)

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
        w_ih, w_hh, b_ih, b_hh, _ = weights
        masks = step_masks(lengths, resets, len(input), reverse)
        with torch.autocast(hx.device.type, enabled=False):
            projected = self._project(without_padding(input, lengths), w_ih, b_ih)
            return self.loop.forward(
                projected, hx, self._factor(w_hh), b_hh, masks, reset_after, save
            )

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
        masks = step_masks(lengths, resets, steps, reverse)
        with torch.autocast(saved.device.type, enabled=False):
            factor, dtype = self._factor, w_hh.dtype
            d_gates, d_hx = self.loop.backward(
                d_output, d_h_n, saved, factor(w_hh), masks, reset_after
            )
            d_gates, saved = d_gates.flatten(0, 1), saved.flatten(0, 1)
            narrow = factor(d_gates)
            d_projected = narrow[:, :3].flatten(1)
            d_input = d_projected @ factor(w_ih) if want_input else saved.new_empty(len(saved), 0)
            d_input = d_input.view(steps, batch, d_input.shape[1]).to(dtype)
            if not want_weights:
                return d_input, d_hx, []

            x = without_padding(input, lengths).flatten(0, 1)
            if x.is_floating_point():
                d_w_ih = (d_projected.t() @ factor(x)).to(dtype)
            else:
                look_up, rows = torch.ops.aten.embedding_dense_backward, d_gates[:, :3].flatten(1)
                d_w_ih = look_up(rows, x, w_ih.shape[1], -1, False).t().contiguous()
            d_w_hh, h = narrow.new_empty(w_hh.shape), factor(saved[:, slots.H])
            under_n = h if reset_after else factor(saved[:, slots.HN])
            torch.mm(narrow[:, :2].flatten(1).t(), h, out=d_w_hh[: 2 * hidden])
            torch.mm(narrow[:, slots.HN].t(), under_n, out=d_w_hh[2 * hidden :])
            d_r, d_z, d_n, d_hn = d_gates.sum(0)
        d_biases = [torch.cat([d_r, d_z, last]) for last in (d_n, d_hn)]
        return d_input, d_hx, [d_w_ih, d_w_hh.to(dtype), *d_biases]
