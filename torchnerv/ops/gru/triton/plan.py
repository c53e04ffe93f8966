"""On what tiles and how many programs the kernels run.

Nothing is autotuned: that would wait for the host, and could not be captured in a CUDA graph.
"""

from functools import lru_cache
from typing import NamedTuple

_TILES = ((16, 16), (32, 16), (64, 32))  # rows and units, each a compile of its own
_STAGES = 3  # blocks of each factor that are in shared memory or on their way


class Chip(NamedTuple):
    programs: int  # that are sure to run at once: one for each multiprocessor
    shared_bytes: int  # that one program may have


class Plan(NamedTuple):
    grid: tuple[int, ...]
    rows: int
    units: int
    depth: int  # of a streamed block of weights
    warps: int
    stages: int


def _count(total: int, each: int) -> int:
    return -(-total // each)


@lru_cache(maxsize=256)
def plan(batch: int, hidden: int, itemsize: int, exact: bool, chip: Chip) -> Plan:
    """`exact` products do without the matrix units, and are unrolled into far more registers."""
    padded = max(16, 1 << (hidden - 1).bit_length())
    # The smallest tile that leaves each program one, since a step takes as long as its slowest.
    for rows, units in _TILES:
        down, across = _count(batch, rows), _count(hidden, units)
        if down * across <= chip.programs:
            break
    parts = min(across, chip.programs)
    # A program has its multiprocessor to itself, so it keeps as many bytes in flight as fit.
    # It takes at least two blocks: with one, the compiler would hold the weights in registers.
    depth = 16 if exact else max(16, min(padded // 2, 512 // itemsize))
    while depth > 16 and _STAGES * 3 * (rows + units) * depth * itemsize > chip.shared_bytes:
        depth //= 2
    grid = min(down, chip.programs // parts), parts
    return Plan(grid, rows, units, depth, 8 if rows > 32 else 4, _STAGES)
