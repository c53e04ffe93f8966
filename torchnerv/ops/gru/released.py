"""The GRU's operator as the first release has it, which its exported programs and traces call."""

from typing import Any

import torch
from torch import Tensor

from torchnerv.ops.rnn import operator
from torchnerv.ops.rnn.cells import CELLS, TorchMath, Weights
from torchnerv.utils.operators import LIBRARY


def _layer(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
    save: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    options = lengths, resets, reverse, CELLS[reset_after].name, save, backend
    return operator.rnn_layer(input, hx, w_ih, w_hh, b_ih, b_hh, None, *options)


LIBRARY.define("gru_layer" + torch.library.infer_schema(_layer, mutates_args=()))
LIBRARY.impl("gru_layer", _layer, "CompositeImplicitAutograd")
gru_layer = torch.ops.torchnerv.gru_layer.default


def step(projected: Tensor, h: Tensor, w_hh: Any, b_hh: Tensor | None, reset_after: bool) -> Tensor:
    """Return a GRU's next state, from this one and the projected input."""
    return CELLS[reset_after].step(TorchMath, projected, Weights(w_hh, w_hh, None, b_hh), h)[0]
