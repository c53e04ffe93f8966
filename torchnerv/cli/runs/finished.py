"""Tells from a checkpoint whether its run has ended, or was only interrupted."""

from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from torchnerv.cli.overrides import Config
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.tasks.updates import validation_is_scheduled


class Ending(NamedTuple):
    """What has ended a run, and what the user can do to have it go on."""

    cause: str
    cure: str


class EarlyStoppingRecord(Callback):
    """Keeps a checkpoint's record of `EarlyStopping` true across interruptions.

    Lightning restores the old patience over a new one, and never forgets a reason to stop. It also
    counts the extra validation with which a run is interrupted against the patience.

    Args:
        callbacks: The run's, under their names in the config.
    """

    def __init__(self, callbacks: dict[str, Any]) -> None:
        self.stoppers = {k: v for k, v in callbacks.items() if isinstance(v, EarlyStopping)}
        self._patience = {name: stopper.patience for name, stopper in self.stoppers.items()}
        self._before_extra_validation: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, stopper in self.stoppers.items():
            stopper.patience = self._patience[name]
            stopper.stopping_reason = EarlyStoppingReason.NOT_STOPPED

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        stoppers = () if validation_is_scheduled(trainer) else self.stoppers.values()
        self._before_extra_validation = {s.state_key: s.state_dict() for s in stoppers}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.should_stop:  # the epoch is whole, so a check at its end counts
            self._before_extra_validation = {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if "callbacks" in checkpoint:
            checkpoint["callbacks"] |= self._before_extra_validation


def _progress(checkpoint: Checkpoint | None) -> dict[str, int]:
    if checkpoint is None:
        return {"steps": 0, "epochs": 0}
    epochs = checkpoint.contents["loops"]["fit_loop"]["epoch_progress"]["total"]["processed"]
    return {"steps": checkpoint.contents["global_step"], "epochs": epochs}


def _state(checkpoint: Checkpoint, callback: Callback) -> dict[str, Any]:
    return checkpoint.contents.get("callbacks", {}).get(callback.state_key, {})


def _may_stop_early(trainer: Trainer, checkpoint: Checkpoint) -> bool:
    progress = _progress(checkpoint).items()
    return all(made >= (getattr(trainer, f"min_{unit}") or 0) for unit, made in progress)


def limit_reached(trainer: Trainer, config: Config, checkpoint: Checkpoint | None) -> Ending | None:
    """Return the limit of steps, epochs or time that leaves nothing to train."""
    for unit, made in _progress(checkpoint).items():
        if (limit := getattr(trainer, f"max_{unit}")) is not None and 0 <= limit <= made:
            if trainer.fast_dev_run:  # type: ignore[attr-defined]
                cure = "leave it out, or try the weights in a new run with init_from="
                return Ending("trainer.fast_dev_run", cure)  # which has set that limit
            return Ending(f"trainer.max_{unit}={limit}", f"set it above {made}")
    if checkpoint is None or not _may_stop_early(trainer, checkpoint):
        return None
    for timer in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(timer, Timer) and (allowed := timer.time_remaining()) is not None:
            spent = _state(checkpoint, timer).get("time_elapsed", {}).get("train", 0)
            if spent >= allowed:
                cause = "trainer.max_time" if config["trainer"].get("max_time") else "the Timer"
                return Ending(cause, f"set it above the {spent:,.0f} s that are spent")
    return None


def stopped_early(trainer: Trainer, config: Config, checkpoint: Checkpoint) -> Ending | None:
    """Return the `EarlyStopping` that ended the run, if it is still set alike."""
    stored = (checkpoint.section("callbacks", trust=True) or {}).values()  # nothing of it is built
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    record = next((c for c in callbacks if isinstance(c, EarlyStoppingRecord)), None)
    if record is None or not _may_stop_early(trainer, checkpoint):
        return None
    for name, stopper in record.stoppers.items():
        state = _state(checkpoint, stopper)
        reason = EarlyStoppingReason(state.get("stopping_reason", 0))
        stopped = reason != EarlyStoppingReason.NOT_STOPPED
        if reason == EarlyStoppingReason.PATIENCE_EXHAUSTED:  # version 0.1 may have trained on
            stopped = state["wait_count"] >= stopper.patience
        if stopped and config["callbacks"][name] in stored:
            return Ending(f"callbacks.{name} (EarlyStopping)", "change it, or leave it out")
    return None
