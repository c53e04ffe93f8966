"""Convolution by looking sums up.

The lanes of a vector are output pixels, and a thread takes a tile of them at a time. For each four
values of their patches it tabulates all 16 signed sums. Four bits of a filter then pick one, so one
load and one add do the work of four multiply-adds, and all filters share the table.
"""

from typing import NamedTuple

from torchnerv.compiler.backends.cpu.primitives.job import (
    Index2,
    Real1,
    Real2,
    Real3,
    Real4,
    Word2,
    take_number,
)
from torchnerv.compiler.backends.cpu.primitives.tile import transpose
from torchnerv.compiler.backends.cpu.primitives.vector import (
    clear,
    copy,
    inline,
    jit,
    lanes,
    load,
    padded,
    store,
)
from torchnerv.compiler.backends.cpu.primitives.view import Array
from torchnerv.ops.binary.reference import WORD

TILE_BYTES = 128  # of one value for each pixel. A word's tables then take half of the first cache.


class Axis(NamedTuple):
    outputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int


class Convolution(NamedTuple):
    threads: int
    groups: int
    share: int  # of a group's filters, in one piece of work
    band: int  # pixels that share their tables, or 0
    down: Axis
    across: Axis
    input: Real4  # [B, H, W, C]
    words: Word2  # [word, filter]
    scale: Real1
    bias: Real1
    output: Real2  # [pixels, filters]
    # Scratch of each thread:
    patches: Real3  # [thread, pixel, value]
    square: Real3  # [thread, WORD, WORD]: a part of the patches or of the sums, transposed
    tables: Real2  # [thread, table * code * pixel]
    sums: Real2  # [thread, filter * pixel]
    pixels: Index2  # [thread, pixel]: where the tables of its window start
    taps: Index2  # [thread, tap]: where those of each tap lie from there


@inline
def _pixels(like: Array) -> int:
    return TILE_BYTES // like.itemsize


@jit
def gather(job: Convolution, patches: Array, first: int, group: int) -> None:
    """The patch that each pixel of a tile sees. Past the output's end, the last pixel's."""
    down, across = job.down, job.across
    _, height, width, channels = job.input.shape
    depth = channels // job.groups
    for p in range(len(patches)):
        line, column = divmod(min(first + p, len(job.output) - 1), across.outputs)
        image, row = divmod(line, down.outputs)
        for i in range(down.kernel):
            y = row * down.stride + i * down.dilation - down.padding
            for j in range(across.kernel):
                x = column * across.stride + j * across.dilation - across.padding
                at = (i * across.kernel + j) * depth
                if 0 <= y < height and 0 <= x < width:
                    copy(patches[p, at : at + depth], job.input[image, y, x, group * depth :])
                else:
                    clear(patches[p, at : at + depth])
        clear(patches[p, down.kernel * across.kernel * depth :])


@inline
def _signed_sums(a: Array, b: Array) -> tuple[Array, Array, Array, Array]:
    """By their two bits of code."""
    return 0 - (a + b), a - b, b - a, a + b


@jit
def _tabulate(tables: Array, values: Array, patches: Array) -> None:
    """The tables of one word's values."""
    side, pixels = lanes(tables), _pixels(tables)
    for p in range(0, pixels, side):
        for k in range(0, WORD, side):
            transpose(values[k:, p:], patches[p:, k:])
    for k in range(0, WORD, 4):
        for p in range(0, pixels, side):
            low = _signed_sums(load(values[k], p), load(values[k + 1], p))
            high = _signed_sums(load(values[k + 2], p), load(values[k + 3], p))
            for code in range(16):
                store(tables, (4 * k + code) * pixels + p, low[code & 3] + high[code >> 2])


@jit
def _look_up(sums: Array, tables: Array, words: Array) -> None:
    """Add what each filter's word picks from the tables."""
    pixels = _pixels(tables)
    for f in range(len(words)):
        word = words[f]
        for p in range(0, pixels, lanes(sums)):
            total = load(sums, f * pixels + p)
            for table in range(WORD // 4):
                total = total + load(tables, (16 * table + (word >> 4 * table & 15)) * pixels + p)
            store(sums, f * pixels + p, total)


@jit
def _write(output: Array, sums: Array, square: Array, scale: Array, bias: Array) -> None:
    """`output[pixel, filter] = scale * sums + bias`."""
    side, pixels = lanes(sums), _pixels(sums)
    for f in range(0, len(scale), side):
        for i in range(side):
            for p in range(0, pixels, side):
                store(square[i], p, load(sums, (f + i) * pixels + p))
        for p in range(0, len(output), side):
            transpose(square[side:], square[:, p:])
            for i in range(min(side, len(output) - p)):
                store(output[p + i], f, load(square[side + i], 0) * load(scale, f) + load(bias, f))


@inline
def _shares(job: Convolution) -> int:
    return (len(job.scale) // job.groups - 1) // job.share + 1


@inline
def pieces_of(job: Convolution, thread: int, pixels: int) -> range:
    """A thread's pieces of work, with so many pixels to a tile."""
    pieces = ((len(job.output) - 1) // pixels + 1) * job.groups * _shares(job)
    return range(thread * pieces // job.threads, (thread + 1) * pieces // job.threads)


@inline
def piece_of(job: Convolution, piece: int) -> tuple[int, int, slice]:
    """Its tile, its group and its filters."""
    rest, share = divmod(piece, _shares(job))
    tile, group = divmod(rest, job.groups)
    filters = len(job.scale) // job.groups
    first = group * filters + share * job.share
    return tile, group, slice(first, min(first + job.share, (group + 1) * filters))


def convolve(job: Convolution) -> None:
    thread, pixels = take_number(job), _pixels(job.output)
    patches, square = job.patches[thread], padded(job.square[thread])
    tables, sums = padded(job.tables[thread]), padded(job.sums[thread])
    for piece in pieces_of(job, thread, pixels):
        tile, group, own = piece_of(job, piece)
        gather(job, patches, tile * pixels, group)
        clear(sums)
        for word in range(len(job.words)):
            _tabulate(tables, square, patches[:, word * WORD :])
            _look_up(sums, tables, job.words[word, own])
        output = job.output[tile * pixels : (tile + 1) * pixels, own]
        _write(output, sums, square, job.scale[own], job.bias[own])
