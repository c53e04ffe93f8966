"""Supervised training of any module, with recurrent state carried from batch to batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchnerv._compat import attached_trainer, set_logger_step
from torchnerv.nn import collect_penalties
from torchnerv.ops.gru.masks import real_steps
from torchnerv.serialization.checkpoint import FORMAT_VERSION, KEY
from torchnerv.tasks.calling import Batch, Caller
from torchnerv.tasks.schedule import make_scheduler
from torchnerv.utils.trees import mapped


def _are_classes(targets: Tensor) -> bool:
    return not targets.is_floating_point() and targets.dim() == 1


def _close_finished_epoch(loop: dict[str, Any]) -> None:
    """Under `max_steps`, Lightning would add a batch to it, and so shift the accumulation."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["started"]:
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}
        for counts in epochs.values():
            counts["completed"] = counts["processed"]


class Task(LightningModule):
    """Fits a model's outputs to targets, by truncated backpropagation through time if it has state.

    A batch has `"inputs"` and `"targets"`. Where they apply, it also has `"lengths"`, `"resets"`
    and a `"mask"` of the targets that count, all time-major.

    A model whose `forward` has an argument `state` (or `hx`) is recurrent. It returns its outputs
    and its next state: tensors, in any container, with the batch on axis 1. Each rank carries its
    own state, and validation another. `lengths` and `resets` go to a model that takes them.
    Of a dict of outputs, as a `Network` gives, the first is scored.

    Logs `train/loss`, `val/loss` (the mean over all targets that count) and, for integer targets,
    `val/accuracy`. The dot penalties of `Conv2d` layers are added in training, and logged apart as
    `train/penalty`.

    Args:
        optimizer: Called with the parameters.
        scheduler: Called with the optimizer, and stepped after every update. If it needs
            `total_steps`, it gets the trainer's.
        loss: The mean loss of rows of outputs and their targets. Cross-entropy by default.
        config: Plain values, stored in checkpoints. `torchnerv.load` builds `config["model"]`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Callable[..., Optimizer] = torch.optim.AdamW,
        scheduler: Callable[..., LRScheduler] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = nn.CrossEntropyLoss() if loss is None else loss
        self.config = config
        self._optimizer, self._scheduler = optimizer, scheduler
        self._call = Caller(model)
        # Not buffers: DDP would overwrite those with rank 0's.
        self._states: dict[str, Any] = {"train": None, "val": None}
        self._restored: dict[str, Any] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def _counted(self, batch: Batch, stage: str) -> tuple[Tensor, Batch]:
        """The outputs that count, one row each, and the same rows of the targets."""
        outputs, self._states[stage] = self._call(self.model, batch, self._states[stage])
        targets = batch["targets"]
        rows = {"targets": targets if targets.is_floating_point() else targets.long()}
        if "utterances" in batch:
            rows["utterances"] = batch["utterances"]
        mask = batch["mask"].bool() if "mask" in batch else None
        if "lengths" in batch:
            real = real_steps(batch["lengths"], len(targets))
            mask = real if mask is None else mask & real
        if mask is not None and not mask.all():
            return outputs[mask], {name: value[mask] for name, value in rows.items()}
        last = max(0, outputs.dim() - 2) if mask is None else mask.dim() - 1
        return outputs.flatten(0, last), {k: value.flatten(0, last) for k, value in rows.items()}

    def _mean_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # The sum of no rows is a zero that still reaches every parameter, as DDP requires.
        empty = not len(targets)
        if not empty and _are_classes(targets) and hasattr(self.loss, "ignore_index"):
            ignored = (targets == self.loss.ignore_index).all()  # their mean would be 0 / 0
            return self.loss(outputs, targets.masked_fill(ignored, 0)) * ~ignored
        return outputs.sum() if empty else self.loss(outputs, targets)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with collect_penalties(self.model) as penalties:
            outputs, rows = self._counted(batch, "train")
        loss = self._mean_loss(outputs, rows["targets"])
        self.log("train/loss", loss, prog_bar=True, batch_size=1)
        if not penalties.found:
            return loss
        self.log("train/penalty", penalty := penalties.total(), batch_size=1)
        return loss + penalty

    def on_validation_epoch_start(self) -> None:
        self._states["val"] = None
        self._sums = torch.zeros(4, dtype=torch.float64)  # loss, its weight, right classes, classes

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        outputs, rows = self._counted(batch, "val")
        if _are_classes(rows["targets"]) and hasattr(self.loss, "ignore_index"):
            kept = rows["targets"] != self.loss.ignore_index
            outputs, rows = outputs[kept], {name: value[kept] for name, value in rows.items()}
        self._score(outputs, rows)

    def _score(self, outputs: Tensor, rows: Batch) -> None:
        targets = rows["targets"]
        weight, right, classes = float(len(targets)), 0, 0
        if _are_classes(targets):
            right, classes = int((outputs.argmax(-1) == targets).sum()), len(targets)
            if isinstance(weights := getattr(self.loss, "weight", None), Tensor):
                weight = float(weights[targets].sum())  # what the loss divides by
        loss = float(self._mean_loss(outputs, targets)) * weight if weight else 0
        self._sums += torch.tensor([loss, weight, right, classes], dtype=torch.float64)

    def on_validation_epoch_end(self) -> None:
        loss, targets, right, classes = sum(self._from_all_ranks(self._sums), torch.zeros(4))
        self.log("val/loss", float(loss / targets), prog_bar=True)
        if classes:
            self.log("val/accuracy", float(right / classes))

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer(self.parameters())
        if self._scheduler is None:
            return optimizer
        scheduler = make_scheduler(
            self._scheduler, optimizer, lambda: self.trainer.estimated_stepping_batches
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _from_all_ranks(self, value: Any) -> list[Any]:
        values = [value] * self.trainer.world_size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        rng = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            rng["cuda"] = torch.cuda.get_rng_state(self.device)
        own = {"state": mapped(Tensor.cpu, Tensor, self._states["train"]), "rng": rng}
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "config": self.config,
            "ranks": self._from_all_ranks(own),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ranks = checkpoint[KEY]["ranks"]
        if "loops" in checkpoint:
            _close_finished_epoch(checkpoint["loops"]["fit_loop"])
        if attached_trainer(self) is not None and len(ranks) == self.trainer.world_size:
            self._restored = ranks[self.global_rank]

    def on_fit_start(self) -> None:
        self._states["train"] = None

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # The loggers' step falls one behind if a run is resumed from an unscheduled validation.
        set_logger_step(self.trainer, self.global_step)
        if self._restored is None:
            return
        restored, self._restored = self._restored, None
        torch.set_rng_state(restored["rng"]["cpu"])
        if self.device.type == "cuda" and "cuda" in restored["rng"]:
            torch.cuda.set_rng_state(restored["rng"]["cuda"], self.device)
        # Where every row starts anew the state is not needed, and the batch size may have changed.
        empty = batch["lengths"] == 0 if "lengths" in batch else False
        if not ("resets" in batch and (batch["resets"][0].bool() | empty).all()):
            self._states["train"] = mapped(self._like_own, Tensor, restored["state"])

    def _like_own(self, tensor: Tensor) -> Tensor:
        return (tensor.to(self.dtype) if tensor.is_floating_point() else tensor).to(self.device)
