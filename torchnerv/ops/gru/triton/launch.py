"""The time loops of `hoisted`, each as one launch of a kernel.

The kernels take dense tensors, and None for one that is absent:

- `projected` `[T, B, 3H]`, `saved` `[T, B, 5, H]`, `d_gates` `[T, B, 4, H]`: see `slots`
- `real_steps`, `fresh_steps` `[T, B]`: see `masks.Masks`
- `states` `[5, B, H]`: entering even steps, entering odd steps, then `r * h`, r and z
- `d_state` `[B, H]`: the last state's gradient, which becomes the first's
- `counters`: zeros, for each group's barrier
"""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat import rnns_may_use_tf32
from torchnerv.ops.gru import slots
from torchnerv.ops.gru.triton import tiled
from torchnerv.ops.gru.triton.blocks import INTERPRETED
from torchnerv.ops.gru.triton.plan import Chip, plan
from torchnerv.utils.masks import Masks


@cache
def _chip(device: torch.device) -> Chip:
    if INTERPRETED:  # its programs run one after another, so none may wait for another
        return Chip(1, 227 * 1024)
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def _widened(mask: Tensor | None) -> Tensor | None:
    # Triton lays a product's factor out for the narrowest load that it depends on.
    return None if mask is None else mask.int().contiguous()


def _launch(name: str, output: Tensor, masks: Masks, arguments: dict[str, Any]) -> None:
    (steps, batch, hidden), dtype, device = output.shape, output.dtype, output.device
    if steps == 0 or batch == 0:
        return
    # `torch.backends.cudnn.rnn.fp32_precision`, which a submodule of that name can hide.
    tf32 = dtype == torch.float32 and rnns_may_use_tf32()
    chosen = plan(batch, hidden, dtype.itemsize, dtype.itemsize > 2 and not tf32, _chip(device))
    arguments |= {
        "counters": output.new_zeros(chosen.grid[0] * tiled.COUNTER_STRIDE.value, dtype=torch.long),
        "BLOCK_K": chosen.depth,
        "launch_cooperative_grid": True,  # all programs start together, or the launch fails
    }
    with torch.cuda.device(device) if output.is_cuda else nullcontext():
        getattr(tiled, name)[chosen.grid](
            **arguments,
            real_steps=_widened(masks.real),
            fresh_steps=_widened(masks.fresh),
            steps=steps,
            batch=batch,
            reverse=int(masks.reverse),
            H=hidden,
            PRECISION="tf32" if tf32 else "ieee",
            BLOCK_M=chosen.rows,
            BLOCK_N=chosen.units,
            num_warps=chosen.warps,
            num_stages=chosen.stages,
            maxnreg=255,  # else ptxas may spill, to make room for programs that never come
        )


def _sums(like: Tensor, *planes: int) -> Tensor:
    return like.new_empty(
        *planes, *like.shape, dtype=torch.promote_types(like.dtype, torch.float32)
    )


def forward(
    projected: Tensor,
    hx: Tensor,
    w_hh: Tensor,
    b_hh: Tensor | None,
    masks: Masks,
    reset_after: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    steps, (batch, hidden) = len(projected), hx.shape
    output = hx.new_empty(steps, batch, hidden)
    saved = hx.new_empty(steps, batch, slots.SAVED, hidden if save else 0)
    states = _sums(hx, 5)
    states[0] = hx
    arguments = {
        "projected": projected.contiguous(),
        "w_hh": w_hh.contiguous(),
        "b_hh": None if b_hh is None else b_hh.contiguous(),
        "states": states,
        "output": output,
        "saved": saved if save else None,
        "RESET_AFTER": reset_after,
    }
    _launch("forward", output, masks, arguments)
    return output, states[steps % 2].to(hx.dtype, copy=True), saved


def backward(
    d_output: Tensor, d_h_n: Tensor, saved: Tensor, w_hh: Tensor, masks: Masks, reset_after: bool
) -> tuple[Tensor, Tensor]:
    d_gates = saved.new_empty(*saved.shape[:2], slots.GRADIENTS, saved.shape[3])
    d_state = _sums(d_h_n).copy_(d_h_n)
    arguments = {
        "saved": saved.contiguous(),
        "w_hh_t": w_hh.t().contiguous(),  # the matrix units want both factors dense in depth
        "d_output": d_output.contiguous(),
        "d_state": d_state,
        "d_gates": d_gates,
        "RESET_AFTER": reset_after,
    }
    _launch("backward", d_output, masks, arguments)
    return d_gates, d_state.to(d_h_n.dtype)
