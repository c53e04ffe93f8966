"""A buffer as Lightning needs its loaders."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from lightning import Trainer

from torchnerv._compat.trainer import recount_batches, training_fetcher
from torchnerv.data.buffers.base import Buffer
from torchnerv.data.buffers.store import Batch


def _batches_into_epoch(trainer: Any) -> int:
    """Return how many of the `overfit_batches` a resumed run has had already."""
    limit = trainer.overfit_batches
    limit = limit if isinstance(limit, int) else trainer.num_training_batches
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready % limit)


class _Loader:
    _trainer: Trainer | None = None
    _counted: int | None = None  # the batches that Lightning knows of

    def __init__(self, buffer: Buffer, trainer: Trainer | None = None) -> None:
        self.buffer, self._trainer = buffer, trainer
        self._counted = len(self) if buffer.sized else None

    def __len__(self) -> int:
        return len(self.buffer)

    def _recount(self) -> None:
        """Lightning asks for the length once, and keeps to it when the data grows or shrinks."""
        if not self.buffer.sized or (length := len(self)) == self._counted:
            return
        if self._trainer is not None and recount_batches(self._trainer, self, length):
            self._counted = length


class TrainingLoader(_Loader):
    """Goes on from the last batch that was trained on, however Lightning calls `iter()`.

    Lightning calls it before a checkpoint is restored, stops at `len()` or at its limit of batches,
    and fetches one batch early where it has neither. With `overfit_batches`, all epochs are alike.
    """

    _loaded = True  # whether the position is a checkpoint's, which may be for other data
    _resizings = 0  # the buffer's, when the position was last applied

    def __init__(self, buffer: Buffer, trainer: Trainer | None) -> None:
        super().__init__(buffer, trainer)
        self._state, self._loaded = buffer.state_dict(), False

    def _go_to_position(self) -> bool:
        """Return whether the epoch restarts, since a checkpoint's position does not hold."""
        buffer, saved, loaded = self.buffer, self._state, self._loaded
        if getattr(self._trainer, "overfit_batches", 0):
            saved = saved | {"epoch": 0, "batch": _batches_into_epoch(self._trainer)}
        if loaded:
            buffer.load_state_dict(saved)
        elif buffer.resizings != self._resizings and saved["batch"]:
            buffer.seek(saved["epoch"] + 1, 0)  # the rest of that order is of other blocks
        else:
            buffer.seek(saved["epoch"], saved["batch"])
        self._state, self._loaded, self._resizings = buffer.state_dict(), False, buffer.resizings
        return loaded and any(saved.get(key, value) != value for key, value in self._state.items())

    def __iter__(self) -> Iterator[Batch]:
        self._recount()
        buffer, restarts = self.buffer, self._go_to_position()
        fetcher = self._trainer and training_fetcher(self._trainer)
        if not (self._trainer and fetcher and buffer.sized):
            yield from self._rest_of_epoch(early=bool(fetcher and fetcher.length is None))
            return
        if restarts:  # so Lightning's count of the epoch's batches must too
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
        self._state, self._loaded = state, True


class EvaluationLoader(_Loader):
    """Gives a rank without rows one empty batch, or Lightning would have the others wait for it."""

    def __len__(self) -> int:
        return max(1, len(self.buffer))

    def __iter__(self) -> Iterator[Batch]:
        self._recount()
        batch = None
        with closing(iter(self.buffer)) as batches:
            for batch in batches:
                yield batch
        if batch is None:
            yield self.buffer.empty_batch()
