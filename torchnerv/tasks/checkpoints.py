"""Writes `last.ckpt` and `best.ckpt`."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from torchnerv.errors import UserError


def require_finite(metrics: Mapping[str, SupportsFloat]) -> None:
    for name, value in metrics.items():
        if name.startswith("val/") and not math.isfinite(value):
            raise UserError(
                f"the model has diverged ({name} is {float(value)}): lower optimizer.lr, or raise "
                "trainer.precision"
            )


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` at each validation and at the end, and `best.ckpt` when `monitor` improves.

    It also has training end with a validation, so that the final model is a candidate for the best.
    A model whose metrics are not finite is never saved: training stops with an error.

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
        self._due: list[str] = []

    def _path(self, trainer: Trainer, name: str) -> Path:
        return Path(self.folder or Path(trainer.default_root_dir, "checkpoints"), name)

    def _save_due(self, trainer: Trainer) -> None:
        while self._due:
            # Lightning moves its file in from the system's temporary folder, which is not atomic.
            path = self._path(trainer, self._due.pop())
            partial = path.with_name(f"{path.name}.partial")
            trainer.save_checkpoint(partial, weights_only=False)
            if trainer.is_global_zero:
                partial.replace(path)
            self._unsaved = False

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
        self._due = ["last.ckpt"]
        if self.monitor not in trainer.callback_metrics:
            self._save_due(trainer)
            known = ", ".join(trainer.callback_metrics)
            raise UserError(f"no metric {self.monitor} to monitor: there are {known}")
        require_finite(trainer.callback_metrics)
        score = float(trainer.callback_metrics[self.monitor]) * (1 if self.mode == "min" else -1)
        if score < self._best:
            self._best = score
            self._due.append("best.ckpt")
        # Resumed from here after an epoch's last batch, Lightning would add a batch to that epoch.
        if not trainer.is_last_batch:
            self._save_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = ["last.ckpt"] * self._unsaved
        self._save_due(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "of": [self.monitor, self.mode]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["of"] == [self.monitor, self.mode]:
            self._best = state_dict["best"]
