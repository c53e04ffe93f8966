"""Vector width and tile shape, taken from the processor that Numba compiles for."""

from numba.core.registry import cpu_target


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


TRIPLE, CPU_NAME, FEATURES = cpu_target.target_context.codegen().magic_tuple()
VECTOR_BYTES, _REGISTERS = register_file(
    "+neon" if TRIPLE.startswith(("arm64", "aarch64")) else FEATURES
)

# A tile's sums, one row of the right operand and one broadcast value must all fit in registers.
TILE_VECTORS = 3
TILE_ROWS = 8 if _REGISTERS == 32 else 4

CACHE_LINE = 64
