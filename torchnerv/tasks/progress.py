"""One progress bar for a whole run."""

import math
import sys
import time
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from torchnerv.tasks.updates import is_logging_step


class Progress(ProgressBar):
    """Shows the updates made, the losses, and the targets per second, on standard error.

    Args:
        unit: What a target is called.
    """

    def __init__(self, unit: str = "targets") -> None:
        super().__init__()
        self.unit = unit
        self._enabled = True
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self._bar = tqdm(
            desc="Training",
            total=total if 0 < total < math.inf else None,
            initial=trainer.global_step,
            disable=not self._enabled,
            mininterval=0.25 if sys.stderr.isatty() else 10,  # a log file gets few lines
            dynamic_ncols=True,
            bar_format="{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
        )
        self._targets, self._seconds, self._batches = 0.0, 0.0, 0

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._bar is not None
        # Moving sums, without the first step and its compiling. They span many steps, because on a
        # GPU the host runs ahead until a logging step.
        kept = 0.98 if self._batches > 1 else 0
        self._batches += 1
        self._targets = kept * self._targets + batch["targets"].numel() * trainer.world_size
        self._seconds = kept * self._seconds + time.perf_counter() - self._started
        if pl_module.device.type == "cpu" or is_logging_step(trainer, trainer.global_step):
            self._show(trainer)  # reading the metrics can wait for the device
        self._bar.update(trainer.global_step - self._bar.n)

    def _show(self, trainer: Trainer) -> None:
        assert self._bar is not None
        losses = [
            f"{name.removeprefix('train/')} {value:{'.1e' if 0 < abs(value) < 0.01 else '.3f'}}"
            for name, value in trainer.progress_bar_metrics.items()
        ]
        speed = f"{self._targets / max(self._seconds, 1e-9):,.0f} {self.unit}/s"
        self._bar.set_postfix_str(", ".join([*losses, speed]), refresh=False)

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._show(trainer)
            self._bar.close()
            self._bar = None

    on_exception = on_train_end
