"""Matrix products on one thread.

The right operand is packed first. It is cut into panels of `TILE_VECTORS` vectors of columns, and
each panel lies flat in memory, row after row, as one row of an array of `packed_shape`. A product
is then made of tiles, each of which has a few rows and one panel, and stays in registers.
"""

from collections.abc import Iterator
from itertools import product

from torchnerv.compiler.backends.cpu.primitives import target, vectors
from torchnerv.compiler.backends.cpu.primitives.routine import Routine
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Bool,
    Int,
    Variable,
    cases,
    either,
    loop,
    opaque,
    prefetch,
    select,
    smaller,
)
from torchnerv.compiler.backends.cpu.primitives.target import CACHE_LINE, TILE_VECTORS
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, constant, multiply_add
from torchnerv.compiler.backends.cpu.primitives.views import View

# One block of a panel stays in the first-level cache, and one block of `a` in the second.
_BLOCK_DEPTH = 256
_BLOCK_ROWS = 256
_FEW_ROWS = 32  # for which all of `a` stays in the second-level cache

_UNROLL = 4
_COLUMNS_AHEAD = 8  # of `a`. The hardware does not fetch them itself if `a` is transposed.
_IN_FLIGHT = 8  # independent sums that keep two multiply-add units with a latency of 4 busy


def packed_shape(depth: int, columns: int, itemsize: int) -> tuple[int, int]:
    """Return the shape of the array that holds a packed `[depth, columns]` matrix."""
    width = TILE_VECTORS * target.CPU.vector_bytes // itemsize
    return -(-columns // width), depth * width


@Routine
def pack(packed: View, b: View) -> None:
    width = TILE_VECTORS * b.lanes
    whole, rest = divmod(b.shape[1], width)
    for k in loop(b.shape[0]):
        for panel in loop(whole):
            for j in range(0, width, b.lanes):
                packed[panel].store(k * width + j, b[k].load(panel * width + j))
        for at in loop(0, rest, b.lanes):
            packed[whole].store(k * width + at, b[k].load_within(whole * width + at))


def pack_transposed(packed: View, weight: View) -> None:
    """Pack `weight.T`."""
    (columns, depth), side = weight.shape, weight.lanes
    width = TILE_VECTORS * side
    for j in loop(0, columns, side):
        panel = packed[j // width, j % width :]
        in_squares = select(j + side <= columns, depth // side * side, 0)
        for k in loop(0, in_squares, side):
            square = [weight[j + i].load(k) for i in range(side)]
            for i, row in enumerate(vectors.transposed(square)):
                panel.store((k + i) * width, row)
        for k in loop(in_squares, depth):
            panel.store(k * width, constant(0, weight.dtype))
            for lane in loop(weight[j : j + side].shape[0]):
                number = vectors.load_number(weight[j + lane, k].address, weight.dtype)
                vectors.store_number(panel[k * width + lane].address, number)


def _tile(c: View, a: View, b: View, ahead: Int, accumulate: Bool, rows: int, count: int) -> None:
    """Set so many `rows` and a `count` of vectors of `c` to `a @ b`, or add that to them.

    `b` is a panel. Meanwhile the memory from `ahead` on is fetched into the cache, one line for
    every four rows of `b`.
    """
    lanes, depth, column = c.lanes, a.shape[1], Variable(a.address)
    cells = list(product(range(rows), range(count)))
    a_rows, c_rows = [a.strides[0] * i for i in range(rows)], [c[i] for i in range(rows)]
    # A small tile has too few sums to hide the latency, so consecutive steps take turns on banks.
    turns = 1 if len(cells) >= _IN_FLIGHT else 2 if len(cells) > 2 else _UNROLL
    banks = [{cell: Variable(constant(0, c.dtype)) for cell in cells} for _ in range(turns)]

    def steps(k: Int, how_many: int) -> None:
        own = [{cell: total.value for cell, total in bank.items()} for bank in banks[:how_many]]
        of_b = b[k * (TILE_VECTORS * lanes) :]
        for turn in range(how_many):
            sums, start = own[turn % turns], opaque(column.value)
            column.value = start + a.strides[1]
            if rows > 2:
                prefetch(start + a.strides[1] * _COLUMNS_AHEAD)
            right = [of_b.load((turn * TILE_VECTORS + j) * lanes) for j in range(count)]
            for i in range(rows):
                left = vectors.load_splat(start + a_rows[i], c.dtype)
                for j in range(count):
                    sums[i, j] = multiply_add(left, right[j], sums[i, j])
        for (bank, sums), cell in product(zip(banks, own, strict=False), cells):
            bank[cell].value = sums[cell]

    for i, j in cells:
        prefetch(c_rows[i].address + j * target.CPU.vector_bytes)
    for number in loop(depth // _UNROLL):
        if rows > 2:  # fewer wait for their own loads
            prefetch(ahead + number * CACHE_LINE, locality=2)
        steps(number * _UNROLL, _UNROLL)
    for k in loop(depth & -_UNROLL, depth):
        steps(k, 1)

    totals: dict[tuple[int, int], Vector] = {
        cell: sum((bank[cell].value for bank in banks[1:]), banks[0][cell].value) for cell in cells
    }
    with either(accumulate) as (adding, overwriting):
        with adding:
            for (i, j), total in totals.items():
                c_rows[i].store(j * lanes, total + c_rows[i].load(j * lanes))
        with overwriting:
            for (i, j), total in totals.items():
                c_rows[i].store(j * lanes, total)


def in_turns(count: Int, turn: Int) -> Iterator[Int]:
    """Count upwards at an even `turn`, and downwards at an odd one."""
    for number in loop(count):
        yield select(turn & 1 == 0, number, count - 1 - number)


def _tiles(c: View, a: View, b: View, following: Int, accumulate: Bool) -> None:
    """Multiply by one block of a panel, and meanwhile fetch the `following` one."""
    height, depth = target.CPU.tile_rows, a.shape[1]
    size, last_vector = depth * TILE_VECTORS * target.CPU.vector_bytes, (c.shape[1] - 1) // c.lanes
    for i in loop(0, c.shape[0], height):
        fetched = i // height * depth * (CACHE_LINE // _UNROLL)
        ahead, part = select(fetched < size, following + fetched, b.address), c[i : i + height]
        for case in cases((part.shape[0] - 1) * TILE_VECTORS + last_vector, height * TILE_VECTORS):
            last_row, last = divmod(case, TILE_VECTORS)
            _tile(part, a[i:], b, ahead, accumulate, last_row + 1, last + 1)


@Routine
def matmul(c: View, a: View, packed: View, accumulate: Int, turn: Int) -> None:
    """Set `c` to `a @ b` or add that to it, given `b` packed.

    `a` has any strides and at least one column. The rows of `c` need room up to a whole vector.

    Args:
        turn: A count of the products with this `b`. Each starts with the panels with which the
            one before has ended, since the caches still have those. No result depends on it.
    """
    (rows, columns), depth, width = c.shape, a.shape[1], TILE_VECTORS * c.lanes
    panels = (columns + width - 1) // width
    at_once = select(rows <= _FEW_ROWS, depth, _BLOCK_DEPTH)  # of a panel, before the next panel
    onwards = select(turn & 1 == 0, packed.strides[0], -packed.strides[0])
    for top in loop(0, rows, _BLOCK_ROWS):
        for start in loop(0, depth, at_once):
            stop = smaller(start + at_once, depth)
            for panel in in_turns(panels, turn):
                out = c[top : top + _BLOCK_ROWS, panel * width : (panel + 1) * width]
                after = select(
                    panel == select(turn & 1 == 0, panels - 1, 0),
                    packed[0, stop * width].address,
                    packed[panel, start * width].address + onwards,
                )
                for k in loop(start, stop, _BLOCK_DEPTH):
                    left = a[top : top + _BLOCK_ROWS, k : k + _BLOCK_DEPTH]
                    deeper = packed[panel, (k + _BLOCK_DEPTH) * width].address
                    following = select(k + _BLOCK_DEPTH < stop, deeper, after)
                    adds = (accumulate != 0) | (k > 0)
                    _tiles(out, left, packed[panel, k * width :], following, adds)
