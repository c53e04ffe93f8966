"""The innermost loops of a matrix product, written in LLVM IR so that they stay in registers."""

from copy import copy
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.vector import (
    Memory,
    broadcast,
    constant,
    multiply_add,
)
from torchnerv.compiler.backends.cpu.primitives.view import I32, I64

_UNROLL = 4
_COLUMNS_AHEAD = 8  # of `a`. The hardware does not fetch them itself if `a` is transposed.
_IN_FLIGHT = 8  # independent sums that keep two multiply-add units with a latency of 4 busy


def _opaque(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Hide a pointer's origin. Else LLVM keeps one per row and unrolled step, and spills them."""
    identity = ir.FunctionType(pointer.type, [pointer.type])
    return builder.asm(identity, "", "=r,0", [pointer], side_effect=True)


def _emit_tile(
    c: Memory, a: Memory, b: Memory, ahead: Memory, rows: int, vectors: int, accumulate: ir.Value
) -> None:
    builder, width = c.builder, target.VECTOR_BYTES
    cells = list(product(range(rows), range(vectors)))
    a_rows = [builder.mul(a.strides[0], I64(i)) for i in range(rows)]
    c_rows = [builder.mul(c.strides[0], I64(i)) for i in range(rows)]

    # A small tile has too few sums to hide the latency, so consecutive steps take turns on banks.
    zeros = constant(c.vector, 0)
    banks = [
        {cell: cgutils.alloca_once_value(builder, zeros) for cell in cells}
        for _ in range(1 if len(cells) >= _IN_FLIGHT else 2 if len(cells) > 2 else _UNROLL)
    ]

    column = cgutils.alloca_once_value(builder, a.data)

    def step(k: ir.Value, sums: dict[tuple[int, int], ir.Value]) -> None:
        a.data = _opaque(builder, builder.load(column))
        builder.store(builder.gep(a.data, [a.strides[1]]), column)
        if rows > 2:
            a.prefetch(builder.mul(a.strides[1], I64(_COLUMNS_AHEAD)))
        b_row = builder.mul(k, I64(target.TILE_VECTORS * width))
        right = [b.load(b_row, j * width) for j in range(vectors)]
        for i in range(rows):
            left = broadcast(builder, a.scalar(a_rows[i]), c.vector.count)
            for j in range(vectors):
                total = multiply_add(builder, left, right[j], builder.load(sums[i, j]))
                builder.store(total, sums[i, j])

    for i, j in cells:
        c.prefetch(c_rows[i], j * width)
    depth = a.shape[1]
    unrolled = builder.and_(depth, I64(-_UNROLL))
    with cgutils.for_range_slice(builder, I64(0), unrolled, I64(_UNROLL)) as (k, count):
        ahead.prefetch(builder.mul(count, I64(target.CACHE_LINE)), locality=2)
        for turn in range(_UNROLL):
            step(builder.add(k, I64(turn)), banks[turn % len(banks)])
    with cgutils.for_range_slice(builder, unrolled, depth, I64(1)) as (k, _):
        step(k, banks[0])

    totals = {cell: builder.load(banks[0][cell]) for cell in cells}
    for bank, cell in product(banks[1:], cells):
        totals[cell] = builder.fadd(totals[cell], builder.load(bank[cell]))
    with builder.if_else(accumulate) as (adding, overwriting):
        with adding:
            for (i, j), total in totals.items():
                c.store(builder.fadd(total, c.load(c_rows[i], j * width)), c_rows[i], j * width)
        with overwriting:
            for (i, j), total in totals.items():
                c.store(total, c_rows[i], j * width)


@intrinsic
def tile(typing: Any, c: Any, a: Any, b: Any, ahead: Any, accumulate: Any) -> Any:
    """`tile(c, a, b, ahead, accumulate)`: set `c` to `a @ b`, or add that to it.

    `c` has 1 to TILE_ROWS rows and is 1 to TILE_VECTORS vectors wide; whole vectors are written.
    `a` has any strides. `b` is flat, with rows of TILE_VECTORS vectors. Meanwhile the memory from
    the start of `ahead` on is fetched into the cache, one line for every four rows of `b`.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        out, a_view, b_view, ahead_view = (
            Memory(builder, kind, value)
            for kind, value in zip(signature.args[:4], args[:4], strict=True)
        )
        last_vector = builder.udiv(builder.sub(out.shape[1], I64(1)), I64(out.vector.count))
        shape = builder.add(builder.mul(out.shape[0], I64(target.TILE_VECTORS)), last_vector)
        done = builder.append_basic_block("done")
        choice = builder.switch(shape, done)
        for rows, last in product(range(1, target.TILE_ROWS + 1), range(target.TILE_VECTORS)):
            block = builder.append_basic_block(f"tile{rows}x{last + 1}")
            choice.add_case(I64(rows * target.TILE_VECTORS + last), block)
            builder.position_at_end(block)
            _emit_tile(out, copy(a_view), b_view, ahead_view, rows, last + 1, args[4])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(c, a, b, ahead, types.boolean), emit


def _transposed(source: Memory) -> list[ir.Value]:
    """Emit the columns of a lanes-by-lanes block, by swapping ever smaller blocks within it."""
    builder, count = source.builder, source.vector.count
    rows = [source.load(builder.mul(source.strides[0], I64(i))) for i in range(count)]
    side = count
    while side := side // 2:
        upper, lower = (
            ir.VectorType(I32, count)(
                [(j & ~side) + at + count * bool(j & side) for j in range(count)]
            )
            for at in (0, side)
        )
        rows = [
            builder.shuffle_vector(rows[i & ~side], rows[i | side], lower if i & side else upper)
            for i in range(count)
        ]
    return rows


@intrinsic
def transpose_square(typing: Any, panel: Any, square: Any) -> Any:
    """`transpose_square(panel, square)`: column k of a lanes-by-lanes block starts panel row k."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        destination = Memory(builder, panel, args[0])
        for k, row in enumerate(_transposed(Memory(builder, square, args[1]))):
            destination.store(row, k * target.TILE_VECTORS * target.VECTOR_BYTES)

    return types.void(panel, square), emit


@intrinsic
def transpose(typing: Any, matrix: Any, square: Any) -> Any:
    """`transpose(matrix, square)`: likewise, into the rows of any matrix."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        destination = Memory(builder, matrix, args[0])
        for k, row in enumerate(_transposed(Memory(builder, square, args[1]))):
            destination.store(row, builder.mul(destination.strides[0], I64(k)))

    return types.void(matrix, square), emit
