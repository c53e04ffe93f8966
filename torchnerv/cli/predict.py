"""`torchnerv predict`: a speech model's labels as CSV, or its log posteriors as a Kaldi archive."""

from dataclasses import fields
from pathlib import Path

from torch import Tensor

from torchnerv.checkpoint import Checkpoint
from torchnerv.cli.overrides import Config
from torchnerv.cli.trainer import make_trainer, note
from torchnerv.data import LabelReader
from torchnerv.data.readers.cache import progress
from torchnerv.data.speech.batching import Batching
from torchnerv.data.speech.corpus import Corpus
from torchnerv.data.speech.frames import Frames
from torchnerv.errors import UserError
from torchnerv.speech_facts import SpeechFacts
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
    for key in ("subtract_priors", "overwrite"):
        if not isinstance(config[key], bool):
            raise UserError(f"{key} must be true or false, got {config[key]!r}")
    if (size := config["data"]["batch_size"]) is not None and (type(size) is not int or size < 1):
        raise UserError(f"data.batch_size must be a whole number from 1 up, got {size!r}")
    if output.suffix.lower() not in (".csv", ".ark"):
        raise UserError(f"output must end in .csv for labels or .ark for posteriors, got {output}")
    if config["level"] not in (None, "frame", "utterance"):
        raise UserError(f"level must be frame or utterance, got {config['level']!r}")
    if config["level"] == "utterance" and output.suffix.lower() == ".ark":
        raise UserError("an archive has a row for each frame: level=utterance is for a .csv")
    if facts.regression and (output.suffix.lower() == ".csv" or config["subtract_priors"]):
        raise UserError("a regression has no labels or priors: output=NAME.ark takes its values")
    if output.exists() and not config["overwrite"]:
        raise UserError(f"{output} exists: choose another output, or set overwrite=true")


def run(config: Config) -> None:
    checkpoint, trust = Checkpoint.read(config["checkpoint"]), config["trust_checkpoint"]
    if (facts := checkpoint.speech) is None:
        raise UserError(f"{checkpoint.path} holds no speech model. For text, use torchnerv sample")
    _check_options(config, facts, output := Path(str(config["output"])).expanduser())
    given = {key: value for key, value in config["data"].items() if value is not None}
    section = checkpoint.section("data", trust) | given
    frames = _frames(section, facts)
    if output.exists() and any(map(output.samefile, frames.files)):
        raise UserError(f"{output} is part of the data: choose another output")
    device = make_trainer(config["trainer"], devices=1, logger=False).strategy.root_device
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
