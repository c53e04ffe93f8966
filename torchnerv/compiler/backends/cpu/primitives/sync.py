"""Where the threads of one launch meet: a counter that numbers them, and a barrier.

Only the barrier orders memory. Kernels count on no order beyond that, since ARM keeps none.
"""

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
_WHOLE_SYSTEM = 15  # the only operand that ARM's `isb` has


def _increment(counter: Int, ordering: str) -> Int:
    return Int(builder().atomic_rmw("add", counter.pointer(I64), I64(1), ordering))


def take_number(counter: Int) -> Int:
    """Return the int64 at an address and add 1 to it, so that no two threads get the same."""
    return _increment(counter, "monotonic")


def _pause() -> None:
    """Idle for some tens of cycles. ARM's own hint for this, `yield`, takes no time at all."""
    if target.CPU.is_x86:
        call("llvm.x86.sse2.pause", VOID)
    elif target.CPU.is_arm:
        call("llvm.aarch64.isb", VOID, I32(_WHOLE_SYSTEM))


def barrier(counter: Int, threads: Int) -> None:
    """Wait until so many threads have arrived at `counter`, the address of an int64 that was 0.

    Each then sees what all wrote before they arrived. An arrival releases those writes, and later
    increments carry the release on, so the load that ends the wait acquires them all. The counter
    is never reset: a round ends at each multiple of `threads`.
    """
    everyone = (_increment(counter, "acq_rel") // threads + 1) * threads
    spins = Variable(Int(0))
    for _ in while_loop(
        lambda: Int(builder().load_atomic(counter.pointer(I64), "acquire", 8)) < everyone
    ):
        with when(spins.value >= _SPINS):
            call("SwitchToThread" if target.CPU.is_windows else "sched_yield", I32)
        _pause()
        spins.value += 1
