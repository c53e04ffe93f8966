"""The recipe for audio effects."""

import re
import shlex
from contextlib import ExitStack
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
from torchnerv.data.signals.pairs import knob_values, parts_of
from torchnerv.errors import UserError
from torchnerv.models import Effect
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build
from torchnerv.utils import extras
from torchnerv.utils.atomic import replacing

_CHUNK = 2**15  # samples that the model takes at once
_WAV_SAMPLES = 2**30 - 2**10  # of four bytes each, which a header can count


def _is_manifest(data: Config) -> bool:
    """Say whether `data.path` lists pairs, or else is one of two recordings."""
    listing = kind(Path(str(data["path"]))) in SUFFIXES
    if not isinstance(data["path"], str) or listing == isinstance(data["target"], str):
        raise UserError(
            "an effect needs data.path=input.wav with data.target=output.wav, or else only "
            "data.path=pairs.csv, a manifest with the columns path and target"
        )
    return listing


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
    output = "processed.wav"

    def for_training(self, config: Config, start: Checkpoint | None, world_size: int) -> None:
        section, resumed = config["data"], start if config["checkpoint"] else None
        if not _is_manifest(section):
            knob_values(section["knobs"], [])
        elif not isinstance(section["knobs"], list | None):
            raise UserError("in training, data.knobs names columns, as in data.knobs=[gain,tone]")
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
        section = stored | ({} if own else other) | given | paths
        listing = _is_manifest(section)
        if listing and "knobs" in given:
            raise UserError("data.knobs does not apply to a manifest, whose columns have them")
        section["knobs"] = model.knobs if listing else knob_values(given.get("knobs"), model.knobs)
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
        values = zip(self.data.knobs, self.data.pairs["train"][0].knobs, strict=True)
        knobs = ",".join(re.sub(r"([^\w.-])", r"\\\1", name) + f":{x}" for name, x in values)
        keys = [path_argument("data.path", self.data.files[0])]
        keys += [shlex.quote(f"data.knobs={{{knobs}}}")] if knobs else []
        return " ".join([super().next_command(folder), *keys])

    def predict(self, model: Effect, stored: Config, given: Config, output: Path) -> str:
        file = Path(str((stored | given)["path"])).expanduser()
        if kind(file) in SUFFIXES:
            raise UserError(f"{file} is a manifest: give one recording as data.path")
        knobs = knob_values(given.get("knobs"), model.knobs)
        for name, (low, high) in model.ranges.items():
            if not low <= knobs[name] <= high:
                raise UserError(f"the model knows {name} from {low} to {high}, not {knobs[name]}")
        soundfile, state, peak, sink = extras.require("soundfile", "audio"), None, 0.0, None
        with replacing(output) as partial, ExitStack() as stack:
            for part, rate in parts_of(file, model.sample_rate):
                if sink is None:  # floats, which nothing clips
                    sink = soundfile.SoundFile(
                        partial, "w", rate, part.shape[1], "FLOAT", format="WAV"
                    )
                    stack.enter_context(sink)
                if (sink.frames + len(part)) * sink.channels > _WAV_SAMPLES:
                    raise UserError(f"{file} would pass the 4 GB that a WAV file holds: split it")
                played, state = _played(model, torch.from_numpy(part), [*knobs.values()], state)
                sink.write(played.numpy())
                peak = max(peak, float(played.abs().max()))
            if sink is None:
                raise UserError(f"{file} has no samples")
        line = f"Wrote {sink.frames:,} samples to {output}"
        line += f", for each of {sink.channels} channels on its own" if sink.channels > 1 else ""
        over = f"\nwarning: its peak is {peak:.2f}. The file keeps that, but a player may clip at 1"
        return line + over if peak > 1 else line
