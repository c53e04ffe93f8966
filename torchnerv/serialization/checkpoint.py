"""The checkpoint format: Lightning's dict, with our own entry under `"torchnerv"`.

Version 1 of that entry holds plain values only:

- `format_version`: 1
- `config`: the run's resolved configuration, or None if the task was made in Python without one
- `vocabulary`: for a language model, its characters in the order of their ids
- `speech`: for a speech model, the fields of its `SpeechFacts`
- `images`: for an image model, the fields of its `ImageFacts`
- `parts`: the specs of the model, loss, optimizer and scheduler that `config` does not build
- `arguments`: what a task's constructor was called with, if it is the user's own
- `dtype`: that of the model's weights, unless it is float32 or was the trainer's choice
- `lr`: the rate that the task's attribute `lr` gave the optimizer
- `ranks`: for each rank, the carried recurrent `state` and the random generators' states `rng`
"""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._aliases import current_backend, current_path
from torchnerv.errors import UserError
from torchnerv.models.output_units import add_stored_denormalize
from torchnerv.models.vocabulary import Vocabulary
from torchnerv.nn import pack_binary
from torchnerv.serialization import safetensors, specs
from torchnerv.serialization.metadata import ImageFacts, SpeechFacts

KEY = "torchnerv"
FORMAT_VERSION = 1


def saved_in(folder: Path) -> list[Path]:
    """The checkpoints that a run folder has, the newest first."""
    files = (folder / "checkpoints" / name for name in ("last.ckpt", "best.ckpt"))
    return [file for file in files if file.exists()]


def require_same_classes(contents: dict[str, Any], kind: str, facts: Any) -> None:
    """`kind` is `"speech"` or `"images"`."""
    stored = contents[KEY].get(kind)
    if stored and facts and stored["classes"] != facts.classes:
        raise UserError(
            f"the checkpoint has other classes: give the data `facts=Checkpoint.read(path).{kind}`"
        )


def _unpickled(file: Path) -> Any:
    with file.open("rb") as stream:
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # an unpickler fails on other files in every possible way
            kind = (
                "holds more than tensors and plain values, or is no checkpoint"
                if isinstance(error, pickle.UnpicklingError)
                else "is cut off, or is no checkpoint"
            )
            raise UserError(f"{file} {kind}") from error


def _exported(file: Path) -> dict[str, Any]:
    entry, weights = safetensors.read(file)
    return {KEY: entry, "state_dict": {f"model.{name}": value for name, value in weights.items()}}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    contents: dict[str, Any]

    def __post_init__(self) -> None:
        """Give the classes and backends in the stored specs their current names."""
        for spec in filter(specs.is_spec, specs.specs_in(self.contents[KEY])):
            spec["_target_"] = current_path(spec["_target_"])
            if isinstance(backend := spec.get("backend"), str):
                spec["backend"] = current_backend(backend)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Read a checkpoint, a run folder's last one, or an export. This runs none of its code."""
        file = Path(path).expanduser()
        if file.is_dir():
            file = next(iter(saved_in(file)), file / "checkpoints" / "last.ckpt")
        if not file.is_file():
            raise UserError(f"there is no checkpoint at {file}")
        contents = (_exported if file.suffix.lower() == safetensors.SUFFIX else _unpickled)(file)
        if not isinstance(contents, dict) or not isinstance(contents.get(KEY), dict):
            raise UserError(f"{file} was not written by torchnerv")
        if (version := contents[KEY].get("format_version")) != FORMAT_VERSION:
            raise UserError(
                f"{file} has format version {version}, and this torchnerv reads "
                f"{FORMAT_VERSION}: upgrade torchnerv"
            )
        return cls(file, contents)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.contents[KEY].get("vocabulary", ""))

    @property
    def speech(self) -> SpeechFacts | None:
        return SpeechFacts(**facts) if (facts := self.contents[KEY].get("speech")) else None

    @property
    def images(self) -> ImageFacts | None:
        return ImageFacts(**facts) if (facts := self.contents[KEY].get("images")) else None

    @property
    def is_export(self) -> bool:
        return self.path.suffix.lower() == safetensors.SUFFIX

    @property
    def weights(self) -> dict[str, Tensor]:
        """The model's state dict, without the task's."""
        entries = self.contents["state_dict"].items()
        return {k.removeprefix("model."): v for k, v in entries if k.startswith("model.")}

    def section(self, name: str, trust: bool) -> Any:
        """One entry of the stored configuration, checked unless it is trusted."""
        config = self.contents[KEY].get("config")
        if config is None:
            raise UserError(
                f"{self.path} does not describe its model: give the task a `config`, or build the "
                "model yourself and load `Checkpoint.read(path).weights`"
            )
        parts = self.contents[KEY].get("parts") or {}  # which the configuration does not build
        if (section := parts.get(name, config.get(name))) == "unknown" and name in parts:
            raise UserError(f"{self.path} does not describe its {name}: name it in the `config`")
        if trust is True:
            return section
        specs.require_known(section, specs.MODULES if name == "model" else specs.RECIPES)
        return specs.without_pipes(section)

    def model(self, trust: bool) -> nn.Module:
        model = specs.build(self.section("model", trust))
        add_stored_denormalize(model, self.weights)
        model = pack_binary(model) if self.is_export else model
        model.load_state_dict(self.weights, assign=True)
        return model


def load(path: str | os.PathLike[str], trust_checkpoint: bool = False) -> nn.Module:
    """Rebuild a checkpoint's model, on the CPU and in evaluation mode.

    A language model gets its `Vocabulary` as the attribute `vocabulary`, and a speech or image
    model its `SpeechFacts` or `ImageFacts` as `facts`.

    Args:
        path: A checkpoint, a run folder for its last one, or an exported `.safetensors` file.
        trust_checkpoint: Allow classes other than torchnerv's and `torch.nn`'s. The checkpoint can
            then run any code.

    Returns:
        The model with its weights. From an export, its binary convolutions are packed.

    Raises:
        UserError: There is no such file, torchnerv did not write it, it has another format version,
            it does not describe its model, or it names a class that needs `trust_checkpoint`.

    Example:
        >>> from lightning import Trainer
        >>> from torchnerv.tasks import Task
        >>> config = {"model": {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 2}}
        >>> from torchnerv.data import ShuffleBuffer
        >>> blocks = [{"inputs": torch.randn(4, 3), "targets": torch.tensor([0, 1, 1, 0])}]
        >>> batches = ShuffleBuffer(blocks, batch_size=2, buffer_size=4)
        >>> trainer = Trainer(max_steps=1, accelerator="cpu", barebones=True)
        >>> trainer.fit(Task(nn.Linear(3, 2), config=config), batches)
        >>> trainer.save_checkpoint("model.ckpt")
        >>> load("model.ckpt")
        Linear(in_features=3, out_features=2, bias=True)
    """
    checkpoint = Checkpoint.read(path)
    model: Any = checkpoint.model(trust_checkpoint)
    if checkpoint.vocabulary:
        model.vocabulary = checkpoint.vocabulary
    if facts := checkpoint.speech or checkpoint.images:
        model.facts = facts
    return model.eval()
