"""Learning-rate schedules."""

import inspect
import math
from collections.abc import Callable

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from torchnerv.errors import UserError


def make_scheduler(
    factory: Callable[..., LRScheduler], optimizer: Optimizer, total_steps: Callable[[], float]
) -> LRScheduler:
    """Call `factory`, with `total_steps` only if it needs them: counting them starts the data."""
    parameter = inspect.signature(factory).parameters.get("total_steps")
    if parameter is None or parameter.default not in (parameter.empty, None):
        return factory(optimizer)
    if not 0 < (steps := total_steps()) < math.inf:
        raise UserError("this scheduler needs trainer.max_steps or trainer.max_epochs")
    return factory(optimizer, total_steps=int(steps))


def try_optimizer(
    factory: Callable[..., Optimizer], scheduler_factory: Callable[..., LRScheduler] | None
) -> None:
    """Show a mistake in their options now. Lightning would build them once training has begun."""
    try:
        optimizer = factory([torch.nn.Parameter(torch.zeros(1, 1))])
        if scheduler_factory:
            scheduler = make_scheduler(scheduler_factory, optimizer, lambda: 100)
            optimizer.step(lambda: 0.0)
            scheduler.step()
    except (ArithmeticError, TypeError, ValueError) as error:
        raise UserError(f"optimizer or scheduler: {error}") from error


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
