"""Processors other than this one."""

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.target import Processor

_HOST = target.CPU
_OLDER = [("x86-64", "+sse2"), ("haswell", "+avx,+avx2,+fma")] if _HOST.is_x86 else []

NARROWER = [
    processor
    for processor in (Processor(_HOST.triple, *entry) for entry in _OLDER)
    if processor.vector_bytes < _HOST.vector_bytes
]
"""Those with narrower vectors, whose code this one runs."""
