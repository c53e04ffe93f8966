"""Atomic counters and a barrier, for the threads of one kernel launch."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.vector import call
from torchnerv.compiler.backends.cpu.primitives.view import I32, I64, open_view

_SPINS = 200  # a few microseconds; after that the thread we wait for may need our core


def increment(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """Emit an atomic increment, whose value is the count before it."""
    return builder.atomic_rmw("add", counter, I64(1), "acq_rel")


def emit_barrier(builder: ir.IRBuilder, counter: ir.Value, threads: ir.Value) -> None:
    """Emit a wait until `threads` threads have arrived at `counter`, an int64 that was 0."""
    rounds = builder.add(builder.udiv(increment(builder, counter), threads), I64(1))
    everyone, before = builder.mul(rounds, threads), builder.block
    check, wait, done = map(builder.append_basic_block, ("check", "wait", "done"))
    builder.branch(check)
    builder.position_at_end(check)
    spins = builder.phi(I64)
    spins.add_incoming(I64(0), before)
    arrived = builder.load_atomic(counter, "acquire", 8)
    builder.cbranch(builder.icmp_signed("<", arrived, everyone), wait, done)
    builder.position_at_end(wait)
    with builder.if_then(builder.icmp_signed(">=", spins, I64(_SPINS))):
        call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
    if target.TRIPLE.startswith("x86_64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    spins.add_incoming(builder.add(spins, I64(1)), builder.block)
    builder.branch(check)
    builder.position_at_end(done)


@intrinsic
def barrier(typing: Any, counter: Any, threads: Any) -> Any:
    """`barrier(counter, threads)`: wait until so many threads have called this with that row."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address = builder.bitcast(open_view(builder, args[0])[0], I64.as_pointer())
        emit_barrier(builder, address, args[1])

    return types.void(counter, types.int64), emit
