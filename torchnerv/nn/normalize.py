"""Mean and variance normalisation as part of a model, and its inverse."""

import torch
from torch import Tensor, nn

from torchnerv.utils.arguments import positive


class _Statistics(nn.Module):
    """A layer that holds a mean and a standard deviation for each feature."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(positive("size", size)))
        self.register_buffer("std", torch.ones(size))

    def set(self, mean: Tensor, std: Tensor) -> None:
        """Copy each feature's mean and standard deviation into the buffers.

        Raises:
            ValueError: `mean` or `std` is not `[size]`.
        """
        if not mean.shape == std.shape == self.mean.shape:
            raise ValueError(f"{self} got statistics of {list(mean.shape)}")
        self.mean.copy_(mean)
        self.std.copy_(std)

    def extra_repr(self) -> str:
        return str(len(self.mean))


class Normalize(_Statistics):
    """Computes `(x - mean) / std` on the last axis.

    `mean` and `std` are buffers, so they are saved with the model and not trained. They are 0 and 1
    until `Normalize.set` is called.

    Args:
        size: The number of features.

    Shape:
        - input and output: `[..., size]`.

    Example:
        >>> normalize = Normalize(2)
        >>> normalize.set(mean=torch.tensor([1.0, 2.0]), std=torch.tensor([2.0, 4.0]))
        >>> normalize(torch.tensor([3.0, 10.0]))
        tensor([1., 2.])
    """

    def forward(self, x: Tensor) -> Tensor:
        """Return the normalised features."""
        return (x - self.mean) / self.std


class Denormalize(_Statistics):
    """Computes `x * std + mean` on the last axis, which gives outputs in the targets' units.

    `mean` and `std` are buffers, so they are saved with the model and not trained. They are 0 and 1
    until `Denormalize.set` is called.

    Args:
        size: The number of outputs.

    Shape:
        - input and output: `[..., size]`.

    Example:
        >>> denormalize = Denormalize(2)
        >>> denormalize.set(mean=torch.tensor([1.0, 2.0]), std=torch.tensor([2.0, 4.0]))
        >>> denormalize(torch.tensor([1.0, 2.0]))
        tensor([ 3., 10.])
    """

    def forward(self, x: Tensor) -> Tensor:
        """Return the values in their own units."""
        return x * self.std + self.mean
