"""Atomic counters and a barrier, for the threads of one kernel launch."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchnerv.ops.cpu import target
from torchnerv.ops.cpu.vector import call, jit
from torchnerv.ops.cpu.view import I32, I64, Array, open_view

_SPINS = 200  # a few microseconds; after that the thread we wait for may need our core


def increment(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """Emit an atomic increment, whose value is the count before it."""
    return builder.atomic_rmw("add", counter, I64(1), "acq_rel")


def _address(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.bitcast(open_view(builder, counter)[0], I64.as_pointer())


@intrinsic
def _arrive(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return increment(builder, _address(builder, args[0]))

    return types.int64(counter), emit


@intrinsic
def _arrived(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address = _address(builder, args[0])
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(counter), emit


@intrinsic
def _wait(typing: Any, long: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        with builder.if_then(args[0]):
            call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
        if target.TRIPLE.startswith("x86_64"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(types.boolean), emit


@jit
def barrier(counter: Array, threads: int) -> None:
    """Wait until `threads` threads have called this with `counter`, an int64 row that was 0."""
    everyone = (_arrive(counter) // threads + 1) * threads
    spins = 0
    while _arrived(counter) < everyone:
        spins += 1
        _wait(spins > _SPINS)
