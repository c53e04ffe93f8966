"""A table as windows of past rows, each with the rows that follow it."""

import math
import os
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.data.buffers.shuffle import ShuffleBuffer
from torchnerv.data.moments import Moments
from torchnerv.data.signals.series import Series
from torchnerv.errors import UserError
from torchnerv.utils.arguments import positive

STAGES = ("train", "val", "test")
_MOST = {"data.horizon": 2000, "data.lookback": 10_000, "the number of columns": 1000}
_HELD_OUT = 50_000  # the most rows that validation and test each get unasked
_SERIES_IN_BATCH, _SERIES_IN_VALIDATION = 256, 2**15  # a window has a series for each column
_FEWEST_IN_VALIDATION = 128  # windows


class ForecastDataModule(BufferDataModule):
    """Reads a table, splits it by time, and gives batches of windows in the table's own units.

    A batch has `"inputs"` of `[batch, lookback, columns]`, where a missing value is the one before
    it, and `"targets"` of `[batch, horizon, targets]`, where it is NaN. A window belongs to the
    part that has all its targets. The buffer shuffles the windows' places, so only a batch's
    windows ever exist, and validation takes a fixed sample of them if there are very many.

    Args:
        horizon, lookback, season: The rows to forecast, to look back on, and in one season. The
            last two follow by default from the table's step and length.
        split: The rows for training, validation and test, or their shares of the table.
        batch_size: Windows on each rank. By default there are fewer for more columns.
        path, reading: Those of `Series`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        horizon: int = 24,
        lookback: int | None = None,
        season: int | None = None,
        split: list[float] | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
        **reading: Any,
    ) -> None:
        super().__init__()
        self.horizon, self.seed = positive("data.horizon", horizon), seed
        self.series = series = Series(path, **reading)
        self.split = self._rows_of(split)
        self.season = series.times.season if season is None else positive("data.season", season)
        if lookback is None:
            wanted = max(min(14 * self.season, 2016), 2 * self.season, 3 * horizon, 112)
            lookback = max(min(wanted, (self.split[0] - horizon) // 3), season or 1, 2)
        self.lookback = positive("data.lookback", lookback)
        if self.season > lookback and season is not None:
            raise UserError(f"data.lookback={lookback} is shorter than data.season={season}")
        self.season = self.season if self.season <= lookback else 1
        for name, size in zip(_MOST, (horizon, lookback, len(series.columns)), strict=True):
            if size > _MOST[name]:
                raise UserError(f"{name} is {size:,}, over the limit of {_MOST[name]:,}")
        default = min(max(_SERIES_IN_BATCH // len(series.columns), 4), 64)
        self.batch_size = default if batch_size is None else positive("data.batch_size", batch_size)
        self.origins = {stage: self._origins(stage) for stage in STAGES}

    def _rows_of(self, split: Any) -> list[int]:
        rows = len(self.series.values)
        if split is None:
            each = max(min(round(0.15 * rows), _HELD_OUT), self.horizon)
            return [max(rows - 2 * each, 0), each, each]
        parts: list[Any] = split if isinstance(split, list) and len(split) == 3 else [None]
        if all(type(part) in (int, float) and part >= 0 for part in parts):
            if math.isclose(sum(parts), 1):
                return np.diff(np.rint(np.cumsum([0, *parts]) * rows).astype(int)).tolist()
            if all(type(part) is int for part in parts) and sum(parts) <= rows:
                return parts
        raise UserError(
            f"data.split must be [TRAIN,VAL,TEST], as shares that sum to 1 or as at most the "
            f"{rows:,} rows of {self.series.path}, got {split!r}"
        )

    def _origins(self, stage: str) -> np.ndarray:
        """Return the first target row of each of a part's windows that has a target to score."""
        series, part = self.series, STAGES.index(stage)
        start, stop = sum(self.split[:part]), sum(self.split[: part + 1])
        origins = np.arange(max(start, self.lookback), stop - self.horizon + 1)
        seen = np.append(0, series.known[:stop, series.targets].any(1).cumsum())
        origins = origins[seen[origins + self.horizon] > seen[origins]]
        origins = origins[origins > series.firsts[series.targets].min()]
        if not len(origins) and (stop > start or stage == "val"):
            raise UserError(
                f"the {stop - start:,} {stage} rows of {series.path} have no window of "
                f"{self.horizon} rows after {self.lookback}: use a longer table, lower "
                "data.horizon or data.lookback, or change data.split"
            )
        most = max(_SERIES_IN_VALIDATION // len(series.columns), _FEWEST_IN_VALIDATION)
        if stage == "val" and self.split[0] and len(origins) > most:
            return np.sort(np.random.default_rng(0).choice(origins, most, replace=False))
        return origins

    def statistics(self) -> tuple[Tensor, str]:
        """Return each column's standard deviation in training, and the precision that they need."""
        series, scales, precision = self.series, [], "float32"
        for k, name in enumerate(series.columns):
            values = series.values[: self.split[0], k][series.known[: self.split[0], k]]
            if not len(values):
                raise UserError(f"{name} has no value in the training rows: see data.columns")
            (moments := Moments(1)).add(values[:, None])
            scales.append(moments.std[0] if (changes := abs(np.diff(values))).any() else 1)
            if changes.any() and abs(values).max() > 1e5 * changes[changes > 0].mean():
                precision = "float64"
        return torch.tensor(scales, dtype=torch.float32), precision

    def _buffer(self, stage: str, **options: Any) -> ShuffleBuffer | None:
        if not len(origins := self.origins[stage]):
            return None
        size = self.batch_size * (1 if stage == "train" else 4)
        options |= {"batch_size": size, "buffer_size": max(len(origins), size), "seed": self.seed}
        options |= {"device": "cpu", "batch_device": "cpu"}  # where the table is
        return ShuffleBuffer([{"origins": origins}], **options)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> dict[str, Tensor]:
        """Gather the windows at the batch's `"origins"`."""
        series, origins = self.series, batch["origins"].numpy()[:, None]
        ahead = origins + np.arange(self.horizon)
        begun = (series.firsts < origins)[:, None]  # or else a column's first value would leak
        inputs = np.where(begun, series.values[origins + np.arange(-self.lookback, 0)], 0)
        targets = np.where(begun & series.known[ahead], series.values[ahead], np.nan)
        targets = targets[..., series.targets]
        return {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}

    def _split_identity(self) -> dict[str, Any]:
        rows = self.series.values[: sum(self.split)]
        return {"split": self.split, "checksum": zlib.crc32(np.ascontiguousarray(rows).data)}
