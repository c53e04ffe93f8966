"""The two parts of darknet's convolution, as functions."""

import torch
from torch import Tensor

from torchnerv.nn.tracing import leaf_function
from torchnerv.ops.penalty import gram

__all__ = ["binarize", "dot_penalty"]


@leaf_function
def binarize(weight: Tensor) -> Tensor:
    """Replace each filter's weights by their signs, times the filter's mean absolute weight.

    Zero counts as negative. The gradient goes unchanged to `weight` (a straight-through estimator).

    Args:
        weight: `[filters, ...]`.

    Returns:
        The binary weights, in the same shape.

    Raises:
        ValueError: `weight` has fewer than two axes.

    Example:
        >>> binarize(torch.tensor([[0.5, -1.5, 0.0, 2.0]]))
        tensor([[ 1., -1., -1.,  1.]])
    """
    if weight.dim() < 2:
        raise ValueError(f"weight must be [filters, ...], got shape {list(weight.shape)}")
    real = weight.detach()
    scale = real.abs().mean(tuple(range(1, weight.dim())), keepdim=True)
    return torch.where(real > 0, scale, -scale) + (weight - real)


@leaf_function
def dot_penalty(output: Tensor, exact: bool = False) -> Tensor:
    """Return half the sum, over pairs of filters, of the squared cosine between their outputs.

    A filter's output over the whole batch and all positions is one vector. One that is all zero
    adds nothing.

    Args:
        output: `[B, filters, ...]`.
        exact: Differentiate through the norms, which darknet's gradient holds constant.

    Returns:
        A scalar with at least float32's precision, also under autocast.

    Raises:
        ValueError: `output` has fewer than two axes.

    Example:
        >>> dot_penalty(torch.tensor([[1.0, 2.0]]))
        tensor(0.5000)
    """
    if output.dim() < 2:
        raise ValueError(f"output must be [B, filters, ...], got shape {list(output.shape)}")
    return gram.dot_penalty(output, exact)
