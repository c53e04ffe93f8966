"""Reads from the environment what has started this process, and as which rank."""

import os
import re
from dataclasses import dataclass

import psutil

from torchnerv.errors import UserError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers batch scripts and salloc's shell from here
_TASKS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")


@dataclass(frozen=True)
class Step:
    """One task's view of a job step, which is the set of tasks that one `srun` starts."""

    rank: int = 0
    tasks_per_node: tuple[int, ...] = (1,)
    node: int = 0
    local_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 12910

    @property
    def tasks(self) -> int:
        return sum(self.tasks_per_node)


def integer(*names: str, default: int = 0) -> int:
    """Return the first of these environment variables that is set."""
    for name in filter(os.environ.get, names):
        if not (value := os.environ[name].strip()).isdecimal():
            raise UserError(f"the variable {name} must be a whole number, got {value!r}")
        return int(value)
    return default


def _text(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _hosts(nodes: str) -> list[str]:
    """Spell out a node list like `gpu[08-10,14],login`."""
    hosts = []
    for name in re.findall(r"(?:\[.*?\]|[^,\s])+", nodes):
        if not (match := re.fullmatch(r"(.*?)\[([\d,-]+)\](.*)", name)):
            hosts.append(name)
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", match[2]):
            for index in range(int(first), int(last or first) + 1):
                hosts += _hosts(f"{match[1]}{index:0{len(first)}}{match[3]}")
    return hosts


def _tasks_per_node(tasks: int, hosts: int) -> tuple[int, ...]:
    """Take Slurm's own list, like `2(x3),1`, if it is of this step. Otherwise spread the tasks."""
    listed = _text("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = tuple(int(count) for count, nodes in runs for _ in range(int(nodes or 1)))
    if sum(counts) == tasks:
        return counts
    each = integer("SLURM_NTASKS_PER_NODE") or tasks
    nodes = integer("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    nodes = min(tasks, nodes or hosts or -(-tasks // each))
    return tuple(tasks // nodes + (node < tasks % nodes) for node in range(nodes))


def _in_terminal_session() -> bool:
    """Whether this was typed into the shell of `srun --pty`, where no other task runs it.

    A further `srun` from that shell inherits the variable, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or integer("SLURM_PROCID") > 0:
        return False
    if not (task := integer("SLURM_TASK_PID")):
        return True
    try:
        return task != os.getpid() and psutil.Process(task).terminal() is not None
    except psutil.Error:
        return True


def _started_by_srun() -> bool:
    """A batch script and an interactive shell have a task's variables too, but run only once."""
    step = integer("SLURM_STEP_ID", "SLURM_STEPID", default=-1)
    script = step < 0 and os.environ.get("ENVIRONMENT") == "BATCH"
    once = script or step >= _FIRST_SPECIAL_STEP or _in_terminal_session()
    return "SLURM_PROCID" in os.environ and not once


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def slurm_tasks() -> int:
    """Return the tasks of the Slurm job or step that this runs in, or 0 outside Slurm."""
    return integer(*_TASKS)


def srun_step() -> Step | None:
    """Return this task's place, if `srun` has started the command as several tasks.

    submitit's local stand-in for Slurm counts too. torchrun inside `srun` numbers the ranks itself.
    """
    if under_torchrun():
        return None
    if (tasks := integer("SUBMITIT_LOCAL_NTASKS")) > 1:
        rank, job = integer("SUBMITIT_LOCAL_GLOBALID"), integer("SUBMITIT_LOCAL_JOB_ID")
        return Step(rank, (tasks,), local_rank=rank, port=_port(job))
    if (tasks := slurm_tasks()) < 2 or not _started_by_srun():
        return None
    if (rank := integer("SLURM_PROCID")) >= tasks:
        raise UserError(f"SLURM_PROCID is {rank}, but Slurm counts only {tasks} tasks")
    hosts = _hosts(_text("SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"))
    counts = _tasks_per_node(tasks, len(hosts))
    node, local_rank = [(node, k) for node, count in enumerate(counts) for k in range(count)][rank]
    return Step(
        rank,
        counts,
        integer("SLURM_NODEID", default=node),
        integer("SLURM_LOCALID", default=local_rank),
        _text("MASTER_ADDR") or (hosts[0] if hosts and len(counts) > 1 else Step.address),
        _port(integer("SLURM_JOB_ID", "SLURM_JOBID"), integer("SLURM_STEP_ID", "SLURM_STEPID")),
    )


def _port(job: int, step: int = 0) -> int:
    """Return a port that is the same for all tasks of a step, and another for its neighbours."""
    return integer("MASTER_PORT", default=15_000 + (job * 101 + step) % 15_000)


def is_first_rank() -> bool:
    """Whether this process is rank 0, or runs alone. It needs no trainer to tell."""
    if step := srun_step():
        return step.rank == 0
    return not any(map(integer, ["RANK"] if under_torchrun() else ["LOCAL_RANK", "NODE_RANK"]))


def world_size() -> int:
    """Return the number of ranks that torchrun or `srun` has started, and 1 without either."""
    if step := srun_step():
        return step.tasks
    return integer("WORLD_SIZE", default=1) if under_torchrun() else 1
