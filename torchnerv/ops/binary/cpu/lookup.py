"""Convolution by looking sums up.

The lanes of a vector are output pixels, and a thread takes a tile of them at a time. For each four
values of their patches it tabulates all 16 signed sums. Four bits of a filter then pick one, so one
load and one add do the work of four multiply-adds, and all filters share the table:

    tables[k, code, pixel] = sum(±patches[pixel, 4 * k + bit] for bit in range(4))
    sums[filter, pixel] = sum(tables[k, the filter's k-th four bits, pixel] for each k)
    output[pixel, filter] = sums[filter, pixel] * scale[filter] + bias[filter]
"""

import torch

from torchnerv.compiler.backends.cpu.primitives.scalars import loop, when
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, transposed
from torchnerv.compiler.backends.cpu.primitives.views import View
from torchnerv.ops.binary.cpu.job import Array, Job, Kernel, Piece, Sizes, divide_up, patches_array
from torchnerv.ops.binary.reference import WORD

_TILE_BYTES = 128  # of one value for each pixel. A word's tables then take half of the first cache.


def tile_pixels(dtype: torch.dtype) -> int:
    return _TILE_BYTES // dtype.itemsize


def _scratch(sizes: Sizes, dtype: torch.dtype) -> list[Array]:
    pixels = tile_pixels(dtype)
    tables, sums = (WORD // 4, 16, pixels), (divide_up(sizes.piece_filters, WORD) * WORD, pixels)
    return [patches_array(sizes, pixels, dtype), (dtype, tables), (dtype, sums)]


def _columns(square: View) -> list[Vector]:
    """Return the columns of the square of vectors with which a matrix starts."""
    return transposed([square[row].load() for row in range(square.lanes)])


def _signed_sums(a: Vector, b: Vector, c: Vector, d: Vector) -> list[Vector]:
    """Return all 16, by their code. Its lowest bit is set where `a` is added."""
    low, high = ([0 - (x + y), x - y, y - x, x + y] for x, y in ((a, b), (c, d)))
    return [low[code & 3] + high[code >> 2] for code in range(16)]


def _tabulate(tables: View, patches: View) -> None:
    """Make the tables of the first `WORD` values of each patch."""
    lanes, width = patches.lanes, max(patches.lanes, 4)
    for p in loop(0, tile_pixels(patches.dtype), lanes):
        for first in loop(WORD // width):
            squares = (patches[p:, first * width + j :] for j in range(0, width, lanes))
            values = [column for square in squares for column in _columns(square)]
            for k in range(width // 4):
                for code, total in enumerate(_signed_sums(*values[4 * k : 4 * k + 4])):
                    tables[first * (width // 4) + k, code].store(p, total)


def _look_up(sums: View, tables: View, words: View) -> None:
    """Add what each filter's word picks from the tables."""
    for f in loop(words.shape[0]):
        word = words[f].item()
        picks = [tables[k, word >> 4 * k & 15] for k in range(WORD // 4)]
        for p in range(0, tile_pixels(sums.dtype), sums.lanes):
            sums[f].store(p, sum((pick.load(p) for pick in picks), start=sums[f].load(p)))


def _write(piece: Piece, sums: View) -> None:
    pixels, filters = piece.output.shape
    for f in loop(0, filters, sums.lanes):
        scale, bias = piece.scale.load_within(f), piece.bias.load_within(f)
        for p in loop(0, pixels, sums.lanes):
            for i, total in enumerate(_columns(sums[f:, p:])):
                with when(p + i < pixels, likely=True):
                    piece.output[p + i].store_within(f, total * scale + bias)


def _convolve(job: Job, piece: Piece, patches: View, tables: View, sums: View) -> None:
    job.gather(patches, piece)
    sums.clear()
    for word in loop(job.sizes.words):
        _tabulate(tables, patches[:, word * WORD :])
        _look_up(sums, tables, piece.words[word])
    _write(piece, sums)


KERNEL = Kernel("lookup", _scratch, _convolve)
