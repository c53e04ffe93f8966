"""Runs the layers and directions of a call, for backends that compute one of them at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.rnn.call import Call, LayerCall
from torchnerv.utils.ranges import checked_lengths
from torchnerv.utils.transfer import to_device

Layer = Callable[[LayerCall], tuple[Tensor, Tensor]]
"""A function like `reference.layer`."""


def run_stack(layer: Layer, call: Call) -> tuple[Tensor, Tensor]:
    x, lengths, states = call.input, call.lengths, []
    if lengths is not None and lengths.device != x.device:
        lengths = to_device(checked_lengths(lengths, x.shape[0]), x.device)
    resets = None if call.resets is None else to_device(call.resets, x.device)
    for first in range(0, len(call.weights), call.directions):
        if first and call.dropout:
            x = F.dropout(x, call.dropout)
        outputs = []
        for index in range(first, first + call.directions):
            hx, weights, reverse = call.hx[index], call.weights[index], index > first
            output, state = layer(LayerCall(x, hx, weights, lengths, resets, reverse, call.cell))
            outputs.append(output)
            states.append(state)
        x = outputs[0] if call.directions == 1 else torch.cat(outputs, dim=-1)
    return x, torch.stack(states)


def with_dropout(run: Callable[[Call], tuple[Tensor, Tensor]], call: Call) -> tuple[Tensor, Tensor]:
    """Run a call by a function for whole stacks, which never sees any dropout.

    That of cuDNN and its like has a random state that nothing saves. A run would not resume as it
    was, and activation checkpointing would give the gradients of another mask.
    """
    if not call.dropout:
        return run(call)
    x, states = call.input, list[Tensor]()
    for first in range(0, len(call.weights), call.directions):
        own = slice(first, first + call.directions)
        x = F.dropout(x, call.dropout) if first else x
        x, h_n = run(call._replace(input=x, hx=call.hx[own], weights=call.weights[own], dropout=0))
        states.append(h_n)
    return x, states[0] if len(states) == 1 else torch.cat(states)
