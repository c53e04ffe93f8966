"""The processor that kernels are compiled for, and its vector width and tile shape."""

import os
from typing import NamedTuple

import llvmlite.binding as llvm

CACHE_LINE = 64
TILE_VECTORS = 3
"""The width of the part of a matrix product that stays in registers."""


class Processor(NamedTuple):
    """A processor and its system, in LLVM's words."""

    triple: str
    name: str = "generic"
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("arm64", "aarch64"))

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def is_macos(self) -> bool:
        return "-apple-" in self.triple

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def vector_bytes(self) -> int:
        if self.has("avx512f"):
            return 64
        return 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        """How many vectors it holds."""
        return 32 if self.is_arm or self.has("avx512f") else 16

    @property
    def tile_rows(self) -> int:
        """A tile's sums, a row of the right operand and one more value must fit in registers."""
        return self.registers // 4


def _host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


_NAMED = os.environ.get("TORCHNERV_CPU_TARGET", "").split()

CPU = Processor(*_NAMED) if _NAMED else _host()
"""The host, unless `TORCHNERV_CPU_TARGET` has a triple, a name and features, with spaces between.

Code reads this as `target.CPU` when it writes a kernel, so that a test can put another here.
"""
