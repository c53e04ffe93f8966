"""Writes `last.ckpt` and `best.ckpt`."""

import math
import os
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from torchnerv.errors import UserError


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` at each validation and at the end, and `best.ckpt` when `monitor` improves.

    It also has training end with a validation, so that the final model is a candidate for the best.

    Args:
        folder: By default `checkpoints` in the trainer's root folder.
        mode: `"min"` or `"max"`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        monitor: str = "val/loss",
        mode: str = "min",
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", got {mode!r}')
        self.folder, self.monitor, self.mode = folder, monitor, mode
        self._best = math.inf  # negated for "max"
        self._unsaved = False

    def _path(self, trainer: Trainer, name: str) -> Path:
        return Path(self.folder or Path(trainer.default_root_dir, "checkpoints"), name)

    def _save(self, trainer: Trainer, name: str) -> None:
        # Lightning moves its file in from the system's temporary folder, which is not atomic.
        partial = self._path(trainer, f"{name}.partial")
        trainer.save_checkpoint(partial, weights_only=False)
        if trainer.is_global_zero:
            partial.replace(self._path(trainer, name))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self._path(trainer, "best.ckpt").exists()):
            self._best = math.inf  # resumed into another folder, which needs a best of its own

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._unsaved = True
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            trainer.should_stop = True  # Lightning validates before it stops on request

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._unsaved:
            return
        if self.monitor not in trainer.callback_metrics:
            raise UserError(
                f"no metric {self.monitor} to monitor: there are "
                f"{', '.join(trainer.callback_metrics)}"
            )
        score = float(trainer.callback_metrics[self.monitor]) * (1 if self.mode == "min" else -1)
        if score < self._best:
            self._best = score
            self._save(trainer, "best.ckpt")
        self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unsaved:
            self._save(trainer, "last.ckpt")
            self._unsaved = False

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]
