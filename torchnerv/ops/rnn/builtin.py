"""torch's own functions for a layer and for a cell, which know neither ids, lengths nor resets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.rnn.call import Call
from torchnerv.ops.rnn.cells import CELLS, Weights, joined
from torchnerv.ops.rnn.stack import with_dropout


def is_one_step(call: Call) -> bool:
    return call.input.shape[0] == 1 and call.lengths is None and call.directions == 1


def can_run(call: Call) -> bool:
    masks = call.lengths is not None or (call.resets is not None and not is_one_step(call))
    return bool(CELLS[call.cell].builtin and call.input.numel()) and not (masks or call.has_ids)


def _state(call: Call, hx: Tensor) -> Any:
    parts = [x.contiguous() for x in CELLS[call.cell].parts(hx, call.weights[0].w_hh)]
    return parts if len(parts) > 1 else parts[0]


def whole(
    call: Call, weights: list[Tensor], has_biases: bool, batch_sizes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run all layers and directions without dropout, on full rows or else on packed frames."""
    function, hx = getattr(torch, str(CELLS[call.cell].builtin)), _state(call, call.hx)
    # The training mode is what keeps values for backward, whatever the module's mode.
    tensors = call.input, call.hx, *weights
    train = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    options = weights, has_biases, call.layers, 0.0, train, call.directions == 2
    if batch_sizes is None:
        output, *state = function(call.input, hx, *options, False)
    else:
        output, *state = function(call.input, batch_sizes, hx, *options)
    return output, joined(state)


def _with_both_biases(weights: Weights) -> Weights:
    """Return the weights as torch takes them, with both biases or neither."""
    if weights.b_hh is None and weights.b_ih is not None:
        return weights._replace(b_hh=torch.zeros_like(weights.b_ih))
    return weights


def _one_step(call: Call) -> tuple[Tensor, Tensor]:
    cell, x = getattr(torch, f"{CELLS[call.cell].builtin}_cell"), call.input.squeeze(0)
    states: list[Tensor] = []
    for h, weights in zip(call.hx.unbind(), call.weights, strict=True):
        x = F.dropout(x, call.dropout) if states and call.dropout else x
        after = cell(x, _state(call, h), *_with_both_biases(weights)[:4])
        x = after if isinstance(after, Tensor) else after[0]
        states.append(after if isinstance(after, Tensor) else joined(after))
    return x.unsqueeze(0), torch.stack(states)


def _all_steps(call: Call) -> tuple[Tensor, Tensor]:
    weights = [w for layer in call.weights for w in _with_both_biases(layer) if w is not None]
    return whole(call, weights, call.weights[0].b_ih is not None)


def run(call: Call) -> tuple[Tensor, Tensor]:
    """Run a call that `can_run`."""
    if call.resets is not None:
        call = call._replace(hx=torch.where(call.resets[..., None], 0, call.hx))
    if is_one_step(call) and call.weights[0].w_hr is None:
        return _one_step(call)
    return with_dropout(_all_steps, call)
