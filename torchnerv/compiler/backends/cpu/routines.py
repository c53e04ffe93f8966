"""The matrix products that generated kernels call. Each does one thread's part of the work."""

import torch

from torchnerv.compiler.backends.cpu.memory_map import SHARE_UNIT
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.matmul import (
    in_turns,
    matmul,
    pack,
    pack_transposed,
)
from torchnerv.compiler.backends.cpu.primitives.routine import Routine
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Int,
    either,
    select,
    smaller,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.target import TILE_VECTORS
from torchnerv.compiler.backends.cpu.primitives.views import View


def _share(size: Int, unit: int, part: Int, parts: Int) -> slice:
    units = (size + unit - 1) // unit
    return slice(units * part // parts * unit, units * (part + 1) // parts * unit)


def _columns(c: View, a: View, packed: View, start: Int, stop: Int, turn: Int) -> None:
    """Compute some columns of `c = a @ b`, of which the first may lie within a panel."""
    width = TILE_VECTORS * c.lanes
    panel, skipped = divmod(start, width)
    border = smaller(stop, select(skipped == 0, start, (panel + 1) * width))
    matmul(c[:, start:border], a, packed[panel:, skipped:], False, turn)
    matmul(c[:, border:stop], a, packed[border // width :], False, turn)


def _multiply_a_part(c: View, a: View, packed: View, part: Int, parts: Int, turn: Int) -> None:
    """Compute some columns of `c = a @ b`, or some rows if those share out better."""
    height = target.CPU.tile_rows
    is_tall = (c.shape[0] >= 2 * height * parts) & (packed.shape[0] < 8 * parts)
    with either(is_tall) as (by_rows, by_columns):
        with by_rows:
            rows = _share(c.shape[0], height, part, parts)
            matmul(c[rows], a[rows], packed, False, turn)
        with by_columns:
            own = _share(c.shape[1], c.lanes, part, parts)
            _columns(c, a, packed, own.start, own.stop, turn)


@Routine
def multiply(c: View, a: View, packed: View, part: Int, parts: Int, period: Int, step: Int) -> None:
    """Compute a part of `c = a @ b`, for a step of that number.

    With a `period`, that is the same share of each block of so many columns.
    """
    with when(parts == 1):
        matmul(c, a, packed, False, step)
    with when((parts > 1) & (period == 0)):
        _multiply_a_part(c, a, packed, part, parts, step)
    with when((parts > 1) & (period > 0)):
        own = _share(period, SHARE_UNIT, part, parts)
        for block in in_turns(c.shape[1] // period, step):
            _columns(c, a, packed, block * period + own.start, block * period + own.stop, step)


@Routine
def add_outer(sums: View, left: View, right: View, panels: View, part: Int, parts: Int) -> None:
    """Compute a part of `sums += left.T @ right`."""
    rows = _share(sums.shape[0], target.CPU.tile_rows, part, parts)
    pack(panels, right)
    matmul(sums[rows], left[:, rows].T, panels, True, 0)


@Routine
def prepare(packed: View, matrix: View, transposed: Int, part: Int, parts: Int) -> None:
    """Pack a part of a matrix, or of its transpose."""
    width, panels = TILE_VECTORS * packed.lanes, packed[_share(packed.shape[0], 1, part, parts)]
    with either(transposed != 0) as (of_the_transpose, as_it_is):
        with of_the_transpose:
            pack_transposed(panels, matrix[_share(matrix.shape[0], width, part, parts)])
        with as_it_is:
            pack(panels, matrix[:, _share(matrix.shape[1], width, part, parts)])


def link(dtype: torch.dtype) -> None:
    """Compile or load all routines, each after those that it calls."""
    for routine in (matmul, pack, multiply, add_outer, prepare):
        routine.link(dtype)
