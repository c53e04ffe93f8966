"""Runs a C function on several threads at once, on torch's own OpenMP pool where there is one.

A second pool would fight torch's for the cores, because idle OpenMP threads spin for a while.
"""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from torchnerv._compat.tensors import EXTENSION_FILE

_PAUSE_SOFT = 1


def _find_openmp() -> ctypes.CDLL | None:
    # A look-up through torch's extension module searches the libraries that it was linked with.
    library = ctypes.CDLL(EXTENSION_FILE)
    if not all(hasattr(library, name) for name in ("GOMP_parallel", "omp_pause_resource_all")):
        return None
    library.GOMP_parallel.argtypes = (
        ctypes.c_void_p,
        ctypes.c_void_p,
        ctypes.c_uint,
        ctypes.c_uint,
    )
    library.GOMP_parallel.restype = None
    # A forked child would wait for ever on pool threads that were not copied. So the pool is
    # dismissed before a fork, and parent and child each start a new one when they need it.
    os.register_at_fork(before=lambda: library.omp_pause_resource_all(_PAUSE_SOFT))
    return library


_openmp = _find_openmp()


def _grants(openmp: ctypes.CDLL, threads: int) -> bool:
    """Whether OpenMP is bound to start exactly this many threads. A barrier counts on it."""
    return bool(
        not openmp.omp_get_dynamic()
        and openmp.omp_get_thread_limit() >= threads
        and openmp.omp_get_max_active_levels() > 0
        and not openmp.omp_in_parallel()
    )


def _on_new_threads(function: Callable[[int], None], argument: int, threads: int) -> None:
    """Start a team, of which the calling thread is a member, and wait for it."""
    all_started = threading.Barrier(threads)

    def member() -> None:
        all_started.wait()
        function(argument)

    with ThreadPoolExecutor(threads - 1) as pool:
        try:
            others = [pool.submit(member) for _ in range(threads - 1)]
        except RuntimeError:  # no more threads can be had, and the kernel would wait for them
            all_started.abort()
            raise
        member()
    for other in others:
        other.result()


def _behind_a_leader(work: Callable[[], None]) -> None:
    """Do work in another thread, and leave only once that has ended or can no longer begin.

    Ctrl-C raises in the main thread alone, and so cannot leave a team short of a member. But it may
    raise at any moment, and the team's memory must stay until the team has returned.
    """
    is_claimed, has_ended = threading.Lock(), threading.Event()

    def lead() -> None:
        if is_claimed.acquire(blocking=False):
            try:
                work()
            finally:
                has_ended.set()

    try:
        with ThreadPoolExecutor(1) as leader:
            leader.submit(lead).result()
    finally:  # an executor does not wait for a thread whose start was interrupted
        if not is_claimed.acquire(blocking=False):
            has_ended.wait()


def run(function: Callable[[int], None], words: array, threads: int) -> None:
    """Call a ctypes function with the address of `words` on so many threads at once, and wait.

    The threads see all that was written before the call, and the caller then sees all that they
    wrote. OpenMP's fork and join order that, as do Python's locks.
    """
    argument = words.buffer_info()[0]
    if threads == 1:
        function(argument)
    elif _openmp is not None and _grants(_openmp, threads):
        _openmp.GOMP_parallel(function, argument, threads, 0)
    else:
        _behind_a_leader(partial(_on_new_threads, function, argument, threads))
