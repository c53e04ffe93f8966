"""Training a forecaster, and keeping its best weights."""

from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.trainer import attached_trainer
from torchnerv.models import Forecaster
from torchnerv.tasks.calling import Batch
from torchnerv.tasks.task import Task
from torchnerv.tasks.updates import validation_is_scheduled

_WORTH_IT = 0.95  # of a target's error, which the correction from other columns must get under


class ForecastTask(Task):
    """Trains a `Forecaster` on its errors in standard deviations. Targets of NaN do not count.

    It logs `val/mse`, which is also `val/loss`, and `val/mae`. `val/mse_last_value` and
    `val/mse_last_season` are for repeating those. Training ends with the weights that had the
    lowest `val/mse`. They are also each checkpoint's weights, and the latest are kept beside them.

    Args:
        season: The rows in a season, which are at most the model's `lookback`.
        scale: Each column's standard deviation, which the model takes when training starts.
        options: The other arguments of `Task`.
    """

    model: Forecaster

    def __init__(
        self, model: Forecaster, season: int = 1, scale: Tensor | None = None, **options: Any
    ) -> None:
        options.setdefault("loss", torch.nn.SmoothL1Loss(beta=0.1))
        super().__init__(model, **options)
        self.season, self._scale, self._scheduled = season, scale, False
        # Each has an error and weights. The extra validation with which a run stops counts only
        # for the first, so that a run that goes on ends as if it had never stopped.
        self._best: dict[str, Any] | None = None
        self._best_scheduled: dict[str, Any] | None = None

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self._scale is not None:
            self.model.scale.copy_(self._scale)

    def _errors(self, forecasts: list[Tensor], targets: Tensor) -> Tensor:
        errors = (torch.stack(forecasts) - targets) / self.model.scale[self.model.places]
        return errors.masked_fill(targets.isnan(), 0)

    def _outputs(self, batch: Batch, stage: str) -> Tensor:
        """The correction learns what the forecast leaves, so that this is good without it too."""
        forecast, correction = self.model.parts(batch["inputs"])
        errors = self._errors([forecast, forecast.detach() + correction], batch["future"])
        return errors.flatten(0, 1).to(self.model.scale.dtype)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        zeros = torch.zeros_like(batch["targets"], dtype=self.model.scale.dtype).repeat(2, 1, 1)
        batch = batch | {"future": batch["targets"], "targets": zeros}  # the outputs are errors
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._scheduled = validation_is_scheduled(self.trainer)

    def on_validation_epoch_start(self) -> None:
        # For each target, the squared and the absolute errors of four forecasts.
        self._sums, self._count = torch.zeros(2, 4, len(self.model.targets), dtype=torch.float64), 0
        self._scored = {name: x.to("cpu", copy=True) for name, x in self.state_dict().items()}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if not len(targets := batch["targets"]):
            return
        forecast, correction = self.model.parts(batch["inputs"])
        past, ahead = batch["inputs"][..., self.model.places], torch.arange(self.model.horizon)
        repeated = [past[:, ahead % rows - rows] for rows in (1, self.season)]
        errors = self._errors([forecast, forecast + correction, *repeated], targets)
        self._sums += torch.stack([errors.square().sum((1, 2)), errors.abs().sum((1, 2))]).cpu()
        self._count += int((~targets.isnan()).sum())

    def on_validation_epoch_end(self) -> None:
        sums = torch.stack(self._from_all_ranks(self._sums)).sum(0)
        sums /= sum(self._from_all_ranks(self._count))
        choosing = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if choosing:
            self._scored["model.helps"].copy_(sums[0, 1] < _WORTH_IT * sums[0, 0])
        helps = self._scored["model.helps"] > 0
        mse, mae = torch.where(helps, sums[:, 1], sums[:, 0]).sum(1).tolist()
        self.log("val/loss", mse, prog_bar=True)
        last, season = sums[0, 2:].sum(1).tolist()
        scores = {"mse": mse, "mae": mae, "mse_last_value": last, "mse_last_season": season}
        for name, score in scores.items():
            self.log(f"val/{name}", score)
        if choosing:
            before, now = self._best_scheduled, {"error": mse, "weights": self._scored}
            self._best = before if before and not mse < before["error"] else now
            self._best_scheduled = self._best if self._scheduled else before

    def on_train_end(self) -> None:
        if self._best:
            self.load_state_dict(self._best["weights"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._best:
            latest, checkpoint["state_dict"] = checkpoint["state_dict"], self._best["weights"]
            checkpoint["training"] = {"weights": latest, "best": self._best_scheduled}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer: Any = attached_trainer(self)
        if trainer and trainer.state.fn == "fit" and (training := checkpoint.get("training")):
            checkpoint["state_dict"], data = training["weights"], trainer.datamodule
            if data.same_split(checkpoint.get(type(data).__qualname__)):
                self._best = self._best_scheduled = training["best"]
        super().on_load_checkpoint(checkpoint)
