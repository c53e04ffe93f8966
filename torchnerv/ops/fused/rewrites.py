"""Operations of the table in terms of its others, where PyTorch has no decomposition that fits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def full(like: Tensor, size: Sequence[int], value: Any, dtype: Any = None, **_: Any) -> Tensor:
    return aten.full(size, value, dtype=dtype or like.dtype, device="cpu")


def filled(x: Tensor, value: Any, **options: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(x.dtype).expand(x.shape)
    return full(x, x.shape, value, **options)


def new(value: Any, size: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
    return aten.full(size, value, dtype=dtype or torch.get_default_dtype(), device="cpu")


def new_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    zeros = full(x, size, 0, **options)
    return zeros if zeros.stride() == tuple(stride) else NotImplemented


def padded(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for axis, before, after in zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False):
        kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        shapes = ((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]) for n in (before, after))
        left, right = (full(x, shape, value) for shape in shapes)
        x = torch.cat([left, kept, right], axis)
    return x


def average(x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    total = x.sum(dim, keepdim, **options)
    return total / (x.numel() // total.numel())


def var_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, True)
    squares = (x - mean).square().sum(dim, keepdim)
    count = x.numel() // mean.numel() - (1 if correction is None else correction)
    return squares / max(count, 0), mean.view(squares.shape)


def norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if not 0 < order < math.inf:
        return NotImplemented
    return (x if order == 2 else x.abs()).pow(order).sum(dim, keepdim).pow(1 / order)


def layer_norm(x: Tensor, shape: Sequence[int], gain: Any, bias: Any, eps: float) -> Any:
    """PyTorch's decompositions of this and the next import SymPy, which doubles a start-up."""
    variance, mean = var_mean(x, [*range(-len(shape), 0)], correction=0, keepdim=True)
    y = (x - mean) * (scale := (variance + eps).rsqrt())
    y = y if gain is None else y * gain
    return y if bias is None else y + bias, mean, scale


def layer_norm_backward(g: Tensor, x: Tensor, shape: Sequence[int], *saved: Any) -> Any:
    (mean, scale, gain, _, wanted), axes = saved, [*range(-len(shape), 0)]
    y, d, others = (
        (x - mean) * scale,
        g if gain is None else g * gain,
        [*range(x.dim() - len(shape))],
    )
    d = (d - d.mean(axes, True) - y * (d * y).mean(axes, True)) * scale
    sums = (term.sum(others) if others else term for term in (g * y, g))
    return tuple(part if w else None for part, w in zip((d, *sums), wanted, strict=True))


def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return times(a.mm(b), alpha) + times(bias, beta)
