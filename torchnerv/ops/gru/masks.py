"""What `lengths` and `resets` mean for each step, as time-major masks."""

import torch
from torch import Tensor


def real_steps(lengths: Tensor, steps: int) -> Tensor:
    """`[T, B]`: true where a step lies within its row's length."""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def without_padding(input: Tensor, lengths: Tensor | None) -> Tensor:
    """Features or ids with zeros in the padding, whatever it held."""
    if lengths is None:
        return input
    real = real_steps(lengths, input.shape[0])
    return torch.where(real if input.dim() == 2 else real[..., None], input, 0)
