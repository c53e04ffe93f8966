"""Keeps buffers that `fit` gets without a DataModule in step with Lightning's epochs."""

from typing import Any

from lightning import Callback
from lightning.pytorch.utilities import CombinedLoader

from torchnerv._compat.trainer import recount_batches, take_loader_states, training_fetcher
from torchnerv.data.buffers.position import Position


def _is_buffer(loader: Any) -> bool:
    """Tell a buffer by its base class, since the module of `Buffer` imports this one."""
    return isinstance(loader, Position)


def _with_state(trainer: Any) -> list[Any]:
    """Return the training loaders whose states Lightning saves, in its order."""
    loaders = CombinedLoader(trainer.train_dataloader).flattened
    return [x for x in loaders if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")]


def _finish_passes(trainer: Any) -> None:
    """Move on to the next order where a limit on the batches has ended an epoch, on all ranks."""
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if not (trainer.is_last_batch or done >= trainer.num_training_batches):
        return
    for loader in _with_state(trainer):
        if _is_buffer(loader) and loader.state_dict()["batch"]:
            loader.set_epoch(loader.epoch + 1)


def _close_finished_epoch(loop: Any) -> None:
    """Resumed at an epoch's end under `max_steps`, Lightning would add a batch to that epoch."""
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if loop.restarting and batches.is_last_batch and epochs.total.processed == epochs.total.started:
        batches.reset_on_run()
        for counts in (epochs.total, epochs.current):
            counts.completed = counts.processed
        loop.reset_restart_stage()


def _restore_positions(trainer: Any, states: list[dict[str, Any]]) -> None:
    """Apply the loaders' states of a checkpoint.

    Lightning does not after a whole epoch, nor if a scheduler has had it count the batches.
    """
    loaders = _with_state(trainer)
    if len(loaders) != len(states) or not any(_is_buffer(x) for x in loaders):
        return
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if not trainer.fit_loop.restarting or trainer.is_last_batch:
        done = 0
    for loader, state in zip(loaders, states, strict=True):
        if not _is_buffer(loader) or "epoch" not in state:
            continue
        if done == 0 or done >= trainer.num_training_batches:
            state = state | {"epoch": state["epoch"] + (state["batch"] > 0), "batch": 0}
        elif not loader.sized:  # Lightning had fetched one batch early, perhaps an epoch's last
            state = state | {"epoch": state["epoch"] - (state["batch"] == 0), "batch": done}
        loader.load_state_dict(state)
    iter(training_fetcher(trainer))  # it may hold a batch from before


def _recount(trainer: Any, loader: Any) -> bool:
    """Lightning asks for the length once, and would keep to it when the data grows or shrinks."""
    sized = _is_buffer(loader) and loader.sized
    return sized and recount_batches(trainer, loader, len(loader))


class BareBuffers(Callback):
    """The callback that such a buffer gives its trainer, whatever module is being trained."""

    def __init__(self) -> None:
        self._states: list[dict[str, Any]] = []  # a checkpoint's, until training resumes

    @classmethod
    def attach(cls, trainer: Any) -> None:
        """Call this while the trainer sets up its training loaders."""
        if not any(isinstance(callback, cls) for callback in trainer.callbacks):
            trainer.callbacks = [*trainer.callbacks, cls()]  # `lr_find` needs its own first
        own = next(callback for callback in trainer.callbacks if isinstance(callback, cls))
        own._take_states(trainer)

    def _take_states(self, trainer: Any) -> None:
        self._states = take_loader_states(trainer) or self._states

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        self._take_states(trainer)
        states, self._states = self._states, []
        if states:
            _close_finished_epoch(trainer.fit_loop)
            _restore_positions(trainer, states)

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.overfit_batches:
            for loader in _with_state(trainer):
                if _is_buffer(loader):
                    loader.set_epoch(0)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        # Only here have all the hooks run that may change an epoch's data.
        if batch_idx == 0 and _recount(trainer, trainer.train_dataloader):
            only = training_fetcher(trainer).done = trainer.num_training_batches == 1
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = only

    def on_validation_epoch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.state.fn == "fit":
            _recount(trainer, trainer.val_dataloaders)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        _finish_passes(trainer)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._states = []  # they were loaded for this run alone
