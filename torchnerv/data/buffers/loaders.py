"""A buffer as Lightning needs its loaders."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from lightning import Trainer

from torchnerv._compat import training_fetcher
from torchnerv.data.buffers.base import Buffer
from torchnerv.data.buffers.store import Batch


def _batches_into_epoch(trainer: Any) -> int:
    """Return how many of the `overfit_batches` a resumed run has had already."""
    limit = trainer.overfit_batches
    limit = limit if isinstance(limit, int) else trainer.num_training_batches
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready % limit)


class TrainingLoader:
    """Goes on from the last batch that was trained on, however Lightning calls `iter()`.

    Lightning calls it before a checkpoint is restored, stops at `len()` or at its limit of batches,
    and fetches one batch early where it has neither. With `overfit_batches`, all epochs are alike.
    """

    def __init__(self, buffer: Buffer, trainer: Trainer | None) -> None:
        self.buffer, self._trainer = buffer, trainer
        self._state = buffer.state_dict()

    def __len__(self) -> int:
        return len(self.buffer)

    def __iter__(self) -> Iterator[Batch]:
        buffer, saved = self.buffer, self._state
        if getattr(self._trainer, "overfit_batches", 0):
            saved = saved | {"epoch": 0, "batch": _batches_into_epoch(self._trainer)}
        buffer.load_state_dict(saved)
        self._state = buffer.state_dict()
        fetcher = self._trainer and training_fetcher(self._trainer)
        if not (self._trainer and fetcher and buffer.sized):
            yield from self._rest_of_epoch(early=bool(fetcher and fetcher.length is None))
            return
        if self._state != saved:  # the epoch restarts, so Lightning's count of its batches must
            self._trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
            fetcher.fetched = 0
        left = len(buffer)
        while True:  # under `limit_train_batches`, an epoch of Lightning's can span two of ours
            with closing(self._rest_of_epoch(early=False)) as batches:
                for batch in batches:
                    yield batch
                    if (left := left - 1) == 0:
                        return

    def _rest_of_epoch(self, early: bool) -> Generator[Batch, None, None]:
        with closing(iter(self.buffer)) as batches:
            for batch in batches:
                if not early:
                    self._state = self.buffer.state_dict()
                yield batch
                self._state = self.buffer.state_dict()
        self._state = self.buffer.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state


class EvaluationLoader:
    """Gives a rank without rows one empty batch, or Lightning would have the others wait for it."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    def __len__(self) -> int:
        return max(1, len(self.buffer))

    def __iter__(self) -> Iterator[Batch]:
        batch = None
        with closing(iter(self.buffer)) as batches:
            for batch in batches:
                yield batch
        if batch is None:
            yield self.buffer.empty_batch()
