"""`torchnerv evaluate`: a checkpoint's metrics, as JSON on standard output."""

import json

from lightning import Trainer

from torchnerv.cli import ranks
from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes import build_loss, recipe_for
from torchnerv.cli.trainer import lightnings_refusals, make_trainer, note, seed_generators
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build
from torchnerv.tasks.checkpoints import require_finite


def _evaluate(config: Config, trainer: Trainer) -> dict[str, float]:
    checkpoint, trust = Checkpoint.read(config["checkpoint"]), config["trust_checkpoint"]
    model, loss = checkpoint.model(trust), build_loss(checkpoint.section("loss", trust))
    stored, task = (checkpoint.section(name, trust) for name in ("data", "task"))
    given = {key: value for key, value in config["data"].items() if value is not None}
    if foreign := given.keys() - stored.keys() - {"allow_pipes", "buffer_device"}:
        raise UserError(f"data.{min(foreign)} does not apply to this checkpoint's kind of data")
    if checkpoint.is_export and "path" not in given:
        raise UserError("data.path=... is required: an export does not name its data")
    seed_generators(checkpoint.section("seed", trust) or 0)
    recipe = recipe_for(stored)
    evaluated = recipe.for_evaluation(checkpoint, stored, given)
    task = build(task, model=model, loss=loss, **recipe.task_options())

    if trainer.is_global_zero:
        note(f"Evaluating on {evaluated}")
    with lightnings_refusals():
        results = trainer.validate(task, recipe.data, verbose=False)
    if not results:
        raise UserError("nothing was evaluated: trainer.limit_val_batches must be above 0")
    require_finite(results[0])
    return dict(results[0])


def run(config: Config) -> dict[str, float]:
    trainer = make_trainer(
        config["trainer"], logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    with ranks.together(trainer):
        metrics = _evaluate(config, trainer)
    if trainer.is_global_zero:
        print(json.dumps(metrics, indent=2))
    return metrics
