"""The table's entries for small dense matrices, by elimination with one round for each column.

A matrix that is singular, or nearly so, is left to the plain loop. So no error is ever reported.
"""

import math
from typing import Any, NamedTuple

import torch

from torchnerv.ops.scan.frontend import formulas as f
from torchnerv.ops.scan.frontend.products import product
from torchnerv.ops.scan.frontend.recorder import Unsupported
from torchnerv.ops.scan.frontend.rows import Rows
from torchnerv.ops.scan.frontend.site import Entry, Site
from torchnerv.ops.scan.ir import (
    Value,
    concat,
    constant,
    custom,
    equal,
    index,
    resized,
    where,
    zeros,
)

MAX_SIZE = 16


def _swapped(x: Value) -> Value:
    rank = len(x.shape)
    return x.transpose((*range(rank - 2), rank - 1, rank - 2))


def _times(a: Value, b: Value) -> Value:
    terms = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return terms.sum([len(a.shape) - 1]).reshape((*a.shape[:-1], b.shape[-1]))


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


class _Eliminated(NamedTuple):
    inverse: Value
    pivots: list[Value]  # negated where rows were exchanged


def _eliminated(site: Site, a: Value, exchanging: bool = True) -> _Eliminated:
    """Run Gauss-Jordan elimination, with partial pivoting if `exchanging`."""
    size, down, across = a.shape[-1], len(a.shape) - 2, len(a.shape) - 1
    (row, column), scale, pivots = _positions(a), f.absolute(a).max([down]), []
    rest = concat([a, equal(row, column).cast(a.dtype).broadcast(a.shape)], across)
    for k in range(size):
        top, exchanged = rest.slice(down, k, k + 1), None
        if exchanging and k < size - 1:
            sizes = where(row < k, -1, f.absolute(rest.slice(across, 0, 1)))
            best = f.smallest(where(equal(sizes, sizes.max([down])), row, size), [down])
            chosen = where(equal(row, best), rest, 0).sum([down])
            rest, top, exchanged = where(equal(row, best), top, rest), chosen, best > k
        pivot, width = top.slice(across, 0, 1), rest.shape[-1]
        _require_pivot(site, f.absolute(pivot), scale.slice(across, k, k + 1), size * exchanging)
        pivots.append(where(exchanged, -pivot, pivot) if exchanged else pivot)
        top = top.slice(across, 1, width) * (1 / pivot)
        reduced = rest.slice(across, 1, width) - rest.slice(across, 0, 1) * top
        rest = where(equal(row, k), top, reduced)
    return _Eliminated(_with_inverse_gradient(rest, a), pivots)


def _with_inverse_gradient(inverse: Value, a: Value) -> Value:
    return custom(inverse, [a], lambda g, y: [-_times(_times(_swapped(y), g), _swapped(y))])


def _no_error(a: Rows) -> Rows:
    return a.like(zeros((*a.value.shape[:-2], 1, 1), torch.int32)).reshape(a.shape[:-2])


def _applied(inverse: Rows, b: Rows, left: bool) -> Rows:
    """Return `inverse @ b` or `b @ inverse`, for any leading axes that broadcast."""
    first, second = (inverse, b) if left else (b, inverse)
    return product(first, second, with_weights=first.rank == second.rank == 2)


def _invert(site: Site, a: Rows, check_errors: bool = False) -> Any:
    return a.like(_eliminated(site, _square(a)).inverse), _no_error(a)


def _solve(site: Site, a: Rows, b: Rows, left: bool = True, check_errors: bool = False) -> Any:
    inverse, info = _invert(site, a)
    if b.rank == 1 or b.shape == a.shape[:-1]:
        solution = _applied(inverse, b.unsqueeze(-1), left)
        return solution.without([solution.rank - 1]), None, None, info
    return _applied(inverse, b, left), None, None, info


def _determinant(site: Site, a: Rows) -> Any:
    inverse, pivots = _eliminated(site, own := _square(a))
    result = custom(
        math.prod(pivots[1:], start=pivots[0]), [own], lambda g, y: [g * y * _swapped(inverse)]
    )
    return a.like(result).reshape(a.shape[:-2]), None, None


def _log_determinant(site: Site, a: Rows) -> Any:
    inverse, pivots = _eliminated(site, own := _square(a))
    one, (first, *logs) = constant(1, own.dtype), (f.log(f.absolute(pivot)) for pivot in pivots)
    sign = math.prod((where(pivot < 0, -one, one) for pivot in pivots), start=one)
    size = custom(sum(logs, first), [own], lambda g, _: [g * _swapped(inverse)])
    return *(a.like(part).reshape(a.shape[:-2]) for part in (sign.detach(), size)), None, None


def _cholesky(site: Site, a: Rows, upper: bool = False, check_errors: bool = False) -> Any:
    own = _swapped(_square(a)) if upper else _square(a)
    size, down, across = a.shape[-1], a.rank - 2, a.rank - 1
    # One triangle is read, but the gradient is that for a symmetric matrix.
    rest, columns = custom(own, [own], lambda g, _: [(g + _swapped(g)) * 0.5]), []
    for k in range(size):
        column, left = rest.slice(across, 0, 1), size - k
        pivot = column.slice(down, 0, 1)
        _require_pivot(
            site, pivot, f.absolute(own.slice(down, k, k + 1).slice(across, k, k + 1)), size
        )
        column = column / f.sqrt(pivot)
        columns.append(concat([zeros(resized(column.shape, down, k), own.dtype), column], down))
        below = column.slice(down, 1, left)
        rest = (
            rest.slice(down, 1, left).slice(across, 1, left) - below * _swapped(below)
            if left > 1
            else rest
        )
    factor = concat(columns, across)
    return a.like(_swapped(factor) if upper else factor), _no_error(a)


def _triangle(a: Value, upper: bool, unit: bool = False) -> Value:
    row, column = _positions(a)
    inner = where(row < column if upper else row > column, a, 0)
    return where(equal(row, column), 1 if unit else a, inner)


def _solve_triangular(
    site: Site, a: Rows, b: Rows, upper: bool, left: bool = True, unitriangular: bool = False
) -> Rows:
    inverse = _eliminated(
        site, _triangle(_square(a), upper, unitriangular), exchanging=False
    ).inverse
    return _applied(a.like(inverse), b, left)


def _cholesky_inverse(site: Site, factor: Rows, upper: bool = False) -> Rows:
    own = _swapped(_square(factor)) if upper else _square(factor)
    half = _eliminated(site, _triangle(own, upper=False), exchanging=False).inverse

    def rule(g: Value, y: Value) -> list[Value]:
        return [-_times(_times(_times(y, g + _swapped(g)), y), own)]

    return factor.like(custom(_times(_swapped(half), half), [own], rule))


def _diagonal_matrix(site: Site, x: Rows, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Rows:
    if offset or {dim1 % (x.rank + 1), dim2 % (x.rank + 1)} != {x.rank - 1, x.rank}:
        raise f.NoFusedForm
    x.own_axes(-1)
    square = x.unsqueeze(-2).expand((*x.shape, x.shape[-1]))
    row, column = (index(square.value.shape, square.rank - k) for k in (2, 1))
    return square.like(where(equal(row, column), square.value, 0))


ENTRIES: dict[str, Entry] = {
    "linalg_inv_ex": _invert,
    "_linalg_solve_ex": _solve,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_inverse": _cholesky_inverse,
    "cholesky_solve": lambda site, b, *factor: _applied(_cholesky_inverse(site, *factor), b, True),
    "diag_embed": _diagonal_matrix,
}
