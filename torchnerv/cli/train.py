"""`torchnerv train`: fits a model and fills a run folder."""

import shlex
import sys
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint as SavingCallback
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger

from torchnerv.cli import resume, run_folder, settings
from torchnerv.cli.allocator import keep_freed_memory
from torchnerv.cli.interrupt import StopOnInterrupt, on_signals
from torchnerv.cli.overrides import Config, quoted
from torchnerv.cli.recipes import Recipe, build_loss, recipe_for
from torchnerv.cli.trainer import launched_apart, make_trainer, note, seed_generators
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import RECIPES, build, require_known
from torchnerv.tasks import Task
from torchnerv.tasks.checkpoints import require_finite
from torchnerv.tasks.schedule import try_optimizer


def build_task(config: Config, recipe: Recipe) -> Task:
    torch.manual_seed(config["seed"])
    parts = {name: build(config[name]) for name in ("model", "optimizer", "scheduler")}
    parts["loss"] = build_loss(config["loss"])
    task = build(config["task"], config=config, **recipe.task_options(), **parts)
    try_optimizer(parts["optimizer"], parts["scheduler"])
    return task


def build_trainer(config: Config, *own: Callback) -> Trainer:
    callbacks = [*own, *filter(None, build(config["callbacks"] or {}).values())]
    loggers = [build(config["logger"])] if config["logger"] else []
    if loggers and not isinstance(loggers[0], CSVLogger):  # the run folder's history comes first
        loggers.insert(0, CSVLogger(config["output_dir"], name="", version=""))
    return make_trainer(
        config["trainer"],
        default_root_dir=config["output_dir"],
        callbacks=callbacks,
        logger=loggers or False,
        enable_checkpointing=any(isinstance(c, SavingCallback) for c in callbacks),
        enable_progress_bar=any(isinstance(c, ProgressBar) for c in callbacks),
    )


def _nothing_to_train(trainer: Trainer, resumed: Checkpoint | None) -> str | None:
    steps = epochs = 0
    if resumed:
        steps = resumed.contents["global_step"]
        epochs = resumed.contents["loops"]["fit_loop"]["epoch_progress"]["total"]["processed"]
    for key, made in (("max_steps", steps), ("max_epochs", epochs)):
        if (limit := getattr(trainer, key)) is not None and 0 <= limit <= made:
            return f"trainer.{key}={limit} leaves nothing to train: set it above {made}"
    return None


def _final_metrics(trainer: Trainer, task: Task, data: BufferDataModule) -> dict[str, Any]:
    """On the whole validation set. Training has usually just computed them."""
    metrics = {k: float(v) for k, v in trainer.callback_metrics.items() if k.startswith("val/")}
    if metrics and trainer.should_stop and trainer.num_val_batches == [len(data.val_dataloader())]:
        return metrics
    trainer.limit_val_batches, trainer.loggers = 1.0, []
    return dict(trainer.validate(task, data, verbose=False)[0])


def _report(config: Config, recipe: Recipe, task: Task, metrics: dict[str, float]) -> None:
    folder = Path(config["output_dir"])
    print(recipe.showcase(config, task.model))
    print(", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    print(f"Run folder: {folder}")
    if run_folder.last_checkpoint(folder).exists():
        print(recipe.next_command(folder))


def _going_on(config: Config) -> str:
    where = shlex.quote(config["output_dir"])
    try:
        require_known([config[name] for name in resume.SECTIONS], RECIPES)
    except UserError:
        return f"torchnerv train checkpoint={where} output_dir={where} trust_checkpoint=true"
    return f"torchnerv train checkpoint={where} output_dir={where}"


def run(config: Config) -> None:
    keep_freed_memory()
    drawn = config["seed"] is None
    config, start, repeated = settings.settle(config)
    resumed, folder = start if config["checkpoint"] else None, Path(config["output_dir"])
    trainer = build_trainer(config, interrupt := StopOnInterrupt(), *on_signals())
    if trainer.world_size > 1 and launched_apart(trainer) and drawn:
        raise UserError("with seed=null each rank would draw its own: give a seed")
    if trainer.world_size > 1 and settings.sweeping() and not launched_apart(trainer):
        raise UserError(
            "-m sweeps runs of several ranks only with hydra/launcher=slurm: else give each its "
            "own command"
        )
    if (finished := _nothing_to_train(trainer, resumed)) and not repeated:
        raise UserError(finished)
    recipe = recipe_for(config["data"])
    seed_generators(config["seed"])
    recipe.for_training(config, start, trainer.world_size)
    data, task = recipe.data, build_task(config, recipe)
    # A folder's best checkpoint and history hold for one validation set.
    same_split = getattr(data, "same_split", lambda _: True)
    same_data = resumed and same_split(resumed.contents.get(type(data).__qualname__))
    run_folder.require_free(folder, resumed if same_data else None)
    history = run_folder.history_of(resumed) if resumed else []
    vocab_size = len(getattr(data, "vocabulary", ()))
    notes = resume.take_weights(task.model, start, vocab_size) if start else []
    if resumed and notes:
        raise UserError(f"checkpoint= needs the same model, but {notes[0]}. Use init_from=")
    begun = resumed.contents["global_step"] if resumed else 0
    if repeated:
        state = "finished at" if finished else "which goes on from"
        notes.append(f"{folder} holds this run, {state} step {begun:,}")
    elif resumed and (missing := resume.left_behind(config, resumed)):
        notes.append(
            f"Not taken over from the checkpoint, unless typed again: {', '.join(missing)}"
        )
    torch.manual_seed(config["seed"] + trainer.global_rank)  # each rank draws its own dropout
    sys.argv += [quoted("output_dir", str(folder)), f"seed={config['seed']}"]  # for further ranks

    if trainer.is_global_zero:
        run_folder.begin(folder, config)
        notes.append(
            f"{config['name']}: {sum(p.numel() for p in task.parameters()):,} parameters on "
            f"{trainer.strategy.root_device}, {recipe.summary()}"
        )
        note("\n".join(notes))
        if trainer.logger:  # it starts its file anew
            for row in history:
                trainer.logger.log_metrics(row, int(row["step"]))
            trainer.logger.save()

    if not finished:
        trainer.fit(task, data, ckpt_path=resumed.path if resumed else None, weights_only=True)
    if trainer.global_step == begun and not repeated:
        raise UserError("no step was trained: raise trainer.max_steps, max_epochs or max_time")
    require_finite(metrics := _final_metrics(trainer, task, data))
    if trainer.is_global_zero:
        run_folder.write_results(folder, metrics, max(begun, trainer.global_step))
        recipe.write_results(folder, task)
        _report(config, recipe, task, metrics)
        if interrupt.stopped:
            note(f"Stopped early. Go on with: {_going_on(config)}")
            sys.exit(130)
