"""What `lengths` and `resets` mean for each step, as time-major masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.utils.operators import exporting_onnx
from torchnerv.utils.ranges import checked_lengths


class Masks(NamedTuple):
    """`[T, B]` each, or None where the call has no need of one."""

    real: Tensor | None  # steps within their row's length
    fresh: Tensor | None  # real steps that this direction enters with a zero state


def where(mask: Tensor, rows: Tensor, other: Tensor | float) -> Tensor:
    """Return `rows` where a mask over their leading axes holds, and `other` elsewhere."""
    if rows.dtype == torch.bool and exporting_onnx():  # ONNX Runtime cannot choose among those
        return where(mask, rows.int(), other.int() if isinstance(other, Tensor) else int(other)) > 0
    return torch.where(mask.view(*mask.shape, *[1] * (rows.dim() - mask.dim())), rows, other)


def where_in_each(
    mask: Tensor, these: Sequence[Tensor], others: Sequence[Any], ranks: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return `where` for many pairs and one mask of their rows, which is reshaped only once a rank.

    Args:
        ranks: The tensors that have the results' ranks, if `these` are to be broadcast to them.
    """
    masks, chosen = {1: mask}, []
    for rows, other, like in zip(these, others, ranks or these, strict=True):
        if rows.dtype == torch.bool:
            chosen.append(where(mask, rows.expand_as(like), other))
            continue
        if (rank := like.dim()) not in masks:
            masks[rank] = mask.unsqueeze(1) if rank == 2 else mask.view(-1, *[1] * (rank - 1))
        chosen.append(torch.where(masks[rank], rows, other))
    return chosen


def real_steps(lengths: Tensor, steps: int) -> Tensor:
    """`[T, B]`: true where a step lies within its row's length."""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def step_masks(lengths: Tensor | None, resets: Tensor | None, steps: int, reverse: bool) -> Masks:
    real = None if lengths is None else real_steps(checked_lengths(lengths, steps), steps)
    fresh = resets if resets is None or real is None else resets & real
    if fresh is not None and reverse:
        # A piece that starts at t + 1 is the one that the reverse direction leaves to reach t.
        fresh = torch.cat([fresh, torch.zeros_like(fresh[:1])])[1:]
    return Masks(real, fresh)


def with_real_padding(x: Tensor, real: Tensor, first: Tensor, lengths: Tensor) -> Tensor:
    """Return some steps of a sequence with a real frame in the padding, which may hold anything.

    Zeros would not do, since a step can turn them into a NaN that its gradients then spread.

    Args:
        real: The mask of those steps.
        first: The sequence's first step, from which the frames are taken.
    """
    rows = torch.arange(lengths.shape[0], device=lengths.device)
    frame = first.detach().index_select(0, torch.where(lengths > 0, rows, lengths.argmax()))
    return where(real, x, where(lengths.max() > 0, frame, frame.new_zeros(())))


def without_padding(input: Tensor, lengths: Tensor | None) -> Tensor:
    """Features or ids with zeros in the padding, whatever it held."""
    if lengths is None:
        return input
    real = real_steps(lengths, input.shape[0])
    return torch.where(real if input.dim() == 2 else real[..., None], input, 0)
