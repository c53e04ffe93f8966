"""The two parts of darknet's convolution, as functions."""

import torch
from torch import Tensor

from torchnerv.ops.penalty import gram

__all__ = ["binarize", "dot_penalty"]


def binarize(weight: Tensor) -> Tensor:
    """Each filter `weight[i]` as `+a` where it is above 0, and `-a` elsewhere, zero included.

    `a` is the filter's mean absolute weight. The gradient goes unchanged to `weight`.
    """
    if weight.dim() < 2:
        raise ValueError(f"weight must be [filters, ...], got shape {list(weight.shape)}")
    real = weight.detach()
    scale = real.abs().mean(tuple(range(1, weight.dim())), keepdim=True)
    return torch.where(real > 0, scale, -scale) + (weight - real)


def dot_penalty(output: Tensor, exact: bool = False) -> Tensor:
    """Half the sum, over pairs of filters, of the squared cosine between their outputs.

    A filter's output over the whole batch and all positions is one vector. One that is all zero
    adds nothing. The result has at least float32's precision, also under autocast.

    Args:
        output: `[B, filters, ...]`.
        exact: Differentiate through the norms, which darknet's gradient holds constant.
    """
    if output.dim() < 2:
        raise ValueError(f"output must be [B, filters, ...], got shape {list(output.shape)}")
    return gram.dot_penalty(output, exact)
