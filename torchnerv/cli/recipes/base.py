"""What a recipe must say, and the parts of a configuration that several fill in."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchnerv.cli.messages import note
from torchnerv.cli.overrides import Config
from torchnerv.cli.runs.settings import absolute
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build
from torchnerv.utils.trees import mapped


class Recipe(ABC):
    """What the commands do differently for one kind of data."""

    data: Any

    keeps_best = False
    """Whether training ends with the weights of its best validation, in place of its last."""

    metric_format = ".4f"

    tests = False
    """Whether the data has a test set, whose metrics are reported beside validation's."""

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
        """Return a line that describes the training data."""

    @abstractmethod
    def next_command(self, folder: Path) -> str:
        """Return a line with a command that uses the folder's checkpoint, and runs as printed."""

    def showcase(self, config: Config, model: nn.Module) -> str:
        """Return what to print of the trained model before its metrics."""
        return ""

    def write_results(self, folder: Path, task: Any) -> None:  # noqa: B027
        """Further files for the run folder."""

    def _make_evaluation_data(
        self, checkpoint: Checkpoint, stored: Config, given: Config, **options: Any
    ) -> bool:
        """Make data that validates on the run's own set, or else on a path that was typed.

        Returns:
            Whether it is the run's own set, and has changed since training.
        """
        path = given.get("path", stored["path"])
        section = stored | given | {"path": stored["path"]}
        own = stored["path"] in (path, absolute(path))
        if not own or stored["val_path"]:  # the training set is not needed
            section |= {"path": None, "val_path": stored["val_path"] if own else path}
        self.data = build(section, **options)
        state = checkpoint.contents.get(type(self.data).__qualname__)
        return bool(own and state and not self.data.same_split(state))


def fill_placeholders(spec: Config, values: dict[str, Any]) -> Config:
    """Return a config section with values in place of names like `$outputs`."""
    return mapped(lambda text: values.get(text, text), str, spec)


def report_change(source: object, given: Config, held_out: bool) -> None:
    """Say that the run's own validation set has changed, or refuse it if training may have seen it.

    Args:
        source: Where it comes from.
        given: The keys of `data` that were typed.
        held_out: Whether it is a share of the training data, which moves when that changes.
    """
    if held_out and "val_fraction" not in given:
        raise UserError(
            f"{source} has changed since training, so its validation share may have data that was "
            "trained on: restore it, give other data as data.path, or choose that share all the "
            "same with data.val_fraction"
        )
    note(f"warning: the validation set from {source} has changed since training")


def try_loss(loss: Any, width: int, regression: bool = False) -> None:
    outputs = torch.zeros(2, width)
    try:
        if loss is not None:
            loss(outputs, outputs if regression else torch.zeros(2, dtype=torch.int64))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        kind = "real targets" if regression else "classes"
        raise UserError(f"the loss cannot score {width} {kind}: {error}") from error
