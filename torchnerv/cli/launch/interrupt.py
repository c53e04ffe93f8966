"""Ctrl-C and SIGTERM as requests to stop."""

import signal
import sys
from typing import Any

from lightning import Callback, Trainer

from torchnerv._compat.trainer import skip_sigterm_broadcast
from torchnerv.cli.messages import note
from torchnerv.tasks import Checkpoints
from torchnerv.tasks.updates import Poll, Updates


class StopOnInterrupt(Callback):
    """Ends training at the next update, with a validation and a checkpoint like any other end.

    Several ranks take up to two seconds more, to agree on that update.
    """

    stopped = _asked = False
    _SIGNAL: int = signal.SIGINT

    def _ask(self, *_: Any) -> None:
        self._asked = True
        signal.signal(self._SIGNAL, self._handler)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._updates, self._poll = Updates(trainer), Poll()
        self._handler = signal.signal(self._SIGNAL, self._ask)

    def _stop(self, trainer: Trainer) -> None:
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None  # or it goes on
        if trainer.is_global_zero:
            note("\nValidating and saving. Another Ctrl-C stops at once, without saving.")

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._updates.made(trainer) and self._poll.on_any_rank(trainer, self._asked):
            self.stopped = True
            self._stop(trainer)

    def on_train_end(self, *_: Any) -> None:
        signal.signal(self._SIGNAL, self._handler)


class StopOnTermination(StopOnInterrupt):
    """Saves at the next update and exits. A scheduler may not leave time for a validation."""

    _SIGNAL: int = signal.SIGTERM

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        super().on_train_start(trainer)
        skip_sigterm_broadcast(trainer)  # Lightning's own handler is replaced by this one

    def _ask(self, *_: Any) -> None:
        self._asked = True  # a job's launcher and its scheduler may each send one

    def _stop(self, trainer: Trainer) -> None:
        for callback in trainer.checkpoint_callbacks:  # whose hooks come after this one's
            if isinstance(callback, Checkpoints):
                callback.save_soon()

    def _leave(self) -> None:
        sys.exit(128 + self._SIGNAL)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.stopped and trainer.is_global_zero:
            note(f"\nTerminated after step {trainer.global_step}.")
            self._leave()
        if self.stopped:
            sys.exit(0)  # a launcher kills rank 0 if another fails first
