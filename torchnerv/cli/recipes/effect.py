"""The recipe for audio effects."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes.base import report_change
from torchnerv.cli.recipes.signals import SignalRecipe
from torchnerv.cli.runs.hints import path_argument
from torchnerv.cli.runs.settings import absolute
from torchnerv.data import EffectDataModule
from torchnerv.data.readers.csv_manifest import SUFFIXES
from torchnerv.data.readers.files import kind
from torchnerv.data.signals.pairs import header_of, parts_of
from torchnerv.errors import UserError
from torchnerv.models import Effect
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build
from torchnerv.utils import extras
from torchnerv.utils.atomic import replacing

_CHUNK = 2**15  # samples that the model takes at once
_WAV_SAMPLES = 2**30 - 2**10  # of four bytes each, which a header can count


def _check_keys(data: Config) -> None:
    """Require two recordings, or else a manifest, which alone can have knobs."""
    listing = kind(Path(str(data["path"]))) in SUFFIXES
    if not isinstance(data["path"], str) or listing == isinstance(data["target"], str):
        raise UserError(
            "an effect needs data.path=input.wav with data.target=output.wav, or else only "
            "data.path=pairs.csv, a manifest with the columns path and target"
        )
    if data["knobs"] and not (listing and isinstance(data["knobs"], list)):
        raise UserError("knobs need a manifest as data.path, whose columns data.knobs lists")


def _check_knobs(model: Effect, values: Any) -> None:
    """Require a number for each of the model's knobs, within the range that it was trained on."""
    numbers = isinstance(values, list) and all(type(value) in (int, float) for value in values)
    if not numbers or len(values) != len(model.knobs):
        middles = [sum(ends) / 2 for ends in model.ranges.values()]
        raise UserError(
            f"the model's knobs are {model.knobs}: give a number for each in that order, as in "
            f"'data.knobs={middles}'"
        )
    for value, (name, (low, high)) in zip(values, model.ranges.items(), strict=True):
        if not low <= value <= high:
            raise UserError(f"the model knows {name} from {low} to {high}, not {value}")


@torch.no_grad()
def _played(model: Effect, samples: Tensor, knobs: list[float], state: Any) -> tuple[Tensor, Any]:
    """Return the outputs for `[T, channels]`, and the next state. None settles at those knobs."""
    state, parts = model.initial_state(samples.shape[1], knobs) if state is None else state, []
    for chunk in samples.split(_CHUNK):
        outputs, state = model(model.frames(chunk, knobs), state)
        parts.append(outputs[..., 0].float().cpu())
    return torch.cat(parts), state


class EffectRecipe(SignalRecipe):
    data: EffectDataModule
    output, metric_format = "processed.wav", ".4g"

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        section, resumed = config["data"], start if config["checkpoint"] else None
        _check_keys(section)
        options = {"seed": config["seed"], "sample_rate": config["model"].get("sample_rate")}
        stored = resumed and resumed.contents.get("EffectDataModule")
        self.data = data = build(section, stored=stored, **options)
        if not (pairs := data.pairs["train"]):
            raise UserError("nothing is left for training: check data.val_fraction, or the splits")
        if config["model"].get("knobs") not in (None, data.knobs):
            raise UserError(f"the model's knobs are {config['model']['knobs']}, not {data.knobs}")
        ranges = [[min(seen), max(seen)] for seen in zip(*(p.knobs for p in pairs), strict=True)]
        config["model"] |= {"sample_rate": data.sample_rate, "knobs": data.knobs, "ranges": ranges}

    def for_evaluation(self, checkpoint: Checkpoint, stored: Config, given: Config) -> str:
        model: Any = checkpoint.model(trust=True).eval()  # the command has checked its classes
        paths = {key: absolute(given[key]) for key in ("path", "target") if key in given}
        own = all(stored[key] == path for key, path in paths.items())
        other = {"val_fraction": 1, "delay": None} | ({"target": None} if "path" in paths else {})
        section = stored | {"knobs": model.knobs} | ({} if own else other) | given | paths
        _check_keys(section)
        if section["knobs"] != model.knobs:
            raise UserError(f"data.knobs does not apply: the model's knobs are {model.knobs}")
        state = checkpoint.contents.get("EffectDataModule")

        def guess(knobs: list[float], x: Tensor) -> Tensor:
            return _played(model, x[:, None], knobs, None)[0].T

        self.data = data = build(section, sample_rate=model.sample_rate, stored=state, guess=guess)
        if own and state and state["recordings"] != data.state_dict()["recordings"]:
            report_change(section["path"], given, data.held_out)
        return self.summary("val")

    def summary(self, stage: str = "train") -> str:
        data, delays = self.data, self.data.delays if len(set(self.data.delays)) > 1 else None
        seconds = sum(len(pair.inputs) for pair in data.pairs[stage]) / data.sample_rate
        line = f"{seconds:,.1f} s at {data.sample_rate} Hz, "
        line += f"with the target's delay of {delays or data.delays[0]} samples removed"
        line += f", and the knobs {', '.join(data.knobs)}" if data.knobs else ""
        return "\nwarning: ".join([line, *dict.fromkeys(data.notes)])

    def next_command(self, folder: Path) -> str:
        line = f"{super().next_command(folder)} {path_argument('data.path', self.data.first_file)}"
        knobs = self.data.pairs["train"][0].knobs
        return f"{line} 'data.knobs={knobs}'" if knobs else line

    def predict(self, model: Effect, stored: Config, given: Config, output: Path) -> str:
        file = Path(str((stored | given)["path"])).expanduser()
        if kind(file) in SUFFIXES:
            raise UserError(f"{file} is a manifest: give one recording as data.path")
        _check_knobs(model, knobs := given.get("knobs") or [])
        length, channels, rate = header_of(file, model.sample_rate)
        if length * channels > _WAV_SAMPLES:
            raise UserError(f"{file} would pass the 4 GB that a WAV file holds: split it")
        writing, state, peak = extras.require("soundfile", "audio").SoundFile, None, 0.0
        with (
            replacing(output) as to,
            writing(to, "w", rate, channels, "FLOAT", format="WAV") as wav,
        ):
            for part in parts_of(file):
                played, state = _played(model, torch.from_numpy(part), knobs, state)
                wav.write(played.numpy())
                peak = max(peak, float(played.abs().max()))
        line = f"Wrote {wav.frames:,} samples to {output}"
        over = f"\nwarning: its peak is {peak:.2f}. The file keeps that, but a player may clip at 1"
        return line + over if peak > 1 else line
