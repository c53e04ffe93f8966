"""Learning-rate schedules."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from torchnerv.errors import UserError
from torchnerv.tasks.updates import validation_is_scheduled


def make_scheduler(
    factory: Callable[..., LRScheduler], optimizer: Optimizer, total_steps: Callable[[], float]
) -> LRScheduler:
    """Call `factory`, with `total_steps` only if it needs them: counting them starts the data."""
    parameter = inspect.signature(factory).parameters.get("total_steps")
    if parameter is None or parameter.default not in (parameter.empty, None):
        scheduler = factory(optimizer)
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != "min":
            raise UserError('ReduceLROnPlateau follows val/loss, so its mode must be "min"')
        return scheduler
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
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(0.0)
            else:
                scheduler.step()
    except (ArithmeticError, TypeError, ValueError) as error:
        raise UserError(f"optimizer or scheduler: {error}") from error


def plateau_schedulers(trainer: Trainer) -> list[ReduceLROnPlateau]:
    """Return those that a task steps itself. Lightning would step them by epochs or batches."""
    return [
        config.scheduler
        for config in trainer.lr_scheduler_configs
        if isinstance(config.scheduler, ReduceLROnPlateau) and not config.reduce_on_plateau
    ]


class FollowValidation(Callback):
    """Steps the plateau schedulers, alike whether or not the run is stopped and resumed.

    As a callback it runs whichever hooks a subclass of the task overrides, and before a checkpoint
    of that validation is written.
    """

    @classmethod
    def attach(cls, trainer: Any) -> None:
        if not any(isinstance(callback, cls) for callback in trainer.callbacks):
            trainer.callbacks = [cls(), *trainer.callbacks]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if trainer.should_stop and not validation_is_scheduled(trainer):
            return
        for scheduler in plateau_schedulers(trainer):
            if (loss := trainer.callback_metrics.get("val/loss")) is None:
                raise UserError("ReduceLROnPlateau follows val/loss, which this task does not log")
            state = vars(scheduler)  # which is its state dict
            if state.get("validated_step") != trainer.global_step:
                state["validated_step"] = trainer.global_step
                scheduler.step(trainer.strategy.broadcast(float(loss)))  # all ranks keep one rate


class WarmupCosine(LambdaLR):
    """Rises in a line over the first `warmup` share of the steps, then falls to zero as a cosine.

    `total_steps` is not part of the saved state, so a run that is resumed with more steps goes on
    along the longer curve.

    Args:
        optimizer: The optimizer whose rates are the peak.
        total_steps: The step at which the rate reaches zero.
        warmup: The share of the steps over which the rate rises.

    Raises:
        ValueError: `warmup` is outside `[0, 1)`.

    Example:
        >>> optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        >>> WarmupCosine(optimizer, total_steps=100, warmup=0.1).get_last_lr()
        [0.1]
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
