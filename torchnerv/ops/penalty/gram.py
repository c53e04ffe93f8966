"""The dot penalty by one product for its value, and one for its gradient.

With the filters' outputs as the rows y of Y, norms n and cosines c (0 on the diagonal):

    penalty = sum(c**2) / 4
    d penalty / d y_i = sum_j c_ij y_j / (n_i n_j)  -  [exact] y_i sum_j c_ij**2 / n_i**2

As in darknet, the gradient is computed in the forward pass. Nothing that later happens to the
output, such as an in-place ReLU or being dropped by activation checkpointing, can then affect it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchnerv._compat.modes import transforms_active
from torchnerv.ops.penalty.missing import is_stored_graph


def _matrices(output: Tensor) -> Tensor:
    """In float32 or more: `[positions, C]` if channels are last, else `[B, C, positions]`."""
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    moved = output.movedim(1, -1)
    return moved.flatten(0, -2) if moved.is_contiguous() or output.dim() == 2 else output.flatten(2)


def _products(y: Tensor) -> Tensor:
    return y.t() @ y if y.dim() == 2 else (y @ y.mT).sum(0)


def products(output: Tensor) -> Tensor:
    """`[C, C]`, of the filters' outputs `[B, C, ...]`, without a gradient."""
    with torch.autocast(output.device.type, enabled=False):
        return _products(_matrices(output.detach()))


def cosines(products: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines, and the reciprocal norms, which are 0 for a filter that is all zero."""
    squares = products.diagonal()
    inverse = torch.where(squares < torch.finfo(squares.dtype).tiny, 0, squares.rsqrt())
    return products * inverse * inverse[:, None], inverse


def _value_and_gradient(output: Tensor, exact: bool, needed: bool) -> tuple[Tensor, Tensor | None]:
    cosine, inverse = cosines(_products(y := _matrices(output)))
    cosine = cosine - cosine.diagonal().diag()
    squared = cosine.square().sum(1)
    if not needed:
        return squared.sum() / 4, None
    mix = (cosine - squared.diag() if exact else cosine) * inverse * inverse[:, None]
    if y.dim() == 2:
        return squared.sum() / 4, (y @ mix).view(output.movedim(1, -1).shape).movedim(-1, 1)
    return squared.sum() / 4, torch.bmm(mix.expand(len(y), -1, -1), y).view(output.shape)


class _Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, exact: bool, needed: bool) -> Tensor:
        with torch.autocast(output.device.type, enabled=False):
            # Not `save_for_backward`: checkpointing would drop it, and expect it to be recomputed.
            value, ctx.gradient = _value_and_gradient(output, exact, needed)
        ctx.dtype = output.dtype
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        # Scaled before it is narrowed, so that a gradient scaler keeps it from underflowing.
        return (ctx.gradient * scale).to(ctx.dtype), None, None


def _by_autograd(output: Tensor, exact: bool) -> Tensor:
    with torch.autocast(output.device.type, enabled=False):
        found = _products(_matrices(output))
    squares = (found if exact else found.detach()).diagonal()
    inverse = torch.where(squares < torch.finfo(found.dtype).tiny, torch.inf, squares).rsqrt()
    return (found * inverse * inverse[:, None]).triu(1).square().sum() / 2


def dot_penalty(output: Tensor, exact: bool) -> Tensor:
    if transforms_active() or is_stored_graph():  # which would keep only the forward pass
        return _by_autograd(output, exact)
    return _Penalty.apply(output, exact, output.requires_grad and torch.is_grad_enabled())
