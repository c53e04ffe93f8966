"""Calls of cuDNN's layers, which know neither token ids, resets nor rows of no length."""

from functools import partial

import torch
from torch import Tensor

from torchnerv.ops.rnn import builtin, reference
from torchnerv.ops.rnn.call import Call, Flat, LayerCall
from torchnerv.ops.rnn.cells import CELLS, Weights
from torchnerv.ops.rnn.cudnn.flat import arranged, holds
from torchnerv.ops.rnn.cudnn.pieces import Pieces, cut
from torchnerv.ops.rnn.stack import run_stack
from torchnerv.ops.rnn.tokens import as_features, looks_up
from torchnerv.utils.masks import real_steps, without_padding
from torchnerv.utils.ranges import checked_lengths, require_lengths
from torchnerv.utils.transfer import capturing, host_copy, on_host, to_device

_SATURATING = 1e4  # far beyond any gate's sum, and within the range of float16


def _whole(call: Call, batch_sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """All layers and directions in one call, of full rows or else of packed frames."""
    x, weights, directions = call.input, call.weights, call.directions
    if not x.is_floating_point():
        x, first = as_features(x, weights[:directions])
        weights = first + weights[directions:]
    tensors = arranged(weights, directions, call.flat, call.mode)
    with torch.autocast(call.hx.device.type, enabled=False):
        return builtin.whole(call._replace(input=x), tensors, True, batch_sizes)


def _packed(call: Call, pieces: Pieces) -> tuple[Tensor, Tensor]:
    return pieces.run(
        lambda x, hx: _whole(call._replace(input=x, hx=hx), pieces.batch_sizes), call.input, call.hx
    )


_IN_PADDING = {"LSTM": (-1, 1, 0, 0), "RNN_RELU": (-1,)}  # the sign of each gate's saturation


def _saturated(
    input: Tensor, weights: Weights, lengths: Tensor, mode: str
) -> tuple[Tensor, Weights]:
    """Add a feature that acts in the padding, where c must stay and a ReLU could overflow."""
    if not input.is_floating_point():
        input, (weights,) = as_features(input, [weights])
    width = len(weights.w_ih) // len(signs := _IN_PADDING[mode])
    column = torch.cat([weights.w_ih.new_full([width], sign * _SATURATING) for sign in signs])
    padding = (~real_steps(lengths, len(input)))[..., None].to(input.dtype)
    w_ih = torch.cat([weights.w_ih, column.view(-1, 1)], 1)
    return torch.cat([input, padding], 2), weights._replace(w_ih=w_ih)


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


def layer(call: LayerCall, flat: Flat | None = None) -> tuple[Tensor, Tensor]:
    """`reference.layer`. With lengths, it runs on through the padding and then picks the states."""
    input, hx, weights, lengths, resets, reverse, cell = call
    if not CELLS[cell].builtin:
        raise ValueError("cuDNN has no reset_after=False")
    if input.numel() == 0:
        return reference.layer(call)
    if resets is not None:
        stack = Call(input, hx[None], [weights], lengths, resets, flat=flat, mode=cell)
        if (ends := _ends(stack := with_host_masks(stack))).any():
            output, h_n = _packed(stack, cut(ends, stack.resets, [reverse], hx.device))
            return output, h_n[0]
    if lengths is not None:
        lengths = checked_lengths(lengths, len(input))
    input = without_padding(input, lengths)
    input = _backwards(input, lengths) if reverse else input
    if lengths is not None and cell in _IN_PADDING:
        (input, weights), flat = _saturated(input, weights, lengths, cell), None
    output, h_n = _whole(Call(input, hx[None], [weights], flat=flat, mode=cell))
    if lengths is not None:
        last = _at_times(output, (lengths - 1).clamp(min=0)[None])
        last = torch.cat([last, h_n[..., last.shape[2] :]], 2) if cell == "LSTM" else last
        output, h_n = without_padding(output, lengths), torch.where(lengths[:, None] > 0, last, hx)
    return _backwards(output, lengths) if reverse else output, h_n[0]


def masks_known(call: Call) -> bool:
    """Whether the host has the values of the call's lengths and resets, without a wait."""
    masks = [mask for mask in (call.lengths, call.resets) if mask is not None]
    return all(not capturing(call.hx.device) and host_copy(mask) is not None for mask in masks)


def with_host_masks(call: Call) -> Call:
    """Return the call with its lengths and resets on the host, which may take one wait."""
    lengths, resets = on_host(call.lengths, call.resets)
    return call._replace(lengths=lengths, resets=resets)


def _ends(call: Call) -> Tensor:
    """Return the checked length of each row, of a call whose masks are on the host."""
    steps, batch = call.input.shape[:2]
    if call.lengths is None:
        return torch.full([batch], steps, device="cpu")
    require_lengths(call.lengths, steps)
    return call.lengths


def _planned(call: Call) -> tuple[Tensor, Tensor]:
    """Run a call whose masks are on the host, in the cheapest way that their values allow."""
    ends, device = _ends(call), call.hx.device
    backwards = [False, True][: call.directions] * call.layers
    if call.resets is not None:
        fresh = call.resets & real_steps(ends, len(call.input))
        if fresh[1:].any():
            return _packed(call, cut(ends, fresh, backwards, device))
        if fresh[0].any():  # which only zeroes the state that enters forwards
            zeroed = fresh[0, :, None] & ~torch.tensor(backwards, device="cpu")[:, None, None]
            call = call._replace(hx=call.hx.masked_fill(to_device(zeroed, device), 0))
    if (ends == len(call.input)).all():
        output, h_n = _whole(call)
        # cuDNN's backward pass reads its own output, and the caller may write to this one.
        return output.clone() if output.requires_grad else output, h_n
    if (len(call.weights) > 1 or call.mode in _IN_PADDING) and ends.any():
        return _packed(call, cut(ends, None, backwards, device))
    return run_stack(partial(layer, flat=call.flat), call._replace(resets=None))


def layers(call: Call) -> tuple[Tensor, Tensor]:
    """Run a call without dropout. It waits only for resets that the host does not know."""
    if call.input.numel() == 0:
        return run_stack(reference.layer, call)
    if call.lengths is None and call.resets is None:
        return _whole(call)
    if call.resets is not None or masks_known(call):
        return _planned(with_host_masks(call))
    return run_stack(partial(layer, flat=call.flat), call)


def why_copied(call: Call, dtype: torch.dtype) -> str | None:
    """Why `layers` cannot read the weights where they lie, if it cannot."""
    if dtype != call.hx.dtype:
        return f"to compute in {dtype}"
    if not call.input.is_floating_point() and looks_up(call.weights[: call.directions]):
        return "to look the ids up"
    if call.dropout and call.layers > 1:
        return "to run each layer alone, with torch's dropout between them"
    if (
        (len(call.weights) > 1 or call.mode in _IN_PADDING)
        and call.resets is None
        and not masks_known(call)
    ):
        return "because the lengths are not on the host"
    return None if holds(call.flat, call.weights) else "until you call flatten_parameters()"
