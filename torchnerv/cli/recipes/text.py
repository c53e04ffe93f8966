"""The character recipes."""

import math
import zlib
from pathlib import Path
from typing import Any

from torch import nn

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe, report_change
from torchnerv.cli.runs.hints import command_for
from torchnerv.cli.runs.settings import absolute
from torchnerv.data import TextDataModule
from torchnerv.errors import UserError
from torchnerv.models.sampling import sample
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build

MAX_CHARACTERS = 2**16


def _has_only_grown(data: TextDataModule, state: dict[str, Any], val_fraction: float) -> bool:
    """Whether the text begins with all of training's, whose length follows from its split."""
    if "split" not in state:
        return False
    shortest, longest = ((state["split"] + end) / (1 - val_fraction) for end in (0, 1))
    lengths = range(math.floor(shortest), math.ceil(longest) + 1)
    return any(zlib.crc32(data.ids[:n].numpy().data) == state["checksum"] for n in lengths)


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
        size = config["model"].get("vocab_size")
        if (most := max(len(data.vocabulary), size if type(size) is int else 0)) > MAX_CHARACTERS:
            raise UserError(
                f"a vocabulary of {most:,} characters is over the limit of {MAX_CHARACTERS:,}: "
                "check data.encoding and model.vocab_size"
            )
        if "vocab_size" not in config["model"]:
            return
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
        state = checkpoint.contents.get(type(data).__qualname__, {})
        if data.state_dict()["checksum"] != state.get("checksum"):
            if "path" not in given or absolute(given["path"]) == stored["path"]:
                grown = _has_only_grown(data, state, stored.get("val_fraction", data.val_fraction))
                report_change(data.source, given, held_out=not grown)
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
        return f"More text:  {command_for('sample', folder)}"
