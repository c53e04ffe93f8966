"""`torchnerv evaluate`: a checkpoint's metrics, as JSON on standard output."""

import json
import os

from torchnerv.checkpoint import Checkpoint
from torchnerv.cli.overrides import Config
from torchnerv.cli.trainer import make_trainer, note
from torchnerv.specs import build
from torchnerv.tasks.checkpoints import require_finite


def run(config: Config) -> None:
    checkpoint, trust = Checkpoint.read(config["checkpoint"]), config["trust_checkpoint"]
    model, vocabulary = checkpoint.model(trust), checkpoint.vocabulary
    loss = build(checkpoint.section("loss", trust))
    task = build(checkpoint.section("task", trust), model=model, vocabulary=vocabulary, loss=loss)

    given = {key: value for key, value in config["data"].items() if value is not None}
    stored = checkpoint.section("data", trust)
    data = build(stored | given, vocabulary=vocabulary, extend_vocabulary=False)
    trained_on = checkpoint.contents.get(type(data).__qualname__, {}).get("checksum")
    if data.state_dict()["checksum"] != trained_on:
        path = given.get("path", stored["path"])
        if path == stored["path"] or os.path.abspath(path) == stored["path"]:  # noqa: PTH100
            note(f"warning: {data.source} has changed since training, and its end may not be new")
        elif "val_fraction" not in given:
            data.val_fraction = 1  # the model has seen none of this text

    trainer = make_trainer(
        config["trainer"], logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    if trainer.is_global_zero:
        part = "all" if data.split == 0 else "the last"
        note(f"Evaluating on {part} {len(data.ids) - data.split:,} characters of {data.source}")
    (metrics,) = trainer.validate(task, data, verbose=False)
    require_finite(metrics)
    if trainer.is_global_zero:
        print(json.dumps(metrics, indent=2))
