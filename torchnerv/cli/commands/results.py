"""The end of a training run: its final metrics, their files, and what is printed."""

from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities.model_helpers import is_overridden

from torchnerv.cli.overrides import Config
from torchnerv.cli.recipes import Recipe
from torchnerv.cli.runs import folder as run_folder
from torchnerv.tasks import Task
from torchnerv.tasks.checkpoints import require_finite

_CHANGE_WEIGHTS_AFTER_VALIDATION = (ModelPruning, StochasticWeightAveraging)


class LastValidation(Callback):
    """Keeps the metrics of a validation until training goes on."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.metrics = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics.items()
        self.metrics = {name: float(value) for name, value in logged if name.startswith("val/")}


def _are_final(trainer: Any) -> bool:
    """Whether the last validation has scored the final weights on all that it should."""
    if any(isinstance(c, _CHANGE_WEIGHTS_AFTER_VALIDATION) for c in trainer.callbacks):
        return False
    limit = trainer.limit_val_batches
    return bool(trainer.fast_dev_run) or (isinstance(limit, float) and limit == 1)


def final_metrics(
    trainer: Any, task: Task, recipe: Recipe, last: LastValidation
) -> dict[str, float]:
    """Return the metrics on the whole validation set, and on a test set if the recipe scores one.

    Training has usually just computed the former.
    """
    data, metrics = recipe.data, {} if recipe.keeps_best else last.metrics
    if not (metrics and _are_final(trainer)) and is_overridden("val_dataloader", data):
        trainer.limit_val_batches, trainer.overfit_batches = 1.0, 0
        trainer.loggers, trainer.profiler = [], PassThroughProfiler()
        metrics = dict(next(iter(trainer.validate(task, data, verbose=False)), {}))
    if recipe.tests:
        metrics |= next(iter(trainer.test(task, data, verbose=False)), {})
    require_finite(metrics)
    return metrics


def report(config: Config, recipe: Recipe, task: Task, metrics: dict[str, float]) -> None:
    folder = Path(config["output_dir"])
    print(recipe.showcase(config, task.model))
    print(", ".join(f"{name} {value:{recipe.metric_format}}" for name, value in metrics.items()))
    print(f"Run folder: {folder}")
    if run_folder.last_checkpoint(folder).exists():
        print(recipe.next_command(folder))
