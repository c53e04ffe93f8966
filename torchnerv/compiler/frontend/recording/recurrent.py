"""Spells out a short call of one of torch's recurrent layers, cell by cell.

oneDNN and cuDNN would run it as one operator, on weights in a layout of their own and with a
dropout that no generator of torch's draws.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.utils.operators import autocasting

MOST_STEPS = 16
"""A longer call stays whole, since a kernel would have the code of each of its steps."""

State = Sequence[Tensor]
Cell = Callable[[Tensor, State, Sequence[Tensor]], State]
"""Takes a frame, the parts of the state and one layer's weights, and returns the next state."""


def _lstm_cell(x: Tensor, state: State, weights: Sequence[Tensor]) -> State:
    if len(weights) % 2 == 0:
        return torch.lstm_cell(x, list(state), *weights)
    (h, c), (w_ih, w_hh, *biases, projection) = state, weights
    i, f, g, o = (F.linear(x, w_ih, *biases[:1]) + F.linear(h, w_hh, *biases[1:])).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return F.linear(o.sigmoid() * c.tanh(), projection), c


def _of_one_state(cell: Callable[..., Tensor]) -> Cell:
    return lambda x, state, weights: [cell(x, state[0], *weights)]


LAYERS: dict[Callable[..., Any], Cell] = {
    torch.lstm: _lstm_cell,
    torch.gru: _of_one_state(torch.gru_cell),
    torch.rnn_tanh: _of_one_state(torch.rnn_tanh_cell),
    torch.rnn_relu: _of_one_state(torch.rnn_relu_cell),
}
"""The functions that torch's modules call, each with its cell."""


def _by_cells(
    cell: Cell,
    x: Tensor,
    hx: Tensor | State,
    weights: Sequence[Tensor],
    _has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    firsts = zip(*(part.unbind() for part in ([hx] if isinstance(hx, Tensor) else hx)), strict=True)
    directions, time = 1 + bidirectional, int(batch_first)
    lasts: list[State] = []  # Dynamo traces this for an export, and takes no `list[State]()`
    frames, count = x.unbind(time), len(weights) // (layers * directions)
    for layer in range(layers):
        if layer and dropout and training:  # in the shape in which torch draws it
            frames = F.dropout(torch.stack(frames), dropout).unbind()
        outputs = []
        for stride in (1, -1)[:directions]:
            state: State = next(firsts)
            own = weights[len(lasts) * count :][:count]
            outputs.append([(state := cell(x, state, own))[0] for x in frames[::stride]][::stride])
            lasts.append(state)
        pairs = zip(*outputs, strict=True)
        frames = tuple(torch.cat(pair, 1) if bidirectional else pair[0] for pair in pairs)
    output = torch.stack(frames)
    return output.transpose(0, 1) if batch_first else output, *map(
        torch.stack, zip(*lasts, strict=True)
    )


def run_layer(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the results of one of the `LAYERS`, by its cells if the call is short and not packed.

    Under autocast the cells would give other dtypes than the layer does.
    """
    is_plain = len(args) == 9 and isinstance(args[3], bool) and args[0].dim() == 3
    steps = args[0].shape[int(args[-1])] if is_plain else None
    is_short = type(steps) is int and 0 < steps <= MOST_STEPS  # an exporter's may be free
    if is_short and not autocasting(args[0].device):
        return _by_cells(LAYERS[function], *args)
    return function(*args, **kwargs)
