"""A Slurm job near its time limit: it saves at an update, is requeued, and finds its run again."""

import os
import signal
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import SLURMEnvironment

from torchnerv.cli.launch import environment
from torchnerv.cli.launch.interrupt import StopOnTermination
from torchnerv.cli.launch.topology import StepEnvironment
from torchnerv.cli.messages import note
from torchnerv.cli.overrides import sweeping, typed_keys, typed_overrides
from torchnerv.errors import UserError
from torchnerv.tasks import Checkpoints


def _job() -> str | None:
    """Return the id under which `scontrol` knows this job, or None outside Slurm."""
    if array := environment.integer("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{environment.integer('SLURM_ARRAY_TASK_ID')}"
    job = environment.integer("SLURM_JOB_ID", "SLURM_JOBID", default=-1)
    return None if job < 0 else str(job)


def folder_of_job(new: Path, drawn_seed: bool) -> Path:
    """Return the folder for a run that was given none.

    In a Slurm job its name ends in the job's id and a checksum of the command's arguments. By
    those, the same command finds it again once the job has been requeued.

    Args:
        new: A name that no run has.
        drawn_seed: Whether each such command is another run, which a finished one is not.
    """
    if (job := _job()) is None:
        return new
    ending = f"_job{job}_{zlib.crc32(ascii(typed_overrides()).encode()):08x}"
    restarted = environment.integer("SLURM_RESTART_COUNT")
    earlier = sorted(new.parent.glob(f"*{ending}")) if restarted else []
    unfinished = [folder for folder in earlier if not (folder / "metrics.json").exists()]
    found = unfinished if unfinished or drawn_seed else earlier
    return found[-1] if found else new.with_name(new.name + ending)


class SaveAndRequeue(StopOnTermination):
    """Saves at the next update on which all ranks agree, and then has Slurm requeue the job.

    Lightning's own handler saves from within the signal, which finds each rank at another point of
    a step, and writes a checkpoint that the same command would not go on from.
    """

    def __init__(self, number: int) -> None:
        self._SIGNAL = number
        self._earlier_handler = signal.signal(number, self._ask)

    def close(self) -> None:
        signal.signal(self._SIGNAL, self._earlier_handler)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # A run without checkpoints would start anew each time, so it uses the time that is left.
        if any(isinstance(callback, Checkpoints) for callback in trainer.checkpoint_callbacks):
            super().on_train_batch_end(trainer)

    def _requeue(self) -> None:
        if sweeping() and "output_dir" not in typed_keys():
            raise UserError("a sweep is requeued only with an output_dir, in which it can go on")
        try:
            subprocess.run(["scontrol", "requeue", str(_job())], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError(
                f"the run is saved, but the job cannot be requeued ({error}): submit it again with "
                "the same output_dir"
            ) from error
        note(f"Requeued job {_job()}.")

    def _leave(self) -> None:
        self._requeue()
        super()._leave()


class SaveForSubmitit(SaveAndRequeue):
    """Leaves the requeueing to submitit's handler, which alone would not save first."""

    def _requeue(self) -> None:
        self._earlier_handler(self._SIGNAL, None)  # type: ignore[misc, operator]


def _callback(trainer: Trainer) -> SaveAndRequeue | None:
    if os.name != "posix":
        return None
    if "SUBMITIT_EXECUTOR" in os.environ and callable(signal.getsignal(signal.SIGUSR2)):
        return SaveForSubmitit(signal.SIGUSR2)
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(cluster, SLURMEnvironment) and not isinstance(cluster, StepEnvironment):
        number = cluster.requeue_signal if cluster.auto_requeue else None  # the user's own choice
    else:
        number = signal.SIGUSR1
    return SaveAndRequeue(number) if number and _job() else None


@contextmanager
def catch_time_limit(trainer: Trainer) -> Iterator[list[Callback]]:
    """Catch the warning of a job's time limit from here on, so also while the data is prepared.

    Yields:
        The callback that acts on it during training. Outside a job there is none.
    """
    if (callback := _callback(trainer)) is None:
        yield []
        return
    try:
        yield [callback]
    finally:
        callback.close()
