"""Mean and variance normalisation as part of a model."""

import torch
from torch import Tensor, nn

from torchnerv.ops.arguments import positive


class Normalize(nn.Module):
    """`(x - mean) / std` on the last axis. Both are buffers, 0 and 1 until `set` is called."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(positive("size", size)))
        self.register_buffer("std", torch.ones(size))

    def set(self, mean: Tensor, std: Tensor) -> None:
        if not mean.shape == std.shape == self.mean.shape:
            raise ValueError(f"Normalize({len(self.mean)}) got statistics of {list(mean.shape)}")
        self.mean.copy_(mean)
        self.std.copy_(std)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def extra_repr(self) -> str:
        return str(len(self.mean))
