"""Supervised training of any module, with recurrent state carried from batch to batch."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from lightning import LightningModule
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchnerv._compat.trainer import BeforeTransfer, attached_trainer, set_logger_step
from torchnerv.errors import UserError
from torchnerv.nn import collect_penalties
from torchnerv.nn.one_sign import GradientCheck
from torchnerv.serialization.checkpoint import FORMAT_VERSION, KEY, Checkpoint
from torchnerv.tasks.arguments import (
    KeepsArguments,
    Missing,
    described_parts,
    own_dtype,
)
from torchnerv.tasks.batch_norm import running_statistics_for_single_values
from torchnerv.tasks.calling import Batch, Caller
from torchnerv.tasks.counted import Loss, scores_classes
from torchnerv.tasks.loading import rebuilt
from torchnerv.tasks.objective import Objective
from torchnerv.tasks.rate import TunableRate
from torchnerv.tasks.resuming import close_finished_epoch, rank_state, restore_rank
from torchnerv.tasks.schedule import FollowValidation, make_scheduler, plateau_schedulers
from torchnerv.tasks.updates import is_logging_step
from torchnerv.utils.transfer import mirrored

if TYPE_CHECKING:
    from builtins import classmethod as _on_class_only
else:  # Lightning's own kind of class method, which refuses a call on an instance
    _on_class_only = type(vars(LightningModule)["load_from_checkpoint"])

_CASTING = ("16-true", "bf16-true", "64-true")  # the precisions that convert the weights


def _targets(batch: Batch) -> Tensor:
    targets = batch["targets"]
    return targets if targets.is_floating_point() or targets.is_complex() else targets.long()


class Task(BeforeTransfer, TunableRate, KeepsArguments):
    """Fits a model's outputs to targets, by truncated backpropagation through time if it has state.

    A batch has `"inputs"` and `"targets"`. Where they apply, it also has `"lengths"`, `"resets"`
    and a `"mask"` of the targets that count, all time-major.

    A model whose `forward` has an argument `state` (or `hx`) is recurrent. It returns its outputs
    and its next state: tensors, in any container, with the batch on axis 1. Each rank carries its
    own state, and validation another. Any other argument of `forward` gets the batch's field of
    that name. Of a dict of outputs, as a `Network` gives, the first is scored.

    Logs `train/loss`, `val/loss` (the mean over all targets that count) and, for integer targets,
    `val/accuracy`. The dot penalties of `Conv2d` layers are added in training, and logged apart as
    `train/penalty`. `Trainer.test` logs the same as `test/*`, and `Trainer.predict` gives outputs.

    Args:
        optimizer: Called with the parameters.
        scheduler: Called with the optimizer, and stepped after every update. If it needs
            `total_steps`, it gets the trainer's. A `ReduceLROnPlateau` follows `val/loss`.
        loss: Returns the mean loss of outputs and their targets. Cross-entropy by default. Torch's
            losses get rows. One of your own gets sequences as `[T, B, ...]`, without their padding,
            and the batch's fields that it names.
        config: Plain values, stored in checkpoints. `torchnerv.load` builds `config["model"]`.

    Example:
        >>> from lightning import Trainer
        >>> from torchnerv.data import ShuffleBuffer
        >>> blocks = [{"inputs": torch.randn(4, 3), "targets": torch.tensor([0, 1, 1, 0])}]
        >>> batches = ShuffleBuffer(blocks, batch_size=2, buffer_size=4)
        >>> task = Task(nn.Linear(3, 2), optimizer=partial(torch.optim.SGD, lr=0.1))
        >>> Trainer(max_steps=1, accelerator="cpu", barebones=True).fit(task, batches)
    """

    _single = False  # whether batch norm got one value in the training batch before
    _testing = False
    _loss_chosen = True  # False where it may be a default
    _applied: Objective | None = None
    _gradient_check: GradientCheck | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: Callable[..., Optimizer] = torch.optim.AdamW,
        scheduler: Callable[..., LRScheduler] | None = None,
        loss: Loss | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = nn.CrossEntropyLoss() if loss is None else loss
        self._loss_chosen = loss is not None and "loss" not in (config or {})
        self.config = config
        self._optimizer, self._scheduler = optimizer, scheduler
        self._call = Caller(model)
        # Not buffers: DDP would overwrite those with rank 0's.
        self._states: dict[str, Any] = {"train": None, "val": None}
        self._restored: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_applied": None, "_call": None, "_gradient_check": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._call = Caller(self.model)

    @_on_class_only
    def load_from_checkpoint(
        cls, checkpoint_path: Any, *args: Any, trust_checkpoint: bool = False, **kwargs: Any
    ) -> Self:
        """Rebuild a task with its model, loss, optimizer and scheduler, and load its weights.

        Args:
            checkpoint_path: A checkpoint, or a run folder for its last one.
            trust_checkpoint: Let its `config` name classes other than torchnerv's and torch's.
            kwargs: Lightning's options, and any of the task's arguments in the stored one's place.
                `lr` replaces the rate, as `Tuner.lr_find` does.

        Raises:
            UserError: The model is of the user's own class, and neither `model` nor a `config` is
                there to build it from. A loss, optimizer or scheduler that cannot be rebuilt is
                refused only when it is first needed.
        """
        if isinstance(checkpoint_path, str | os.PathLike) and Path(checkpoint_path).is_dir():
            checkpoint_path = Checkpoint.read(checkpoint_path).path
        load = partial(super().load_from_checkpoint, checkpoint_path, *args)
        return rebuilt(cls, checkpoint_path, kwargs, trust_checkpoint, load)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model with these arguments, and return what it returns."""
        return self.model(*args, **kwargs)

    def before_transfer(self, batch: Any, device: torch.device) -> Any:
        """Send the masks of a batch on the host so that they stay known there."""
        if device.type == "cpu" or type(batch) is not dict:
            return batch
        owners = self, getattr(attached_trainer(self), "datamodule", None)
        if any(is_overridden("transfer_batch_to_device", owner) for owner in owners):
            return batch
        masks = [n for n in ("lengths", "resets", "mask") if isinstance(batch.get(n), Tensor)]
        return batch | {name: mirrored(batch[name], device) for name in masks}

    def _outputs(self, batch: Batch, stage: str) -> Tensor:
        outputs, self._states[stage] = self._call(self.model, batch, self._states.get(stage))
        return outputs

    def _objective(self) -> Objective:
        if self._applied is None or self._applied.loss is not self.loss:
            batch_first = any(getattr(m, "batch_first", False) for m in self.model.modules())
            time_major = self._call.recurrent and not batch_first
            self._applied = Objective(self.loss, self._loss_chosen, time_major)
        return self._applied

    def _training_outputs(self, batch: Batch) -> Tensor:
        inputs, was_single, self._single = batch["inputs"], self._single, False
        if not isinstance(inputs, Tensor) or len(inputs) != 1:
            return self._outputs(batch, "train")
        with running_statistics_for_single_values(self.model) as norms:
            outputs = self._outputs(batch, "train")
        if norms and was_single:
            raise UserError("batch norm cannot learn from batches of one row: raise batch_size")
        self._single = bool(norms)
        return outputs

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with collect_penalties(self.model) as penalties:
            outputs = self._training_outputs(batch)
        loss = self._objective()(outputs, _targets(batch), batch)
        self.log("train/loss", loss, batch_size=1)
        # With `prog_bar=True`, Lightning would wait for the device at every batch.
        trainer = attached_trainer(self)
        if trainer and (loss.is_cpu or is_logging_step(trainer, self.global_step + 1)):
            trainer.progress_bar_metrics["train/loss"] = loss.item()
        if not penalties.found:
            return loss
        self.log("train/penalty", penalty := penalties.total(), batch_size=1)
        return loss + penalty

    def on_validation_epoch_start(self) -> None:
        self._states["val"] = None
        self._sums = torch.zeros(4, dtype=torch.float64)  # loss, its weight, right classes, classes

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        outputs = self._outputs(batch, "val")
        loss, weight, rows = self._objective().evaluate(outputs, _targets(batch), batch)
        self._sums[:2] += torch.tensor([loss, weight], dtype=torch.float64)
        if rows is not None:
            self._score(*rows)

    def _score(self, outputs: Tensor, rows: Batch) -> None:
        """Add the rows that count to the metrics other than the loss."""
        if scores_classes(outputs, targets := rows["targets"]):
            right = int((outputs.argmax(-1) == targets).sum())
            self._sums[2:] += torch.tensor([right, len(targets)], dtype=torch.float64)

    def log(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Log as Lightning does. Where validation's code scores a test, `val/*` is `test/*`."""
        if self._testing and self.trainer.testing:
            name = re.sub(r"^val(id|idation)?(?=[/_])", "test", name)
        super().log(name, *args, **kwargs)

    def on_validation_epoch_end(self) -> None:
        loss, targets, right, classes = sum(self._from_all_ranks(self._sums), torch.zeros(4))
        self.log("val/loss", float(loss / targets), prog_bar=True)
        if classes:
            self.log("val/accuracy", float(right / classes))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Score as validation does, under the names `test/*`."""
        if not self._testing:  # not in a hook, which would also run for a subclass's own step
            self._testing = True
            self.on_validation_epoch_start()
        self.validation_step(batch, batch_idx)

    def on_test_epoch_start(self) -> None:
        self._testing = False

    def on_test_epoch_end(self) -> None:
        if self._testing:
            self.on_validation_epoch_end()
            self._testing = False

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Return the model's outputs, with its state carried. Padding stays in its place."""
        if not isinstance(batch, Mapping) or "inputs" not in batch:
            return self(batch)
        if batch_idx == 0:
            self._states["predict"] = None
        return self._outputs(dict(batch), "predict")

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer(self.parameters())
        self._apply_rate(optimizer)
        if self._scheduler is None:
            return optimizer
        scheduler = make_scheduler(
            self._scheduler, optimizer, lambda: self.trainer.estimated_stepping_batches
        )
        if isinstance(scheduler, ReduceLROnPlateau) and (trainer := attached_trainer(self)):
            FollowValidation.attach(trainer)
        config = {"scheduler": scheduler, "interval": "step", "reduce_on_plateau": False}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if metric is not None or not isinstance(scheduler, ReduceLROnPlateau):
            super().lr_scheduler_step(scheduler, metric)

    def _from_all_ranks(self, value: Any) -> list[Any]:
        values = [value] * self.trainer.world_size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def _parts(self) -> tuple[Any, ...]:
        return self.model, self.loss, self._optimizer, self._scheduler

    def _set_part(self, name: str, part: Any) -> None:
        """Replace the loss, the optimizer or the scheduler."""
        if name == "loss":
            del self.loss  # or else a module could be replaced only by a module
            self.loss = nn.CrossEntropyLoss() if part is None else part
        else:
            setattr(self, f"_{name}", part)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        own = rank_state(self._states["train"], self.device)
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "config": self.config,
            "ranks": self._from_all_ranks(own),
            "arguments": self._described_arguments(),
        }
        if parts := described_parts(self, self.config):
            checkpoint[KEY]["parts"] = parts
        if self.trainer.precision not in _CASTING and (dtype := own_dtype(self.model)):
            checkpoint[KEY]["dtype"] = dtype
        if (rate := self._found_rate()) is not None:
            checkpoint[KEY]["lr"] = rate

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ranks, weights = checkpoint[KEY]["ranks"], checkpoint.get("state_dict", {})
        if isinstance(self.loss, Missing):  # which has no place for the stored loss's weights
            for name in [name for name in weights if name.startswith("loss.")]:
                del weights[name]
        trainer = attached_trainer(self)
        resuming = trainer is not None and trainer.state.fn == "fit"
        if resuming and "lr" in checkpoint[KEY]:  # the optimizer's state has that rate too
            self._take_rate(checkpoint[KEY]["lr"])
        if "loops" in checkpoint:
            close_finished_epoch(checkpoint["loops"]["fit_loop"])
        if trainer is not None and len(ranks) == trainer.world_size:
            self._restored = ranks[self.global_rank]

    def on_fit_start(self) -> None:
        self._states["train"], self._single = None, False

    def on_train_start(self) -> None:
        """Lightning's finders run the loop several times in one fit, each time from here."""
        Task.on_fit_start(self)
        self._gradient_check = GradientCheck(self)
        trainer: Any = self.trainer
        finders = BatchSizeFinder | LearningRateFinder
        if self.global_step == 0 and any(isinstance(c, finders) for c in trainer.callbacks):
            trainer.strategy.setup_optimizers(trainer)  # for the new rate, or number of steps
        if plateau_schedulers(trainer) and not trainer.enable_validation:
            raise UserError("ReduceLROnPlateau follows val/loss, but this run has no validation")

    def on_after_backward(self) -> None:
        if self._gradient_check is not None:
            self._gradient_check.after_backward()

    def teardown(self, stage: str) -> None:
        self._restored = None  # it was loaded for this run alone

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # The loggers' step falls one behind if a run is resumed from an unscheduled validation.
        set_logger_step(self.trainer, self.global_step)
        if self._restored is not None:
            saved, self._restored = self._restored, None
            self._states["train"] = restore_rank(saved, batch, self.device, self.dtype)
