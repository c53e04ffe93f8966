"""Products of one row with rows of a weight, which need no packing."""

import torch
from llvmlite import ir
from numba.core import cgutils

from torchnerv.compiler.backends.cpu.counters import Int
from torchnerv.compiler.backends.cpu.primitives.target import VECTOR_BYTES
from torchnerv.compiler.backends.cpu.primitives.vector import constant, multiply_add
from torchnerv.compiler.backends.cpu.primitives.view import I32
from torchnerv.compiler.backends.cpu.vectors import Vectors, in_memory

_TOGETHER = 8  # rows of the weight, whose sums keep the multiply-add units busy


def _totals(builder: ir.IRBuilder, sums: list[ir.Value]) -> ir.Value:
    """Return the vector whose lane k is the sum over all lanes of `sums[k]`."""
    lanes = len(sums)
    evens, odds = (ir.VectorType(I32, lanes)([*range(k, 2 * lanes, 2)]) for k in (0, 1))
    while len(sums) > 1:
        sums = [
            builder.fadd(builder.shuffle_vector(a, b, evens), builder.shuffle_vector(a, b, odds))
            for a, b in zip(sums[::2], sums[1::2], strict=True)
        ]
    return sums[0]


def dot_products(
    vectors: Vectors,
    result: Int,
    x: Int,
    weights: Int,
    rows: int,
    columns: int,
    apart: int,
    dtype: torch.dtype,
) -> None:
    """Write one whole vector, with the products of `x` and up to so many `rows` of a weight.

    Args:
        result, x, weights: Addresses.
        apart: The bytes from one row of the weight to the next.
    """
    builder, lanes = vectors.builder, VECTOR_BYTES // dtype.itemsize
    zeros = constant(ir.VectorType(in_memory(dtype), lanes), 0)
    sums = [cgutils.alloca_once(builder, zeros.type) for _ in range(lanes)]
    for total in sums:
        builder.store(zeros, total)
    for top in range(0, rows, _TOGETHER):
        for j in vectors.vectors(columns, lanes):
            factor = vectors.read(x + j * dtype.itemsize, dtype).value
            for row in range(top, min(top + _TOGETHER, rows)):
                weight = vectors.read(weights + j * dtype.itemsize + row * apart, dtype).value
                total = multiply_add(builder, factor, weight, builder.load(sums[row]))
                builder.store(total, sums[row])
    totals = _totals(builder, [builder.load(total) for total in sums])
    builder.store(totals, result.pointer(totals.type), align=dtype.itemsize)
