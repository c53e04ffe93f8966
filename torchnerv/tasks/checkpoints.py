"""Writes `last.ckpt` and `best.ckpt`."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging
from torch import Tensor

from torchnerv._compat.trainer import validates_next
from torchnerv.errors import UserError
from torchnerv.tasks.updates import Updates, is_logging_step
from torchnerv.utils.arguments import non_negative, positive
from torchnerv.utils.atomic import partial_of, replacing

_FEWEST_SCALED = 10  # losses in a row that must overflow to stop a run in float16


def _diverged(sign: str) -> UserError:
    return UserError(
        f"the model has diverged ({sign}), and is not saved: lower optimizer.lr, raise "
        "trainer.precision, or look for NaN in the data"
    )


def require_finite(metrics: Mapping[str, SupportsFloat]) -> None:
    for name, value in metrics.items():
        if name.startswith("val/") and not math.isfinite(value):
            raise _diverged(f"{name} is {float(value)}")


def _on_any_rank(trainer: Trainer, fact: bool) -> bool:
    return trainer.strategy.reduce_boolean_decision(fact, all=False)


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` by steps, by time, at each validation and at the end, and `best.ckpt` when
    `monitor` improves. A file is replaced only by a whole one, and `last.ckpt` only at an update.

    It also has training end with a validation, so that the final model is a candidate for the best.
    A model whose loss, weights or metrics are not finite is never saved: training stops instead.
    The losses and the clock are read at the trainer's logging steps, so that no other update waits.

    Args:
        folder: By default `checkpoints` in the trainer's root folder.
        mode: `"min"` or `"max"`.
        every_steps, every_minutes: None switches either off.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        monitor: str = "val/loss",
        mode: str = "min",
        every_steps: int | None = 500,
        every_minutes: float | None = 10,
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", got {mode!r}')
        self.folder, self.monitor, self.mode = folder, monitor, mode
        self.every_steps = None if every_steps is None else positive("every_steps", every_steps)
        self.every_minutes = (
            math.inf if every_minutes is None else non_negative("every_minutes", every_minutes)
        )
        self._best = math.inf  # negated for "max"
        self._unsaved = self._unscored = False
        self._updated = True  # by the latest batch, so that no gradient is half summed
        self._due: set[str] = set()

    def save_soon(self) -> None:
        """At the next update, or after the validation that follows it. All ranks must ask."""
        self._due.add("last.ckpt")

    def _path(self, trainer: Trainer, name: str) -> Path:
        return Path(self.folder or Path(trainer.default_root_dir, "checkpoints"), name)

    def _save(self, trainer: Trainer, path: Path) -> None:
        # Lightning moves its file in from the system's temporary folder, which is not atomic.
        writing = replacing(path, sole_writer=True) if trainer.is_global_zero else nullcontext()
        try:
            for logger in trainer.loggers:  # a resumed run takes its history from there
                logger.save()
            with writing:
                trainer.save_checkpoint(partial_of(path), weights_only=False)
        except OSError as error:
            raise UserError(
                f"cannot write {path} ({error.strerror or error}). Earlier checkpoints are intact"
            ) from error

    def _save_due(self, trainer: Any) -> None:
        if trainer.fast_dev_run or not (
            names := self._due if self._updated else self._due - {"last.ckpt"}
        ):
            return
        model = trainer.lightning_module
        sound = [p.isfinite().all() for p in model.parameters()]
        sound += [~b.isnan().any() for b in model.buffers()]
        if _on_any_rank(trainer, not torch.stack([each.to(model.device) for each in sound]).all()):
            raise _diverged(f"its weights are not finite at step {trainer.global_step}")
        self._check_losses(trainer)
        for name in sorted(names):
            self._save(trainer, self._path(trainer, name))
        if "last.ckpt" in names:
            self._unsaved, self._saved_at = False, time.monotonic()
        self._due = self._due - names

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._updates, self._saved_at = Updates(trainer), time.monotonic()
        self._losses: list[Tensor] = []
        self._batches = 0  # since the losses were checked, which all ranks count alike
        first = trainer.strategy.broadcast(trainer.global_step)
        if _on_any_rank(trainer, first != trainer.global_step):
            raise UserError("the ranks start at different steps: all must see the same run folder")
        if not trainer.strategy.broadcast(self._path(trainer, "best.ckpt").exists()):
            self._best = math.inf  # resumed into another folder, which needs a best of its own

    def _check_losses(self, trainer: Trainer) -> None:
        """Read all the losses since the last check, by one wait for the device."""
        scaled = getattr(trainer.precision_plugin, "scaler", None)  # it passes over a few bad steps
        if scaled and self._batches < _FEWEST_SCALED:
            return
        finite = torch.stack(self._losses).isfinite() if self._losses else torch.ones(1)
        self._losses, self._batches = [], 0
        if _on_any_rank(trainer, not (finite.any() if scaled else finite.all())):
            raise _diverged(f"train/loss is not finite at step {trainer.global_step}")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._unsaved = self._unscored = True
        self._updated = self._updates.made(trainer)
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            trainer.should_stop = True  # Lightning validates before it stops on request
        self._batches += 1
        if (loss := outputs.get("loss") if isinstance(outputs, Mapping) else outputs) is not None:
            self._losses.append(loss.detach().reshape(()))
        if self._updated and is_logging_step(trainer, trainer.global_step):
            self._check_losses(trainer)
            if _on_any_rank(trainer, time.monotonic() - self._saved_at >= 60 * self.every_minutes):
                self.save_soon()
        if self._updated and self.every_steps and trainer.global_step % self.every_steps == 0:
            self.save_soon()
        # Resumed from here, Lightning would skip that validation, or add a batch to that epoch.
        if self._due and not (trainer.is_last_batch or validates_next(trainer)):
            self._save_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._unscored:
            return
        self._unscored = False
        self.save_soon()
        if self.monitor not in trainer.callback_metrics:
            self._save_due(trainer)
            known = ", ".join(trainer.callback_metrics)
            raise UserError(f"no metric {self.monitor} to monitor: there are {known}")
        require_finite(trainer.callback_metrics)
        score = float(trainer.callback_metrics[self.monitor]) * (1 if self.mode == "min" else -1)
        if score < self._best:
            self._best = score
            self._due.add("best.ckpt")
        if not trainer.is_last_batch:
            self._save_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unscored, self._updated = False, True  # there will be no further update to wait for
        callbacks = getattr(trainer, "callbacks", ())
        if self._unsaved or any(isinstance(c, StochasticWeightAveraging) for c in callbacks):
            self.save_soon()  # that one has only now given the model its average
        self._save_due(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "of": [self.monitor, self.mode]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["of"] == [self.monitor, self.mode]:
            self._best = state_dict["best"]
