"""Lets a long kernel return to Python now and then, since only there are signals handled.

Between two chunks of steps, a group of rows whose time is up notes how far it has come and stops.
All that it needs to go on lies in the scratch memory, so the results do not depend on the pauses.
"""

import sys
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from torchnerv.compiler.backends.cpu.counters import Int
from torchnerv.compiler.backends.cpu.primitives import threads
from torchnerv.compiler.backends.cpu.primitives.machine_code import Native
from torchnerv.compiler.backends.cpu.primitives.vector import call
from torchnerv.compiler.backends.cpu.primitives.view import I32, I64

MILLISECONDS = 300
"""How long a kernel runs before it pauses."""

_RESUMED, _PAUSED = -2, -1  # the flags, among a job's words


def run_to_the_end(function: Native, job: array, count: int) -> None:
    """Launch a kernel on `count` threads until it has finished, or a signal's handler raises."""
    threads.run(function, start := job.buffer_info()[0], count)
    while job[_PAUSED]:
        job[_RESUMED], job[_PAUSED] = 1, 0
        threads.run(function, start, count)


def _now(builder: ir.IRBuilder) -> Int:
    """Read a monotonic clock, in milliseconds."""
    if sys.platform == "win32":
        return Int(builder, call(builder, "GetTickCount64", I64))
    parts = cgutils.alloca_once(builder, I64, size=2)
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), parts)
    seconds, nanoseconds = (
        Int(builder, builder.load(builder.gep(parts, [I64(k)]))) for k in (0, 1)
    )
    return seconds * 1000 + nanoseconds // 10**6


class Pauses:
    """Writes one thread's part in pausing and resuming. Make it before the kernel's first barrier.

    Args:
        end: The address just past the job's words.
        progress: The address of a word that tells how many chunks the thread's group has done.
        leads: Whether the thread is the one that writes it.
    """

    def __init__(self, end: Int, progress: Int, leads: ir.Value) -> None:
        self._builder, self._progress, self._leads = end.builder, progress, leads
        self._resumed, self._paused = end.word(_RESUMED), end + 8 * _PAUSED
        self._done = end.choose(self._resumed.compare("!=", 0), self._read(progress), 0)

    def _read(self, address: Int) -> Int:
        return Int(self._builder, self._builder.load_atomic(address.pointer(I64), "monotonic", 8))

    def _write(self, address: Int, value: Int | int) -> None:
        self._builder.store_atomic(address.of(value).value, address.pointer(I64), "monotonic", 8)

    def at_start(self) -> AbstractContextManager[Any]:
        """Return a context for code that only the first launch runs."""
        return self._resumed.when("==", 0)

    def at_end(self) -> AbstractContextManager[Any]:
        """Return one for the last launch. All threads must have met since they left `chunks`."""
        return self._read(self._paused).when("==", 0)

    def chunks(
        self, count: Int, stretch: Int, limit: Int, meet: Callable[[], None]
    ) -> Iterator[Int]:
        """Count the chunks that are left, until the time is up.

        Args:
            stretch: The number of chunks from one look at the clock to the next.
            limit: The time in milliseconds.
            meet: Writes a barrier for the group's threads, which must all stop at the same chunk.
        """
        builder, deadline = self._builder, cgutils.alloca_once(self._builder, I64)
        with count.when(">", stretch):
            builder.store((_now(builder) + limit).value, deadline)
        left = builder.append_basic_block("left")
        for number in self._done.up_to(count):
            yield number
            done = number + 1
            with (done & (stretch - 1)).when("==", 0), done.when("<", count):
                with (
                    builder.if_then(self._leads),
                    _now(builder).when(">=", Int(builder, builder.load(deadline))),
                ):
                    self._write(self._progress, done)
                    self._write(self._paused, 1)
                meet()
                with self._read(self._progress).when("==", done):
                    builder.branch(left)
        with builder.if_then(self._leads):
            self._write(self._progress, count)
        builder.branch(left)
        builder.position_at_end(left)
