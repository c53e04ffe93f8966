"""What the recipes for signals have in common."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe
from torchnerv.cli.runs.hints import command_for, unused_output
from torchnerv.errors import UserError


def fill_in(model: Config, facts: dict[str, Any]) -> None:
    """Put what the data has into the model's settings, and refuse a setting that differs."""
    for key, value in facts.items():
        if (own := model.get(key)) not in (None, value):
            raise UserError(f"model.{key} is {own}, but the data has {value}")
        model[key] = value


class SignalRecipe(Recipe):
    """A recipe whose model is a `SignalModel`, with what it knows of the data in its arguments."""

    output: ClassVar[str]
    """A name for the file that `predict` writes, which must have this suffix."""

    beside: ClassVar[tuple[str, ...]] = ()
    """The suffixes of the files that it writes beside that one, under the same name."""

    @abstractmethod
    def predict(self, model: Any, stored: Config, given: Config, output: Path) -> str:
        """Write the model's results for `data.path`, and return a line that says what they are.

        Args:
            model: On its device and in evaluation mode.
            stored, given: The run's section `data`, and the keys of it that were typed.
            output: Its folder exists, and it may be replaced.
        """

    def task_options(self) -> dict[str, Any]:
        return {}

    def next_command(self, folder: Path) -> str:
        return f"Use it:     {command_for('predict', folder, unused_output(self.output, folder))}"
