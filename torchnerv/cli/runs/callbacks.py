"""The callbacks and loggers of a training run, from its config."""

from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    ModelCheckpoint,
    ModelPruning,
    ProgressBar,
    Timer,
)
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins import AsyncCheckpointIO

from torchnerv.cli.overrides import Config
from torchnerv.cli.runs.finished import EarlyStoppingRecord
from torchnerv.errors import UserError
from torchnerv.serialization.specs import build
from torchnerv.tasks import Checkpoints, Progress


def _require_compatible(config: Config, callbacks: dict[str, Any]) -> None:
    saving = any(isinstance(callback, Checkpoints) for callback in callbacks.values())
    for name, callback in callbacks.items():
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name}._target_ must name a callback of lightning.pytorch")
        if isinstance(callback, Timer) and config["trainer"].get("max_time"):
            raise UserError(f"callbacks.{name} would replace trainer.max_time: give only one")
        if saving and isinstance(callback, ModelPruning):
            raise UserError(
                f"callbacks.{name}: ModelPruning renames the weights, so that the run's "
                "checkpoints would not load. Prune the trained model in Python instead"
            )
        beside_ours = saving and isinstance(callback, ModelCheckpoint) and not callback.dirpath
        if beside_ours and callbacks[name].save_last:
            raise UserError(
                f"callbacks.{name}.save_last would write over the run's own last.ckpt: leave it "
                f"out, or add +callbacks.{name}.dirpath=FOLDER"
            )


def build_callbacks(config: Config) -> list[Callback]:
    """Build the `callbacks` section. A further progress bar takes the place of ours."""
    named = {name: made for name, made in build(config["callbacks"] or {}).items() if made}
    _require_compatible(config, named)
    callbacks = list(named.values())
    if any(isinstance(c, ProgressBar) and not isinstance(c, Progress) for c in callbacks):
        callbacks = [callback for callback in callbacks if not isinstance(callback, Progress)]
    record = EarlyStoppingRecord(named)
    return [*callbacks, record] if record.stoppers else callbacks


def require_usable_callbacks(trainer: Any, task: LightningModule) -> None:
    """Refuse what would fail only once training has begun."""
    saving = any(isinstance(callback, Checkpoints) for callback in trainer.callbacks)
    if saving and isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
        raise UserError(
            "trainer.plugins: AsyncCheckpointIO cannot write the run's checkpoints, each of which "
            "must be whole before it replaces the last"
        )
    tuning = any(isinstance(callback, BackboneFinetuning) for callback in trainer.callbacks)
    if tuning and not hasattr(task, "backbone"):
        raise UserError("BackboneFinetuning needs a task of your own that has a `backbone`")


def build_loggers(config: Config) -> list[Logger]:
    """Build the `logger` section. The run folder's history is always written, and comes first."""
    loggers = [build(config["logger"])] if config["logger"] else []
    if loggers and not isinstance(loggers[0], CSVLogger):
        loggers.insert(0, CSVLogger(config["output_dir"], name="", version=""))
    return loggers
