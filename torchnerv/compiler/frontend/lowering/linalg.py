"""The table's entries for small dense matrices, by elimination with one round for each column.

A matrix that is singular, or nearly so, is left to the plain loop. So no error is ever reported.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchnerv.compiler.frontend.lowering import formulas as f
from torchnerv.compiler.frontend.lowering import reductions as r
from torchnerv.compiler.frontend.lowering.rows import Rows, aligned
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import (
    Value,
    broadcast_shape,
    concat,
    constant,
    custom,
    equal,
    index,
    resized,
    where,
    zeros,
)
from torchnerv.compiler.unsupported import Unsupported

MAX_SIZE = 16


def _times(a: Value, b: Value) -> Value:
    terms = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return terms.sum([len(a.shape) - 1]).reshape((*terms.shape[:-2], b.shape[-1]))


def _positions(x: Value) -> tuple[Value, Value]:
    """Return the numbers of a matrix's rows and of its columns, in its own dtype."""
    row, column = (index(x.shape, len(x.shape) - k).cast(x.dtype) for k in (2, 1))
    return row, column


def _square(a: Rows) -> Value:
    a.own_axes([-2, -1])
    if a.shape[-1] > MAX_SIZE:
        raise Unsupported(f"solves with a matrix larger than {MAX_SIZE} by {MAX_SIZE}")
    return a.value


def _require_pivot(site: Site, pivot: Value, scale: Value, size: int) -> None:
    """Rounding could hide a zero that torch would find, so the pivot must be clear of it."""
    site.leaves.require(pivot > scale * (4 * size * torch.finfo(pivot.dtype).eps))


def _row(x: Value, start: int, stop: int | None = None) -> Value:
    return x.slice(len(x.shape) - 2, start, start + 1 if stop is None else stop)


def _column(x: Value, start: int, stop: int | None = None) -> Value:
    return x.slice(len(x.shape) - 1, start, start + 1 if stop is None else stop)


def _exchanged(x: Value, best: Value | None) -> tuple[Value, Value]:
    """Return a matrix's row `best`, and the others, with the first in that one's place."""
    size, row = x.shape[-2], _positions(x)[0]
    if best is None:
        return x, _row(x, 0, 0)
    chosen = where(equal(row, best), x, 0).sum([len(x.shape) - 2])
    return chosen, where(equal(_row(row, 1, size), best), _row(x, 0), _row(x, 1, size))


class _Round(NamedTuple):
    """One column of an LU decomposition.

    Attributes:
        best: The pivot's place among the rows that were left, unless it was the last.
        upper, lower: The row of U from its diagonal on, and the column of L below that.
    """

    best: Value | None
    upper: Value
    lower: Value

    @property
    def signed_pivot(self) -> Value:
        pivot = _column(self.upper, 0)
        return where(self.best > 0, -pivot, pivot) if self.best else pivot


def _decomposed(site: Site, a: Value) -> list[_Round]:
    """Run Gaussian elimination with partial pivoting."""
    size, down, rounds = a.shape[-1], len(a.shape) - 2, []
    scale = f.absolute(a).max([down])
    for k, left in enumerate(range(size, 0, -1)):
        sizes = f.absolute(_column(a, 0)).detach()
        first = where(equal(sizes, sizes.max([down])), _positions(a)[0], left)
        upper, below = _exchanged(
            a, best := r.smallest(first, [down]).detach() if left > 1 else None
        )
        _require_pivot(site, f.absolute(pivot := _column(upper, 0)), _column(scale, k), size)
        rounds.append(_Round(best, upper, _column(below, 0) / pivot))
        a = _column(below, 1, left) - rounds[-1].lower * _column(upper, 1, left)
    return rounds


def _substituted(uppers: Sequence[Value], rights: Sequence[Value]) -> Value:
    """Solve with an upper triangle, given its rows from the diagonal on and the right-hand rows."""
    down, known = len(uppers[0].shape) - 2, None
    for upper, right in zip(uppers[::-1], rights[::-1], strict=True):
        if known:
            right = right - (_column(upper, 1, upper.shape[-1]).swapped() * known).sum([down])
        own = right / _column(upper, 0)
        known = concat([own, known], down) if known else own
    assert known
    return known


def _solved(rounds: list[_Round], b: Value) -> Value:
    """Unlike a product with the inverse, this leaves a small residual at any condition."""
    rights = []
    for best, _, lower in rounds:
        top, below = _exchanged(b, best)
        rights.append(top)
        b = below - lower * top
    return _substituted([own.upper for own in rounds], rights)


def _inverse(rounds: list[_Round], a: Value) -> Value:
    inverse = _solved(rounds, equal(*_positions(a)).cast(a.dtype).broadcast(a.shape))
    return custom(inverse, [a], lambda g, y: [-_times(_times(y.swapped(), g), y.swapped())])


def _triangular(a: Value, b: Value, upper: bool) -> Value:
    size, down = a.shape[-1], len(a.shape) - 2
    if not upper:
        return _triangular(a.flip(down).flip(down + 1), b.flip(down), upper=True).flip(down)
    return _substituted(
        [_column(_row(a, k), k, size) for k in range(size)], [_row(b, k) for k in range(size)]
    )


def _system(solve: Callable[[Value, Value], Value], a: Rows, b: Rows, left: bool = True) -> Rows:
    """Solve `a @ x = b`, or else `x @ a = b`, for any leading axes that broadcast."""
    if not left:
        return _system(solve, a.swapped(), b.swapped()).swapped()
    rank = max(a.rank, b.rank)
    a, b = (own.reshape((1,) * (rank - own.rank) + own.shape) for own in (a, b))
    _square(a), b.own_axes(-2)
    if b.batch and b.batch.axis == rank - 1 and not a.batch:
        matrix, right, batch = a.value, b.value, b.batch
    else:
        b.own_axes(-1)
        (matrix, right), batch = aligned([a, b])  # type: ignore[assignment]
    leading = broadcast_shape([matrix.shape[:-2], right.shape[:-2]])
    return Rows(solve(matrix, right.broadcast(leading + right.shape[-2:])), batch, a.leaves)


def _require_diagonal(site: Site, a: Value) -> None:
    site.leaves.require(~equal(*_positions(a)) | (f.absolute(a) > 0))


def _no_error(a: Rows) -> Rows:
    return a.like(zeros((*a.value.shape[:-2], 1, 1), torch.int32)).reshape(a.shape[:-2])


def _invert(site: Site, a: Rows) -> Any:
    return a.like(_inverse(_decomposed(site, _square(a)), a.value)), _no_error(a)


def _pseudo_inverse(
    site: Site, a: Rows, atol: Rows | None = None, rtol: Rows | None = None, hermitian: bool = False
) -> Rows:
    """It is the inverse, if all singular values are clear of those that torch would drop."""
    tolerances = [own for own in (atol, rtol) if own is not None]
    if hermitian or a.shape[-1] != a.shape[-2] or any(own.rank for own in tolerances):
        raise f.NoFusedForm
    inverse = _invert(site, a)[0]
    # Frobenius norms bound the largest singular value of each.
    size, gain = (f.sqrt((x.value * x.value).sum(a.axes([-2, -1]))) for x in (a, inverse))
    limit = size * (site.tensor(rtol).value if rtol else 0) + (
        site.tensor(atol).value if atol else 0
    )
    site.leaves.require(gain * (limit + size * (a.shape[-1] * torch.finfo(a.dtype).eps)) < 0.25)
    return inverse


def _solve(site: Site, a: Rows, b: Rows, left: bool = True) -> Any:
    def solve(a: Value, b: Value) -> Value:
        return _solved(_decomposed(site, a), b)

    if b.rank == 1 or b.shape == a.shape[:-1]:
        solution = _system(solve, a, b.unsqueeze(-1), left)
        return solution.without([solution.rank - 1]), None, None, _no_error(a)
    return _system(solve, a, b, left), None, None, _no_error(a)


def _pivots(site: Site, a: Rows) -> tuple[list[Value], Value]:
    """Return the factors of a determinant, and the gradient of its logarithm."""
    rounds = _decomposed(site, _square(a))
    return [own.signed_pivot for own in rounds], _inverse(rounds, a.value).swapped()


def _determinant(site: Site, a: Rows) -> Any:
    (first, *others), slope = _pivots(site, a)
    result = custom(math.prod(others, start=first), [a.value], lambda g, y: [g * y * slope])
    return a.like(result).reshape(a.shape[:-2]), None, None


def _log_determinant(site: Site, a: Rows) -> Any:
    pivots, slope = _pivots(site, a)
    one, (first, *logs) = constant(1, a.dtype), (f.log(f.absolute(pivot)) for pivot in pivots)
    sign = math.prod((where(pivot < 0, -one, one) for pivot in pivots), start=one)
    size = custom(sum(logs, first), [a.value], lambda g, _: [g * slope])
    return *(a.like(part).reshape(a.shape[:-2]) for part in (sign.detach(), size)), None, None


def _cholesky(site: Site, a: Rows, upper: bool = False) -> Any:
    own = _square(a).swapped() if upper else _square(a)
    size, down, across = a.shape[-1], a.rank - 2, a.rank - 1
    # One triangle is read, but the gradient is that for a symmetric matrix.
    rest, columns = custom(own, [own], lambda g, _: [(g + g.swapped()) * 0.5]), []
    for k in range(size):
        column, left = _column(rest, 0), size - k
        _require_pivot(site, pivot := _row(column, 0), f.absolute(_column(_row(own, k), k)), size)
        column = column / f.sqrt(pivot)
        columns.append(concat([zeros(resized(column.shape, down, k), own.dtype), column], down))
        if left > 1:
            below = _row(column, 1, left)
            rest = _column(_row(rest, 1, left), 1, left) - below * below.swapped()
    factor = concat(columns, across)
    return a.like(factor.swapped() if upper else factor), _no_error(a)


def _solve_triangular(
    site: Site, a: Rows, b: Rows, upper: bool, left: bool = True, unitriangular: bool = False
) -> Rows:
    def solve(a: Value, b: Value) -> Value:
        _require_diagonal(site, a := where(equal(*_positions(a)), 1, a) if unitriangular else a)
        return _triangular(a, b, upper == left)

    return _system(solve, a, b, left)


def _cholesky_solve(site: Site, b: Rows, factor: Rows, upper: bool = False) -> Rows:
    def solve(lower: Value, b: Value) -> Value:
        def twice(b: Value) -> Value:
            return _triangular(lower.swapped(), _triangular(lower, b, upper=False), upper=True)

        def rule(g: Value, x: Value) -> list[Value]:
            half = _times(twice(g), x.swapped())  # torch gives both triangles a gradient
            return [-_times(half + half.swapped(), lower), twice(g)]

        _require_diagonal(site, lower)
        return custom(twice(b), [lower, b], rule)

    return _system(solve, factor.swapped() if upper else factor, b)


def _cholesky_inverse(site: Site, factor: Rows, upper: bool = False) -> Rows:
    identity = equal(*_positions(_square(factor))).cast(factor.dtype)
    return _cholesky_solve(site, Rows(identity, None, site.leaves), factor, upper)


def _trace(site: Site, x: Rows) -> Rows:
    axes = x.own_axes(None)
    return x.like(where(equal(*_positions(x.value)), site.tensor(x).value, 0).sum(axes)).reshape(())


def _cross(site: Site, a: Rows, b: Rows, dim: int = -1) -> Rows:
    def turned(x: Rows, shift: int) -> Rows:
        (axis,) = x.own_axes(dim)
        return x.like(concat([x.value.slice(axis, shift, 3), x.value.slice(axis, 0, shift)], axis))

    parts = turned(a, 1), turned(b, 2), turned(a, 2), turned(b, 1)
    return site.map(lambda p, q, r, s: p * q - r * s, *parts)


def _diagonal_matrix(site: Site, x: Rows, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Rows:
    if offset or {dim1 % (x.rank + 1), dim2 % (x.rank + 1)} != {x.rank - 1, x.rank}:
        raise f.NoFusedForm
    x.own_axes(-1)
    square = x.unsqueeze(-2).expand((*x.shape, x.shape[-1]))
    row, column = (index(square.value.shape, square.rank - k) for k in (2, 1))
    return square.like(where(equal(row, column), square.value, 0))


ENTRIES: dict[str, Entry] = {
    "linalg_inv_ex": _invert,
    "linalg_pinv": _pseudo_inverse,
    "_linalg_solve_ex": _solve,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_inverse": _cholesky_inverse,
    "cholesky_solve": _cholesky_solve,
    "trace": _trace,
    "linalg_cross": _cross,
    "diag_embed": _diagonal_matrix,
}
