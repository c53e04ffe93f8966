"""The packed convolution for float32 on AVX-512, where one register holds a whole table.

The lanes of a vector are filters. Their four bits pick from a pixel's 16 signed sums with one
permute, so that a permute and an add do the work of four multiply-adds:

    tables[pixel, k, code] = sum(±values[pixel, 4 * k + bit] for bit in range(4))
    sums[pixel, filter] = sum(tables[pixel, k, the filter's k-th four bits] for each k)
    output[pixel, filter] = sums[pixel, filter] * scale[filter] + bias[filter]

Where windows overlap, `BY_BANDS` makes the tables once for each input pixel of a band of the
output, and all taps that see that pixel share them. `BY_PATCHES` makes them of each window's patch.
"""

from collections.abc import Callable, Sequence
from itertools import product

import torch

from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Int,
    Integer,
    Variable,
    call,
    either,
    loop,
    smaller,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    constant,
    first_lanes,
    load,
    load_masked,
    multiply_add,
)
from torchnerv.compiler.backends.cpu.primitives.views import View
from torchnerv.ops.binary.cpu.job import Array, Job, Kernel, Piece, Sizes, divide_up, patches_array
from torchnerv.ops.binary.reference import WORD

TILE_PIXELS, _TILE_FILTERS = 12, 32  # a tile's sums fill 24 of the 32 registers
_LANES = 16
_WORD_TABLES = WORD // 4, _LANES  # the shape of the tables of one word of values
_BLOCK = 2  # words of a tile's patches, whose tables stay in the first cache


def _sums_array(sizes: Sizes, dtype: torch.dtype) -> Array:
    tiles = sizes.piece_pixels // TILE_PIXELS, divide_up(sizes.piece_filters, _TILE_FILTERS)
    return dtype, (*tiles, TILE_PIXELS, _TILE_FILTERS)


def _tabulate(tables: View, values: View) -> None:
    """Make the tables of the first `WORD` values of a row."""
    signs = [[1.0 if code >> bit & 1 else -1.0 for code in range(16)] for bit in range(4)]
    for k in range(WORD // 4):
        total = values[4 * k].splat() * constant(signs[0], values.dtype)
        for bit in range(1, 4):
            value = values[4 * k + bit].splat()
            total = multiply_add(value, constant(signs[bit], values.dtype), total)
        tables[k].store(0, total)


def _pick(table: Vector, codes: Vector) -> Vector:
    """Return `table[code]` in each lane. Only the lowest four bits of a code count."""
    name = "llvm.x86.avx512.permvar.sf.512"
    return table.like(call(name, table.value.type, table.value, codes.value))


def _add_picks(
    sums: View, words: View, tables: Sequence[Int], offset: Callable[[Int], Int]
) -> None:
    """Add to the sums of a tile of pixels what each filter's words pick.

    Args:
        sums: `[tile of filters, pixel, filter]`.
        words: `[word, filter]`.
        tables: The address of each pixel's tables for the first word.
        offset: Gives the bytes from there to the tables for another word.
    """
    starts, (count, filters) = range(0, _TILE_FILTERS, _LANES), words.shape
    for tile in loop(divide_up(filters, _TILE_FILTERS)):
        own, cells = words[:, tile * _TILE_FILTERS :], [*product(range(TILE_PIXELS), starts)]
        masks = {f: first_lanes(own.shape[1] - f, _LANES) for f in starts}
        totals = {(p, f): Variable(sums[tile, p].load(f)) for p, f in cells}
        for word in loop(count):
            bits = {f: load_masked(own[word, f].address, own.dtype, masks[f]) for f in starts}
            further = offset(word)
            for k in range(WORD // 4):
                codes = {f: bits[f] >> 4 * k for f in starts}
                for p, address in enumerate(tables):
                    table = load(address + further + k * _LANES * 4, sums.dtype)
                    for f in starts:
                        totals[p, f].value += _pick(table, codes[f])
        for p, f in cells:
            sums[tile, p].store(f, totals[p, f].value)


def _write(piece: Piece, sums: View) -> None:
    pixels, filters = piece.output.shape
    for p in loop(pixels):
        for f in loop(0, filters, _LANES):
            row = sums[p // TILE_PIXELS, f // _TILE_FILTERS, p % TILE_PIXELS]
            scale, bias = piece.scale.load_within(f), piece.bias.load_within(f)
            piece.output[p].store_within(f, row.load(f % _TILE_FILTERS) * scale + bias)


def _patches_scratch(sizes: Sizes, dtype: torch.dtype) -> list[Array]:
    tables = dtype, (TILE_PIXELS, _BLOCK, *_WORD_TABLES)
    return [patches_array(sizes, TILE_PIXELS, dtype), tables, _sums_array(sizes, dtype)]


def _by_patches(job: Job, piece: Piece, patches: View, tables: View, sums: View) -> None:
    """Convolve one tile of pixels, with the tables of a block of words at a time."""
    job.gather(patches, piece)
    sums.clear()
    for first in loop(0, job.sizes.words, _BLOCK):
        words = piece.words[first : first + _BLOCK]
        for p in loop(TILE_PIXELS):
            for word in loop(words.shape[0]):
                _tabulate(tables[p, word], patches[p, (first + word) * WORD :])
        starts = [tables[p].address for p in range(TILE_PIXELS)]
        _add_picks(sums[0], words, starts, lambda word: word * tables.strides[1])
    _write(piece, sums)


def _bands_scratch(sizes: Sizes, dtype: torch.dtype) -> list[Array]:
    windows, taps = (sizes.piece_pixels,), (sizes.down.kernel * sizes.across.kernel,)
    tables = dtype, (sizes.band_inputs, *_WORD_TABLES)
    return [tables, _sums_array(sizes, dtype), (torch.int64, windows), (torch.int64, taps)]


def _by_bands(job: Job, piece: Piece, tables: View, sums: View, windows: View, taps: View) -> None:
    """Convolve a band of pixels, with the tables of one word of its input's channels at a time.

    Lines are counted through all images of the padded input, as if those lay below each other.

    Args:
        tables: Those of each pixel, in the lines that the band sees.
        windows: For each pixel of the band, the address of the tables of its window's corner.
        taps: For each tap, the bytes from there to its tables.
    """
    down, across, words = job.sizes.down, job.sizes.across, job.sizes.channels // WORD
    height, width = down.padded, across.padded
    pixels = piece.output.shape[0]

    def corner(pixel: Integer) -> tuple[Int, Int]:
        image, row, column = job.locate(piece.first_pixel + smaller(pixel, pixels - 1))
        return image * height + row * down.stride, column * across.stride

    top, bottom = corner(0)[0], corner(pixels - 1)[0] + down.span - 1
    for p in loop(windows.shape[0]):
        line, column = corner(p)
        windows[p] = tables[(line - top) * width + column].address
    for tap in loop(taps.shape[0]):
        i, j = divmod(tap, across.kernel)
        taps[tap] = (i * down.dilation * width + j * across.dilation) * tables.strides[0]

    sums.clear()
    for word in loop(words):
        for line in loop(top, bottom + 1):
            image, row = divmod(line, height)
            for column in loop(width):
                own = tables[(line - top) * width + column]
                y, x = row - down.padding, column - across.padding
                with either(down.contains(y) & across.contains(x)) as (inside, in_the_padding):
                    with inside:
                        _tabulate(own, job.input[image, y, x, piece.group, word * WORD :])
                    with in_the_padding, when(word == 0):
                        own.clear()
        # A filter's words are listed by tap, and then by channel.
        by_word, by_filter = piece.words.strides
        shape, strides = (taps.shape[0], piece.words.shape[1]), (words * by_word, by_filter)
        of_taps = View(piece.words[word].address, torch.int32, shape, strides)
        for tile in loop(divide_up(pixels, TILE_PIXELS)):
            starts = [windows[tile * TILE_PIXELS + p].item() for p in range(TILE_PIXELS)]
            _add_picks(sums[tile], of_taps, starts, lambda tap: taps[tap].item())
    _write(piece, sums)


BY_PATCHES = Kernel("by patches", _patches_scratch, _by_patches)
BY_BANDS = Kernel("by bands", _bands_scratch, _by_bands)
