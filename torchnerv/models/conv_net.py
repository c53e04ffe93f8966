"""The image recipes' model."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.nn.binary import binarize_model
from torchnerv.nn.conv import Conv2d
from torchnerv.nn.image_input import ImageInput
from torchnerv.utils.arguments import non_negative, switch


class ConvNet(nn.Module):
    """Runs an `ImageInput` and a stack of layers, with one switch for all their convolutions.

    Args:
        shape: An image's channels, rows and columns. One is passed through, which sizes any
            `nn.LazyLinear` and shows a mistake at once.
        layers: The modules that follow the `ImageInput`, in order.
        binary: Whether to make every convolution but the first binary.
        dot: The penalty's factor, for every `Conv2d` that has none of its own.
        crop, pad, flip: These go to the `ImageInput`.
        init: For each convolution and linear layer, the deviation of its normally drawn weights,
            and its bias. By default they are initialised as torch does.

    Raises:
        UserError: A layer cannot take the output of the one before, or `init` does not have one
            entry for each convolution and linear layer.

    Example:
        >>> net = ConvNet((1, 8, 8), [Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10)])
        >>> net(torch.zeros(2, 1, 8, 8, dtype=torch.uint8)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        shape: Sequence[int],
        layers: Iterable[nn.Module],
        binary: bool = False,
        dot: float = 0.0,
        crop: int | None = None,
        pad: int = 0,
        flip: bool = False,
        init: Sequence[Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.input, self.layers = ImageInput(shape[0], crop, pad, flip), nn.Sequential(*layers)
        if switch("binary", binary):
            binarize_model(self, verbose=False)
        for layer in self.modules():
            if isinstance(layer, Conv2d):
                layer.dot = layer.dot or non_negative("dot", dot)
        self.eval()
        with torch.no_grad():
            self._try(shape)
            if init is not None:
                self._initialise(init)
        self.train()

    def _try(self, shape: Sequence[int]) -> None:
        x = self.input(torch.zeros(1, *shape))
        for number, layer in enumerate(self.layers):
            try:
                x = layer(x)
            except RuntimeError as error:
                raise UserError(
                    f"from images of {list(shape)}, layer {number} ({type(layer).__name__}) gets "
                    f"{list(x.shape[1:])}, which it cannot take: {error}"
                ) from error

    def _initialise(self, init: Sequence[Sequence[float]]) -> None:
        weighted = [m for m in self.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        if len(init) != len(weighted):
            raise UserError(f"init has {len(init)} entries, for {len(weighted)} layers of weights")
        for layer, (deviation, bias) in zip(weighted, init, strict=True):
            layer.weight.normal_(0, deviation)
            if layer.bias is not None:
                layer.bias.fill_(bias)

    def forward(self, images: Tensor) -> Tensor:
        """Return the last layer's output for images `[B, C, H, W]` of values from 0 to 255."""
        return self.layers(self.input(images))
