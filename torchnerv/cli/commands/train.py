"""`torchnerv train`: fits a model and fills a run folder."""

import sys
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as SavingCallback
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.strategies import StrategyRegistry

from torchnerv.cli.commands import results
from torchnerv.cli.launch import ranks, requeue
from torchnerv.cli.launch.allocator import keep_freed_memory
from torchnerv.cli.launch.interrupt import StopOnInterrupt, StopOnTermination
from torchnerv.cli.launch.trainer import (
    launched_externally,
    lightning_errors_as_user_errors,
    make_trainer,
    seed_generators,
)
from torchnerv.cli.messages import note
from torchnerv.cli.overrides import Config, quoted, sweeping
from torchnerv.cli.recipes import Recipe, compatibility, recipe_for
from torchnerv.cli.runs import finished, lock, resume, same_command, settings
from torchnerv.cli.runs import folder as run_folder
from torchnerv.cli.runs.callbacks import build_callbacks, build_loggers, require_usable_callbacks
from torchnerv.cli.runs.fusing import ReportFusion, fuse_if_asked
from torchnerv.cli.runs.hints import command_to_go_on
from torchnerv.cli.runs.one_setup import OneSetup
from torchnerv.cli.runs.plain_loaders import ResumePlainLoaders
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import build, build_loss
from torchnerv.tasks import Task
from torchnerv.tasks.schedule import try_optimizer

_TOPOLOGY = ("accelerator", "devices", "num_nodes", "strategy", "plugins")


class _SeedEachRank(Callback):
    """Lets each rank draw its own dropout, once the DataModule has been set up alike on all."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_rank:
            torch.manual_seed(self._seed + trainer.global_rank)


def build_task(config: Config, recipe: Recipe) -> Task:
    torch.manual_seed(config["seed"])
    parts = {name: build(config[name]) for name in ("model", "optimizer", "scheduler")}
    parts["loss"] = build_loss(config["loss"])
    task = build(config["task"], config=config, **recipe.task_options(), **parts)
    try_optimizer(parts["optimizer"], parts["scheduler"])
    return task


def build_trainer(config: Config, *own: Callback) -> Trainer:
    callbacks = [*own, *build_callbacks(config)]
    return make_trainer(
        config["trainer"],
        default_root_dir=config["output_dir"],
        callbacks=callbacks,
        logger=build_loggers(config) or False,
        enable_checkpointing=any(isinstance(c, SavingCallback) for c in callbacks),
        enable_progress_bar=any(isinstance(c, ProgressBar) for c in callbacks),
    )


def _ended_by(
    config: Config, trainer: Trainer, resumed: Checkpoint | None, repeated: bool
) -> str | None:
    """Return what has ended the run, if it has ended. Only its own command may then be given."""
    ending = finished.limit_reached(trainer, config, resumed)
    if not ending and resumed and same_command.is_same_run(config, resumed):
        ending = finished.stopped_early(trainer, config, resumed)
    if ending and not repeated:
        raise UserError(f"{ending.cause} leaves nothing to train: {ending.cure}")
    return ending.cause if ending else None


def _prepare(
    config: Config, start: Checkpoint | None, world_size: int
) -> tuple[Recipe, Task, list[str]]:
    """Make the data and the task, with the weights of `start` and notes on those that differ."""
    resumed = start if config["checkpoint"] else None
    compatibility.require_compatible(config)
    recipe = recipe_for(config["data"])
    seed_generators(config["seed"])
    recipe.for_training(config, start, world_size)
    data, task = recipe.data, build_task(config, recipe)
    fuse_if_asked(task, config)
    # A folder's best checkpoint and history hold for one validation set.
    same_split = getattr(data, "same_split", lambda _: True)
    same_data = resumed and same_split(resumed.contents.get(type(data).__qualname__))
    run_folder.require_free(Path(config["output_dir"]), resumed if same_data else None)
    vocab_size = len(getattr(data, "vocabulary", ()))
    notes = resume.take_weights(task.model, start, vocab_size) if start else []
    if resumed and notes:
        raise UserError(f"checkpoint= needs the same model, but {notes[0]}. Use init_from=")
    return recipe, task, notes


def _begin(config: Config, trainer: Trainer, resumed: Checkpoint | None) -> None:
    """Start the run folder's files anew, with the history up to the checkpoint."""
    history = run_folder.history_of(resumed) if resumed else []
    run_folder.begin(Path(config["output_dir"]), config)
    if trainer.logger:
        for row in history:
            trainer.logger.log_metrics(row, int(row["step"]))
        trainer.logger.save()


def _train(
    config: Config, start: Checkpoint | None, repeated: bool, at_time_limit: list[Callback]
) -> dict[str, float]:
    resumed, folder = start if config["checkpoint"] else None, Path(config["output_dir"])
    interrupt, last, one_setup = StopOnInterrupt(), results.LastValidation(), OneSetup()
    stops = interrupt, *at_time_limit, StopOnTermination()
    own = [*stops, last, one_setup, ResumePlainLoaders(), _SeedEachRank(config["seed"])]
    if config["fuse"]:
        own.append(ReportFusion())
    trainer = build_trainer(config, *own)
    ended_by = _ended_by(config, trainer, resumed, repeated)
    recipe, task, notes = _prepare(config, start, trainer.world_size)
    require_usable_callbacks(trainer, task)
    begun = resumed.contents["global_step"] if resumed else 0
    if ended_by:
        notes.append(f"{folder} holds this run, finished at step {begun:,} by {ended_by}")
    elif repeated:
        notes.append(f"{folder} holds this run, which goes on from step {begun:,}")
    elif resumed and (missing := ", ".join(resume.left_behind(config, resumed))):
        notes.append(f"Not taken over from the checkpoint, unless typed again: {missing}")
    torch.manual_seed(config["seed"])  # alike on all ranks, for a `setup` that splits at random
    sys.argv += [quoted("output_dir", str(folder)), f"seed={config['seed']}"]  # for further ranks

    if trainer.is_global_zero:
        if not ended_by:
            _begin(config, trainer, resumed)
        size, device = sum(p.numel() for p in task.parameters()), trainer.strategy.root_device
        notes.append(f"{config['name']}: {size:,} parameters on {device}, {recipe.summary()}")
        note("\n".join(notes))
    with one_setup.kept_set_up(recipe.data), compatibility.explain_first_batch(trainer, task):
        if not ended_by:
            trainer.fit(
                task, recipe.data, ckpt_path=resumed.path if resumed else None, weights_only=True
            )
            if trainer.global_step == begun and not repeated:
                raise UserError(
                    "no step was trained: raise trainer.max_steps, max_epochs, max_time or "
                    "limit_train_batches"
                )

        metrics = (
            ranks.all_gather(trainer, run_folder.read_results(folder))[0] if ended_by else None
        )
        if metrics is None:
            metrics = results.final_metrics(trainer, task, recipe, last)
            if trainer.is_global_zero:
                recipe.write_results(folder, task)
                run_folder.write_results(folder, metrics, max(begun, trainer.global_step))
    if trainer.is_global_zero:
        results.report(config, recipe, task, metrics)
        if interrupt.stopped and run_folder.last_checkpoint(folder).exists():
            note(f"Stopped early. Go on with: {command_to_go_on(config)}")
    if interrupt.stopped and (trainer.is_global_zero or sweeping()):
        sys.exit(130)
    return metrics


def _require_training_here(strategy: Any) -> None:
    """Refuse a strategy that trains in child processes alone, and hands back only the weights."""
    if isinstance(strategy, str):
        strategy = dict(StrategyRegistry).get(strategy.lower(), {}).get("init_params")
    if isinstance(strategy, dict) and strategy.get("start_method", "popen") != "popen":
        raise UserError(
            "trainer.strategy: ranks that are spawned or forked do not hand the run's results "
            "back. Use trainer.strategy=ddp"
        )


def run(config: Config) -> dict[str, float]:
    """Train, or go on training, and return the final metrics."""
    keep_freed_memory()
    _require_training_here(config["trainer"].get("strategy"))
    # The ranks must agree on a folder before it is read, and what it holds decides the trainer.
    layout = {key: value for key, value in config["trainer"].items() if key in _TOPOLOGY}
    place = make_trainer(layout, logger=False, enable_checkpointing=False)
    if place.world_size > 1 and launched_externally(place) and config["seed"] is None:
        raise UserError("with seed=null each rank would draw its own: give a seed")
    with (
        requeue.catch_time_limit(place) as at_time_limit,
        ranks.connected(place),
        lock.locked(settings.choose_folder(config), place) as folder,
        lightning_errors_as_user_errors(),
    ):
        return _train(*settings.merge_with_stored(config, folder), at_time_limit)
