"""The convolutional recipes: images, and Go."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import Recipe, fill_placeholders, report_change, try_loss
from torchnerv.cli.runs.hints import command_for, is_go_net, unused_output
from torchnerv.models.go_points import POINTS
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build, build_loss


class _Convolutional(Recipe):
    def _evaluated(self, checkpoint: Checkpoint, stored: Config, given: Config, **more: Any) -> Any:
        """Training's own validation set, or another path's, or all that another path holds."""
        if self._make_evaluation_data(checkpoint, stored, given, **more):
            train, val = self.data.train, self.data.val
            report_change(val.source, given, train is not None and train.source == val.source)
        return self.data.val

    def write_results(self, folder: Path, task: Any) -> None:
        if getattr(task, "cosines", None) is None:
            return
        figure = Figure(figsize=(5.5, 4.5), layout="constrained")
        axes = figure.subplots()
        picture = axes.imshow(
            task.cosines.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest"
        )
        axes.set(xlabel="filter", ylabel="filter", title="The last convolution, on validation")
        figure.colorbar(picture, label="cosine between outputs")
        figure.savefig(folder / "correlation.png", dpi=110)


def _images(reader: Any) -> str:
    return f"{len(reader.chosen):,} images from {reader.source}"


class ImageRecipe(_Convolutional):
    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        kept = start.images if start and config["checkpoint"] else None
        self.data = build(config["data"], seed=config["seed"], facts=kept)
        shape, outputs = self.data.facts.shape, len(self.data.facts.classes)
        sizes = {"$shape": list(shape), "$channels": shape[0], "$outputs": outputs}
        config["model"] = fill_placeholders(config["model"], sizes)
        try_loss(build_loss(config["loss"]), outputs)

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        return _images(self._evaluated(checkpoint, stored, given, facts=checkpoint.images))

    def task_options(self) -> dict[str, Any]:
        return {"facts": self.data.facts}

    def summary(self) -> str:
        data, facts = self.data, self.data.facts
        return (
            f"{_images(data.train)}, {'x'.join(map(str, facts.shape))}, in {len(facts.classes):,} "
            f"classes\nValidation: {_images(data.val)}"
        )

    def next_command(self, folder: Path) -> str:
        if find_spec("safetensors") is None:
            return f"Score it:   {command_for('evaluate', folder)}"
        output = unused_output("model.safetensors", folder)
        return f"Export it:  {command_for('export', folder, output)}"


def _games(reader: Any) -> str:
    return f"{reader.block_sizes.sum():,} moves of {len(reader):,} games from {reader.source}"


class GoRecipe(_Convolutional):
    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        try_loss(build_loss(config["loss"]), POINTS)
        self.data = build(config["data"], seed=config["seed"])

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        return _games(self._evaluated(checkpoint, stored, given))

    def task_options(self) -> dict[str, Any]:
        return {}

    def summary(self) -> str:
        return f"{_games(self.data.train)}\nValidation: {_games(self.data.val)}"

    def next_command(self, folder: Path) -> str:
        if is_go_net(Checkpoint.read(folder).section("model", trust=True)):
            return f"Play it:    {command_for('play', folder)}"
        return f"Score it:   {command_for('evaluate', folder)}"
