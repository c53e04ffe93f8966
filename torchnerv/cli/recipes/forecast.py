"""The recipe `forecast`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.signals import SignalRecipe, fill_in
from torchnerv.cli.runs.settings import absolute
from torchnerv.data import ForecastDataModule
from torchnerv.data.signals.series import Series
from torchnerv.errors import UserError
from torchnerv.models import Forecaster
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build, classes_of
from torchnerv.utils.atomic import replacing
from torchnerv.utils.spreadsheet import csv_rows

_READING = ("path", "time", "encoding", "decimal", "date_order", "missing")
_OF_THE_MODEL = ("columns", "targets", "lookback", "horizon")
_MOST_PLOTTED = 8


def _require_step(series: Series, step: float, unit: str) -> None:
    if series.times.unit != unit or not math.isclose(series.times.step, step, rel_tol=0.02):
        raise UserError(
            f"{series.path} has a row every {series.times.step:g} {series.times.unit}, but the "
            f"model was trained on one every {step:g} {unit}"
        )


def _plot(series: Series, forecast: np.ndarray, past: int, file: Path) -> None:
    from matplotlib.figure import Figure

    shown = series.targets[:_MOST_PLOTTED]
    times = series.times.after_last(range(1 - past, len(forecast) + 1))
    times = times.tz_localize(None) if hasattr(times, "tz") else times
    history = np.where(series.known[-past:], series.values[-past:], np.nan)
    figure = Figure(figsize=(9, 1 + 1.4 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for axes, column, ahead in zip(panels, shown, forecast.T, strict=False):
        axes.plot(times[:past], history[:, column], label="table")
        axes.plot(times[past:], ahead, ".-", markersize=3, label="forecast")
        axes.set_ylabel(series.columns[column], parse_math=False)
    figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=2)
    panels[-1].set_xlabel(" ".join(series.time_names), parse_math=False)
    figure.autofmt_xdate()
    figure.savefig(file, format="png", dpi=100)


def _written(times: Any, columns: int) -> list[list[Any]]:
    """Return the cells of each time: a number, or ISO 8601 in as many parts as the table has."""
    if not hasattr(times, "tz"):
        return [[time] for time in times]
    dates = (times == times.normalize()).all() and len(times) > 1 and columns == 1
    return [[str(time.date())] if dates else str(time).split(" ", columns - 1) for time in times]


class ForecastRecipe(SignalRecipe):
    data: ForecastDataModule
    output, beside, keeps_best = "forecast.csv", (".png",), True
    metric_format = ".4g"  # the errors of a long trend are tiny in standard deviations
    _scale = None

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        if Forecaster not in classes_of(model := config["model"]):
            raise UserError("a table needs model=forecast, or a subclass of its Forecaster")
        known = start.section("model", trust=True) if start else {}  # nothing of it is built
        kept = _OF_THE_MODEL if config["checkpoint"] else ("lookback",)
        unsaid = {key: known.get(key) for key in kept if config["data"].get(key) is None}
        self.data = data = build(config["data"] | unsaid, seed=config["seed"])
        if not data.split[0]:
            raise UserError("data.split leaves no rows for training")
        self._scale, precision = data.statistics()
        series, self.tests = data.series, data.split[2] > 0
        facts = {"columns": series.columns, "targets": [series.columns[k] for k in series.targets]}
        facts |= {"lookback": data.lookback, "horizon": data.horizon}
        fill_in(model, facts | {"step": series.times.step, "unit": series.times.unit})
        model["precision"] = model.get("precision") or precision

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        model = checkpoint.section("model", trust=True)
        if fixed := given.keys() & set(_OF_THE_MODEL):
            raise UserError(f"data.{min(fixed)} is the model's, and only training can change it")
        state = checkpoint.contents.get(ForecastDataModule.__qualname__, {})
        own = state and ("path" not in given or absolute(given["path"]) == stored["path"])
        section = stored | {key: model[key] for key in _OF_THE_MODEL}
        self.data = data = build(section | {"split": state["split"] if own else [0, 1, 0]} | given)
        _require_step(data.series, model["step"], model["unit"])
        if own and "split" not in given and not data.same_split(state):
            raise UserError(
                f"{data.series.path} has changed since training, other than by new rows at its "
                "end: restore it, or choose the rows to score with data.split"
            )
        self.tests = data.split[2] > 0
        return self.summary()

    def task_options(self) -> dict[str, Any]:
        return {"season": self.data.season, "scale": self._scale}

    def summary(self) -> str:
        data = self.data
        return (
            f"{data.series}\nRows for training, validation and test: {data.split}. A window has "
            f"{data.lookback} rows and then {data.horizon}, and a season {data.season}"
        )

    @torch.no_grad()
    def predict(self, model: Any, stored: Config, given: Config, output: Path) -> str:
        if foreign := given.keys() - set(_READING):
            raise UserError(f"data.{min(foreign)} is settled by training, and does not apply here")
        reading = {key: value for key, value in (stored | given).items() if key in _READING}
        series = Series(**reading, columns=model.columns, targets=model.targets)
        if (length := len(series.values)) < (past := model.lookback):
            raise UserError(f"{series.path} has {length:,} rows, and the model needs {past:,}")
        _require_step(series, model.step, model.unit)
        if not (seen := series.known[-past:].any(0)).all():
            name = series.columns[seen.argmin()]
            raise UserError(f"{name} has no value in the last {past:,} rows of {series.path}")
        window = torch.from_numpy(series.values[None, -past:]).to(model.scale.device)
        forecast = model(window)[0].cpu().numpy()
        times = _written(series.times.after_last(range(model.horizon + 1)), len(series.time_names))
        names = [*series.time_names, *(series.columns[k] for k in series.targets)]
        with replacing(plot := output.with_suffix(".png")) as partial, csv_rows(output) as writer:
            _plot(series, forecast, min(past, max(4 * model.horizon, 48)), partial)
            writer.writerow(names)
            rows = zip(times[1:], forecast.astype(model.precision), strict=True)
            writer.writerows([*time, *values] for time, values in rows)
        return f"Read {series}\nWrote the next {model.horizon:,} rows to {output}, and drew {plot}"
