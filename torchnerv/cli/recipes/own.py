"""A DataModule of the user's."""

from pathlib import Path
from typing import Any

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe
from torchnerv.cli.runs.hints import command_for
from torchnerv.cli.runs.stored.data import build_data
from torchnerv.serialization.checkpoint import Checkpoint


class OwnRecipe(Recipe):
    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        self.data = build_data(config["data"])

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        self.data = build_data(stored | given)
        return f"the validation set of {stored['_target_']}"

    def task_options(self) -> dict[str, Any]:
        return {}

    def summary(self) -> str:
        return f"data from a {type(self.data).__name__}"

    def next_command(self, folder: Path) -> str:
        return f"Score it:   {command_for('evaluate', folder)}"
