"""`torchnerv export`: the model alone, with one bit for each binary weight."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.cli.outputs import output_file
from torchnerv.cli.overrides import DATA_PATHS, Config
from torchnerv.cli.trainer import note
from torchnerv.data.buffers.base import sides
from torchnerv.errors import UserError
from torchnerv.models import GoNet
from torchnerv.models.go_points import SIZE
from torchnerv.nn import PackedConv2d, pack_binary
from torchnerv.nn.binary import stored_bytes
from torchnerv.serialization import onnx, safetensors
from torchnerv.serialization.checkpoint import FORMAT_VERSION, KEY, Checkpoint
from torchnerv.tasks.calling import Caller

MAX_CHUNK_SIZE = 500  # steps that a cycle is unrolled for


def _safetensors(output: Path, checkpoint: Checkpoint, model: nn.Module) -> None:
    entry = {key: value for key, value in checkpoint.contents[KEY].items() if key != "ranks"}
    kept = {name: entry["config"].get(name) for name in ("name", "model", "task", "loss", "data")}
    kept["data"] = {k: None if k in DATA_PATHS else v for k, v in (kept["data"] or {}).items()}
    safetensors.write(output, entry | {"config": kept}, model.state_dict())


def _row(checkpoint: Checkpoint, model: nn.Module, data: Config) -> tuple[Tensor, dict[str, Any]]:
    """The input for one step of one batch row, and what its user needs to know."""
    if vocabulary := checkpoint.vocabulary:
        return torch.zeros((), dtype=torch.int64), {"vocabulary": list(vocabulary.characters)}
    if images := checkpoint.images:
        return torch.zeros(images.shape, dtype=torch.uint8), {"classes": images.classes}
    if isinstance(model, GoNet):
        return torch.zeros(SIZE, SIZE, dtype=torch.uint8), {}
    if (speech := checkpoint.speech) is None:
        raise UserError(
            f"{checkpoint.path} does not say what its model takes: use torch.onnx.export"
        )
    if speech.speakers:
        note("warning: the model was trained on features normalised by speaker, and needs them so")
    context = None if (given := data.get("context")) is None else sides("data.context", given)
    facts = {"classes": speech.classes, "sample_rate": speech.sample_rate, "context": context}
    frames = [sum(context) + 1] if context else []
    return torch.zeros(*frames, speech.width), facts | {"label_delay": data.get("label_delay", 0)}


def _onnx(output: Path, checkpoint: Checkpoint, model: nn.Module, steps: Any) -> None:
    data = checkpoint.section("data", trust=True) or {}  # nothing of it is built
    (row, metadata), recurrent = _row(checkpoint, model, data), Caller(model).recurrent
    sizes, axes = ([5, 3], {0: "time", 1: "batch"}) if recurrent else ([3], {0: "batch"})
    if onnx.has_cycles(model):
        steps = data.get("chunk_size") if steps is None else steps
        if type(steps) is not int or not 1 <= steps <= MAX_CHUNK_SIZE:
            raise UserError(f"chunk_size must be from 1 to {MAX_CHUNK_SIZE}, got {steps!r}")
        sizes[0], axes, metadata["chunk_size"] = steps, {1: "batch"}, steps
    elif steps is not None:
        raise UserError("chunk_size is only for a Network with cycles: this model takes any length")
    inputs = row.expand(*sizes, *row.shape).contiguous()
    metadata["format_version"] = FORMAT_VERSION
    onnx.write(output, model.float(), inputs, axes, recurrent, metadata)


def run(config: Config) -> None:
    checkpoint = Checkpoint.read(config["checkpoint"])
    kinds = {safetensors.SUFFIX: "torchnerv.load", onnx.SUFFIX: "other runtimes"}
    output = output_file(config, kinds)
    packed = pack_binary(model := checkpoint.model(config["trust_checkpoint"]))
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.suffix.lower() == onnx.SUFFIX:
        _onnx(output, checkpoint, packed, config["chunk_size"])
    elif config["chunk_size"] is not None:
        raise UserError("chunk_size is only for ONNX")
    else:
        _safetensors(output, checkpoint, packed)
    layers = sum(isinstance(module, PackedConv2d) for module in packed.modules())
    note(
        f"Wrote {output.stat().st_size:,} bytes to {output}, from a model of "
        f"{stored_bytes(model):,}, with {layers} layers packed"
    )
