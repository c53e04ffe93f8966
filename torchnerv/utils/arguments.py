"""Checks on what callers pass to the modules. Each returns its argument in one standard form."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.utils.transfer import host_copy, mirrored

Lengths = Tensor | Sequence[int] | int


def at_least(least: int, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def positive(name: str, value: Any) -> int:
    return at_least(1, name, value)


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool | str | None) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number from 0 up, got {value!r}")
    return float(value)


def switch(name: str, value: Any) -> bool:
    """On a command line, `no` and `off` arrive as text, which would count as true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def is_integer(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def as_lengths(lengths: Lengths, batch: int, device: torch.device) -> Tensor:
    """One int64 per row, on `device` unless it is on the host. Its values are not looked at."""
    # `as_tensor` would have a compiler take each list of values for another program.
    tensor = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
    if not is_integer(tensor) and tensor.numel() > 0:
        raise TypeError(f"lengths must be integers, got {tensor.dtype}")
    if tensor.dim() > 1 or tensor.numel() != batch:
        raise ValueError(
            f"lengths needs one value for each of {batch} rows, got shape {list(tensor.shape)}"
        )
    if (known := host_copy(tensor)) is not None and tensor.dtype != torch.int64:
        tensor = known  # a conversion on the device would lose the copy
    return tensor.reshape(batch).to(tensor.device if tensor.is_cpu else device, torch.int64)


def as_resets(resets: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """A boolean mask of exactly `shape`, on `device`. What the host knew of it, it still knows."""
    resets = resets if isinstance(resets, Tensor) else torch.as_tensor(resets, device="cpu")
    if resets.shape != shape:
        swapped = resets.dim() == 2 and resets.t().shape == shape
        raise ValueError(
            f"resets must have the shape of the input without its features, {list(shape)}, "
            f"got {list(resets.shape)}" + (": time and batch are swapped" if swapped else "")
        )
    if resets.dtype != torch.bool:
        known = host_copy(resets)
        resets = (resets if known is None else known).bool()
    return mirrored(resets, device)
