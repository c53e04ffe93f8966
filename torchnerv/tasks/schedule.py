"""Learning-rate schedules."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


class WarmupCosine(LambdaLR):
    """Rises in a line over the first `warmup` share of the steps, then falls to zero as a cosine.

    `total_steps` is not part of the saved state, so a run that is resumed with more steps goes on
    along the longer curve.
    """

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup: float = 0.05) -> None:
        if not 0 <= warmup < 1:
            raise ValueError(f"warmup is a share of the steps, from 0 to under 1, got {warmup}")
        rising = int(warmup * total_steps)

        def factor(step: int) -> float:
            if step < rising:
                return (step + 1) / rising
            return (1 + math.cos(math.pi * min(1, (step - rising) / (total_steps - rising)))) / 2

        super().__init__(optimizer, factor)
