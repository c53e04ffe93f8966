"""The random numbers of a fused loop or their keys, which are drawn before its kernel runs."""

from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering.lower import Lowered
from torchnerv.compiler.ir.values import Value


def draw_noise(
    lowered: Lowered, values: list[Any], device: torch.device, steps: int, made_up: bool = False
) -> dict[Value, Tensor]:
    """Draw the random numbers of all steps, and return them by their leaves.

    Args:
        values: Those of the step's trace, among which are its generators.
        made_up: Whether to leave the step's generators alone, and to take one of our own.
    """
    private = torch.Generator(device) if made_up else None
    drawn = [
        function(
            (steps, *shape),
            dtype=dtype,
            device=device,
            generator=private or (own and values[own.slot.number]),
        )
        for function, shape, dtype, own in lowered.draws
    ]
    return {
        leaf: batch.rows_first(drawn[k], 1)
        if batch
        else drawn[k][:, None].expand(steps, lowered.rows, *leaf.shape)
        for leaf, (k, batch) in lowered.noises.items()
    }
