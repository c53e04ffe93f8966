"""Lets a long kernel return to Python now and then, since only there are signals handled.

Between two chunks of steps, a group of rows whose time is up notes how far it has come and stops.
All that it needs to go on lies in the scratch memory, so the results do not depend on the pauses.

The progress and the flags need no ordering of their own. A barrier, or the end of a launch, lies
between each write and the reads that must see it.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torchnerv.compiler.backends.cpu.primitives import target, threads
from torchnerv.compiler.backends.cpu.primitives.machine_code import Native
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I32,
    I64,
    Bool,
    Int,
    Integer,
    Variable,
    builder,
    call,
    loop,
    select,
    stack_slot,
    when,
)

MILLISECONDS = 300
"""How long a kernel runs before it pauses."""

_RESUMED, _PAUSED = -2, -1  # the flags, among a job's words


def run_to_the_end(function: Native, job: array, count: int) -> None:
    """Launch a kernel on `count` threads until it has finished, or a signal's handler raises."""
    threads.run(function, job, count)
    while job[_PAUSED]:
        job[_RESUMED], job[_PAUSED] = 1, 0
        threads.run(function, job, count)


def _now() -> Int:
    """Read a monotonic clock, in milliseconds."""
    if target.CPU.is_windows:
        return Int(call("GetTickCount64", I64))
    parts, clock_monotonic = stack_slot(I64, 2), 6 if target.CPU.is_macos else 1
    call("clock_gettime", I32, I32(clock_monotonic), parts)
    seconds, nanoseconds = (Int(builder().load(builder().gep(parts, [I64(k)]))) for k in (0, 1))
    return seconds * 1000 + nanoseconds // 10**6


def _read(address: Int) -> Int:
    return Int(builder().load_atomic(address.pointer(I64), "monotonic", 8))


def _write(address: Int, value: Integer) -> None:
    builder().store_atomic(Int(value).value, address.pointer(I64), "monotonic", 8)


class Pauses:
    """Writes one thread's part in pausing and resuming. Make it before the kernel's first barrier.

    Args:
        end: The address just past the job's words.
        progress: The address of a word that tells how many chunks the thread's group has done.
        leads: Whether the thread is the one that writes it.
    """

    def __init__(self, end: Int, progress: Int, leads: Bool) -> None:
        self._progress, self._leads = progress, leads
        self._resumed, self._paused = end.word(_RESUMED), end + 8 * _PAUSED
        self._done = select(self._resumed != 0, _read(progress), 0)

    def at_start(self) -> AbstractContextManager[Any]:
        """Return a context for code that only the first launch runs."""
        return when(self._resumed == 0)

    def at_end(self) -> AbstractContextManager[Any]:
        """Return one for the last launch. All threads must have met since they left `chunks`."""
        return when(_read(self._paused) == 0)

    def chunks(
        self, count: Int, stretch: Int, limit: Int, meet: Callable[[], None]
    ) -> Iterator[Int]:
        """Count the chunks that are left, until the time is up.

        Args:
            stretch: The number of chunks from one look at the clock to the next.
            limit: The time in milliseconds.
            meet: Writes a barrier for the group's threads, which must all stop at the same chunk.
        """
        deadline = Variable(Int(0))
        with when(count > stretch):
            deadline.value = _now() + limit
        left = builder().append_basic_block("left")
        for number in loop(self._done, count):
            yield number
            done = number + 1
            with when((done & (stretch - 1) == 0) & (done < count)):
                with when(self._leads), when(_now() >= deadline.value):
                    _write(self._progress, done)
                    _write(self._paused, 1)
                meet()
                with when(_read(self._progress) == done):
                    builder().branch(left)
        with when(self._leads):
            _write(self._progress, count)
        builder().branch(left)
        builder().position_at_end(left)
