"""Calls of cuDNN's GRU, which knows neither token ids nor rows of no length."""

from functools import partial

import torch
from torch import Tensor

from torchnerv.ops.checks import checked_lengths
from torchnerv.ops.gru import packing, reference
from torchnerv.ops.gru.call import Call, Flat, Weights
from torchnerv.ops.gru.cudnn.flat import arranged, holds
from torchnerv.ops.gru.masks import real_steps, without_padding
from torchnerv.ops.gru.stack import run_stack
from torchnerv.ops.gru.tokens import as_features, looks_up
from torchnerv.ops.transfer import to_device


def _whole(call: Call, batch_sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """All layers and directions in one call, of full rows or else of packed frames."""
    x, weights, directions = call.input, call.weights, call.directions
    if not x.is_floating_point():
        x, first = as_features(x, weights[:directions])
        weights = first + weights[directions:]
    hx, tensors = call.hx.contiguous(), arranged(weights, directions, call.flat)
    # cuDNN's training mode is what keeps values for backward, whatever the module's mode.
    train = call.dropout > 0 or (
        torch.is_grad_enabled() and any(t.requires_grad for t in (x, hx, *tensors))
    )
    options = (tensors, True, len(weights) // directions, call.dropout, train, directions == 2)
    with torch.autocast(hx.device.type, enabled=False):
        if batch_sizes is None:
            return torch.gru(x, hx, *options, False)
        return torch.gru(x, batch_sizes, hx, *options)


def _packed(call: Call, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`_whole` for lengths on the host. Rows of no length are left out."""
    steps, device = len(call.input), call.hx.device
    lengths, order = checked_lengths(lengths, steps).sort(descending=True, stable=True)
    batch, rows = len(lengths), to_device(order[lengths > 0], device)
    places = packing.positions(lengths, device)
    places = places // batch * batch + rows[places % batch]  # in the rows' own order
    frames, h_n = _whole(
        call._replace(input=packing.packed(call.input, places), hx=call.hx.index_select(1, rows)),
        packing.other_sizes(lengths),
    )
    return packing.padded(frames, places, steps, batch), call.hx.index_copy(1, rows, h_n)


def _at_times(values: Tensor, times: Tensor) -> Tensor:
    return values.take_along_dim(times if values.dim() == 2 else times[..., None], 0)


def _backwards(values: Tensor, lengths: Tensor | None) -> Tensor:
    """Each row's real steps in reverse order, with its padding still behind them."""
    if lengths is None:
        return values.flip(0)
    times = torch.arange(len(values), device=values.device)[:, None]
    return _at_times(
        values, torch.where(real_steps(lengths, len(values)), lengths - 1 - times, times)
    )


def layer(
    input: Tensor,
    hx: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    flat: Flat | None = None,
) -> tuple[Tensor, Tensor]:
    """`reference.layer`. With lengths, it runs on through the padding and then picks the states."""
    if resets is not None or not reset_after:
        raise ValueError("cuDNN has neither resets nor reset_after=False")
    if input.numel() == 0:
        return reference.layer(input, hx, weights, lengths, resets, reverse, reset_after)
    if lengths is not None:
        lengths = checked_lengths(lengths, len(input))
    input = without_padding(input, lengths)
    input = _backwards(input, lengths) if reverse else input
    output, h_n = _whole(Call(input, hx[None], [weights], flat=flat))
    if lengths is not None:
        last = _at_times(output, (lengths - 1).clamp(min=0)[None])
        output, h_n = without_padding(output, lengths), torch.where(lengths[:, None] > 0, last, hx)
    return _backwards(output, lengths) if reverse else output, h_n[0]


def gru(call: Call) -> tuple[Tensor, Tensor]:
    if call.input.numel() > 0:
        if call.lengths is None:
            return _whole(call)
        if len(call.weights) > 1 and call.lengths.is_cpu and call.lengths.any():
            return _packed(call, call.lengths)
    return run_stack(partial(layer, flat=call.flat), call)


def why_copied(call: Call, dtype: torch.dtype) -> str | None:
    """Why `gru` cannot read the weights where they lie, if it cannot."""
    if dtype != call.hx.dtype:
        return f"to compute in {dtype}"
    if not call.input.is_floating_point() and looks_up(call.weights[: call.directions]):
        return "to look the ids up"
    if len(call.weights) > 1 and call.lengths is not None and not call.lengths.is_cpu:
        return "because the lengths are not on the host"
    return None if holds(call.flat, call.weights) else "until you call flatten_parameters()"
