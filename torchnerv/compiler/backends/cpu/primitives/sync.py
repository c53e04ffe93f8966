"""Atomic counters and a barrier, for the threads of one kernel launch."""

import sys

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I32,
    I64,
    VOID,
    Int,
    Variable,
    builder,
    call,
    when,
    while_loop,
)

_SPINS = 200  # a few microseconds; after that the thread we wait for may need our core


def increment(counter: Int) -> Int:
    """Add 1 to the int64 at an address, atomically. Return the count before that."""
    return Int(builder().atomic_rmw("add", counter.pointer(I64), I64(1), "acq_rel"))


def barrier(counter: Int, threads: Int) -> None:
    """Wait until so many threads have arrived at `counter`, the address of an int64 that was 0."""
    everyone, spins = (increment(counter) // threads + 1) * threads, Variable(Int(0))
    for _ in while_loop(
        lambda: Int(builder().load_atomic(counter.pointer(I64), "acquire", 8)) < everyone
    ):
        with when(spins.value >= _SPINS):
            call("SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
        if target.CPU.is_x86:
            call("llvm.x86.sse2.pause", VOID)
        spins.value += 1
