"""The GRU over whole sequences."""

import torch
from torch import nn

from torchnerv._compat.modules import QConfigOf
from torchnerv.nn.gru_base import GRUBase
from torchnerv.nn.recurrent.layer import RecurrentLayer, create_stack
from torchnerv.nn.recurrent.parameters import Bias
from torchnerv.nn.recurrent.scripted import WithOneState


class GRU(GRUBase, RecurrentLayer, WithOneState):
    """Runs `torch.nn.GRU` with optional biases, either reset placement, lengths, resets and ids.

    Each step computes, with the gates stacked in the order r, z, n in every parameter:

    ```text
    r = sigmoid(W_ir x + b_ir + W_hr h + b_hr)
    z = sigmoid(W_iz x + b_iz + W_hz h + b_hz)
    n = tanh(W_in x + b_in + r * (W_hn h + b_hn))      if reset_after
    n = tanh(W_in x + b_in + W_hn (r * h) + b_hn)      otherwise
    h' = (1 - z) * n + z * h
    ```

    The positional arguments, the parameters and their initialisation are `torch.nn.GRU`'s.
    `GRU.forward` gives the shapes of a call.

    Args:
        input_size: The number of input features, or of distinct token ids.
        hidden_size: The width of the state.
        num_layers: The number of stacked layers, each of which reads the output of the one below.
        bias: `True`, `False`, or `"input"` for the `b_i*` alone.
        batch_first: Whether the input, the output and `resets` have the batch before time.
        dropout: The probability of dropout on the output of every layer but the last.
        bidirectional: Whether each layer also runs from the last step to the first.
        device: The parameters' device.
        dtype: The parameters' dtype.
        bias_gates: The gates that have a bias. An absent bias is no parameter, so with `"z"` each
            bias vector is `hidden_size` long.
        reset_after: Whether r scales the recurrent product (torch, cuDNN) or the state before it.
        backend: `"auto"`, `"reference"`, `"cpu"`, `"cudnn"`, `"triton"` or `"stepped"`. A named
            backend that cannot serve a call raises with the reason.

    Raises:
        TypeError: A size is not an integer.
        ValueError: A size is under 1, or `bias`, `bias_gates`, `dropout` or `backend` is invalid.

    Example:
        >>> gru = GRU(3, 8, num_layers=2)
        >>> output, h_n = gru(torch.randn(5, 4, 3))
        >>> output.shape, h_n.shape
        (torch.Size([5, 4, 8]), torch.Size([2, 4, 8]))
    """

    mode, qconfig = "GRU", QConfigOf(nn.GRU)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: Bias = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias_gates: str = "rzn",
        reset_after: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(input_size, hidden_size, bias, bias_gates, reset_after, backend)
        create_stack(
            self, num_layers, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )
