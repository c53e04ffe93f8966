"""Ctrl-C as a request to stop."""

import signal
from typing import Any

from lightning import Callback, Trainer

from torchnerv.cli.trainer import note


class StopOnInterrupt(Callback):
    """Ends training at the next update, with a validation and a checkpoint like any other end."""

    stopped = _asked = False

    def _ask(self, *_: Any) -> None:
        self._asked = True
        signal.signal(signal.SIGINT, self._handler)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._step, self._handler = trainer.global_step, signal.signal(signal.SIGINT, self._ask)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        updated, self._step = trainer.global_step > self._step, trainer.global_step
        if updated and trainer.strategy.reduce_boolean_decision(self._asked, all=False):
            self.stopped = trainer.should_stop = True
            if trainer.is_global_zero:
                note("\nValidating and saving. Another Ctrl-C stops at once, without saving.")

    def on_train_end(self, *_: Any) -> None:
        signal.signal(signal.SIGINT, self._handler)
