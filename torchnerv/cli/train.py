"""`torchnerv train`: fits a model and fills a run folder."""

import math
import os
import secrets
import shlex
import sys
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning import Trainer

from torchnerv.checkpoint import Checkpoint
from torchnerv.cli import resume, run_folder
from torchnerv.cli.overrides import Config, quoted, typed_keys
from torchnerv.cli.trainer import make_trainer, note
from torchnerv.data import TextDataModule
from torchnerv.errors import UserError
from torchnerv.sampling import sample
from torchnerv.specs import build
from torchnerv.tasks import LanguageModel


def build_recipe(
    config: Config, start: Checkpoint | None = None
) -> tuple[TextDataModule, LanguageModel]:
    """The data and the task. This fills in the vocabulary size that `config` leaves to the data."""
    data = build(
        config["data"],
        seed=config["seed"],
        vocabulary=start and start.vocabulary,
        extend_vocabulary=not config["checkpoint"],
    )
    data.require_training_text()
    if "vocab_size" in config["model"]:
        size = config["model"]["vocab_size"]
        if size is None:
            config["model"]["vocab_size"] = len(data.vocabulary)
        elif not isinstance(size, int) or size < len(data.vocabulary):
            raise UserError(
                f"model.vocab_size is {size}, but the text needs {len(data.vocabulary)}: "
                "raise it, or leave it null"
            )
    torch.manual_seed(config["seed"])
    parts = {name: build(config[name]) for name in ("model", "loss", "optimizer", "scheduler")}
    task = build(config["task"], vocabulary=data.vocabulary, config=config, **parts)
    # Lightning builds the optimizer once training has begun. A mistake should show before that.
    build(config["optimizer"] | {"_partial_": False}, params=task.parameters())
    return data, task


def build_trainer(config: Config) -> Trainer:
    return make_trainer(
        config["trainer"],
        default_root_dir=config["output_dir"],
        callbacks=[callback for callback in build(config["callbacks"]).values() if callback],
        logger=build(config["logger"]),
    )


def _settle(config: Config) -> tuple[Config, Checkpoint | None]:
    """The configuration that will run, and the checkpoint that it starts from."""
    if config["checkpoint"] and config["init_from"]:
        raise UserError(
            "give checkpoint= to go on with a run, or init_from= for its weights, not both"
        )
    source, typed = config["checkpoint"] or config["init_from"], typed_keys()
    start = Checkpoint.read(source) if source else None
    if start and config["checkpoint"]:
        config = resume.resumed_config(config, typed, start)
    if "trainer.max_epochs" in typed and "trainer.max_steps" not in typed:
        config["trainer"]["max_steps"] = -1  # or the experiment's limit would cut the epochs short
    if config["seed"] is None:
        config["seed"] = secrets.randbits(32)
    if config["data"].get("path"):  # so that the checkpoint finds it from any folder
        config["data"]["path"] = os.path.abspath(Path(config["data"]["path"]).expanduser())  # noqa: PTH100
    return config, start


def _require_steps(trainer: Trainer, resumed: Checkpoint | None) -> None:
    done = resumed.contents if resumed else {"global_step": 0, "epoch": 0}
    for key, limit, made in (
        ("max_steps", trainer.max_steps, done["global_step"]),
        ("max_epochs", trainer.max_epochs, done["epoch"]),
    ):
        if limit is not None and 0 <= limit <= made:
            raise UserError(f"trainer.{key}={limit} leaves nothing to train: set it above {made}")


def _final_metrics(trainer: Trainer, task: LanguageModel, data: TextDataModule) -> dict[str, Any]:
    """On the whole validation set. Training has usually just computed them."""
    metrics = {k: float(v) for k, v in trainer.callback_metrics.items() if k.startswith("val/")}
    if metrics and trainer.should_stop and trainer.num_val_batches == [len(data.val_dataloader())]:
        return metrics
    trainer.limit_val_batches, trainer.loggers = 1.0, []
    return dict(trainer.validate(task, data, verbose=False)[0])


def run(config: Config) -> None:
    config, start = _settle(config)
    resumed = start if config["checkpoint"] else None
    hydra = HydraConfig.get()
    sweeping = hydra.mode == RunMode.MULTIRUN
    folder = Path(hydra.runtime.output_dir if sweeping else config["output_dir"]).expanduser()
    config["output_dir"] = str(folder)
    if config["logger"] and "save_dir" in config["logger"]:
        config["logger"]["save_dir"] = config["logger"]["save_dir"] or str(folder)
    run_folder.require_free(folder, resumed)
    history = run_folder.history_of(resumed) if resumed else []

    trainer = build_trainer(config)
    if sweeping and trainer.world_size > 1:
        raise UserError(
            "-m cannot sweep runs of several ranks: start each run with its own command"
        )
    _require_steps(trainer, resumed)
    data, task = build_recipe(config, start)
    data.require_training_text(trainer.world_size)
    mismatches = resume.take_weights(task.model, start) if start else []
    if resumed and mismatches:
        raise UserError(f"checkpoint= needs the same model, but {mismatches[0]}. Use init_from=")
    torch.manual_seed(config["seed"] + trainer.global_rank)  # each rank draws its own dropout
    sys.argv += [quoted("output_dir", str(folder)), f"seed={config['seed']}"]  # for further ranks

    if trainer.is_global_zero:
        run_folder.write_config(folder, config)
        for mismatch in mismatches:
            note(f"Not loaded: {mismatch}")
        note(
            f"{config['name']}: {sum(p.numel() for p in task.parameters()):,} parameters on "
            f"{trainer.strategy.root_device}, {len(data.ids):,} characters "
            f"({len(data.vocabulary)} distinct) from {data.source}"
        )
        if trainer.logger:  # it starts its file anew
            for row in history:
                trainer.logger.log_metrics(row, int(row["step"]))

    trainer.fit(task, data, ckpt_path=resumed.path if resumed else None, weights_only=True)
    if trainer.global_step == (resumed.contents["global_step"] if resumed else 0):
        raise UserError("no step was trained: raise trainer.max_steps or trainer.max_epochs")
    metrics = _final_metrics(trainer, task, data)
    if not trainer.is_global_zero:
        return
    run_folder.write_results(folder, metrics, trainer.global_step)
    if not math.isfinite(metrics["val/loss"]):
        raise UserError(
            f"training diverged (val/loss is {metrics['val/loss']}): lower optimizer.lr"
        )
    text = "".join(
        sample(
            task.model.eval(), data.vocabulary, length=config["sample_length"], seed=config["seed"]
        )
    )
    print(f"\n{text}\n")
    print(", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    print(f"Run folder: {folder}")
    print(f"More text:  torchnerv sample checkpoint={shlex.quote(str(folder))}")
