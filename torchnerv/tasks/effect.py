"""Training by the error-to-signal ratio."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv.data.moments import Moments
from torchnerv.data.signals.effect import EffectDataModule
from torchnerv.errors import UserError
from torchnerv.tasks.calling import Batch
from torchnerv.tasks.task import Task


class EffectTask(Task):
    """Trains an `Effect` on an `EffectDataModule`, whose training set gives the model its scaling.

    With the error e, the target y and the filter p(y)[t] = y[t] - pre_emphasis * y[t - 1], it logs

        val/esr = val/loss = sum(p(e)**2) / sum(p(y)**2) + mean(e)**2 / mean(y**2)
        val/plain_esr = sum(e**2) / sum(y**2)

    over the whole validation set. Training has the same two terms, with a mean error for each lane
    of a batch. It divides by the whole training set's powers, so a silent batch does no harm.

    Args:
        pre_emphasis: From 0, which filters nothing, to 1.
        options: The other arguments of `Task`. The loss is by default the squared error.
    """

    def __init__(self, model: nn.Module, pre_emphasis: float = 0.85, **options: Any) -> None:
        options["loss"] = options.get("loss") or nn.MSELoss()
        super().__init__(model, **options)
        if not 0 <= pre_emphasis <= 1:
            raise ValueError(f"pre_emphasis must be from 0 to 1, got {pre_emphasis}")
        self.pre_emphasis = pre_emphasis

    def _emphasised(self, y: Any) -> Any:
        return y[1:] - self.pre_emphasis * y[:-1]

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if not isinstance(data := getattr(self.trainer, "datamodule", None), EffectDataModule):
            raise UserError("an EffectTask needs an EffectDataModule to train on")
        model: Any = self.model
        inputs, targets = Moments(len(model.normalize.mean)), Moments(2)
        for block in data.pieces("train"):
            inputs.add(block["inputs"])
            targets.add(np.hstack([self._emphasised(y := block["targets"]), y[1:]]))
        model.normalize.set(torch.tensor(inputs.mean), torch.tensor(inputs.std))
        model.denormalize.set(torch.tensor(targets.mean[1:]), torch.tensor(targets.std[1:]))
        self._scales = (np.hypot(targets.mean, targets.std) / 2**0.5).tolist()

    def _terms(self, y: Tensor, mask: Tensor) -> Tensor:
        """Return two features for each step but the first, whose mean squared error is the loss."""
        mean = (y[1:] * mask).sum(0) / mask.sum(0).clamp(min=1)
        return torch.cat([self._emphasised(y) / self._scales[0], mask * mean / self._scales[1]], 2)

    def _training_outputs(self, batch: Batch) -> Tensor:
        return self._terms(super()._training_outputs(batch), batch["mask"][..., None])

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        mask = batch["mask"][1:]
        targets = self._terms(batch["targets"], mask[..., None])
        return super().training_step(batch | {"targets": targets, "mask": mask}, batch_idx)

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._sums, self._last = torch.zeros(4, 2, dtype=torch.float64), torch.zeros(1, 1, 2)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        outputs, targets = (
            y.cpu().double() for y in (self._outputs(batch, "val"), batch["targets"])
        )
        both, mask = torch.cat([outputs - targets, targets], 2), batch["mask"].cpu()
        emphasised = self._emphasised(torch.cat([self._last.expand_as(both[:1]), both]))
        terms = torch.stack([emphasised**2, both**2, both, torch.ones_like(both)])
        self._sums += terms.where(mask[..., None], 0).sum((1, 2))
        self._last = both[-1:]

    def on_validation_epoch_end(self) -> None:
        emphasised, squares, sums, count = torch.stack(self._from_all_ranks(self._sums)).sum(0)
        esr = float(emphasised[0] / emphasised[1] + sums[0] ** 2 / count[0] / squares[1])
        self.log("val/loss", esr)
        self.log("val/esr", esr, prog_bar=True)
        self.log("val/plain_esr", float(squares[0] / squares[1]))
