"""A task from a checkpoint, with the arguments that it was trained with."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn

from torchnerv.errors import UserError
from torchnerv.serialization import specs
from torchnerv.serialization.checkpoint import KEY, Checkpoint
from torchnerv.serialization.describe import describe
from torchnerv.tasks.arguments import PARTS, STORED_APART, Missing, alike, has_our_constructor

_LIGHTNINGS = ("map_location", "hparams_file", "strict", "weights_only")
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float64": torch.float64}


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


def _spec_of(value: Any) -> list[Any]:
    """Return a part's spec in a list, which is empty if it has none. None is a spec too."""
    return [spec] if (spec := describe(value)) or value is None else []


class _Stored:
    """The arguments that a checkpoint can give to a class of task."""

    def __init__(self, kind: type, checkpoint: Checkpoint, trust: bool) -> None:
        self._checkpoint, self._trust, self.entry = checkpoint, trust, checkpoint.contents[KEY]
        self._ours = has_our_constructor(kind)
        self._parameters = [*inspect.signature(kind.__init__).parameters.values()][1:]  # type: ignore[misc]
        self._hyperparameters = {*checkpoint.contents.get("hyper_parameters", ())}

    def takes(self, name: str) -> bool:
        """Whether the constructor has this argument, or may have it among its `**options`."""
        if any(p.name == name for p in self._parameters):
            return True
        has_options = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        return has_options and (not self._ours or name in (*PARTS, "config"))

    def _lacks(self, name: str) -> str:
        return (
            f"{self._checkpoint.path} does not describe its {name}: pass {name}=... to "
            "load_from_checkpoint"
        )

    def _built(self, name: str, spec: Any) -> Any:
        if self._trust is not True:
            specs.require_known(spec, specs.MODULES if name == "model" else specs.RECIPES)
        return specs.build_part(name, spec)

    def _part(self, name: str) -> Any:
        """Build one of `PARTS`. Only the model is needed at once, so the others may be missing."""
        parts = self.entry.get("parts") or {}
        spec = ((self.entry.get("config") or {}) | parts).get(name, "")
        described = spec is None or specs.is_spec(spec)
        if name == "model":
            if not (described and spec):
                raise UserError(self._lacks(name))
            model, dtype = self._built(name, spec), _DTYPES.get(self.entry.get("dtype"))
            return model if dtype is None else model.to(dtype)
        if not described:
            return Missing(self._lacks(name))
        try:
            return self._built(name, spec)
        except UserError as error:
            return Missing(f"{error}. Or pass {name}=... to load_from_checkpoint", configured=True)

    def _argument(self, name: str, record: Any) -> Any:
        """Build one argument from its record, as `KeepsArguments` writes those."""
        if isinstance(record, dict):
            return self._built(name, record["value"])
        if record == "function":
            return Missing(self._lacks(name))
        if record == "object":
            raise UserError(self._lacks(name))
        if name in PARTS:
            return self._part(name)
        found = {
            "config": self.entry.get("config"),
            "facts": self._checkpoint.speech or self._checkpoint.images,
            "vocabulary": self._checkpoint.vocabulary,
        }[name]
        if not found and not self._ours and name in self.entry.get("arguments", {}):
            raise UserError(self._lacks(name))  # the constructor did not pass it on to ours
        return found

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return those that neither the caller nor Lightning's hyperparameters give.

        A constructor of the user's own gets those that it requires and those that it got in
        training. It may pass a loss of its own beside its `**options`, so it gets no others.
        """
        known = {*PARTS, *STORED_APART}
        required = {p.name for p in self._parameters if p.default is p.empty}
        if self._ours:
            records = dict.fromkeys(known, "stored")
        else:
            records = dict.fromkeys(known & required, "stored") | self.entry.get("arguments", {})
        wanted = {*filter(self.takes, records)} - {*given, *self._hyperparameters}
        if "model" in given and self._ours:
            wanted.discard("config")  # it may not be this model's
        return {name: self._argument(name, records[name]) for name in sorted(wanted)}

    def _part_to_keep(self, name: str, made: Any, asked: set[str]) -> Any:
        """Return a part that a user's constructor has `made` itself, or what must replace it.

        `asked` are the constructor's own arguments that the caller gave, perhaps to change it.
        """
        default = {"loss": nn.CrossEntropyLoss(), "optimizer": torch.optim.AdamW}.get(name)
        stored = self._part(name)
        now, then = _spec_of(made), _spec_of(default if stored is None else stored)
        is_default = alike(now, _spec_of(default))
        if "parts" not in self.entry and name not in (self.entry.get("config") or {}):
            return stored if is_default and self.takes(name) else made  # it records no parts
        if name == "optimizer" and "lr" in self.entry:  # a constructor may pass the found rate on
            now, then = ([spec | {"lr": None} for spec in each] for each in (now, then))
        if alike(now, then) or not asked.isdisjoint({"lr", *self._hyperparameters}):
            return made
        if is_default and not asked:
            return default if stored is None else stored
        if "arguments" in self.entry:  # the constructor got all that it did in training
            return made
        return Missing(
            f"the task's constructor has made another {name} than {self._checkpoint.path} was "
            f"trained with: pass {name}=..., or training's arguments, to load_from_checkpoint"
        )

    def complete(self, task: Any, arguments: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Give the task those of its parts that did not get through its constructor."""
        asked = given.keys() - {*PARTS, *STORED_APART, *_LIGHTNINGS}
        for name, made in zip(PARTS[1:], task._parts()[1:], strict=True):
            if name not in arguments:
                if (part := self._part_to_keep(name, made, asked)) is not made:
                    task._set_part(name, part)
            elif not self.takes(name):  # Lightning has dropped it
                task._set_part(name, arguments[name])


def rebuilt(
    kind: type, file: Any, given: dict[str, Any], trust: bool, load: Callable[..., Any]
) -> Any:
    """Return the task that `load` makes from the given arguments and the checkpoint's."""
    stored = _Stored(kind, _read(file, given.get("weights_only")), trust)
    arguments = stored.arguments(given) | given
    rate = None if stored.takes("lr") else arguments.pop("lr", None)
    task = load(**arguments)
    stored.complete(task, arguments, given)
    if {"optimizer", "lr", "learning_rate"}.isdisjoint(given):
        rate = stored.entry.get("lr")  # it was found for the stored optimizer alone
    if rate is not None:
        task._take_rate(rate)
    return task
