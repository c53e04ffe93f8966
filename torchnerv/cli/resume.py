"""Starting from a checkpoint: going on with its run, or taking its weights alone."""

import copy
from functools import reduce
from typing import Any

from torch import nn

from torchnerv.checkpoint import Checkpoint
from torchnerv.cli.overrides import Config
from torchnerv.errors import UserError

_SECTIONS = ("name", "seed", "task", "model", "loss", "data", "optimizer", "scheduler")

# What shapes the training, as opposed to where it runs.
_TRAINER_KEYS = (
    "max_steps",
    "max_epochs",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "val_check_interval",
    "check_val_every_n_epoch",
    "log_every_n_steps",
)


def _copy_key(key: str, source: Config, destination: Config) -> None:
    *parents, last = key.split(".")
    origin: Any = reduce(lambda node, name: node[name], parents, source)
    target: Any = reduce(lambda node, name: node.setdefault(name, {}), parents, destination)
    if last in origin:
        target[last] = origin[last]
    else:
        target.pop(last, None)


def resumed_config(config: Config, typed: list[str], checkpoint: Checkpoint) -> Config:
    """The checkpoint's configuration, under the keys that the command line set."""
    trust = config["trust_checkpoint"]
    stored = {name: checkpoint.section(name, trust) for name in _SECTIONS}
    trainer = checkpoint.section("trainer", trust) or {}
    stored["trainer"] = config["trainer"] | {
        key: trainer[key] for key in _TRAINER_KEYS if key in trainer
    }
    result = config | copy.deepcopy(stored)
    for key in typed:
        if key == "experiment" or key.split(".")[0] in stored:
            _copy_key("name" if key == "experiment" else key, config, result)
    for name in ("name", "optimizer", "scheduler"):
        if result[name] != stored[name]:
            raise UserError(
                f"checkpoint= goes on with the {'experiment' if name == 'name' else name} that it "
                "was trained with. To take its weights alone, use init_from="
            )
    return result


def take_weights(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """Load the weights that fit, and describe the others."""
    own, stored = model.state_dict(), checkpoint.weights
    fitting = {k: v for k, v in stored.items() if k in own and v.shape == own[k].shape}
    model.load_state_dict(fitting, strict=False)

    def shape(weights: dict[str, Any], name: str) -> object:
        return list(weights[name].shape) if name in weights else "absent"

    return [
        f"{name} is {shape(stored, name)} in the checkpoint and {shape(own, name)} in the model"
        for name in own | stored
        if name not in fitting
    ]
