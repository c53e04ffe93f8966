"""`torchnerv evaluate`: a checkpoint's metrics, as JSON on standard output."""

import json

import torch
from lightning import Trainer

from torchnerv.cli.launch import ranks, requeue
from torchnerv.cli.launch.trainer import (
    lightning_errors_as_user_errors,
    make_trainer,
    seed_generators,
)
from torchnerv.cli.messages import note
from torchnerv.cli.overrides import Config, typed_data
from torchnerv.cli.recipes import recipe_for
from torchnerv.cli.runs.fusing import fuse_if_asked
from torchnerv.cli.runs.stored.task import stored_task
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.tasks.checkpoints import require_finite


def _evaluate(config: Config, trainer: Trainer) -> dict[str, float]:
    checkpoint, trust = Checkpoint.read(config["checkpoint"]), config["trust_checkpoint"]
    for name in ("model", "loss", "task"):  # a refusal comes before any data is read
        checkpoint.section(name, trust)
    stored = checkpoint.section("data", trust)
    given = typed_data(config)
    if foreign := given.keys() - stored.keys() - {"allow_pipes", "buffer_device"}:
        raise UserError(f"data.{min(foreign)} does not apply to this checkpoint's kind of data")
    if checkpoint.is_export and "path" not in given:
        raise UserError("data.path=... is required: an export does not name its data")
    seed_generators(seed := checkpoint.section("seed", trust) or 0)
    recipe = recipe_for(stored)
    evaluated = recipe.for_evaluation(checkpoint, stored, given)
    task = stored_task(checkpoint, trust, **recipe.task_options())
    fuse_if_asked(task, config, checkpoint)

    if trainer.is_global_zero:
        note(f"Evaluating on {evaluated}")
    torch.manual_seed(seed)  # as before training's `setup`, which may split at random
    # Lightning restores what the task and the DataModule have saved beside the model's weights.
    saved = None if checkpoint.is_export else checkpoint.path.absolute()
    with lightning_errors_as_user_errors():
        results = trainer.validate(task, recipe.data, saved, verbose=False, weights_only=True)
        tested = trainer.test(task, recipe.data, verbose=False) if recipe.tests else []
    if not results:
        raise UserError("nothing was evaluated: trainer.limit_val_batches must be above 0")
    metrics = {**results[0], **next(iter(tested), {})}
    require_finite(metrics)
    return metrics


def run(config: Config) -> dict[str, float]:
    trainer = make_trainer(
        config["trainer"], logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    # A job's warning of its time limit must not end an evaluation that may yet finish.
    with requeue.catch_time_limit(trainer), ranks.connected(trainer):
        metrics = _evaluate(config, trainer)
    if trainer.is_global_zero:
        print(json.dumps(metrics, indent=2))
    return metrics
