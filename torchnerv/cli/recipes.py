"""What `train` and `evaluate` do differently for text and for speech."""

import pkgutil
import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchnerv.checkpoint import Checkpoint
from torchnerv.cli.overrides import Config
from torchnerv.cli.settings import absolute
from torchnerv.cli.trainer import note
from torchnerv.data import SpeechDataModule, TextDataModule
from torchnerv.errors import UserError
from torchnerv.sampling import sample
from torchnerv.specs import build
from torchnerv.speech_facts import SpeechFacts

_REGRESSIONS = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)


def build_loss(spec: Any) -> Any:
    """Class weights are a list in a configuration, and a tensor to torch."""
    lists = [k for k in ("weight", "pos_weight") if isinstance((spec or {}).get(k), list)]
    try:
        weights = {key: torch.tensor(spec[key], dtype=torch.float32) for key in lists}
    except (TypeError, ValueError) as error:
        raise UserError(f"loss.{lists[0]} must be a list of numbers") from error
    return build(spec, **weights)


class Recipe(ABC):
    data: Any

    @abstractmethod
    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        """Make the data, and fill in the model's sizes that `config` leaves to it."""

    @abstractmethod
    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        """Make the data from the stored section and the keys typed. Returns what is evaluated."""

    @abstractmethod
    def task_options(self) -> dict[str, Any]: ...

    @abstractmethod
    def summary(self) -> str:
        """Of the training data."""

    @abstractmethod
    def next_command(self, folder: Path) -> str: ...

    def showcase(self, config: Config, model: nn.Module) -> str:
        """What to print of the trained model before its metrics."""
        return ""


class TextRecipe(Recipe):
    data: TextDataModule

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        self.data = data = build(
            config["data"],
            seed=config["seed"],
            vocabulary=start and start.vocabulary,
            extend_vocabulary=not config["checkpoint"],
        )
        data.require_training_text(world_size)
        if "vocab_size" not in config["model"]:
            return
        size = config["model"]["vocab_size"]
        if size is None:
            config["model"]["vocab_size"] = len(data.vocabulary)
        elif not isinstance(size, int) or size < len(data.vocabulary):
            raise UserError(
                f"model.vocab_size is {size}, but the text needs {len(data.vocabulary)}: "
                "raise it, or leave it null"
            )

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        options = {"vocabulary": checkpoint.vocabulary, "extend_vocabulary": False}
        self.data = data = build(stored | given, **options)
        trained_on = checkpoint.contents.get(type(data).__qualname__, {}).get("checksum")
        if data.state_dict()["checksum"] != trained_on:
            if "path" not in given or absolute(given["path"]) == stored["path"]:
                note(
                    f"warning: {data.source} has changed since training, and its end may not be new"
                )
            elif "val_fraction" not in given:
                data.val_fraction = 1  # the model has seen none of this text
        part = "all" if data.split == 0 else "the last"
        return f"{part} {len(data.ids) - data.split:,} characters of {data.source}"

    def task_options(self) -> dict[str, Any]:
        return {"vocabulary": self.data.vocabulary}

    def summary(self) -> str:
        data = self.data
        return f"{len(data.ids):,} characters ({len(data.vocabulary)} distinct) from {data.source}"

    def showcase(self, config: Config, model: nn.Module) -> str:
        options = {"length": config["sample_length"], "seed": config["seed"]}
        return f"\n{''.join(sample(model.eval(), self.data.vocabulary, **options))}\n"

    def next_command(self, folder: Path) -> str:
        return f"More text:  torchnerv sample checkpoint={shlex.quote(str(folder))}"


class SpeechRecipe(Recipe):
    data: SpeechDataModule

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        loss = build_loss(config["loss"])
        self.data = build(
            config["data"],
            seed=config["seed"],
            regression=isinstance(loss, _REGRESSIONS),
            facts=start.speech if start and config["checkpoint"] else None,
        )
        facts, self._padding = self.data.facts, self.data.padding_share(world_size)
        model = config["model"] = _filled(
            config["model"], {"$width": facts.width, "$outputs": facts.outputs}
        )
        sizes = {"input_size": facts.width, "output_size": facts.outputs}
        for key, size in (sizes | {"frames": sum(self.data.batching.context or ()) + 1}).items():
            if key in model and model[key] not in (None, size):
                raise UserError(f"model.{key} is {model[key]}, but the data needs {size}")
            if key in model:
                model[key] = size
        _try_loss(loss, facts)
        train: Any = self.data.train
        data, frames = config["data"], train.block_sizes.sum() // world_size
        if model.get("batch_norm") and frames % data["batch_size"] == 1 and not data["drop_last"]:
            raise UserError(
                "an epoch's last batch would be one frame, which batch norm cannot take: set "
                "data.drop_last=true"
            )

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        path, labels = given.pop("path", stored["path"]), given.pop("labels", None)
        section = stored | given | ({"val_labels": labels} if labels else {})
        own = stored["path"] in (path, absolute(path))
        if not own or stored["val_path"]:  # the training set is not needed
            section |= {"path": None, "val_path": stored["val_path"] if own else path}
        self.data = data = build(section, facts=checkpoint.speech)
        state = checkpoint.contents.get(type(data).__qualname__)
        if own and state and not data.same_split(state):
            note(f"warning: {data.val_name} is not as it was in training")
        return f"{_amount(data.val)} from {data.val_name}, labelled by {data.val_labels_name}"

    def task_options(self) -> dict[str, Any]:
        return {"facts": self.data.facts}

    def summary(self) -> str:
        data, facts = self.data, self.data.facts
        kind = "real targets" if facts.regression else "classes"
        padding = "" if self._padding is None else f", and {self._padding:.1%} padding"
        return (
            f"{_amount(data.train)}, {facts.width} wide, with {facts.outputs:,} {kind}{padding}\n"
            f"Validation: {_amount(data.val)} from {data.val_name}"
        )

    def next_command(self, folder: Path) -> str:
        output = "outputs.ark" if self.data.facts.regression else "labels.csv"
        return (
            f"Use it:     torchnerv predict checkpoint={shlex.quote(str(folder))} output={output}"
        )


def _filled(spec: Any, values: dict[str, int]) -> Any:
    if isinstance(spec, dict):
        return {key: _filled(value, values) for key, value in spec.items()}
    if isinstance(spec, list):
        return [_filled(value, values) for value in spec]
    return values.get(spec, spec)


def _try_loss(loss: Any, facts: SpeechFacts) -> None:
    outputs = torch.zeros(2, facts.outputs)
    try:
        if loss is not None:
            loss(outputs, outputs if facts.regression else torch.zeros(2, dtype=torch.int64))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        kind = "real targets" if facts.regression else "classes"
        raise UserError(f"the loss cannot score {facts.outputs} {kind}: {error}") from error


def _amount(frames: Any) -> str:
    trimmed = f" ({frames.trimmed:,} trimmed)" if frames.trimmed else ""
    return f"{len(frames):,} utterances{trimmed} of {frames.block_sizes.sum():,} frames"


def recipe_for(data: Config) -> Recipe:
    """By the class that the `data` section names."""
    try:
        speech = issubclass(pkgutil.resolve_name(data["_target_"]), SpeechDataModule)
    except (ImportError, AttributeError, KeyError, TypeError, ValueError):
        speech = False  # building it will say what is wrong
    return SpeechRecipe() if speech else TextRecipe()
