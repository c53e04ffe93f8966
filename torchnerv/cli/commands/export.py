"""`torchnerv export`: the model alone, with one bit for each binary weight."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from torchnerv.cli.commands.outputs import flag, output_file
from torchnerv.cli.launch.trainer import make_trainer
from torchnerv.cli.messages import note
from torchnerv.cli.overrides import DATA_PATHS, Config, in_one_line, typed_data
from torchnerv.cli.runs.stored.data import StoredData, like_weights, transferred, with_overrides
from torchnerv.cli.runs.stored.own_task import OwnTask
from torchnerv.cli.runs.stored.task import own_target
from torchnerv.data.buffers.base import sides
from torchnerv.data.readers.audio import feature_definition
from torchnerv.errors import UserError
from torchnerv.models import CharRNN, GoNet, SpeechDNN
from torchnerv.models.go_points import SIZE
from torchnerv.models.signal_model import SignalModel
from torchnerv.nn import PackedLayer, pack_binary
from torchnerv.nn.binary import stored_bytes
from torchnerv.serialization import c, onnx, safetensors
from torchnerv.serialization.c_check import c_compiler
from torchnerv.serialization.c_model import as_step
from torchnerv.serialization.checkpoint import FORMAT_VERSION, KEY, Checkpoint
from torchnerv.serialization.flat_model import BATCH, TIME, Axes
from torchnerv.tasks.calling import Caller
from torchnerv.tasks.row_outputs import has_lanes
from torchnerv.utils.trees import mapped

MAX_FIXED_SIZE = 100_000  # steps or batch rows, all of which the check of the graph runs
_USES = {safetensors.SUFFIX: "torchnerv.load", onnx.SUFFIX: "other runtimes", c.SUFFIX: "plain C"}
_KEYS = {
    safetensors.SUFFIX: [],
    onnx.SUFFIX: ["chunk_size", "batch_size", "opset"],
    c.SUFFIX: ["chunk_size"],
}
_SEQUENCES = {0: TIME, 1: BATCH}
_BOARD = torch.zeros(SIZE, SIZE, dtype=torch.uint8)


def _safetensors(output: Path, checkpoint: Checkpoint, model: nn.Module) -> None:
    entry = {k: v for k, v in checkpoint.contents[KEY].items() if k not in ("ranks", "arguments")}
    kept = {name: entry["config"].get(name) for name in ("name", "model", "task", "loss", "data")}
    kept["data"] = {k: None if k in DATA_PATHS else v for k, v in (kept["data"] or {}).items()}
    safetensors.write(output, entry | {"config": kept}, model.state_dict())


def _context(data: Config) -> tuple[int, int] | None:
    return None if (given := data.get("context")) is None else sides("data.context", given)


def _row(checkpoint: Checkpoint) -> Tensor | None:
    """Return the input for one step of one batch row, if the checkpoint says what that is."""
    data = checkpoint.section("data", trust=True) or {}  # nothing of it is built here
    if checkpoint.vocabulary:
        return torch.zeros((), dtype=torch.int64)
    if images := checkpoint.images:
        return torch.zeros(images.shape, dtype=torch.float32 if images.deep else torch.uint8)
    if speech := checkpoint.speech:
        frames = [sum(context) + 1] if (context := _context(data)) else []
        return torch.zeros(*frames, speech.width)
    return _BOARD if data.get("_target_") == "torchnerv.go.GoDataModule" else None


def _metadata(checkpoint: Checkpoint, model: nn.Module) -> dict[str, Any]:
    """Return what the user of an export needs to know."""
    if isinstance(model, SignalModel):
        return model.metadata()
    data = checkpoint.section("data", trust=True) or {}
    if vocabulary := checkpoint.vocabulary:
        return {"vocabulary": list(vocabulary.characters)}
    if images := checkpoint.images:
        return {"classes": images.classes}
    if (speech := checkpoint.speech) is None:
        return {}
    facts: dict[str, Any] = {"classes": speech.classes, "sample_rate": speech.sample_rate}
    facts |= {"context": _context(data), "label_delay": data.get("label_delay", 0)}
    if speech.sample_rate:
        facts |= feature_definition(speech.sample_rate, speech.width)
        note("The model takes filterbanks, not samples: the export's `features` defines them")
    if Caller(model).recurrent:
        facts["reset_state"] = "at the start of each utterance"
        note(
            "The state must start anew at each utterance, as it did in training. To find words in "
            "a continuous stream, train experiment=spotter"
        )
    if not speech.speakers:
        return facts
    note("warning: the model was trained on features normalised by speaker, and needs them so")
    return facts | {"normalized_by_speaker": True}


def _stored_data(config: Config, checkpoint: Checkpoint, trainer: Trainer) -> StoredData:
    section = with_overrides(checkpoint, config["data"], config["trust_checkpoint"])
    return StoredData(checkpoint, section, trainer)


def _trainer() -> Trainer:
    return make_trainer({"accelerator": "cpu"}, devices=1, logger=False)


def _from_data(config: Config, checkpoint: Checkpoint, model: nn.Module) -> tuple[Any, Axes | None]:
    """Return the inputs of the run's first batch, and their free axes if the batch tells them."""
    with _stored_data(config, checkpoint, _trainer()) as data:
        note(f"Taking an example from {data.name}")
        if (batch := next(like_weights(data, model), None)) is None:
            raise UserError(f"{data.name} has no rows")
        if further := Caller(model).fields(batch).keys() - {"lengths", "resets", "mask"}:
            raise UserError(
                f"the model also takes the batches' {min(further)}, which the export would lack: "
                "give it as a further argument to torchnerv.serialization.export_onnx in Python, "
                "or as a part of x to torchnerv.export_c"
            )
        inputs = mapped(Tensor.clone, Tensor, batch["inputs"])  # a buffer's memory goes with it
        return inputs, _SEQUENCES if not data.by_rows and has_lanes(batch) else None


def _from_row(row: Tensor, data: Config, model: nn.Module) -> tuple[Tensor, Axes]:
    """Return inputs that repeat the row, and their free axes."""
    if Caller(model).recurrent or (data.get("chunk_size") and not isinstance(model, SpeechDNN)):
        # Another model than `CharRNN` may turn out to take only the length that it is traced at.
        length = 5 if isinstance(model, CharRNN) else data.get("chunk_size") or 5
        return row.expand(length, 1, *row.shape), _SEQUENCES
    return row[None], {0: BATCH}


def _scores_its_model(config: Config, checkpoint: Checkpoint, row: Tensor | None) -> bool:
    trust, trainer = config["trust_checkpoint"], _trainer()
    if row is not None:
        own = OwnTask(checkpoint, trust, trainer, None)
        # Ones, since no scaling changes a zero.
        inputs, axes = _from_row(row + 1, checkpoint.section("data", trust), own.task.model)
        batch = {"inputs": inputs.clone()}
        if axes == _SEQUENCES:
            batch["lengths"] = torch.tensor([len(inputs)])
        return own.is_its_model(checkpoint, trust, batch)
    with _stored_data(config, checkpoint, trainer) as data:
        own = OwnTask(checkpoint, trust, trainer, data.module)
        loaded = (transferred(x, torch.device("cpu"), data.module) for x in data.loader)
        if (first := next(like_weights(loaded, own.task.model), None)) is None:
            raise UserError(f"{data.name} has no rows")
        return own.is_its_model(checkpoint, trust, first)


def _require_model_alone(config: Config, checkpoint: Checkpoint, row: Tensor | None) -> None:
    """Refuse a run whose own task does more than call the model, since an export has no task."""
    task, cure = own_target(checkpoint, "task"), "export the model alone with without_task=true"
    try:
        plain = _scores_its_model(config, checkpoint, row)
    except (OSError, UserError) as error:
        raise UserError(
            f"cannot see whether {task} changes the model's inputs or outputs "
            f"({in_one_line(error)}): mend that, or {cure}"
        ) from error
    if not plain:
        raise UserError(
            f"{task} does not score just the model's outputs for the batches' inputs, and an "
            f"export would lack what it does: move that into the model's forward, or {cure}"
        )


def _example(
    config: Config, checkpoint: Checkpoint, model: nn.Module, row: Tensor | None
) -> tuple[Any, Axes | None]:
    """Return a batch of inputs for the model, and their free axes if those are known."""
    if row is None and isinstance(model, GoNet):
        row = _BOARD
    if row is None and not isinstance(model, SignalModel):
        return _from_data(config, checkpoint, model)
    if given := list(typed_data(config)):
        raise UserError(f"data.{given[0]} does not apply: the checkpoint says what its model takes")
    if isinstance(model, SignalModel):
        return model.example()
    assert row is not None
    return _from_row(row, checkpoint.section("data", trust=True) or {}, model)


def _onnx(
    config: Config, output: Path, checkpoint: Checkpoint, model: nn.Module, row: Tensor | None
) -> None:
    inputs, axes = _example(config, checkpoint, model, row)
    shapes = onnx.export_onnx(
        model,
        (inputs,),
        output,
        axes=axes,
        **{key: config[key] for key in _KEYS[onnx.SUFFIX]},
        metadata=_metadata(checkpoint, model) | {"format_version": FORMAT_VERSION},
        check=flag(config, "check"),
    )
    described = (f"{name} [{', '.join(map(str, shape))}]" for name, shape in shapes.items())
    note(f"The graph takes {', '.join(described)}")


def _constants(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return a graph's metadata as a header has it, where two sides are two numbers."""
    facts = {name: value for name, value in metadata.items() if value is not None}
    if classes := facts.get("classes"):
        facts["classes"] = [*map(str, classes)]
    before, after = facts.pop("context", (0, 0))
    if before or after:
        facts |= {"context_before": before, "context_after": after}
    return facts | {"latency": facts.get("latency", after + facts.get("label_delay", 0))}


def _c(
    config: Config, output: Path, checkpoint: Checkpoint, model: nn.Module, row: Tensor | None
) -> None:
    header = output.with_suffix(".h")
    output_file(config | {"output": header}, {".h": "the header"})
    step, init, x = as_step(model, *_example(config, checkpoint, model, row), config["chunk_size"])
    facts = _constants(_metadata(checkpoint, model))
    c.export_c(step, init, x, output, metadata=facts, check=flag(config, "check"))
    if config["check"] and c_compiler() is None:
        note("There is no C compiler, so the code has not been compared with the model")
    note(f"{header} says how to call it, and how much memory it takes")


def _require_applicable(config: Config, suffix: str, data_keys: list[str]) -> None:
    """Refuse the keys that a format has no use for, and sizes that cannot be fixed."""
    if data_keys and suffix == safetensors.SUFFIX:
        raise UserError(f"{data_keys[0]} is only for ONNX and C")
    for key in _KEYS[onnx.SUFFIX]:
        if (value := config[key]) is None:
            continue
        if key not in _KEYS[suffix]:
            raise UserError(f"{key} is only for ONNX{' and C' * (key in _KEYS[c.SUFFIX])}")
        if key.endswith("_size") and not (type(value) is int and 1 <= value <= MAX_FIXED_SIZE):
            raise UserError(f"{key} must be from 1 to {MAX_FIXED_SIZE:,}, got {value!r}")


def run(config: Config) -> None:
    checkpoint = Checkpoint.read(config["checkpoint"])
    output = output_file(config, _USES)
    given, suffix = [f"data.{key}" for key in typed_data(config)], output.suffix.lower()
    row = _row(checkpoint)
    if not flag(config, "without_task") and own_target(checkpoint, "task"):
        _require_model_alone(config, checkpoint, row)
        given = given if row is not None else []  # the keys have said where the data is
    _require_applicable(config, suffix, given)
    packed = pack_binary(model := checkpoint.model(config["trust_checkpoint"]))
    if suffix == safetensors.SUFFIX:
        output.parent.mkdir(parents=True, exist_ok=True)
        _safetensors(output, checkpoint, packed)
    else:
        (_onnx if suffix == onnx.SUFFIX else _c)(config, output, checkpoint, packed, row)
    layers = sum(isinstance(module, PackedLayer) for module in packed.modules())
    note(
        f"Wrote {output.stat().st_size:,} bytes to {output}, from a model of "
        f"{stored_bytes(model):,}, with {layers} layers packed"
    )
