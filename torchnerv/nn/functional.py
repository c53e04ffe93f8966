"""Binary weights, binary inputs and the dot penalty, as functions."""

from typing import Any

import torch
from torch import Tensor

from torchnerv.nn.tracing import is_plain_eager, leaf_function
from torchnerv.ops.binary.reference import signs_of
from torchnerv.ops.penalty import gram

__all__ = ["binarize", "binarize_input", "dot_penalty"]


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


class _Signs(torch.autograd.Function):
    """`signs_of` without masks of booleans, which are many times slower on a CPU."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        return torch.gt(input, 0, out=torch.empty_like(input)).mul_(2).sub_(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0].detach().abs().le_(1)


@leaf_function
def binarize_input(input: Tensor) -> Tensor:
    """Replace each value by its sign, with a clipped straight-through gradient.

    The result is `1 if x > 0 else -1`, so zero and NaN give -1, as they do in a packed layer. The
    surrogate derivative is `1 if abs(x) <= 1 else 0`, as in the binarised networks of
    Courbariaux et al.

    Args:
        input: Floats, in any shape.

    Returns:
        The signs, in the same shape and dtype.

    Raises:
        TypeError: `input` is not of floats.

    Example:
        >>> x = torch.tensor([-2.0, -1.0, 0.0, 0.5], requires_grad=True)
        >>> (signs := binarize_input(x)).tolist()
        [-1.0, -1.0, -1.0, 1.0]
        >>> torch.autograd.grad(signs.sum(), x)
        (tensor([0., 1., 1., 1.]),)
    """
    if not input.is_floating_point():
        raise TypeError(f"a binary input must be of floats, got {input.dtype}")
    return _Signs.apply(input) if is_plain_eager(input) else signs_of(input)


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
