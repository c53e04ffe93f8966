"""The files of a run, apart from its checkpoints."""

import csv
import json
from collections.abc import Mapping
from pathlib import Path

import yaml
from matplotlib.figure import Figure

from torchnerv.cli.overrides import Config
from torchnerv.cli.runs.hints import path_argument
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint, saved_in
from torchnerv.utils.atomic import replacing

Row = dict[str, float]


_RESULTS = ("metrics.json", "curves.png", "correlation.png")
_MARK = "# Written by torchnerv train.\n"


def last_checkpoint(folder: Path) -> Path:
    return folder / "checkpoints" / "last.ckpt"


def ends_with(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether that is the folder's last checkpoint, or its best where there is no last."""
    return any(map(checkpoint.path.samefile, saved_in(folder)[:1]))


def _write(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


def require_free(folder: Path, resumed: Checkpoint | None) -> None:
    """Refuse to write over a run, unless `resumed` is its end, or over someone else's files."""
    last, config = last_checkpoint(folder), folder / "config.yaml"
    if resumed and ends_with(folder, resumed):
        return
    if any(last.parent.glob("*.ckpt")):
        raise UserError(
            f"{folder} holds a run already: choose another output_dir, or go on from its end, on "
            f"the same data, with {path_argument('checkpoint', folder)}"
        )
    taken = [name for name in (config.name, "metrics.csv", *_RESULTS) if (folder / name).exists()]
    if taken and not (config.exists() and config.read_bytes().startswith(_MARK.strip().encode())):
        raise UserError(f"{folder} has a {taken[0]} of its own: choose another output_dir")


def begin(folder: Path, config: Config) -> None:
    """Write `config.yaml`, and remove the results that further training outdates."""
    folder.mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    _write(folder / "config.yaml", _MARK + text)
    for name in _RESULTS:
        (folder / name).unlink(missing_ok=True)


def _read_history(folder: Path) -> list[Row]:
    """The rows of `metrics.csv`, without their empty cells."""
    path = folder / "metrics.csv"
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True) if path.exists() else []
        lines = [line for line in lines if line.endswith("\n")]  # a kill can cut the last one off
        return [
            {key: float(cell) for key, cell in row.items() if cell} | {"step": int(row["step"])}
            for row in csv.DictReader(lines)
            if any(row.values())
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is no longer as training wrote it (numbers between commas, under one header): "
            "restore it, or move it away to start a new history"
        ) from error


def history_of(checkpoint: Checkpoint) -> list[Row]:
    """Return what was logged up to a checkpoint, if that still lies in its run folder."""
    folder = checkpoint.path.absolute().parent
    rows = _read_history(folder.parent) if folder.name == "checkpoints" else []
    return [row for row in rows if row["step"] < checkpoint.contents["global_step"]]


def write_results(folder: Path, metrics: Mapping[str, float], steps: int) -> None:
    """Draw `curves.png`, and then write `metrics.json`, which marks the results as complete."""
    history = [*_read_history(folder), {"step": steps - 1, **metrics}]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, style in (("train/loss", "-"), ("val/loss", "o-")):
        points = {row["step"] + 1: row[name] for row in history if name in row}
        axes.plot(list(points), list(points.values()), style, label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(folder / "curves.png", dpi=110)
    _write(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")


def read_results(folder: Path) -> dict[str, float] | None:
    """Return what `metrics.json` holds, or None if it is missing or damaged."""
    try:
        metrics = json.loads((folder / "metrics.json").read_text("utf-8-sig"))
        return {name: float(value) for name, value in metrics.items()}
    except (FileNotFoundError, AttributeError, TypeError, ValueError):
        return None
