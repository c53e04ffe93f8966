"""The parts of a matrix product add up to torch's, at any size."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.backends.cpu.kernels import compiled
from torchnerv.compiler.backends.cpu import routines
from torchnerv.compiler.backends.cpu.primitives.matmul import packed_shape

SIZES = st.integers(1, 70) | st.integers(250, 270)  # also past one block
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def with_room(rows, columns, dtype):
    return torch.full((rows, columns + 16), torch.nan, dtype=dtype)[:, :columns]


def whole_numbers(*shape, dtype):
    """Their products are exact in any order."""
    return torch.randint(-9, 10, shape).to(dtype)


@cache
def kernel(routine, dtype, matrices, integers):
    routines.link(dtype)
    return compiled(routine, *[torch.empty(0, 0, dtype=dtype)] * matrices, *range(integers))


@DTYPES
@settings(max_examples=60, deadline=None, derandomize=True)
@given(SIZES, SIZES, SIZES, st.booleans(), st.integers(1, 4), st.integers(0, 1))
def test_a_product(dtype, rows, depth, columns, transposed, parts, step):
    a, b = whole_numbers(rows, depth, dtype=dtype), whole_numbers(depth, columns, dtype=dtype)
    c, packed = (
        with_room(rows, columns, dtype),
        with_room(*packed_shape(depth, columns, dtype.itemsize), dtype),
    )
    weight = b.T.clone(memory_format=torch.contiguous_format) if transposed else b
    for part in range(parts):
        kernel(routines.prepare, dtype, 2, 3)(packed, weight, transposed, part, parts)
    for part in range(parts):
        kernel(routines.multiply, dtype, 3, 4)(c, a, packed, part, parts, 0, step)
    assert torch.equal(c, a @ b)


@DTYPES
@settings(max_examples=30, deadline=None, derandomize=True)
@given(SIZES, SIZES, SIZES, st.integers(1, 4))
def test_a_sum_of_outer_products(dtype, rows, depth, columns, parts):
    left, right = (whole_numbers(depth, width, dtype=dtype) for width in (rows, columns))
    sums = with_room(rows, columns, dtype).fill_(7)
    panels = with_room(*packed_shape(depth, columns, dtype.itemsize), dtype)
    for part in range(parts):
        kernel(routines.add_outer, dtype, 4, 2)(sums, left, right, panels, part, parts)
    assert torch.equal(sums, 7 + left.T @ right)
