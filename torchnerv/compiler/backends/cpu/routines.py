"""The matrix products that generated kernels call. Each does one thread's part of the work."""

from torchnerv.compiler.backends.cpu.primitives.job import Real2
from torchnerv.compiler.backends.cpu.primitives.matmul import matmul, pack, pack_transposed
from torchnerv.compiler.backends.cpu.primitives.routine import routine
from torchnerv.compiler.backends.cpu.primitives.target import TILE_ROWS, TILE_VECTORS
from torchnerv.compiler.backends.cpu.primitives.vector import inline, lanes
from torchnerv.compiler.passes.columns import SHARE_UNIT


@inline
def _share(size: int, unit: int, part: int, parts: int) -> slice:
    units = (size + unit - 1) // unit
    return slice(units * part // parts * unit, units * (part + 1) // parts * unit)


@routine
def _matmul(c: Real2, a: Real2, packed: Real2, accumulate: int) -> None:
    matmul(c, a, packed, accumulate != 0)


@routine
def _pack(packed: Real2, b: Real2) -> None:
    pack(packed, b)


@routine
def _columns(c: Real2, a: Real2, packed: Real2, start: int, stop: int) -> None:
    """Compute some columns of `c = a @ b`, of which the first may lie within a panel."""
    width = TILE_VECTORS * lanes(c)
    panel, skipped = divmod(start, width)
    border = min(stop, start + -skipped % width)
    _matmul(c[:, start:border], a, packed[panel:, skipped:], False)
    _matmul(c[:, border:stop], a, packed[border // width :], False)


@routine
def multiply(c: Real2, a: Real2, packed: Real2, part: int, parts: int, period: int) -> None:
    """Compute a part of `c = a @ b`.

    With a `period`, that is the same share of each block of so many columns. Otherwise it is some
    columns, or some rows if those share out better.
    """
    if parts == 1:
        _matmul(c, a, packed, False)
    elif period:
        own = _share(period, SHARE_UNIT, part, parts)
        for start in range(0, c.shape[1], period):
            _columns(c, a, packed, start + own.start, start + own.stop)
    elif len(c) >= 2 * TILE_ROWS * parts and len(packed) < 8 * parts:
        rows = _share(len(c), TILE_ROWS, part, parts)
        _matmul(c[rows], a[rows], packed, False)
    else:
        own = _share(c.shape[1], lanes(c), part, parts)
        _columns(c, a, packed, own.start, own.stop)


@routine
def add_outer(sums: Real2, left: Real2, right: Real2, panels: Real2, part: int, parts: int) -> None:
    """Compute a part of `sums += left.T @ right`."""
    rows = _share(len(sums), TILE_ROWS, part, parts)
    _pack(panels, right)
    _matmul(sums[rows], left[:, rows].T, panels, True)


@routine
def prepare(packed: Real2, matrix: Real2, transposed: int, part: int, parts: int) -> None:
    """Pack a part of a matrix, or of its transpose."""
    width, panels = TILE_VECTORS * lanes(packed), packed[_share(len(packed), 1, part, parts)]
    if transposed:
        pack_transposed(panels, matrix[_share(len(matrix), width, part, parts)])
    else:
        _pack(panels, matrix[:, _share(matrix.shape[1], width, part, parts)])
