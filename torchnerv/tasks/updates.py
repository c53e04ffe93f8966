"""Which batches end in an update, and at which of those the device or other ranks are asked.

Either makes the host wait, which an ordinary update must not.
"""

import time
from typing import Any

import torch
from lightning import Trainer

from torchnerv._compat.trainer import validates_next

_POLL_SECONDS = 2
_MOST_BETWEEN_LOOKS = 100  # updates


class Updates:
    """Tells a callback whether a batch has made an update, or has only added to the gradient.

    Make one when training starts, and ask it at the end of every batch.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._step = trainer.global_step

    def made(self, trainer: Trainer) -> bool:
        before, self._step = self._step, trainer.global_step
        return self._step > before


def is_logging_step(trainer: Any, step: int) -> bool:
    """Whether values are read from the device after so many updates, as loggers do anyway."""
    every = min(trainer.log_every_n_steps or _MOST_BETWEEN_LOOKS, _MOST_BETWEEN_LOOKS)
    return step % every == 0


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Whether a validation would follow this batch even in a run that does not stop here."""
    stopping, trainer.should_stop = trainer.should_stop, False
    try:
        return validates_next(trainer)
    finally:
        trainer.should_stop = stopping


class Poll:
    """Lets all ranks learn at the same update that one of them has news, such as a signal.

    They ask each other at logging steps, and in between if updates are so slow that two seconds
    would pass. They plan that by their mean time for an update, so all plan alike. Make one when
    training starts, and ask it at every update.
    """

    def __init__(self) -> None:
        self._since, self._planned, self._asked_at = 0, 1, time.monotonic()

    def on_any_rank(self, trainer: Trainer, news: bool) -> bool:
        if trainer.world_size == 1:
            return news
        self._since += 1
        if self._since < self._planned and not is_logging_step(trainer, trainer.global_step):
            return False
        own = torch.tensor([news, time.monotonic() - self._asked_at], dtype=torch.float32)
        summed = trainer.strategy.reduce(own.to(trainer.strategy.root_device), reduce_op="sum")
        ranks, seconds = summed.tolist()
        each = max(seconds / trainer.world_size / self._since, 1e-6)
        self._planned = max(1, int(_POLL_SECONDS / each))
        self._since, self._asked_at = 0, time.monotonic()
        return ranks > 0
