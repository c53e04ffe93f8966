"""Shares a host's cores among the ranks on it."""

import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchnerv.cli.launch import environment

Cores = tuple[str, frozenset[int]]
"""A host's name, and the cores on it that one rank may use."""


def own_cores() -> Cores:
    if hasattr(os, "sched_getaffinity"):
        return socket.gethostname(), frozenset(os.sched_getaffinity(0))
    return socket.gethostname(), frozenset(range(os.cpu_count() or 1))


def threads_for(own: Cores, ranks: list[Cores], alone: int) -> int:
    """Return the threads of one of the ranks, if each core is split among those that may use it.

    Args:
        alone: What torch takes by itself, which leaves out the second thread of each core.
    """
    host, cores = own
    users = Counter(core for other, theirs in ranks if other == host for core in theirs)
    share = sum(1 / users[core] for core in cores) / len(cores)
    return max(1, int(share * min(alone, len(cores)) + 1e-6))


@contextmanager
def limit_threads(ranks: list[Cores]) -> Iterator[None]:
    """Keep torch and the kernels to this rank's share, unless `OMP_NUM_THREADS` is set.

    Lightning would do so only once training starts, and would also divide the cores of a rank that
    has them to itself. It too heeds that variable, and the ranks that it starts inherit it.
    """
    if len(ranks) < 2 or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    before = torch.get_num_threads()
    threads = threads_for(own_cores(), ranks, before)
    if environment.srun_step():  # not every cluster binds a task to the cores that it asked for
        threads = min(threads, environment.integer("SLURM_CPUS_PER_TASK") or threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(before)
