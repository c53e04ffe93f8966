"""Small layers that join and part the values of a `Network`. Features are on the last axis."""

import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from torchnerv.utils.arguments import positive


class Add(nn.Module):
    """Adds its arguments, which are broadcast against each other.

    Example:
        >>> Add()(torch.tensor([1, 2]), torch.tensor([10, 20]), torch.tensor(100))
        tensor([111, 122])
    """

    def forward(self, *terms: Tensor) -> Tensor:
        """Return the sum of one or more tensors."""
        return reduce(operator.add, terms)


class Multiply(nn.Module):
    """Multiplies its arguments element by element. They are broadcast against each other.

    Example:
        >>> Multiply()(torch.tensor([1, 2]), torch.tensor([10, 20]))
        tensor([10, 40])
    """

    def forward(self, *factors: Tensor) -> Tensor:
        """Return the element-wise product of one or more tensors."""
        return reduce(operator.mul, factors)


class Concat(nn.Module):
    """Concatenates its arguments along the last axis.

    Shape:
        - inputs: `[..., width]`, each with a width of its own.
        - output: `[..., sum of the widths]`.

    Example:
        >>> Concat()(torch.zeros(4, 2), torch.zeros(4, 3)).shape
        torch.Size([4, 5])
    """

    def forward(self, *parts: Tensor) -> Tensor:
        """Return the features of all parts, side by side."""
        return torch.cat(parts, -1)


class Split(nn.Module):
    """Splits the last axis into consecutive parts, which are views of the input.

    In a `Network`, the parts of a layer named `split` are the sources `split.0`, `split.1` and on.

    Args:
        parts: The number of equal parts, or the width of each.

    Shape:
        - input: `[..., sum of the widths]`.
        - outputs: `[..., width]` for each part.

    Example:
        >>> Split([1, 3])(torch.arange(4))
        (tensor([0]), tensor([1, 2, 3]))
    """

    def __init__(self, parts: int | Sequence[int]) -> None:
        super().__init__()
        self.parts: int | list[int] = (
            [positive("a width", width) for width in parts]
            if isinstance(parts, Sequence)
            else positive("parts", parts)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the parts as a tuple.

        Raises:
            ValueError: The features do not divide into that many equal parts.
            RuntimeError: The widths do not add up to the number of features.
        """
        if isinstance(self.parts, list):
            return x.split(self.parts, -1)
        if x.shape[-1] % self.parts:
            raise ValueError(f"{x.shape[-1]} features do not make {self.parts} equal parts")
        return x.chunk(self.parts, -1)

    def extra_repr(self) -> str:
        return str(self.parts)


class Scale(nn.Module):
    """Computes `weight * x` with a learnt weight for each feature, as in a peephole.

    Args:
        size: The number of features.
        init: The value at which every weight starts.

    Shape:
        - input and output: `[..., size]`.

    Example:
        >>> Scale(2, init=0.5)(torch.tensor([2.0, 6.0])).tolist()
        [1.0, 3.0]
    """

    def __init__(self, size: int, init: float = 1.0) -> None:
        super().__init__()
        self.size = positive("size", size)
        self.weight = nn.Parameter(torch.full((size,), float(init)))

    def forward(self, x: Tensor) -> Tensor:
        """Return each feature times its weight."""
        return self.weight * x

    def extra_repr(self) -> str:
        return str(self.size)


class DuplicateLayer(nn.Module):
    """Gives several views of its input. Nothing is allocated, and their gradients add up.

    The views alias the input and each other, so changing one in place changes all. A `Network`
    guards against that, and needs no such layer: any of its sources may feed several.

    Args:
        copies: The number of views.

    Example:
        >>> DuplicateLayer(2)(torch.tensor([1, 2]))
        (tensor([1, 2]), tensor([1, 2]))
    """

    def __init__(self, copies: int = 2) -> None:
        super().__init__()
        self.copies = positive("copies", copies)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return a tuple of `copies` views, each in the shape of `x`."""
        return tuple(x.view_as(x) for _ in range(self.copies))

    def extra_repr(self) -> str:
        return str(self.copies)
