"""Has kernels tell ThreadSanitizer of each access to memory, and of each atomic's ordering.

It reports two accesses that C++'s memory model leaves unordered, whichever came first in the run.
So it finds on x86 what only a weakly ordered processor would get wrong.
"""

import re
from contextlib import contextmanager
from unittest.mock import patch

from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives import scalars, sync
from torchnerv.compiler.backends.cpu.primitives.scalars import I8, I32, I64, VOID, call

_ORDERINGS = {"monotonic": 0, "acquire": 2, "release": 3, "acq_rel": 4, "seq_cst": 5}


def _bytes_of(kind):
    if isinstance(kind, ir.VectorType):
        return kind.count * _bytes_of(kind.element)
    return -(-int(kind.intrinsic_name[1:]) // 8)


class _Builder(scalars.Builder):
    def _report(self, access, pointer, size):
        if not isinstance(pointer, ir.AllocaInstr):
            call(f"__tsan_{access}_range", VOID, self.bitcast(pointer, I8.as_pointer()), size)

    def _report_lanes(self, access, pointers, mask, kind):
        size = _bytes_of(kind.element)
        for lane in map(I32, range(kind.count)):
            if isinstance(pointers.type, ir.VectorType):
                pointer = self.extract_element(pointers, lane)
            else:
                pointer = self.gep(self.bitcast(pointers, kind.element.as_pointer()), [lane])
            self._report(
                access, pointer, self.select(self.extract_element(mask, lane), I64(size), I64(0))
            )

    def load(self, pointer, **options):
        value = super().load(pointer, **options)
        self._report("read", pointer, I64(_bytes_of(value.type)))
        return value

    def store(self, value, pointer, **options):
        self._report("write", pointer, I64(_bytes_of(value.type)))
        return super().store(value, pointer, **options)

    def call(self, function, args, *rest):
        name = getattr(function, "name", "")  # inline assembly has none
        if re.match(r"llvm\.masked\.(load|gather)", name):
            self._report_lanes("read", args[0], args[2], args[3].type)
        if re.match(r"llvm\.masked\.(store|scatter)", name):
            self._report_lanes("write", args[1], args[3], args[0].type)
        if name.startswith("llvm.memcpy"):
            self._report("read", args[1], args[2])
        if name.startswith(("llvm.memcpy", "llvm.memset")):
            self._report("write", args[0], args[2])
        return super().call(function, args, *rest)

    def atomic_rmw(self, operation, pointer, value, ordering):
        name = f"__tsan_atomic64_fetch_{operation}"
        return call(name, I64, pointer, value, I32(_ORDERINGS[ordering]))

    def load_atomic(self, pointer, ordering, align):
        return call("__tsan_atomic64_load", I64, pointer, I32(_ORDERINGS[ordering]))

    def store_atomic(self, value, pointer, ordering, align):
        call("__tsan_atomic64_store", VOID, pointer, value, I32(_ORDERINGS[ordering]))


def _barrier_left_together(counter, threads, barrier=sync.barrier):
    """Wait again, unseen by the sanitizer, on the second word after the counter.

    Else a thread that leaves late could acquire another's arrival at the next barrier, which would
    order all that the two do in between.
    """
    barrier(counter, threads)
    with patch.dict(_ORDERINGS, dict.fromkeys(_ORDERINGS, _ORDERINGS["monotonic"])):
        barrier(counter + 16, threads)


@contextmanager
def reporting_accesses(**weakened):
    """Within it, kernels are written with those reports.

    Args:
        weakened: For some orderings, the one that takes their place.
    """
    orderings = {old: _ORDERINGS[new] for old, new in weakened.items()}
    with (
        patch.object(scalars, "Builder", _Builder),
        patch.object(sync, "barrier", _barrier_left_together),
        patch.dict(_ORDERINGS, orderings),
    ):
        yield
