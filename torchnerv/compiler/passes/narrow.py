"""Finds the loops whose rows are too narrow to fill a vector, which then goes across the rows.

The choice does not depend on the batch, so that no other batch size needs other code.
"""

import math
from collections.abc import Container

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.schedule import Nest, Schedule
from torchnerv.compiler.ir.values import Value, wide
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.passes.contractions import best_tile, divided
from torchnerv.compiler.passes.nests import vector_axis

_LANES, _REGISTERS = 16, 32
_BREAK_EVEN = 4  # rows, from which vectors across them must be the faster
_LONGEST = 128  # of a narrow row's loops. A longer one is often a whole batch, and the only row.
_NEST, _PRODUCT = 6, 150  # the cost of starting one, counted in additions


@verified
def without_products(loop: Loop, only: Container[Value] | None = None) -> Loop:
    """Return the loop with a sum of element-wise products for each `matmul`, or `only` for some."""

    def expanded(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op != "matmul" or (only is not None and value not in only):
            return None
        (x, weight), (rows, columns, transposed), rank = args, value.attr, len(value.shape)
        weight = weight.slice(rank - 2, rows.start, rows.stop)
        weight = weight.slice(rank - 1, columns.start, columns.stop)
        if transposed:
            weight = weight.swapped()
        x, weight = x.cast(wide(x.dtype)), weight.cast(wide(x.dtype))
        terms = x.reshape((*x.shape, 1)) * weight.reshape((*x.shape[:-2], 1, *weight.shape[-2:]))
        return terms.sum([rank - 1]).reshape(value.shape).cast(value.dtype)

    return loop.rewritten({}, expanded)


def nest_cost(nest: Nest) -> float:
    """Return the time of a nest with vectors within its row, counted in additions."""
    contractions, rest = divided(nest)
    tiled = sum(best_tile(work, 4 * _LANES, _REGISTERS).cost for work in contractions)
    if contractions and not rest.stores:
        return tiled
    return tiled + math.prod(rest.sizes) * vector_axis(rest, 4 * _LANES).cost


def row_cost(schedule: Schedule) -> float:
    """Return the time of one frame's nests with vectors within its row, counted in additions."""
    return sum(nest_cost(nest) + _NEST for nest in schedule.nests())


def is_narrow(schedule: Schedule) -> bool:
    """Whether a few rows are quicker side by side in a vector than one after the other."""
    if any(size > _LONGEST for nest in schedule.nests() for size in nest.sizes):
        return False
    products = len(schedule.products()) * _PRODUCT + schedule.multiply_adds() / _LANES
    side_by_side = schedule.element_work() + 3 * schedule.multiply_adds()
    return side_by_side <= _BREAK_EVEN * (row_cost(schedule) + products)
