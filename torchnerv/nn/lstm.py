"""The LSTM over whole sequences."""

import torch
from torch import nn

from torchnerv._compat.modules import QConfigOf
from torchnerv.nn.recurrent.layer import RecurrentLayer, create_stack
from torchnerv.nn.recurrent.parameters import Bias
from torchnerv.nn.recurrent.scripted import WithTwoStates
from torchnerv.utils.arguments import at_least


class LSTM(RecurrentLayer, WithTwoStates):
    """Runs `torch.nn.LSTM` with lengths, resets and token ids.

    Each step computes, with the gates stacked in the order i, f, g, o in every parameter:

    ```text
    i, f, g, o = W_i x + b_i + W_h h + b_h
    c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h' = sigmoid(o) * tanh(c')              without a projection
    h' = W_hr (sigmoid(o) * tanh(c'))       with one
    ```

    The positional arguments, the parameters and their initialisation are `torch.nn.LSTM`'s.
    `LSTM.forward` gives the shapes of a call.

    Args:
        input_size: The number of input features, or of distinct token ids.
        hidden_size: The width of the cell state c.
        num_layers: The number of stacked layers, each of which reads the output of the one below.
        bias: `True`, `False`, or `"input"` for `b_i` alone.
        batch_first: Whether the input, the output and `resets` have the batch before time.
        dropout: The probability of dropout on the output of every layer but the last.
        bidirectional: Whether each layer also runs from the last step to the first.
        proj_size: The width to which h is projected, or 0 for no projection.
        device: The parameters' device.
        dtype: The parameters' dtype.
        backend: `"auto"`, `"reference"`, `"cpu"`, `"cudnn"`, `"triton"` or `"stepped"`. A named
            backend that cannot serve a call raises with the reason.

    Raises:
        TypeError: A size is not an integer.
        ValueError: A size is under 1, `proj_size` is not under `hidden_size`, or `bias`, `dropout`
            or `backend` is invalid.

    Example:
        >>> lstm = LSTM(3, 8, num_layers=2, proj_size=6)
        >>> output, (h_n, c_n) = lstm(torch.randn(5, 4, 3))
        >>> output.shape, h_n.shape, c_n.shape
        (torch.Size([5, 4, 6]), torch.Size([2, 4, 6]), torch.Size([2, 4, 8]))
    """

    qconfig = QConfigOf(nn.LSTM)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: Bias = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias, backend)
        self.proj_size = at_least(0, "proj_size", proj_size)
        if proj_size >= hidden_size:
            raise ValueError(f"proj_size must be under hidden_size={hidden_size}, got {proj_size}")
        create_stack(
            self, num_layers, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )
