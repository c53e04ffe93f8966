"""The time loops of `hoisted` in torch operations, for any device.

A step on an accelerator costs what its launches cost. So all that can be computed for every step
at once is, and the backward pass is written out instead of recorded.
"""

import torch
from torch import Tensor

from torchnerv.ops.gru import slots
from torchnerv.utils.masks import Masks


def _steps(masks: Masks, backwards: bool, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """For each step in turn, its rows that start anew (or None) and its part of each tensor."""
    fresh = [None] * len(tensors[0]) if masks.fresh is None else masks.fresh[..., None].unbind()
    steps = list(zip(fresh, *(tensor.unbind() for tensor in tensors), strict=True))
    return steps[::-1] if masks.reverse != backwards else steps


def _add_product(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Add in place. The product has the weight's dtype, which may be narrower than the sum's."""
    if weight.dtype == total.dtype:
        return total.addmm_(rows, weight)
    return total.add_(rows.to(weight.dtype) @ weight)


def forward(
    projected: Tensor,
    hx: Tensor,
    w_hh: Tensor,
    b_hh: Tensor | None,
    masks: Masks,
    reset_after: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the last state, and the slots that `backward` needs if `save` is set."""
    steps, (batch, hidden) = len(projected), hx.shape
    output, saved = (
        hx.new_empty(steps, batch, hidden),
        hx.new_empty(steps, batch, slots.SAVED, hidden),
    )
    saved[:, :, :3] = projected.unflatten(2, (3, hidden))
    biases = hx.new_zeros(3, hidden) if b_hh is None else b_hh.unflatten(0, (3, hidden))
    saved[:, :, : 2 if reset_after else 3] += biases[: 2 if reset_after else 3]
    saved[:, :, slots.HN] = biases[slots.N]
    if masks.real is not None:  # z = 1 keeps the state, and passes no gradient to the gates
        saved[:, :, slots.Z].masked_fill_(~masks.real[..., None], torch.inf)

    w_rz, w_n = w_hh.t().split(2 * hidden, dim=1)
    state, zero = hx, hx.new_zeros(())
    for fresh, out, rz, r, z, n, h_n, h in _steps(
        masks, False, output, saved[:, :, :2].flatten(2), *saved.unbind(2)
    ):
        if fresh is None:
            h.copy_(state)
        else:
            torch.where(fresh, zero, state, out=h)
        factor = h.to(w_hh.dtype)
        _add_product(rz, factor, w_rz).sigmoid_()
        if reset_after:
            n.addcmul_(r, _add_product(h_n, factor, w_n))
        else:
            _add_product(n, torch.mul(r, h, out=h_n), w_n)
        state = torch.lerp(n.tanh_(), h, z, out=out)

    state = state.clone(memory_format=torch.contiguous_format)
    if masks.real is not None:
        output.masked_fill_(~masks.real[..., None], 0)
    return output, state, saved if save else hx.new_empty(steps, batch, slots.SAVED, 0)


def backward(
    d_output: Tensor, d_h_n: Tensor, saved: Tensor, w_hh: Tensor, masks: Masks, reset_after: bool
) -> tuple[Tensor, Tensor]:
    """The gradients `[T, B, 4, H]` at the gates, and that of the first state."""
    r, z, n, h_n, h = saved.unbind(2)
    # Each gate's derivative, which the loop then scales by the gradient that reaches it.
    d_gates = saved.new_empty(*saved.shape[:2], slots.GRADIENTS, saved.shape[3])
    d_r, d_z, d_n, d_hn = d_gates.unbind(2)
    torch.mul(1 - z, 1 - n * n, out=d_n)
    torch.mul((1 - z) * z, h - n, out=d_z)
    d_hn.copy_(d_n * r if reset_after else d_n)
    torch.mul(d_hn * h_n if reset_after else h_n, 1 - r, out=d_r)
    if masks.real is not None:
        d_output = d_output.masked_fill(~masks.real[..., None], 0)

    w_rz, w_n = w_hh.split(2 * saved.shape[3])
    d_h = d_h_n.clone(memory_format=torch.contiguous_format)
    scaled = d_gates.transpose(1, 2)[:, 0 if reset_after else 1 :]
    for fresh, d_out, d_scaled, d_rz, d_reset, d_term, reset, update in _steps(
        masks, True, d_output, scaled, d_gates[:, :, :2].flatten(2), d_r, d_hn, r, z
    ):
        d_scaled.mul_(d_h.add_(d_out))
        d_h.mul_(update)
        if reset_after:
            _add_product(d_h, d_term, w_n)
        else:
            d_gated = d_term.to(w_n.dtype) @ w_n
            d_reset.mul_(d_gated)
            d_h.addcmul_(d_gated, reset)
        _add_product(d_h, d_rz, w_rz)
        if fresh is not None:
            d_h.masked_fill_(fresh, 0)
    if masks.real is not None:  # zero already, unless the row has met a NaN
        d_gates.masked_fill_(~masks.real[..., None, None], 0)
    return d_gates, d_h
