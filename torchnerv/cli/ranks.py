"""Brings the ranks of a command together before it reads any data."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from torchnerv.cli import cores, launchers
from torchnerv.cli.messages import note
from torchnerv.cli.overrides import in_one_line, sweeping, typed_overrides
from torchnerv.cli.sweep import SweepError
from torchnerv.cli.trainer import launched_apart
from torchnerv.errors import UserError


def _disconnect() -> None:
    """End gloo's threads, which abort the process if Python ends while they are at work."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()


def from_all(trainer: Trainer, value: Any) -> list[Any]:
    """Return the value of each rank, if a launcher has started them all, and else only this one.

    Lightning starts its own ranks later, and gives them what they need on their command line.
    """
    strategy = trainer.strategy
    if trainer.world_size == 1 or not (
        launched_apart(trainer) and isinstance(strategy, DDPStrategy)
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
    if trainer.world_size > 1 and sweeping() and not launched_apart(trainer):
        raise SweepError(
            "-m sweeps runs of several ranks only with hydra/launcher=slurm: else give each its "
            "own command"
        )
    if trainer.world_size < (started := launchers.world_size()):
        raise UserError(
            f"{started} ranks were started, but this trainer has {trainer.world_size}: leave "
            "trainer.strategy and trainer.devices at their defaults"
        )
    if launchers.srun_step():
        first, *others = map(set, from_all(trainer, typed_overrides()))
        if differing := set().union(*(first ^ other for other in others)):
            raise UserError(
                f"the tasks of one srun are the ranks of one run, but only some have "
                f"{min(differing)}: start each separate run with an srun --ntasks=1 of its own"
            )
    elif trainer.world_size == 1 < launchers.slurm_tasks() and not launchers.under_torchrun():
        note(
            f"Running as one rank. For a rank on each of the job's {launchers.slurm_tasks()} "
            "tasks, start the command with srun."
        )


@contextmanager
def together(trainer: Trainer) -> Iterator[None]:
    """Check that the ranks make one run, and keep each to its share of the cores meanwhile."""
    _require_one_run(trainer)
    known = from_all(trainer, cores.own_cores())
    # The ranks that Lightning starts inherit this one's cores.
    with cores.sharing(known if len(known) > 1 else known * trainer.num_devices):
        yield
