"""A Lightning trainer from the `trainer` section, which says only what the user needs to hear."""

import logging
import os
import random
import sys
import warnings
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException

from torchnerv.cli.overrides import Config
from torchnerv.data.buffers.seeds import RUN_SEED
from torchnerv.errors import UserError

# Lightning's remarks on choices that these commands make on purpose.
_NOISE = (
    r".*LeafSpec.* is deprecated",
    r"The number of training batches .* is smaller than the logging interval",
    r"Experiment logs directory .* exists and is not empty",
    r"It is recommended to use .*sync_dist=True",
    r"GPU available but not used",
    r"The `srun` command is available on your system",
)


def note(message: str) -> None:
    """Tell the user something, apart from the command's result on standard output."""
    print(message, file=sys.stderr, flush=True)


def seed_generators(seed: int) -> None:
    """Alike on every rank, for data that splits itself at random. Lightning's `seed_everything`
    would later undo each rank's own seed."""
    RUN_SEED.set(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def launched_apart(trainer: Trainer) -> bool:
    """Whether something else than Lightning, such as torchrun or Slurm, has started the ranks."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    return cluster is not None and type(cluster) is not LightningEnvironment


def _torchruns_layout(section: Config) -> Config:
    """With the defaults, each of its processes would train alone, into the same folder."""
    if "devices" not in section or not TorchElasticEnvironment.detect():
        return {}
    each = int(os.environ["LOCAL_WORLD_SIZE"])
    layout = {"devices": each, "num_nodes": int(os.environ["WORLD_SIZE"]) // each}
    return {key: value for key, value in layout.items() if section[key] in (1, "auto")}


def make_trainer(section: Config, **extra: Any) -> Trainer:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"

    options: Config = {"enable_model_summary": False} | extra | section | _torchruns_layout(section)
    # Lightning's own choice includes Apple's GPU, where the CPU kernel is lost.
    if options["accelerator"] == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    for key in ("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"):
        if isinstance(value := options.get(key), int | float) and value <= 0:
            raise UserError(f"trainer.{key} must be above 0, got {value}")
    if not isinstance(options.get("max_time") or "", str | dict):
        raise UserError(f"trainer.max_time is DD:HH:MM:SS, got {options['max_time']}")
    for key, name in (("enable_progress_bar", "progress"), ("enable_checkpointing", "checkpoints")):
        if key in section:
            raise UserError(f"trainer.{key}: switch that off with callbacks.{name}=null")
    try:
        trainer = Trainer(**options)
        if cluster := getattr(trainer.strategy, "cluster_environment", None):
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
        return trainer
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer: {error}") from error
