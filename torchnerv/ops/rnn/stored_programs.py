"""`torchnerv::gru_layer`, which only stored exported programs and TorchScript files call."""

import torch
from torch import Tensor

from torchnerv.ops.rnn.cells import cell_name
from torchnerv.ops.rnn.operator import rnn_layer
from torchnerv.utils.operators import LIBRARY


def _gru_layer(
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
    options = lengths, resets, reverse, cell_name("GRU", reset_after), save, backend
    return rnn_layer(input, hx, w_ih, w_hh, b_ih, b_hh, None, *options)


LIBRARY.define("gru_layer" + torch.library.infer_schema(_gru_layer, mutates_args=()))
LIBRARY.impl("gru_layer", _gru_layer, "CompositeImplicitAutograd")
