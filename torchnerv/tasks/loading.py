"""A task's arguments on their way into a checkpoint, and out of it."""

import inspect
import pprint
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from torchnerv.errors import UserError
from torchnerv.serialization import specs
from torchnerv.serialization.checkpoint import KEY, Checkpoint
from torchnerv.serialization.describe import describe

PARTS = ("model", "loss", "optimizer", "scheduler")


def described_parts(values: Sequence[Any], config: dict[str, Any] | None) -> dict[str, Any]:
    """Return specs for the values of `PARTS` that `config` does not name, where they have any."""
    parts = {k: v for k, v in zip(PARTS, values, strict=True) if k not in (config or {})}
    found = {name: describe(value) for name, value in parts.items()}
    return {name: spec for name, spec in found.items() if spec or parts[name] is None}


def _read(file: Any, weights_only: bool | None) -> Checkpoint:
    """Read from wherever Lightning can, which includes URLs and open files."""
    if isinstance(file, str | Path):
        contents = TorchCheckpointIO().load_checkpoint(file, weights_only=weights_only)
    else:
        start = file.tell()
        contents = torch.load(file, "cpu", weights_only=weights_only)
        file.seek(start)
    if not isinstance(contents, dict) or KEY not in contents:
        raise UserError(f"{file} was not written by a task of torchnerv's")
    return Checkpoint(Path(str(file)), contents)


def _built(checkpoint: Checkpoint, name: str, trust: bool) -> Any:
    entry = checkpoint.contents[KEY]
    described = (entry.get("parts") or {}) | (entry.get("config") or {})
    if name not in described:
        raise UserError(f"{checkpoint.path} does not describe its {name}: pass {name}=...")
    if trust is not True:
        specs.require_known(described[name], specs.MODULES if name == "model" else specs.RECIPES)
    return (specs.build_loss if name == "loss" else specs.build)(described[name])


def _is_ours(task: type) -> bool:
    """Whether a class has one of torchnerv's constructors."""
    owner = next(kind for kind in task.__mro__ if "__init__" in vars(kind))
    return owner.__module__.startswith("torchnerv.")


def _left_to_us(task: type) -> set[str]:
    """Return the arguments that a class takes. Of a user's `**options` nothing is known: its
    constructor may pass a loss of its own beside them."""
    parameters = inspect.signature(task).parameters.values()
    names = {p.name for p in parameters}
    if _is_ours(task):
        return names | {*PARTS, "config"}
    return {p.name for p in parameters if p.default is p.empty}


def _stored_arguments(
    task: type, checkpoint: Checkpoint, given: Mapping[str, Any], trust: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments that the caller left to the checkpoint, and the parts it lacks."""
    wanted = _left_to_us(task) - {*given, *checkpoint.contents.get("hyper_parameters", ())}
    found = {
        "config": checkpoint.contents[KEY].get("config"),
        "vocabulary": checkpoint.vocabulary,
        "facts": checkpoint.speech or checkpoint.images,
    }
    if "model" not in wanted:  # so the stored configuration may not be that of the model
        del found["config"]
    defaults = []
    for name in (name for name in PARTS if name in wanted):
        try:
            found[name] = _built(checkpoint, name, trust)
        except UserError:
            if name == "model":
                raise
            defaults.append(name)
    return {name: value for name, value in found.items() if name in wanted}, defaults


def _changed_parts(task: Any, checkpoint: Checkpoint, names: set[str], trust: bool) -> list[str]:
    """Return those parts that a user's constructor has made otherwise than they were stored."""
    entry, changed = checkpoint.contents[KEY], []
    now = described_parts(task._parts(), None)
    for name in (name for name in PARTS[1:] if name in names):
        if "parts" not in entry and name not in (entry.get("config") or {}):
            continue  # version 0.1 stored no parts
        try:
            then = [describe(_built(checkpoint, name, trust))]
        except UserError:
            then = []
        pair = [then, [now[name]] if name in now else []]
        if name == "optimizer" and "lr" in entry:  # a constructor may pass the found rate on
            pair = [[spec | {"lr": None} for spec in each if spec] for each in pair]
        if pprint.pformat(pair[0]) != pprint.pformat(pair[1]):  # `==` cannot compare tensors
            changed.append(name)
    return changed


def _takes_lr(task: type) -> bool:
    """Whether `lr` is, or may be, an argument of a user's constructor."""
    parameters = inspect.signature(task).parameters.values()
    return not _is_ours(task) and any(p.name == "lr" or p.kind is p.VAR_KEYWORD for p in parameters)


def rebuilt(
    kind: type, file: Any, given: dict[str, Any], trust: bool, load: Callable[..., Any]
) -> Any:
    """Return the task that `load` makes from the given arguments and the checkpoint's."""
    checkpoint = _read(file, given.get("weights_only"))
    arguments, lost = _stored_arguments(kind, checkpoint, given, trust)
    arguments |= given
    rate = None if _takes_lr(kind) else arguments.pop("lr", None)
    task = load(**arguments)
    # Other hyperparameters than the stored ones are meant to change the task.
    if given.keys().isdisjoint({"lr", *checkpoint.contents.get("hyper_parameters", ())} - {*PARTS}):
        lost += _changed_parts(task, checkpoint, {*PARTS} - {*arguments, *lost}, trust)
    if lost:
        warnings.warn(
            f"the task gets the default {', '.join(lost)}, which may not be training's: "
            f"pass {lost[0]}=..., or trust_checkpoint=True if its config names your own class",
            stacklevel=3,
        )
    if {"optimizer", "lr", "learning_rate"}.isdisjoint([*given, *lost]):
        rate = checkpoint.contents[KEY].get("lr")  # it was found for the stored optimizer alone
    if rate is not None:
        task._take_rate(rate)
    return task
