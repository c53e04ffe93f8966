"""Has the processor take subnormal numbers for zero while a kernel runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.vector import call
from torchnerv.compiler.backends.cpu.primitives.view import I32

_FLUSH_RESULTS, _FLUSH_OPERANDS = 1 << 15, 1 << 6  # the bits FTZ and DAZ of x86's MXCSR


@contextmanager
def subnormals_flushed(builder: ir.IRBuilder) -> Iterator[None]:
    """Emit code that sets the thread's mode around the body. Only x86 is slow on subnormals."""
    if not target.TRIPLE.startswith("x86"):
        yield
        return
    word = cgutils.alloca_once(builder, I32)
    address = builder.bitcast(word, cgutils.voidptr_t)

    def set_mode(mode: ir.Value) -> None:
        builder.store(mode, word)
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)

    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
    before = builder.load(word)
    set_mode(builder.or_(before, I32(_FLUSH_RESULTS | _FLUSH_OPERANDS)))
    yield
    set_mode(before)
