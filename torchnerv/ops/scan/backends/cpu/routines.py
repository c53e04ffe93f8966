"""The matrix products that generated kernels call. Each does one thread's part of the work."""

from torchnerv.ops.cpu.job import Real2
from torchnerv.ops.cpu.matmul import matmul, pack, pack_transposed
from torchnerv.ops.cpu.routine import routine
from torchnerv.ops.cpu.target import TILE_ROWS, TILE_VECTORS
from torchnerv.ops.cpu.vector import inline, lanes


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
def multiply(c: Real2, a: Real2, packed: Real2, part: int, parts: int) -> None:
    """Compute a part of `c = a @ b`: some panels, or some rows if those share out better."""
    if parts == 1:
        _matmul(c, a, packed, False)
    elif len(c) >= 2 * TILE_ROWS * parts and len(packed) < 8 * parts:
        rows = _share(len(c), TILE_ROWS, part, parts)
        _matmul(c[rows], a[rows], packed, False)
    else:
        columns = _share(c.shape[1], TILE_VECTORS * lanes(c), part, parts)
        _matmul(c[:, columns], a, packed[_share(len(packed), 1, part, parts)], False)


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
