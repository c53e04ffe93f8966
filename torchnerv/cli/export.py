"""`torchnerv export`: the model alone, with one bit for each binary weight."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.cli.outputs import flag, output_file
from torchnerv.cli.overrides import DATA_PATHS, Config
from torchnerv.cli.stored_data import StoredData, like_weights, with_overrides
from torchnerv.cli.trainer import make_trainer, note
from torchnerv.data.buffers.base import sides
from torchnerv.errors import UserError
from torchnerv.models import CharRNN, GoNet, SpeechDNN
from torchnerv.models.go_points import SIZE
from torchnerv.nn import PackedConv2d, pack_binary
from torchnerv.nn.binary import stored_bytes
from torchnerv.serialization import onnx, safetensors
from torchnerv.serialization.checkpoint import FORMAT_VERSION, KEY, Checkpoint
from torchnerv.serialization.flat_model import BATCH, TIME, Axes
from torchnerv.tasks.calling import Caller
from torchnerv.tasks.row_outputs import has_lanes
from torchnerv.utils.trees import mapped

MAX_CHUNK_SIZE = 100_000  # steps, all of which the check of the graph runs
_SEQUENCES = {0: TIME, 1: BATCH}


def _safetensors(output: Path, checkpoint: Checkpoint, model: nn.Module) -> None:
    entry = {key: value for key, value in checkpoint.contents[KEY].items() if key != "ranks"}
    kept = {name: entry["config"].get(name) for name in ("name", "model", "task", "loss", "data")}
    kept["data"] = {k: None if k in DATA_PATHS else v for k, v in (kept["data"] or {}).items()}
    safetensors.write(output, entry | {"config": kept}, model.state_dict())


def _row(checkpoint: Checkpoint, data: Config) -> tuple[Tensor | None, dict[str, Any]]:
    """Return the input for one step of one batch row, and what its user needs to know.

    The input is None if the checkpoint does not say what the model takes.
    """
    if vocabulary := checkpoint.vocabulary:
        return torch.zeros((), dtype=torch.int64), {"vocabulary": list(vocabulary.characters)}
    if images := checkpoint.images:
        return torch.zeros(images.shape, dtype=torch.uint8), {"classes": images.classes}
    if (speech := checkpoint.speech) is None:
        return None, {}
    if speech.speakers:
        note("warning: the model was trained on features normalised by speaker, and needs them so")
    context = None if (given := data.get("context")) is None else sides("data.context", given)
    facts = {"classes": speech.classes, "sample_rate": speech.sample_rate, "context": context}
    frames = [sum(context) + 1] if context else []
    return torch.zeros(*frames, speech.width), facts | {"label_delay": data.get("label_delay", 0)}


def _from_data(config: Config, checkpoint: Checkpoint, model: nn.Module) -> tuple[Any, Axes | None]:
    """Return the inputs of the run's first batch, and their free axes if the batch tells them."""
    section = with_overrides(checkpoint, config["data"], config["trust_checkpoint"])
    trainer = make_trainer({"accelerator": "cpu"}, devices=1, logger=False)
    with StoredData(checkpoint, section, trainer) as data:
        note(f"Taking an example from {data.name}")
        if (batch := next(like_weights(data, model), None)) is None:
            raise UserError(f"{data.name} has no rows")
        inputs = mapped(Tensor.clone, Tensor, batch["inputs"])  # a buffer's memory goes with it
        return inputs, _SEQUENCES if not data.by_rows and has_lanes(batch) else None


def _onnx(config: Config, output: Path, checkpoint: Checkpoint, model: nn.Module) -> None:
    data = checkpoint.section("data", trust=True) or {}  # nothing of it is built here
    (row, metadata), steps = _row(checkpoint, data), config["chunk_size"]
    if row is None and (
        isinstance(model, GoNet) or data.get("_target_") == "torchnerv.go.GoDataModule"
    ):
        row = torch.zeros(SIZE, SIZE, dtype=torch.uint8)
    if steps is not None and (type(steps) is not int or not 1 <= steps <= MAX_CHUNK_SIZE):
        raise UserError(f"chunk_size must be from 1 to {MAX_CHUNK_SIZE:,}, got {steps!r}")
    if row is None:
        inputs, axes = _from_data(config, checkpoint, model)
    elif given := [key for key, value in config["data"].items() if value is not None]:
        raise UserError(f"data.{given[0]} does not apply: the checkpoint says what its model takes")
    elif Caller(model).recurrent or (data.get("chunk_size") and not isinstance(model, SpeechDNN)):
        # Another model than `CharRNN` may turn out to take only the length that it is traced at.
        length = 5 if isinstance(model, CharRNN) else data.get("chunk_size") or 5
        inputs, axes = row.expand(length, 1, *row.shape), _SEQUENCES
    else:
        inputs, axes = row[None], {0: BATCH}
    shapes = onnx.export_onnx(
        model,
        (inputs,),
        output,
        axes=axes,
        chunk_size=steps,
        metadata=metadata | {"format_version": FORMAT_VERSION},
        check=flag(config, "check"),
    )
    described = (f"{name} [{', '.join(map(str, shape))}]" for name, shape in shapes.items())
    note(f"The graph takes {', '.join(described)}")


def run(config: Config) -> None:
    config = {"check": True, "data": {}, **config}
    checkpoint = Checkpoint.read(config["checkpoint"])
    kinds = {safetensors.SUFFIX: "torchnerv.load", onnx.SUFFIX: "other runtimes"}
    output = output_file(config, kinds)
    packed = pack_binary(model := checkpoint.model(config["trust_checkpoint"]))
    given = [f"data.{key}" for key, value in config["data"].items() if value is not None]
    if output.suffix.lower() == onnx.SUFFIX:
        _onnx(config, output, checkpoint, packed)
    elif foreign := given + ["chunk_size"] * (config["chunk_size"] is not None):
        raise UserError(f"{foreign[0]} is only for ONNX")
    else:
        output.parent.mkdir(parents=True, exist_ok=True)
        _safetensors(output, checkpoint, packed)
    layers = sum(isinstance(module, PackedConv2d) for module in packed.modules())
    note(
        f"Wrote {output.stat().st_size:,} bytes to {output}, from a model of "
        f"{stored_bytes(model):,}, with {layers} layers packed"
    )
