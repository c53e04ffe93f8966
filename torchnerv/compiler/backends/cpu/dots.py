"""Products of one row with rows of a weight, which need no packing."""

import operator

from torchnerv.compiler.backends.cpu.elementwise import Elementwise
from torchnerv.compiler.backends.cpu.primitives.scalars import Variable
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    constant,
    fold_each,
    multiply_add,
)
from torchnerv.compiler.backends.cpu.primitives.views import View

_TOGETHER = 8  # rows of the weight, whose sums keep the multiply-add units busy


def dot_products(elements: Elementwise, x: View, weight: View, rows: int, columns: int) -> Vector:
    """Return a vector of the products of `x` with a weight's first rows, at most one a lane."""
    sums = [Variable(constant(0, x.dtype)) for _ in range(x.lanes)]
    for top in range(0, rows, _TOGETHER):
        for j in elements.vectors(columns, x.lanes):
            at = j * x.dtype.itemsize
            factor = elements.read(x.address + at, x.dtype)
            for row in range(top, min(top + _TOGETHER, rows)):
                of_weight = elements.read(weight[row].address + at, x.dtype)
                sums[row].value = multiply_add(factor, of_weight, sums[row].value)
    return fold_each([total.value for total in sums], operator.add)
