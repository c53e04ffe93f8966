"""A DataModule of the user's."""

from pathlib import Path
from typing import Any

from lightning import LightningDataModule

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe
from torchnerv.cli.runs.hints import command_for
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build


class OwnRecipe(Recipe):
    def _build(self, section: Config) -> None:
        self.data = build(section)
        if not isinstance(self.data, LightningDataModule):
            raise UserError("data._target_ must name what makes a LightningDataModule")

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        self._build(config["data"])

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        self._build(stored | given)
        return f"the validation set of {stored['_target_']}"

    def task_options(self) -> dict[str, Any]:
        return {}

    def summary(self) -> str:
        return f"data from a {type(self.data).__name__}"

    def next_command(self, folder: Path) -> str:
        return f"Score it:   {command_for('evaluate', folder)}"
