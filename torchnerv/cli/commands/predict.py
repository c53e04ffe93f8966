"""`torchnerv predict`: a model's labels or outputs for a recipe's or the user's own data."""

import pkgutil
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, Trainer
from torch import Tensor, nn

from torchnerv.cli.commands.outputs import flag, output_file, require_apart
from torchnerv.cli.launch.trainer import make_trainer
from torchnerv.cli.messages import note
from torchnerv.cli.overrides import Config, typed_data
from torchnerv.cli.recipes import recipe_for
from torchnerv.cli.recipes.images import GoRecipe
from torchnerv.cli.recipes.signals import SignalRecipe
from torchnerv.cli.recipes.text import TextRecipe
from torchnerv.cli.runs.fusing import fuse_if_asked
from torchnerv.cli.runs.hints import command_for, is_go_net
from torchnerv.cli.runs.stored.data import (
    SPLITS,
    TRANSFER_HOOKS,
    StoredData,
    like_weights,
    with_overrides,
)
from torchnerv.cli.runs.stored.new_data import split_with_every_row, typed_files
from torchnerv.cli.runs.stored.own_task import OwnTask
from torchnerv.cli.runs.stored.task import own_target
from torchnerv.data import LabelReader
from torchnerv.data.readers.cache import progress
from torchnerv.data.readers.files import expand
from torchnerv.data.readers.image_folder import image_files
from torchnerv.data.speech.batching import Batching
from torchnerv.data.speech.corpus import Corpus
from torchnerv.data.speech.frames import Frames
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.metadata import ImageFacts, SpeechFacts
from torchnerv.serialization.specs import build_loss
from torchnerv.tasks import row_files
from torchnerv.tasks.image_labels import write_image_labels
from torchnerv.tasks.prediction import (
    Predictor,
    write_array,
    write_labels,
    write_matrices,
    write_values,
)
from torchnerv.tasks.row_outputs import RowOutputs

_READING = ("allow_pipes", "num_bins", "encoding", "array")
_OPTIONS = ("level", "subtract_priors", "columns")  # each applies to one kind of data


def _recipes_own_hooks(checkpoint: Checkpoint, trust: bool) -> LightningDataModule | None:
    """Return a speech or image run's DataModule, if the user's subclass changes its batches."""
    if not own_target(checkpoint, "data"):
        return None
    section = checkpoint.section("data", trust)
    kind = pkgutil.resolve_name(section["_target_"])
    plain = LightningDataModule
    if all(getattr(kind, hook, None) in (None, getattr(plain, hook)) for hook in TRANSFER_HOOKS):
        return None
    (recipe := recipe_for(section)).for_evaluation(checkpoint, section, {})
    return recipe.data


def _model(
    config: Config,
    checkpoint: Checkpoint,
    trainer: Trainer,
    data: LightningDataModule | None = None,
) -> tuple[nn.Module, OwnTask | None]:
    """Return the model on its device, and what calls it if the user's own code has a say in that.

    Args:
        config: The command's.
        checkpoint: The run's.
        trainer: Says on which device the model runs.
        data: The DataModule, if the batches come from one.
    """
    trust = config["trust_checkpoint"]
    hooks = None if data is not None else _recipes_own_hooks(checkpoint, trust)
    if hooks is not None or own_target(checkpoint, "task"):
        own = OwnTask(checkpoint, trust, trainer, hooks if data is None else data)
        fuse_if_asked(own.task, config, checkpoint)
        return own.task.model, own
    model = checkpoint.model(trust).eval().to(trainer.strategy.root_device)
    fuse_if_asked(model, config, checkpoint)
    return model, None


def _frames(section: Config, facts: SpeechFacts) -> Frames:
    options = {key: section[key] for key in _READING if key in section}
    part = Corpus(**options).features(section["path"])
    if section.get("split"):
        part = part.split(section["split"])
    utt2spk = LabelReader(section["utt2spk"]) if section.get("utt2spk") else None
    frames = Frames(part.features, utt2spk, facts.speakers or {}, options)
    frames.require_like(facts, part.sample_rate)
    return frames


def _check_options(config: Config, facts: SpeechFacts, output: Path) -> None:
    if config["columns"]:
        raise UserError("columns does not apply to speech")
    if config["level"] not in (None, "frame", "utterance"):
        raise UserError(f"level must be frame or utterance, got {config['level']!r}")
    if config["level"] == "utterance" and output.suffix.lower() == ".ark":
        raise UserError("an archive has a row for each frame: level=utterance is for a .csv")
    if facts.regression and config["subtract_priors"]:
        raise UserError("a regression has no priors: leave subtract_priors out")


def _images(config: Config, checkpoint: Checkpoint, facts: ImageFacts, trainer: Trainer) -> None:
    output, data = output_file(config, {".csv": "labels"}), config["data"]
    foreign = [f"data.{k}" for k in typed_data(config) if k not in ("path", "batch_size")]
    if foreign := foreign + [key for key in _OPTIONS if config[key]]:
        raise UserError(f"{foreign[0]} does not apply to images")
    if data["path"] is None:
        raise UserError("data.path=... is required: image files, or a folder of them")
    folder = Path(str(data["path"])).expanduser()
    files = image_files(folder) if folder.is_dir() else [str(f) for f in expand(data["path"])]
    if not files:
        raise UserError(f"{folder} has no image")
    output.parent.mkdir(parents=True, exist_ok=True)
    model, own = _model(config, checkpoint, trainer)
    size, device = data["batch_size"] or 64, trainer.strategy.root_device
    write_image_labels(output, model, files, facts, size, device, own)
    note(f"Wrote {len(files):,} labels to {output}")


def _speech(config: Config, checkpoint: Checkpoint, facts: SpeechFacts, trainer: Trainer) -> None:
    output = output_file(config, {".csv": "a table", ".npy": "an array", ".ark": "Kaldi"})
    _check_options(config, facts, output)
    trust, device = config["trust_checkpoint"], trainer.strategy.root_device
    section = checkpoint.section("data", trust) | typed_data(config)
    if section["path"] is None:
        raise UserError("data.path=... is required")
    frames = _frames(section, facts)
    if output.exists() and any(map(output.samefile, frames.files)):
        raise UserError(f"{output} is part of the data: choose another output")
    priors = facts.log_priors.float().to(device) if config["subtract_priors"] else 0

    def finish(outputs: Tensor) -> Tensor:
        return outputs if facts.regression else outputs.log_softmax(-1) - priors

    batching = Batching(**{f.name: section[f.name] for f in fields(Batching) if f.name in section})
    model, own = _model(config, checkpoint, trainer)
    outputs = Predictor(model, batching, device, finish, own)(frames)
    scores = progress(outputs, "Predicting", len(frames))
    output.parent.mkdir(parents=True, exist_ok=True)
    level = config["level"] or ("utterance" if facts.per_utterance else "frame")
    if output.suffix.lower() == ".ark":
        write_matrices(output, scores, facts.outputs)
    elif output.suffix.lower() == ".npy":
        write_array(output, scores, facts.outputs, per_frame=level == "frame")
    elif facts.regression:
        write_values(output, scores, facts.outputs, per_frame=level == "frame")
    else:
        write_labels(output, scores, facts.classes, per_frame=level == "frame")
    note(f"Wrote {len(frames):,} utterances of {frames.block_sizes.sum():,} frames to {output}")


def _signals(
    config: Config, checkpoint: Checkpoint, recipe: SignalRecipe, trainer: Trainer
) -> None:
    output = output_file(config, {Path(recipe.output).suffix: "this recipe"})
    stored, given = checkpoint.section("data", config["trust_checkpoint"]), typed_data(config)
    foreign = [f"data.{key}" for key in given.keys() - stored.keys()]
    if foreign := foreign + [key for key in (*_OPTIONS, "split") if config[key]]:
        raise UserError(f"{foreign[0]} does not apply to this checkpoint's kind of data")
    if (stored | given)["path"] is None:
        raise UserError("data.path=... is required")
    for file in (output, *map(output.with_suffix, recipe.beside)):
        require_apart(
            output_file(config | {"output": file}, {file.suffix.lower(): ""}), [stored, given]
        )
    model, own = _model(config, checkpoint, trainer)
    if own:
        raise UserError(
            "this recipe predicts with the model alone, and would skip what the run's own task or "
            "data does: call the model of torchnerv.load in Python"
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    note(recipe.predict(model, stored, given, output))


def _own_data(config: Config, checkpoint: Checkpoint, trainer: Trainer, output: Path) -> StoredData:
    """Return the split that was asked for, or that has all of a typed file, or else the first."""
    if (split := config["split"]) not in (None, *SPLITS):
        raise UserError(f"split must be predict, test or val, got {split!r}")
    section = with_overrides(checkpoint, config["data"], config["trust_checkpoint"])
    require_apart(output, section)
    if split is None and (typed := " and ".join(typed_files(config["data"]))):
        split = split_with_every_row(checkpoint, section, trainer, typed)
    return StoredData(checkpoint, section, trainer, split)


def _own(config: Config, checkpoint: Checkpoint, trainer: Trainer) -> None:
    output = output_file(config, {".csv": "a table", ".npy": "raw outputs"})
    columns, trust = config["columns"], config["trust_checkpoint"]
    if foreign := [key for key in _OPTIONS if config[key] and key != "columns"]:
        raise UserError(f"{foreign[0]} applies only to speech")
    if columns not in (None, "labels", "values"):
        raise UserError(f"columns must be labels or values, got {columns!r}")
    if (raw := output.suffix.lower() == ".npy") and columns:
        raise UserError("a .npy file has the raw outputs: columns is for a .csv")
    with _own_data(config, checkpoint, trainer, output) as data:
        model, own = _model(config, checkpoint, trainer, data.module)
        note(f"Predicting on {data.name}")
        batches = like_weights(map(own.prepared, data.loader) if own else data, model)
        rows = RowOutputs(model, batches, data.by_rows, own)
        parts = iter(progress(rows, "Predicting", unit="parts"))
        if (first := next(parts, None)) is None:
            raise UserError(f"{data.name} has no rows")
        output.parent.mkdir(parents=True, exist_ok=True)
        if raw:
            count = row_files.write_npy(output, chain([first], parts))
        else:
            if own and own.by_predict_step:  # which need not return what the loss takes
                columns = columns or "values"
            loss = own.task.loss if own else build_loss(checkpoint.section("loss", trust))
            kind = _scores(loss, columns, rows.scores_classes)
            count = row_files.write_csv(output, chain([first], parts), kind)
    note(f"Wrote {count:,} rows to {output}")


def _scores(loss: Any, columns: str | None, scores_classes: bool | None) -> row_files.Scores:
    """Tell what the outputs stand for, from the user's word, the loss or else the targets."""
    if columns == "values":
        return "values"
    known = row_files.scores_for(loss)
    if columns == "labels":
        return "classes" if known in (None, "values") else known
    if known is None and scores_classes is None:
        note(
            "warning: neither the loss nor any targets say what the outputs are, so they are "
            "written as values. For classes, set columns=labels"
        )
    return known or ("classes" if scores_classes else "values")


def _other_command(config: Config, checkpoint: Checkpoint) -> str | None:
    """Return the command for a text or Go model, which this one does not serve."""
    trust = config["trust_checkpoint"]
    model, data = (checkpoint.section(name, trust) for name in ("model", "data"))
    recipe, source = recipe_for(data), Path(str(config["checkpoint"])).expanduser()
    if isinstance(recipe, TextRecipe) or (checkpoint.vocabulary and not data):
        return command_for("sample", source, trust=trust)
    if isinstance(recipe, GoRecipe) and is_go_net(model):
        return command_for("play", source, trust=trust)
    return None


def run(config: Config) -> None:
    checkpoint = Checkpoint.read(config["checkpoint"])
    flag(config, "subtract_priors")
    if (size := config["data"]["batch_size"]) is not None and (type(size) is not int or size < 1):
        raise UserError(f"data.batch_size must be a whole number from 1 up, got {size!r}")
    trainer = make_trainer(config["trainer"], devices=1, logger=False)
    if config["split"] and (checkpoint.speech or checkpoint.images):
        raise UserError("split is for your own DataModule. For a manifest's rows, set data.split")
    if checkpoint.speech:
        _speech(config, checkpoint, checkpoint.speech, trainer)
    elif checkpoint.images:
        _images(config, checkpoint, checkpoint.images, trainer)
    elif isinstance(
        recipe := recipe_for(checkpoint.section("data", config["trust_checkpoint"])), SignalRecipe
    ):
        _signals(config, checkpoint, recipe, trainer)
    elif command := _other_command(config, checkpoint):
        raise UserError(
            f"{checkpoint.path} holds no speech model and no image model. Use: {command}"
        )
    else:
        _own(config, checkpoint, trainer)
