"""What became of the jobs that Hydra has submitted to Slurm, through submitit."""

import glob
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from torchnerv.cli.launch.sweep import Trial
from torchnerv.cli.messages import LOST_RANK, raised_in
from torchnerv.errors import UserError


def _log_of(paths: Any) -> Path:
    return paths.stdout if paths.stdout.exists() and not paths.stderr.exists() else paths.stderr


def own_log() -> Path | None:
    """Return the file that takes this process's errors, if it is a task of a submitted job."""
    if "submitit" not in HydraConfig.get().launcher.get("_target_", ""):
        return None
    import submitit

    return _log_of(submitit.JobEnvironment().paths)


def _last_error(log: Path) -> str:
    lines = log.read_text("utf-8", "replace").strip().splitlines()
    errors = [line for line in lines if "error" in line.lower()]
    line = (errors or lines or [""])[-1]
    line = re.sub(r".*(?=slurmstepd:|srun:)", "", line)  # Slurm writes behind a progress bar
    return line.strip().removeprefix("error: ")


def _cause(first_log: Path) -> tuple[str, Path]:
    """Return the error and the log of the task that failed by itself, and not by losing another."""
    pattern = re.sub(r"_\d+_log\.", "_*_log.", glob.escape(first_log.name))
    found = [(_last_error(log), log) for log in sorted(first_log.parent.glob(pattern))]
    own = [(line, log) for line, log in found if LOST_RANK not in line]
    return min(own or found, key=lambda pair: not pair[0], default=("", first_log))


def _trial_of(job: Any) -> Trial:
    """Wait for a job. One that was killed has returned nothing, and its logs say why."""
    if job.exception() is None:
        return job.results()[0].return_value
    overrides, _, number, *_ = job.submission().args
    line, log = _cause(_log_of(job.paths))
    ending = f"job {job.job_id} ended as {job.state}, without a result"
    return Trial(number, overrides, error=f"{ending}: {line}" if line else ending, log=log)


def _after_failure(error: RuntimeError) -> list[Trial]:
    """Return all trials, after the launcher has given up at the first job without a result."""
    import submitit

    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The launcher hands its jobs to no one, so they are taken from its frame.
    for value in (value for frame in frames for value in frame.f_locals.values()):
        if isinstance(value, list) and value and isinstance(value[0], submitit.Job):
            return [_trial_of(job) for job in value]
    raise UserError(f"cannot submit the job: {str(error).strip() or error.__cause__}") from error


def trials_of(launch: Callable[[], list[Trial]]) -> list[Trial]:
    """Launch a sweep, and return its trials, each failed job with its own error."""
    try:
        trials = launch()
    except RuntimeError as error:
        if not raised_in(error, "submitit"):
            raise
        trials = _after_failure(error)
    for trial in trials:
        if trial.log and (trial.error or "").startswith(LOST_RANK):
            line, log = _cause(trial.log)
            trial.error, trial.log = line or trial.error, log
    return trials
