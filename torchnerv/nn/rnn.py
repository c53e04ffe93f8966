"""The Elman RNN over whole sequences."""

import torch

from torchnerv.nn.recurrent.layer import RecurrentLayer, create_stack
from torchnerv.nn.recurrent.parameters import Bias
from torchnerv.nn.recurrent.scripted import WithOneState


class RNN(RecurrentLayer, WithOneState):
    """Runs `torch.nn.RNN` with lengths, resets and token ids.

    Each step computes `h' = tanh(W_i x + b_i + W_h h + b_h)`, or the same with ReLU.

    The positional arguments, the parameters and their initialisation are `torch.nn.RNN`'s.
    `RNN.forward` gives the shapes of a call.

    Args:
        input_size: The number of input features, or of distinct token ids.
        hidden_size: The width of the state.
        num_layers: The number of stacked layers, each of which reads the output of the one below.
        nonlinearity: `"tanh"` or `"relu"`.
        bias: `True`, `False`, or `"input"` for `b_i` alone.
        batch_first: Whether the input, the output and `resets` have the batch before time.
        dropout: The probability of dropout on the output of every layer but the last.
        bidirectional: Whether each layer also runs from the last step to the first.
        device: The parameters' device.
        dtype: The parameters' dtype.
        backend: `"auto"`, `"reference"`, `"cpu"`, `"cudnn"`, `"triton"` or `"stepped"`. A named
            backend that cannot serve a call raises with the reason.

    Raises:
        TypeError: A size is not an integer.
        ValueError: A size is under 1, or `nonlinearity`, `bias`, `dropout` or `backend` is invalid.

    Example:
        >>> output, h_n = RNN(3, 8, nonlinearity="relu")(torch.randn(5, 4, 3))
        >>> output.shape, h_n.shape
        (torch.Size([5, 4, 8]), torch.Size([1, 4, 8]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: Bias = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'nonlinearity must be "tanh" or "relu", got {nonlinearity!r}')
        super().__init__(f"RNN_{nonlinearity.upper()}", input_size, hidden_size, bias, backend)
        self.nonlinearity = nonlinearity
        create_stack(
            self, num_layers, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )
