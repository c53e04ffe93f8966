"""Writes `last.ckpt` and `best.ckpt`."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, SupportsFloat

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from torchnerv._compat import validates_next
from torchnerv.errors import UserError
from torchnerv.nn.arguments import non_negative, positive
from torchnerv.tasks.updates import Updates
from torchnerv.utils.atomic import partial_of, replacing

_LOOK_EVERY = 10  # updates. A look at the loss waits for a GPU, and ranks must agree on the time.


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

    def _save_due(self, trainer: Trainer) -> None:
        if not (names := self._due if self._updated else self._due - {"last.ckpt"}):
            return
        model = trainer.lightning_module
        sound = all(p.isfinite().all() for p in model.parameters())
        if _on_any_rank(trainer, not sound or any(b.isnan().any() for b in model.buffers())):
            raise _diverged(f"its weights are not finite at step {trainer.global_step}")
        for name in sorted(names):
            self._save(trainer, self._path(trainer, name))
        if "last.ckpt" in names:
            self._unsaved, self._saved_at = False, time.monotonic()
        self._due = self._due - names

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._updates, self._saved_at = Updates(trainer), time.monotonic()
        first = trainer.strategy.broadcast(trainer.global_step)
        if _on_any_rank(trainer, first != trainer.global_step):
            raise UserError("the ranks start at different steps: all must see the same run folder")
        if not trainer.strategy.broadcast(self._path(trainer, "best.ckpt").exists()):
            self._best = math.inf  # resumed into another folder, which needs a best of its own

    def _look(self, trainer: Trainer, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        skipped = getattr(trainer.precision_plugin, "scaler", None)  # it passes over such a step
        if _on_any_rank(trainer, not (loss is None or skipped or loss.isfinite())):
            raise _diverged(f"train/loss is not finite at step {trainer.global_step}")
        if _on_any_rank(trainer, time.monotonic() - self._saved_at >= 60 * self.every_minutes):
            self.save_soon()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._unsaved = self._unscored = True
        self._updated = self._updates.made(trainer)
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            trainer.should_stop = True  # Lightning validates before it stops on request
        if self._updated and trainer.global_step % _LOOK_EVERY == 0:
            self._look(trainer, outputs)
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
        if self._unsaved:
            self.save_soon()
        self._save_due(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "of": [self.monitor, self.mode]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["of"] == [self.monitor, self.mode]:
            self._best = state_dict["best"]
