"""`torchnerv predict`: labels as CSV, or a speech model's log posteriors as a Kaldi archive."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor

from torchnerv.cli.outputs import flag, output_file
from torchnerv.cli.overrides import Config
from torchnerv.cli.trainer import make_trainer, note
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
from torchnerv.tasks.image_labels import write_image_labels
from torchnerv.tasks.prediction import Predictor, write_labels, write_matrices

_READING = ("allow_pipes", "num_bins", "encoding", "array")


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
    if config["level"] not in (None, "frame", "utterance"):
        raise UserError(f"level must be frame or utterance, got {config['level']!r}")
    if config["level"] == "utterance" and output.suffix.lower() == ".ark":
        raise UserError("an archive has a row for each frame: level=utterance is for a .csv")
    if facts.regression and (output.suffix.lower() == ".csv" or config["subtract_priors"]):
        raise UserError("a regression has no labels or priors: output=NAME.ark takes its values")


def _images(config: Config, checkpoint: Checkpoint, facts: ImageFacts, device: Any) -> None:
    output, data = output_file(config, {".csv": "labels"}), config["data"]
    foreign = [f"data.{k}" for k in data if k not in ("path", "batch_size") and data[k] is not None]
    if foreign := foreign + [key for key in ("level", "subtract_priors") if config[key]]:
        raise UserError(f"{foreign[0]} does not apply to images")
    if data["path"] is None:
        raise UserError("data.path=... is required: image files, or a folder of them")
    folder = Path(str(data["path"])).expanduser()
    files = image_files(folder) if folder.is_dir() else [str(f) for f in expand(data["path"])]
    if not files:
        raise UserError(f"{folder} has no image")
    output.parent.mkdir(parents=True, exist_ok=True)
    model = checkpoint.model(config["trust_checkpoint"]).eval().to(device)
    write_image_labels(output, model, files, facts, data["batch_size"] or 64, device)
    note(f"Wrote {len(files):,} labels to {output}")


def _speech(config: Config, checkpoint: Checkpoint, facts: SpeechFacts, device: Any) -> None:
    output = output_file(config, {".csv": "labels", ".ark": "posteriors"})
    _check_options(config, facts, output)
    trust = config["trust_checkpoint"]
    given = {key: value for key, value in config["data"].items() if value is not None}
    section = checkpoint.section("data", trust) | given
    if section["path"] is None:
        raise UserError("data.path=... is required")
    frames = _frames(section, facts)
    if output.exists() and any(map(output.samefile, frames.files)):
        raise UserError(f"{output} is part of the data: choose another output")
    priors = facts.log_priors.float().to(device) if config["subtract_priors"] else 0

    def finish(outputs: Tensor) -> Tensor:
        return outputs if facts.regression else outputs.log_softmax(-1) - priors

    batching = Batching(**{f.name: section[f.name] for f in fields(Batching) if f.name in section})
    outputs = Predictor(checkpoint.model(trust), batching, device, finish)(frames)
    scores = progress(outputs, "Predicting", len(frames))
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.suffix.lower() == ".ark":
        write_matrices(output, scores, facts.outputs)
    else:
        level = config["level"] or ("utterance" if facts.per_utterance else "frame")
        write_labels(output, scores, facts.classes, per_frame=level == "frame")
    note(f"Wrote {len(frames):,} utterances of {frames.block_sizes.sum():,} frames to {output}")


def run(config: Config) -> None:
    checkpoint = Checkpoint.read(config["checkpoint"])
    flag(config, "subtract_priors")
    if (size := config["data"]["batch_size"]) is not None and (type(size) is not int or size < 1):
        raise UserError(f"data.batch_size must be a whole number from 1 up, got {size!r}")
    device = make_trainer(config["trainer"], devices=1, logger=False).strategy.root_device
    if checkpoint.speech:
        _speech(config, checkpoint, checkpoint.speech, device)
    elif checkpoint.images:
        _images(config, checkpoint, checkpoint.images, device)
    else:
        raise UserError(
            f"{checkpoint.path} holds no speech model and no image model. For text, use torchnerv "
            "sample, and for Go, torchnerv play"
        )
