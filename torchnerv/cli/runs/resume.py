"""Starting from a checkpoint: going on with its run, or taking its weights alone."""

import copy
from functools import reduce
from typing import Any

from torch import nn

from torchnerv.cli.overrides import Config
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint

SECTIONS = ("name", "seed", "task", "model", "loss", "data", "optimizer", "scheduler")

# Where a run takes place, and what watches it, is for each command to say.
PLACE = ("accelerator", "devices", "num_nodes", "strategy", "default_root_dir", "profiler")


def _copy_key(key: str, source: Config, destination: Config) -> None:
    *parents, last = key.split(".")
    origin: Any = reduce(lambda node, name: node[name], parents, source)
    target: Any = reduce(lambda node, name: node.setdefault(name, {}), parents, destination)
    if last in origin:
        target[last] = origin[last]
    else:
        target.pop(last, None)


def resumed_config(config: Config, typed: list[str], checkpoint: Checkpoint) -> Config:
    """Return the checkpoint's configuration, overridden by the keys that the command line set."""
    trust = config["trust_checkpoint"]
    stored = {name: checkpoint.section(name, trust) for name in SECTIONS}
    trainer = checkpoint.section("trainer", trust) or {}
    stored["trainer"] = config["trainer"] | {k: v for k, v in trainer.items() if k not in PLACE}
    stored["fuse"] = checkpoint.section("fuse", trust) is True
    result = config | copy.deepcopy(stored)
    for key in typed:
        if key == "trainer":  # a preset says where, and perhaps how precisely
            if config["trainer"]["precision"] != "32-true":
                result["trainer"]["precision"] = config["trainer"]["precision"]
        elif key == "experiment" or key.split(".")[0] in stored:
            _copy_key("name" if key == "experiment" else key, config, result)
    for name in ("name", "optimizer", "scheduler"):
        if result[name] != stored[name]:
            raise UserError(
                f"checkpoint= goes on with the {'experiment' if name == 'name' else name} that it "
                "was trained with. To take its weights alone, use init_from="
            )
    return result


def left_behind(config: Config, checkpoint: Checkpoint) -> list[str]:
    """Return the checkpoint's callbacks and logger that this run lacks.

    They are not taken over, since they could write anywhere.
    """

    def parts(callbacks: Any, logger: Any) -> Config:
        named = {f"callbacks.{name}": spec for name, spec in (callbacks or {}).items()}
        return named | {"logger": logger and logger.get("_target_")}

    stored = parts(*(checkpoint.section(name, trust=True) for name in ("callbacks", "logger")))
    own = parts(config["callbacks"], config["logger"])
    return [name for name, spec in stored.items() if spec and spec != own.get(name)]


def take_weights(model: nn.Module, checkpoint: Checkpoint, vocab_size: int | None) -> list[str]:
    """Load the weights that fit, and describe the others.

    If the vocabulary has grown to `vocab_size`, the old characters keep their rows and columns.
    """
    own, stored = model.state_dict(), checkpoint.weights
    grown = (len(checkpoint.vocabulary), vocab_size)
    notes = []
    for name in own | stored:
        old, new = (list(w[name].shape) if name in w else "absent" for w in (stored, own))
        if old == new:
            own[name].copy_(stored[name])
            continue
        change = f"{name} is {old} in the checkpoint and {new} in the model"
        comparable = name in own and name in stored and len(old) == len(new)
        if comparable and all(a == b or (a, b) == grown for a, b in zip(old, new, strict=True)):
            shared = tuple(slice(min(sizes)) for sizes in zip(old, new, strict=True))
            own[name][shared].copy_(stored[name][shared])
            notes.append(f"{change}: loaded for the old characters")
        else:
            notes.append(f"{change}: not loaded")
    return notes
