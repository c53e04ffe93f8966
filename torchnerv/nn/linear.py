"""A linear layer with binary weights and inputs."""

import torch
from torch import Tensor, nn

from torchnerv.nn.binary_layer import BinaryLayer
from torchnerv.nn.tracing import as_rows, leaf_call, shaped_like
from torchnerv.utils.arguments import switch


class Linear(BinaryLayer, nn.Linear):
    """Extends `torch.nn.Linear` with binary weights and inputs, batch norm and an activation.

    With the defaults it is `torch.nn.Linear`, whose positional arguments it takes. The options mean
    what they mean for `Conv2d`, with each row of the weight as a filter.

    Args:
        binary: Whether to multiply by `functional.binarize(weight)`.
        binary_input: Whether to multiply `functional.binarize_input(input)`.
        batch_norm: Whether to add a `BatchNorm1d` as `norm`, for which all axes but the last are
            the batch. Its shift is then the only bias.
        activation: A module that is applied to the output, such as `nn.ReLU()`.

    Shape:
        - input: `[..., in_features]`.
        - output: `[..., out_features]`.

    Raises:
        TypeError: `activation` is no module, or a switch is neither true nor false.

    Example:
        >>> layer = Linear(64, 8, binary=True, binary_input=True, batch_norm=True)
        >>> layer(torch.randn(5, 2, 64)).shape
        torch.Size([5, 2, 8])
    """

    _spatial_axes = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        binary: bool = False,
        binary_input: bool = False,
        batch_norm: bool = False,
        activation: nn.Module | None = None,
    ) -> None:
        bias = not switch("batch_norm", batch_norm) and bias
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_options(binary, binary_input, batch_norm, activation)

    def forward(self, input: Tensor) -> Tensor:
        """Return the layer's output, after its batch norm and its activation if it has them."""
        if (node := leaf_call(self, Linear, input)) is not None:
            return node
        if self.norm is None and self.activation is None:
            return self._output(input, self.weight)
        return shaped_like(self._output(as_rows(input), self.weight), input)
