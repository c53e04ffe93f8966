"""The loop of a cell in torch operations. It defines the kernels, and gives second derivatives."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchnerv.ops.fused.cell import Cell, Sequences


def _where(mask: Tensor, rows: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(mask.view(-1, *[1] * (rows.dim() - 1)), rows, other)


def loop(
    cell: Cell,
    sequences: Sequences,
    weights: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
) -> list[Tensor]:
    """The packed rows of each output, and then the last `[delay, B, ...]` of each carry.

    `weights` has an entry for every attribute that is to hold one.
    """
    steps, batch, lengths, resets, reverse, fill = sequences
    lengths = torch.full([batch], steps) if lengths is None else lengths
    order = lengths.argsort(descending=True, stable=True)
    running = [order[: int((lengths > t).sum())] for t in range(steps)]
    frames = [x.split([len(rows) for rows in running]) for x in inputs]
    pasts, made = [list(state) for state in states], {}
    for t in reversed(range(steps)) if reverse else range(steps):
        real, rows = lengths > t, running[t]
        if resets is not None and (border := t + reverse) < steps:
            fresh = resets[border] & (lengths > border)
            pasts = [[_where(~fresh, value, fill) for value in past] for past in pasts]
        arguments = *(x[t] for x in frames), *(past[0][rows] for past in pasts)
        made[t] = torch.func.functional_call(cell.step, dict(weights), arguments, tie_weights=False)
        for past, carry in zip(pasts, cell.carries, strict=True):
            moved = [*past[1:], past[0].index_put((rows,), made[t][carry.result])]
            past[:] = [_where(real, new, old) for new, old in zip(moved, past, strict=True)]
    outputs = [torch.cat([made[t][result] for t in range(steps)]) for result in cell.outputs]
    return outputs + [torch.stack(past) for past in pasts]
