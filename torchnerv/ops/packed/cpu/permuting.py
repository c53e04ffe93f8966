"""The packed convolution for float32 on AVX-512, where one register holds a whole table.

The lanes of a vector are filters. Their four bits pick from a pixel's 16 signed sums with one
permute, so that a permute and an add do the work of four multiply-adds.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchnerv.ops.cpu import target
from torchnerv.ops.cpu.job import take_number
from torchnerv.ops.cpu.vector import (
    Memory,
    Vector,
    broadcast,
    call,
    clear,
    constant,
    jit,
    load,
    multiply_add,
    padded,
    store,
)
from torchnerv.ops.cpu.view import I32, I64, Array
from torchnerv.ops.packed.cpu.kernel import Convolution, gather, piece_of, pieces_of
from torchnerv.ops.packed.reference import WORD

AVAILABLE = target.VECTOR_BYTES == 64 and "+avx512f" in target.FEATURES.split(",")
LANES, PIXELS, FILTERS = 16, 12, 32  # a tile's sums fill 24 of the 32 registers
BLOCK = 2  # words, whose tables stay in the first cache
TABLES = WORD // 4 * PIXELS * LANES  # floats for one word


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
def _pick(typing: Any, sums: Any, tables: Any, words: Any) -> Any:
    """`_pick(sums, tables, words)`: add what the first FILTERS columns of `words` pick."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        out, table, bits = (
            Memory(builder, *pair) for pair in zip(signature.args, args, strict=True)
        )
        codes, starts = ir.VectorType(I32, LANES), range(0, FILTERS, LANES)
        offsets = {(p, f): 4 * (p * FILTERS + f) for p, f in product(range(PIXELS), starts)}
        totals = {
            key: cgutils.alloca_once_value(builder, out.load(at)) for key, at in offsets.items()
        }
        count = broadcast(builder, builder.trunc(bits.shape[1], I32), LANES)
        masks = [builder.icmp_signed("<", codes([*range(f, f + LANES)]), count) for f in starts]
        with cgutils.for_range(builder, bits.shape[0]) as word:
            row, zeros = builder.mul(word.index, bits.strides[0]), constant(codes, 0)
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
            first = builder.mul(word.index, I64(4 * TABLES))
            for nibble in range(WORD // 4):
                # A permute looks only at the lowest four bits.
                picks = [builder.lshr(each, constant(codes, 4 * nibble)) for each in whole]
                for p in range(PIXELS):
                    own = table.load(first, 4 * (nibble * PIXELS + p) * LANES)
                    for f, pick in zip(starts, picks, strict=True):
                        term = call(builder, "llvm.x86.avx512.permvar.sf.512", own.type, own, pick)
                        builder.store(builder.fadd(builder.load(totals[p, f]), term), totals[p, f])
        for key, offset in offsets.items():
            out.store(builder.load(totals[key]), offset)

    return types.void(sums, tables, words), emit


@jit
def _tabulate(tables: Array, patches: Array) -> None:
    for p in range(PIXELS):
        patch = patches[p]
        for k in range(len(patch) // 4):
            store(tables, (k * PIXELS + p) * LANES, _table(patch, 4 * k))


@jit
def _write(output: Array, sums: Array, scale: Array, bias: Array) -> None:
    for p in range(len(output)):
        for f in range(0, len(scale), LANES):
            total = load(sums, (f // FILTERS * PIXELS + p) * FILTERS + f % FILTERS)
            store(output[p], f, total * load(scale, f) + load(bias, f))


def convolve(job: Convolution) -> None:
    thread = take_number(job)
    patches, tables, sums = (
        job.patches[thread],
        padded(job.tables[thread]),
        padded(job.sums[thread]),
    )
    for piece in pieces_of(job, thread, PIXELS):
        tile, group, own = piece_of(job, piece)
        gather(job, patches, tile * PIXELS, group)
        clear(sums)
        for word in range(0, len(job.words), BLOCK):
            _tabulate(tables, patches[:, word * WORD : (word + BLOCK) * WORD])
            words = job.words[word : word + BLOCK, own]
            for f in range(0, words.shape[1], FILTERS):
                _pick(sums[f * PIXELS :], tables, words[:, f:])
        _write(
            job.output[tile * PIXELS : (tile + 1) * PIXELS, own],
            sums,
            job.scale[own],
            job.bias[own],
        )
