"""The packed convolution for float32 on AVX-512, where one register holds a whole table.

The lanes of a vector are filters. Their four bits pick from a pixel's 16 signed sums with one
permute, so that a permute and an add do the work of four multiply-adds.

Where windows overlap, the tables are made once for each input pixel of a band of the output, and
all taps that see that pixel share them. Otherwise they are made of each window's patch.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.job import take_number
from torchnerv.compiler.backends.cpu.primitives.vector import (
    Memory,
    Vector,
    broadcast,
    call,
    clear,
    constant,
    inline,
    jit,
    load,
    multiply_add,
    padded,
    store,
)
from torchnerv.compiler.backends.cpu.primitives.view import I32, I64, Array, open_view
from torchnerv.ops.binary.cpu.kernel import Convolution, gather, piece_of, pieces_of
from torchnerv.ops.binary.reference import WORD

AVAILABLE = target.VECTOR_BYTES == 64 and "+avx512f" in target.FEATURES.split(",")
LANES, PIXELS, FILTERS = 16, 12, 32  # a tile's sums fill 24 of the 32 registers
BLOCK = 2  # words, whose tables stay in the first cache
OF_WORD = WORD // 4 * LANES  # floats in the tables of one word and pixel
TABLES = PIXELS * OF_WORD


@intrinsic
def _table(typing: Any, patch: Any, at: Any) -> Any:
    """`_table(patch, at)`: the signed sums of four values, by their code."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        row, total = Memory(builder, patch, args[0]), None
        for bit in range(4):
            value = broadcast(builder, row.scalar(builder.mul(args[1], I64(4)), 4 * bit), LANES)
            signs = row.vector([1.0 if code >> bit & 1 else -1.0 for code in range(LANES)])
            total = (
                multiply_add(builder, value, signs, total) if bit else builder.fmul(value, signs)
            )
        return total

    return Vector(patch.dtype)(patch, types.int64), emit


@intrinsic
def _pick(
    typing: Any, sums: Any, tables: Any, words: Any, apart: Any, pixels: Any, taps: Any
) -> Any:
    """`_pick(sums, tables, words, apart, pixels, taps)`: add what FILTERS columns of `words` pick.

    Row `k * apart` of `words` picks for pixel p from the tables at `pixels[p] + taps[k]`.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        out, table, bits = (
            Memory(builder, *pair) for pair in zip(signature.args[:3], args[:3], strict=True)
        )
        (of_pixels, *_), (of_taps, (count_of_taps,), _) = (open_view(builder, v) for v in args[4:])

        def offset(entries: ir.Value, k: ir.Value) -> ir.Value:
            floats = builder.load(builder.gep(builder.bitcast(entries, I64.as_pointer()), [k]))
            return builder.mul(floats, I64(4))

        places = [offset(of_pixels, I64(p)) for p in range(PIXELS)]
        codes, starts = ir.VectorType(I32, LANES), range(0, FILTERS, LANES)
        offsets = {(p, f): 4 * (p * FILTERS + f) for p, f in product(range(PIXELS), starts)}
        totals = {
            key: cgutils.alloca_once_value(builder, out.load(at)) for key, at in offsets.items()
        }
        count = broadcast(builder, builder.trunc(bits.shape[1], I32), LANES)
        masks = [builder.icmp_signed("<", codes([*range(f, f + LANES)]), count) for f in starts]
        with cgutils.for_range(builder, count_of_taps) as word:
            row = builder.mul(builder.mul(word.index, args[3]), bits.strides[0])
            zeros = constant(codes, 0)
            whole = [
                call(
                    builder,
                    "llvm.masked.load.v16i32.p0",
                    codes,
                    bits.pointer(codes, row, 4 * f),
                    I32(4),
                    mask,
                    zeros,
                )
                for f, mask in zip(starts, masks, strict=True)
            ]
            first = offset(of_taps, word.index)
            for nibble in range(WORD // 4):
                # A permute looks only at the lowest four bits.
                picks = [builder.lshr(each, constant(codes, 4 * nibble)) for each in whole]
                for p in range(PIXELS):
                    own = table.load(places[p], first, 4 * nibble * LANES)
                    for f, pick in zip(starts, picks, strict=True):
                        term = call(builder, "llvm.x86.avx512.permvar.sf.512", own.type, own, pick)
                        builder.store(builder.fadd(builder.load(totals[p, f]), term), totals[p, f])
        for key, at in offsets.items():
            out.store(builder.load(totals[key]), at)

    return types.void(sums, tables, words, types.int64, pixels, taps), emit


@jit
def _tabulate(tables: Array, values: Array) -> None:
    for k in range(len(values) // 4):
        store(tables, k * LANES, _table(values, 4 * k))


@jit
def _add_picks(
    sums: Array, tables: Array, words: Array, apart: int, pixels: Array, taps: Array
) -> None:
    for f in range(0, words.shape[1], FILTERS):
        _pick(sums[f * PIXELS :], tables, words[:, f:], apart, pixels, taps)


@jit
def _write(output: Array, sums: Array, scale: Array, bias: Array) -> None:
    for p in range(len(output)):
        for f in range(0, len(scale), LANES):
            total = load(sums, (f // FILTERS * PIXELS + p) * FILTERS + f % FILTERS)
            store(output[p], f, total * load(scale, f) + load(bias, f))


@inline
def _of_patches(job: Convolution, thread: int, first: int, group: int, own: slice) -> None:
    """Sum one tile, with the tables of a few words of its patches at a time."""
    patches, tables, sums = (
        job.patches[thread],
        padded(job.tables[thread]),
        padded(job.sums[thread]),
    )
    pixels, taps = job.pixels[thread], job.taps[thread]
    gather(job, patches, first, group)
    for p in range(PIXELS):
        pixels[p] = p * BLOCK * OF_WORD
    for k in range(BLOCK):
        taps[k] = k * OF_WORD
    for word in range(0, len(job.words), BLOCK):
        for p in range(PIXELS):
            _tabulate(tables[pixels[p] :], patches[p, word * WORD : (word + BLOCK) * WORD])
        words = job.words[word : word + BLOCK, own]
        _add_picks(sums, tables, words, 1, pixels, taps[: len(words)])


@inline
def _of_band(job: Convolution, thread: int, first: int, group: int, own: slice) -> None:
    """Sum a band's tiles, with the tables of one word of channels of its padded input at a time."""
    down, across, (_, height, width, channels) = job.down, job.across, job.input.shape
    tables, sums = padded(job.tables[thread]), padded(job.sums[thread])
    pixels, taps = job.pixels[thread], job.taps[thread, : down.kernel * across.kernel]
    rows, columns = height + 2 * down.padding, width + 2 * across.padding
    count, words = min(job.band, len(job.output) - first), channels // job.groups // WORD
    top = line = 0  # counted through all padded images
    for p in range(job.band):
        output_line, column = divmod(first + min(p, count - 1), across.outputs)
        image, row = divmod(output_line, down.outputs)
        line = image * rows + row * down.stride
        top = top if p else line
        pixels[p] = ((line - top) * columns + column * across.stride) * OF_WORD
    for k in range(len(taps)):
        i, j = divmod(k, across.kernel)
        taps[k] = (i * down.dilation * columns + j * across.dilation) * OF_WORD

    for word in range(words):
        start = (group * words + word) * WORD
        for below in range(line - top + (down.kernel - 1) * down.dilation + 1):
            image, row = divmod(top + below, rows)
            y = row - down.padding
            for column in range(columns):
                at, x = (below * columns + column) * OF_WORD, column - across.padding
                if 0 <= y < height and 0 <= x < width:
                    _tabulate(tables[at:], job.input[image, y, x, start : start + WORD])
                elif word == 0:
                    clear(tables[at : at + OF_WORD])
        for p in range(0, count, PIXELS):
            of_tile = sums[p * (len(sums) // job.band) :]
            _add_picks(of_tile, tables, job.words[word:, own], words, pixels[p:], taps)


def convolve(job: Convolution) -> None:
    thread = take_number(job)
    sums, size = padded(job.sums[thread]), job.band or PIXELS
    for piece in pieces_of(job, thread, size):
        number, group, own = piece_of(job, piece)
        clear(sums)
        if job.band:
            _of_band(job, thread, number * size, group, own)
        else:
            _of_patches(job, thread, number * size, group, own)
        for p in range(0, size, PIXELS):
            output = job.output[number * size + p : number * size + p + PIXELS, own]
            _write(output, sums[p * (len(sums) // size) :], job.scale[own], job.bias[own])
