"""Matrix products on one thread, for use inside kernels.

The right operand is packed first. It is cut into panels of TILE_VECTORS vectors of columns, and
each panel lies flat in memory, row after row, as one row of an array of `packed_shape`.
"""

from torchnerv.compiler.backends.cpu.primitives.target import TILE_ROWS, TILE_VECTORS, VECTOR_BYTES
from torchnerv.compiler.backends.cpu.primitives.tile import tile, transpose_square
from torchnerv.compiler.backends.cpu.primitives.vector import (
    inline,
    jit,
    lanes,
    load,
    padded,
    store,
    total,
    zero,
)
from torchnerv.compiler.backends.cpu.primitives.view import Array

# One block of a panel stays in the first-level cache, and one block of `a` in the second.
_BLOCK_DEPTH = 256
_BLOCK_ROWS = 256


def packed_shape(depth: int, columns: int, itemsize: int) -> tuple[int, int]:
    """The shape of the array that holds a packed `[depth, columns]` matrix."""
    width = TILE_VECTORS * VECTOR_BYTES // itemsize
    return -(-columns // width), depth * width


@jit
def pack_row(packed: Array, k: int, row: Array) -> None:
    """Make `row` row `k` of a packed matrix."""
    width = TILE_VECTORS * lanes(row)
    for panel, start in enumerate(range(0, len(row), width)):
        destination = padded(packed[panel, k * width :])
        for j in range(0, width, lanes(row)):
            store(destination, j, load(row, start + j))


@jit
def pack(packed: Array, b: Array) -> None:
    for k in range(len(b)):
        pack_row(packed, k, b[k])


@jit
def pack_transposed(packed: Array, weight: Array) -> None:
    """Pack `weight.T`."""
    columns, depth = weight.shape
    side = lanes(weight)
    width = TILE_VECTORS * side
    for j in range(0, columns, side):
        panel = packed[j // width, j % width :]
        squares = depth // side * side if j + side <= columns else 0
        for k in range(0, squares, side):
            transpose_square(panel[k * width :], weight[j:, k:])
        for k in range(squares, depth):
            for lane in range(side):
                panel[k * width + lane] = weight[j + lane, k] if j + lane < columns else 0


@jit
def matmul(c: Array, a: Array, packed: Array, accumulate: bool) -> None:
    """Set `c` to `a @ b` or add that to it, given `b` packed.

    `a` has any strides and at least one column. The rows of `c` need room up to a whole vector.
    """
    rows, columns = c.shape
    width = TILE_VECTORS * lanes(c)
    for top in range(0, rows, _BLOCK_ROWS):
        for k in range(0, a.shape[1], _BLOCK_DEPTH):
            left = a[top : top + _BLOCK_ROWS, k : k + _BLOCK_DEPTH]
            fetched = left.shape[1] * 16 // c.itemsize
            for panel, j in enumerate(range(0, columns, width)):
                out = c[top : top + _BLOCK_ROWS, j : j + width]
                right = packed[panel, k * width :]
                following = (
                    packed[panel + 1, k * width :]
                    if j + width < columns
                    else packed[0, (k + left.shape[1]) * width :]
                )
                for n, i in enumerate(range(0, len(out), TILE_ROWS)):
                    ahead = (
                        following[n * fetched :] if n * fetched < left.shape[1] * width else right
                    )
                    tile(out[i : i + TILE_ROWS], left[i:], right, ahead, accumulate or k > 0)


@jit
def dot_products(c: Array, a: Array, weight: Array) -> None:
    """Set `c` to `a @ weight.T` with no packing. Nothing needs room past its end."""
    side = lanes(c)
    for j in range(len(weight)):
        w = weight[j]
        for i in range(len(c)):
            x = a[i]
            even = odd = zero(c)
            for k in range(0, len(w), 2 * side):
                even = even + load(x, k) * load(w, k)
                odd = odd + load(x, k + side) * load(w, k + side)
            c[i, j] = total(even + odd)


@inline
def linear(c: Array, a: Array, weight: Array, packed: Array) -> None:
    """Set `c` to `a @ weight.T`, through `packed` unless that is empty.

    For a few rows, reading the weight where it lies is quicker than packing it.
    """
    if len(packed):
        matmul(c, a, packed, False)
    else:
        dot_products(c, a, weight)
