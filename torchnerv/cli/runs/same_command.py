"""Tells the same command, given again, from another one for the same folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchnerv._aliases import current_path
from torchnerv.cli.overrides import Config
from torchnerv.cli.runs.hints import path_argument
from torchnerv.cli.runs.resume import PLACE, SECTIONS
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import KEY, Checkpoint, saved_in

_ABSENT = "not set"
_FILLED_IN = (
    "seed",
    "model.vocab_size",
    "model.input_size",
    "model.output_size",
    "model.sample_rate",
    "model.knobs",
    "model.ranges",
    "model.frames",
    *(f"model.{key}" for key in ("columns", "targets", "lookback", "horizon", "step", "unit")),
    "model.precision",
    "model.words",
)
_NAMES = ("$width", "$outputs", "$shape", "$channels")


def _left_open(key: str, value: Any) -> bool:
    """Whether the run has settled it: a seed to be drawn, or a size that follows from the data."""
    return (value is None and key in _FILLED_IN) or (key.startswith("model.") and value in _NAMES)


def _differences(key: str, new: Any, old: Any) -> Iterator[str]:
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        new, old = dict(enumerate(new)), dict(enumerate(old))
    if isinstance(new, dict) and isinstance(old, dict):
        for name in new | old:
            inner = f"{key}.{name}" if key else name
            yield from _differences(inner, new.get(name, _ABSENT), old.get(name, _ABSENT))
    elif key.endswith("_target_") and current_path(str(new)) == current_path(str(old)):
        return
    elif new != old and not _left_open(key, new):
        yield f"{key} is {old} there and {new} here"


def _training_settings(config: Config) -> Config:
    """Return the part of the configuration on which the trained weights depend."""
    trainer = {k: v for k, v in (config.get("trainer") or {}).items() if k not in PLACE}
    return {name: config.get(name) for name in (*SECTIONS, "origin")} | {"trainer": trainer}


def _difference(config: Config, checkpoint: Checkpoint) -> str | None:
    stored = checkpoint.contents[KEY].get("config") or {}
    return next(_differences("", _training_settings(config), _training_settings(stored)), None)


def is_same_run(config: Config, checkpoint: Checkpoint) -> bool:
    """Whether the configuration would train the checkpoint's run, with nothing changed."""
    return not _difference(config | {"origin": checkpoint.section("origin", True)}, checkpoint)


def resumed_alike(config: Config, checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint comes from a command that resumed its run just as this one does."""
    return bool(checkpoint.section("checkpoint", trust=False)) and not _difference(
        config, checkpoint
    )


def own_checkpoint(config: Config, folder: Path) -> Checkpoint | None:
    """Return the folder's newest checkpoint, if any. It must be of a run with this config."""
    if not (found := saved_in(folder)):
        return None
    try:
        checkpoint = Checkpoint.read(found[0])
    except UserError as error:
        cure = f"go on from {found[1].name}" if found[1:] else "start anew"
        raise UserError(f"{error}. Move it away to {cure}") from error
    if difference := _difference(config, checkpoint):
        raise UserError(
            f"{folder} holds a run already, and {difference}: choose another output_dir, or go on "
            f"from its end, on the same data, with {path_argument('checkpoint', folder)}"
        )
    return checkpoint
