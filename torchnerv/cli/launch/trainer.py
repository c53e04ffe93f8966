"""A Lightning trainer from the `trainer` section, which says only what the user needs to hear."""

import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins import Precision

from torchnerv.cli.launch.topology import with_topology
from torchnerv.cli.messages import note, raised_in
from torchnerv.cli.overrides import Config
from torchnerv.data.buffers.seeds import RUN_SEED
from torchnerv.errors import UserError
from torchnerv.serialization.specs import build

# Lightning's remarks on choices that these commands make on purpose.
_NOISE = (
    r".*LeafSpec.* is deprecated",
    r"The number of training batches .* is smaller than the logging interval",
    r"Experiment logs directory .* exists and is not empty",
    r"It is recommended to use .*sync_dist=True",
    r"You're resuming from a checkpoint that ended before the epoch ended",
    r"Be aware that when using `ckpt_path`, callbacks used to create",
    r"GPU available but not used",
    r"The `srun` command is available on your system",
)

# The parts of Lightning that speak only when the user has asked them to.
_REPORTS = ("profilers", "callbacks.model_summary", "callbacks.early_stopping", "callbacks.pruning")


def seed_generators(seed: int) -> None:
    """Seed every rank alike, for data that splits itself at random.

    Lightning's `seed_everything` would later undo each rank's own seed.
    """
    RUN_SEED.set(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def launched_externally(trainer: Trainer) -> bool:
    """Whether something else than Lightning, such as torchrun or Slurm, has started the ranks."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    return cluster is not None and type(cluster) is not LightningEnvironment


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _quieten() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in _REPORTS:
        logger = logging.getLogger(f"lightning.pytorch.{name}")
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [_Notes()], False
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", pattern)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def _require_supported(section: Config) -> None:
    for key in ("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"):
        if isinstance(value := section.get(key), int | float) and value <= 0:
            raise UserError(f"trainer.{key} must be above 0, got {value}")
    if not isinstance(section.get("max_time") or "", str | dict):
        raise UserError(f"trainer.max_time is DD:HH:MM:SS, got {section['max_time']}")
    for key, name in (("enable_progress_bar", "progress"), ("enable_checkpointing", "checkpoints")):
        if key in section:
            raise UserError(f"trainer.{key}: switch that off with callbacks.{name}=null")
    if "callbacks" in section:
        raise UserError("trainer.callbacks: add each with +callbacks.NAME._target_=CLASS instead")
    if section.get("barebones"):
        raise UserError(
            "trainer.barebones switches off the metrics that this command reports. For little "
            "overhead, give logger=null callbacks=null instead"
        )


def _options(section: Config, extra: Config) -> Config:
    """Return the arguments of `Trainer`, with each `_target_` in the section built."""
    options: Config = {"enable_model_summary": False} | extra
    options |= {key: build(value) for key, value in section.items()}
    # Lightning's own choice includes Apple's GPU, where the CPU kernel is lost.
    if options.get("accelerator", "auto") == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    plugins = options.get("plugins") or []
    plugins = list(plugins.values()) if isinstance(plugins, dict) else plugins
    options["plugins"] = plugins if isinstance(plugins, list) else [plugins]
    own_precision = any(isinstance(plugin, Precision) for plugin in options["plugins"])
    if own_precision and options.get("precision") == "32-true":  # which is only the default
        del options["precision"]
    return with_topology(options, parallel="devices" in section)


def make_trainer(section: Config, **extra: Any) -> Trainer:
    """Return a trainer with the arguments in `section`, and those in `extra` that it leaves open.

    Under torchrun or `srun`, a section with `devices` gets the devices and nodes of the launch.
    """
    _quieten()
    _require_supported(section)
    options = _options(section, extra)
    try:
        trainer = Trainer(**options)
        if cluster := getattr(trainer.strategy, "cluster_environment", None):
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
        return trainer
    except (MisconfigurationException, ImportError, TypeError, ValueError) as error:
        raise UserError(f"trainer: {error}") from error


@contextmanager
def lightning_errors_as_user_errors() -> Iterator[None]:
    """Turn the errors with which Lightning refuses a setting while it runs into `UserError`s."""
    try:
        yield
    except (MisconfigurationException, RuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not raised_in(error, "lightning"):
            raise
        raise UserError(f"trainer: {error}") from error
