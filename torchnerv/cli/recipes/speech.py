"""The speech recipes."""

from pathlib import Path
from typing import Any

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe, fill_placeholders, report_change, try_loss
from torchnerv.cli.runs.hints import command_for, unused_output
from torchnerv.data import SpeechDataModule
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build, build_loss
from torchnerv.serialization.torch_losses import torch_class
from torchnerv.tasks.regression import is_distance


class SpeechRecipe(Recipe):
    data: SpeechDataModule

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        loss, network = build_loss(config["loss"]), "connections" in config["model"]
        if network and config["data"].get("chunk_size") is None:
            raise UserError(
                "a Network takes steps in lanes: set data.chunk_size, and data.context=null, as "
                "experiment=speech_lstm does"
            )
        self.data = build(
            config["data"],
            seed=config["seed"],
            regression=is_distance(loss),
            facts=start.speech if start and config["checkpoint"] else None,
        )
        facts, self._padding = self.data.facts, self.data.padding_share(world_size)
        model = config["model"] = fill_placeholders(
            config["model"], {"$width": facts.width, "$outputs": facts.outputs}
        )
        sizes = {"input_size": facts.width, "output_size": facts.outputs}
        for key, size in (sizes | {"frames": sum(self.data.batching.context or ()) + 1}).items():
            if key in model and model[key] not in (None, size):
                raise UserError(f"model.{key} is {model[key]}, but the data needs {size}")
            if key in model:
                model[key] = size
        if self.data.batching.chunk_size is None or torch_class(loss):  # another gets whole lanes
            try_loss(loss, facts.outputs, facts.regression)

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        if labels := given.pop("labels", None):
            given["val_labels"] = labels
        changed = self._make_evaluation_data(checkpoint, stored, given, facts=checkpoint.speech)
        data = self.data
        if changed:
            report_change(data.val_name, given, held_out=_share_has_moved(data, checkpoint))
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
        output = "values.csv" if self.data.facts.regression else "labels.csv"
        return f"Use it:     {command_for('predict', folder, unused_output(output, folder))}"


def _share_has_moved(data: SpeechDataModule, checkpoint: Checkpoint) -> bool:
    """Whether validation is a share of a set whose other part is not the one that was trained on.

    The classes' counts tell. The features' checksum may differ by another machine's rounding.
    """
    stored = checkpoint.speech.class_counts if checkpoint.speech else None
    if stored is None or data.train is None or not data.val_name.startswith("a share of"):
        return False
    counts = data.train.survey.class_counts.tolist()
    return counts != stored.tolist()[: len(counts)]


def _amount(frames: Any) -> str:
    trimmed = f" ({frames.trimmed:,} trimmed)" if frames.trimmed else ""
    return f"{len(frames):,} utterances{trimmed} of {frames.block_sizes.sum():,} frames"
