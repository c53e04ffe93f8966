"""The processor that kernels are compiled for, and its vector width and tile shape.

That is the host, unless `TORCHNERV_CPU_TRIPLE`, `TORCHNERV_CPU_NAME` or `TORCHNERV_CPU_FEATURES`
names another in LLVM's words. They are read once. Once a triple or a name is given, the host's
features do not count.
"""

import os

import llvmlite.binding as llvm


def register_file(features: str) -> tuple[int, int]:
    """Return the bytes in a vector register and the number of registers, given LLVM's features."""
    enabled = set(features.split(","))
    if "+avx512f" in enabled:
        return 64, 32
    if "+avx" in enabled:
        return 32, 16
    if "+neon" in enabled:
        return 16, 32
    return 16, 16


def _host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems
        return ""


def _chosen() -> tuple[str, str, str]:
    triple, name, features = (
        os.environ.get(f"TORCHNERV_CPU_{part}") for part in ("TRIPLE", "NAME", "FEATURES")
    )
    if features is None:
        features = "" if triple or name else _host_features()
    name = name or ("generic" if triple else llvm.get_host_cpu_name())
    return triple or llvm.get_process_triple(), name, features


TRIPLE, CPU_NAME, FEATURES = _chosen()
IS_X86, IS_ARM = TRIPLE.startswith("x86"), TRIPLE.startswith(("arm64", "aarch64"))
VECTOR_BYTES, _REGISTERS = register_file("+neon" if IS_ARM else FEATURES)

# A tile's sums, one row of the right operand and one broadcast value must all fit in registers.
TILE_VECTORS = 3
TILE_ROWS = 8 if _REGISTERS == 32 else 4

CACHE_LINE = 64
