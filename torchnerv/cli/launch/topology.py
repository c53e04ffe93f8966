"""Tells Lightning how the ranks that torchrun or `srun` has started lie on nodes and devices."""

import os
import signal
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)

from torchnerv.cli.launch import environment
from torchnerv.cli.launch.environment import Step
from torchnerv.cli.overrides import Config, typed_keys
from torchnerv.errors import UserError


class StepEnvironment(SLURMEnvironment):
    """Lightning's Slurm environment with the ranks of a `Step`, and without its requeueing."""

    def __init__(self, step: Step) -> None:
        # The base class would refuse a step that was not started with --ntasks-per-node.
        self.step, self.auto_requeue, self.requeue_signal = step, False, signal.SIGUSR1

    @property
    def main_address(self) -> str:
        return self.step.address

    @property
    def main_port(self) -> int:
        return self.step.port

    def world_size(self) -> int:
        return self.step.tasks

    def global_rank(self) -> int:
        return self.step.rank

    def local_rank(self) -> int:
        return self.step.local_rank

    def node_rank(self) -> int:
        return self.step.node

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != self.step.tasks:
            raise ValueError(f"{num_devices * num_nodes} devices for {self.step.tasks} tasks")


def _device_count(devices: Any) -> int | None:
    """Return how many devices a value of `trainer.devices` names, or None for all there are."""
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    if isinstance(devices, list):
        return len(devices)
    return int(devices) if str(devices).isdecimal() else None


def _require_agreement(options: Config, step: Step) -> None:
    """Refuse a layout that is not Slurm's. A 1 that was not typed is only the default."""
    counts = step.tasks_per_node
    wanted = {"devices": _device_count(options["devices"]), "num_nodes": options.get("num_nodes")}
    for key, actual in (("devices", set(counts)), ("num_nodes", {len(counts)})):
        default = options.get(key) == 1 and f"trainer.{key}" not in typed_keys()
        if not default and wanted[key] is not None and {wanted[key]} != actual:
            each = counts[0] if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
            raise UserError(
                f"trainer.{key}={options[key]} does not match srun's {step.tasks} tasks, of which "
                f"{each} run on each of {len(counts)} node(s): leave the key out, or start a task "
                "for each device"
            )


def _under_srun(options: Config, step: Step) -> tuple[Config, ClusterEnvironment]:
    _require_agreement(options, step)
    counts, devices = step.tasks_per_node, options["devices"]
    gpus = torch.cuda.device_count() if options["accelerator"] in ("cuda", "gpu") else None
    bound = gpus == 1 and max(counts) > 1  # each task sees only its own GPU
    if len(set(counts)) == 1 and step.local_rank < counts[0] and not bound:
        devices = devices if isinstance(devices, list) or "," in str(devices) else counts[0]
        return {"devices": devices, "num_nodes": len(counts)}, StepEnvironment(step)
    # Lightning knows only equal nodes whose ranks see all devices, so each rank counts as a node.
    devices = [step.local_rank] if gpus and not bound else 1
    alone = replace(step, node=step.rank, local_rank=0)
    return {"devices": devices, "num_nodes": step.tasks}, StepEnvironment(alone)


def _under_torchrun(options: Config) -> Config:
    """With the defaults, each of its processes would train alone, into the same folder."""
    each = environment.integer("LOCAL_WORLD_SIZE", default=1)
    layout = {"devices": each, "num_nodes": environment.world_size() // each}
    return {key: value for key, value in layout.items() if options.get(key, 1) in (1, "auto")}


def _without_srun(options: Config) -> ClusterEnvironment:
    """In a batch script or a shell, Lightning would wait for tasks that nothing has started."""
    if options.get("num_nodes", 1) != 1 and "NODE_RANK" not in os.environ:
        raise UserError(
            f"trainer.num_nodes={options['num_nodes']} needs a task for each rank: start the "
            "command with srun"
        )
    alone = options.get("devices") == 1 and options.get("strategy", "auto") == "auto"
    return StepEnvironment(Step()) if alone and os.name == "posix" else LightningEnvironment()


def with_topology(options: Config, parallel: bool) -> Config:
    """Return the trainer's options with the devices, nodes and environment of this launch.

    Args:
        options: Its `plugins` are a list.
        parallel: Whether the command can run on several ranks at all.
    """
    chosen = [*options["plugins"], getattr(options.get("strategy"), "cluster_environment", None)]
    if any(isinstance(plugin, ClusterEnvironment) for plugin in chosen):
        return options
    if environment.under_torchrun():
        return options | (_under_torchrun(options) if parallel else {})
    if parallel and (step := environment.srun_step()):
        layout, cluster = _under_srun(options, step)
    elif environment.slurm_tasks():
        layout, cluster = {}, _without_srun(options)
    else:
        return options
    return options | layout | {"plugins": [*options["plugins"], cluster]}
