"""Brings the ranks of a command together before it reads any data."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from torchnerv.cli.launch import cores, environment
from torchnerv.cli.launch.sweep import SweepError
from torchnerv.cli.launch.trainer import launched_externally
from torchnerv.cli.messages import note
from torchnerv.cli.overrides import in_one_line, sweeping, typed_overrides
from torchnerv.errors import UserError


def _disconnect() -> None:
    """End gloo's threads, which abort the process if Python ends while they are at work."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()


def all_gather(trainer: Trainer, value: Any) -> list[Any]:
    """Return the value of each rank, if a launcher has started them all, and else only this one.

    Lightning starts its own ranks later, and gives them what they need on their command line.
    """
    strategy = trainer.strategy
    if trainer.world_size == 1 or not (
        launched_externally(trainer) and isinstance(strategy, DDPStrategy)
    ):
        return [value]
    try:
        strategy.setup_environment()  # only the first call connects
    except dist.DistError as error:
        raise UserError(
            f"the ranks cannot connect: check MASTER_ADDR and MASTER_PORT. {in_one_line(error)}"
        ) from error
    atexit.register(_disconnect)
    values = [value] * trainer.world_size
    dist.all_gather_object(values, value)
    return values


def _require_one_run(trainer: Trainer) -> None:
    if trainer.world_size > 1 and sweeping() and not launched_externally(trainer):
        raise SweepError(
            "-m sweeps runs of several ranks only with hydra/launcher=slurm: else give each its "
            "own command"
        )
    if trainer.world_size < (started := environment.world_size()):
        raise UserError(
            f"{started} ranks were started, but this trainer has {trainer.world_size}: leave "
            "trainer.strategy and trainer.devices at their defaults"
        )
    if environment.srun_step():
        first, *others = map(set, all_gather(trainer, typed_overrides()))
        if differing := set().union(*(first ^ other for other in others)):
            raise UserError(
                f"the tasks of one srun are the ranks of one run, but only some have "
                f"{min(differing)}: start each separate run with an srun --ntasks=1 of its own"
            )
    elif trainer.world_size == 1 < environment.slurm_tasks() and not environment.under_torchrun():
        note(
            f"Running as one rank. For a rank on each of the job's {environment.slurm_tasks()} "
            "tasks, start the command with srun."
        )


@contextmanager
def connected(trainer: Trainer) -> Iterator[None]:
    """Check that the ranks make one run, and keep each to its share of the cores meanwhile."""
    _require_one_run(trainer)
    known = all_gather(trainer, cores.own_cores())
    # The ranks that Lightning starts inherit this one's cores.
    with cores.limit_threads(known if len(known) > 1 else known * trainer.num_devices):
        yield
