"""Has the processor take subnormal numbers for zero while a kernel runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.scalars import I32, VOID, builder, call, stack_slot

_FLUSH_RESULTS, _FLUSH_OPERANDS = 1 << 15, 1 << 6  # the bits FTZ and DAZ of x86's MXCSR


@contextmanager
def subnormals_flushed() -> Iterator[None]:
    """Write code that sets the thread's mode around the body, and then restores it.

    Only x86 is slow on subnormal numbers, so other processors keep them.
    """
    if not target.CPU.is_x86:
        yield
        return
    word = stack_slot(I32)

    def set_mode(mode: ir.Value) -> None:
        builder().store(mode, word)
        call("llvm.x86.sse.ldmxcsr", VOID, word)

    call("llvm.x86.sse.stmxcsr", VOID, word)
    before = builder().load(word)
    set_mode(builder().or_(before, I32(_FLUSH_RESULTS | _FLUSH_OPERANDS)))
    yield
    set_mode(before)
