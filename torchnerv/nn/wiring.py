"""Small layers that join and part the values of a `Network`. Features are on the last axis."""

import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from torchnerv.ops.arguments import positive


class Add(nn.Module):
    """The sum of its arguments."""

    def forward(self, *terms: Tensor) -> Tensor:
        return reduce(operator.add, terms)


class Multiply(nn.Module):
    """The element-wise product of its arguments."""

    def forward(self, *factors: Tensor) -> Tensor:
        return reduce(operator.mul, factors)


class Concat(nn.Module):
    """The features of its arguments, side by side."""

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, -1)


class Split(nn.Module):
    """Views of stretches of the features.

    Args:
        parts: The number of equal parts, or the width of each.
    """

    def __init__(self, parts: int | Sequence[int]) -> None:
        super().__init__()
        self.parts: int | list[int] = (
            [positive("a width", width) for width in parts]
            if isinstance(parts, Sequence)
            else positive("parts", parts)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if isinstance(self.parts, list):
            return x.split(self.parts, -1)
        if x.shape[-1] % self.parts:
            raise ValueError(f"{x.shape[-1]} features do not make {self.parts} equal parts")
        return x.chunk(self.parts, -1)

    def extra_repr(self) -> str:
        return str(self.parts)


class Scale(nn.Module):
    """`weight * x`, with a learnt weight for each feature, as in a peephole."""

    def __init__(self, size: int, init: float = 1.0) -> None:
        super().__init__()
        self.size = positive("size", size)
        self.weight = nn.Parameter(torch.full((size,), float(init)))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x

    def extra_repr(self) -> str:
        return str(self.size)


class DuplicateLayer(nn.Module):
    """`copies` views of its input. Nothing is allocated, and their gradients add up.

    The views alias the input and each other, so changing one in place changes all. A `Network`
    guards against that, and needs no such layer: any of its sources may feed several.
    """

    def __init__(self, copies: int = 2) -> None:
        super().__init__()
        self.copies = positive("copies", copies)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.view_as(x) for _ in range(self.copies))

    def extra_repr(self) -> str:
        return str(self.copies)
