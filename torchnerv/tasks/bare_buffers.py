"""Keeps buffers that `fit` gets without a DataModule in step with Lightning's epochs."""

from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from torchnerv._compat import training_fetcher
from torchnerv.data.buffers.base import Buffer


def _with_state(trainer: Any) -> list[Any]:
    """Return the training loaders whose states Lightning saves, in its order."""
    loaders = CombinedLoader(trainer.train_dataloader).flattened
    return [x for x in loaders if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")]


def finish_passes(trainer: Any) -> None:
    """Move on to the next order where a limit on the batches has ended an epoch, on all ranks."""
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if not (trainer.is_last_batch or done >= trainer.num_training_batches):
        return
    for loader in _with_state(trainer):
        if isinstance(loader, Buffer) and loader.state_dict()["batch"]:
            loader.set_epoch(loader.epoch + 1)


def restore_positions(trainer: Any, states: list[dict[str, Any]]) -> None:
    """Apply the loaders' states of a checkpoint.

    Lightning does not after a whole epoch, nor if a scheduler has had it count the batches.
    """
    loaders = _with_state(trainer)
    if len(loaders) != len(states) or not any(isinstance(x, Buffer) for x in loaders):
        return
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if not trainer.fit_loop.restarting or trainer.is_last_batch:
        done = 0
    for loader, state in zip(loaders, states, strict=True):
        if not isinstance(loader, Buffer) or "epoch" not in state:
            continue
        if done == 0 or done >= trainer.num_training_batches:
            state = state | {"epoch": state["epoch"] + (state["batch"] > 0), "batch": 0}
        elif not loader.sized:  # Lightning had fetched one batch early, perhaps an epoch's last
            state = state | {"epoch": state["epoch"] - (state["batch"] == 0), "batch": done}
        loader.load_state_dict(state)
    iter(training_fetcher(trainer))  # it may hold a batch from before
