"""The ways to count the bits in which a word of signs differs from the words of many filters.

A counter decides how the two are kept. A word of signs becomes a *code* of eight bytes, which is 0
for the padding and then counts nothing. The filters' words become rows of the *panel*, and each
lane of a row has a running total.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives.scalars import Int, builder, call
from torchnerv.compiler.backends.cpu.primitives.target import Processor
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    constant,
    in_memory,
    intrinsic,
    load,
    load_splat,
    shuffle,
    where,
)
from torchnerv.compiler.backends.cpu.primitives.views import View
from torchnerv.ops.binary.reference import WORD

TABLES = torch.uint8, (17, 16)
"""The scratch memory of a counter."""

_LOW_NIBBLES = 0x0F0F0F0F
_BYTE_SHUFFLES = {  # by a vector's bytes: the feature and its instruction
    16: ("ssse3", "llvm.x86.ssse3.pshuf.b.128"),
    32: ("avx2", "llvm.x86.avx2.pshuf.b"),
    64: ("avx512bw", "llvm.x86.avx512.pshuf.b.512"),
}


def _viewed(x: Vector, dtype: torch.dtype) -> Vector:
    """Return the same bytes as lanes of another size."""
    kind = ir.VectorType(in_memory(dtype), x.lanes * x.dtype.itemsize // dtype.itemsize)
    return Vector(builder().bitcast(x.value, kind), dtype)


def _shifted_down(x: Vector, places: int) -> Vector:
    return x.like(builder().lshr(x.value, x.of(places).value))


def _bytes_of(x: Vector) -> list[Vector]:
    """Return the four bytes of each word, from the lowest up."""
    return [_shifted_down(_viewed(x, torch.int32), places) & 255 for places in range(0, WORD, 8)]


class Counter(ABC):
    """One way to count.

    Attributes:
        dtype: That of the running totals.
        most_words: How many words may be counted before a total could overflow.
        rows: Of the panel, for one word.
        spread: How many vectors of words share one vector of the panel.
    """

    dtype: torch.dtype
    most_words: int
    rows = spread = 1

    def most_vectors(self, processor: Processor) -> int:
        """Return how many make a row of the panel. A tile's totals must fit in registers."""
        return processor.registers // 8

    def prepare(self, tables: View) -> None:  # noqa: B027
        """Fill the scratch memory."""

    def code(self, signs: Int) -> Int:
        """Return the code of a word. By default that is the word, and a mask of the same size."""
        return signs | -1 << WORD

    def arranged(self, words: Sequence[Vector]) -> Sequence[Vector]:
        """Return a vector for each of the panel's `rows`, given `spread` vectors of words."""
        return words

    @abstractmethod
    def count(self, code: Int, row: int, weights: Sequence[Vector], tables: View) -> list[Vector]:
        """Return what to add to the totals, for the code at an address and a row of the panel."""

    def add(self, total: Vector, count: Vector) -> Vector:
        return total + count

    @abstractmethod
    def widened(self, total: Vector) -> list[Vector]:
        """Return `spread` vectors of int32, with a count for each filter."""


class Words(Counter):
    """XOR and a population count of each word, which AVX-512's VPOPCNTDQ does at once."""

    dtype, most_words = torch.int32, 2**24

    def count(self, code: Int, row: int, weights: Sequence[Vector], tables: View) -> list[Vector]:
        signs = load_splat(code, torch.int32)
        # A mask register, with a bit for each lane, saves an instruction on each vector.
        mask = builder().load((code + 4).pointer(ir.VectorType(ir.IntType(1), signs.lanes)))
        return [where(Vector(mask, torch.bool), intrinsic("ctpop", x ^ signs), 0) for x in weights]

    def widened(self, total: Vector) -> list[Vector]:
        return [total]


class Bytes(Counter):
    """The same of each byte. That is NEON's `cnt`, and elsewhere LLVM writes shifts and sums."""

    dtype, most_words = torch.uint8, 255 // 8

    def count(self, code: Int, row: int, weights: Sequence[Vector], tables: View) -> list[Vector]:
        signs, mask = (load_splat(code + start, torch.int32) for start in (0, 4))
        return [intrinsic("ctpop", _viewed((x ^ signs) & mask, self.dtype)) for x in weights]

    def widened(self, total: Vector) -> list[Vector]:
        a, b, c, d = _bytes_of(total)
        return [a + b + c + d]


class Nibbles(Counter):
    """Looks the counts up with x86's byte shuffle, four bits at a time.

    Each byte of the panel holds four bits of a filter. Four signs choose one of 16 tables, in which
    the XOR is done already: `table[signs][weights] = popcount(signs ^ weights)`. So a shuffle and
    an add count four bits for as many filters as a vector has bytes.
    """

    dtype, most_words = torch.uint8, 255 // WORD
    rows, spread = 8, 4

    def most_vectors(self, processor: Processor) -> int:
        return 2

    def prepare(self, tables: View) -> None:
        tables[0].store(0, constant(0, torch.uint8, 16))
        for signs in range(16):
            counts = [(signs ^ weights).bit_count() for weights in range(16)]
            tables[1 + signs].store(0, constant(counts, torch.uint8))

    def code(self, signs: Int) -> Int:
        """Return the place of each row's table, in units of 8 bytes, which an address can scale."""
        nibbles = signs & _LOW_NIBBLES | (signs >> 4 & _LOW_NIBBLES) << WORD
        return (nibbles + 0x0101_0101_0101_0101) * 2

    def arranged(self, words: Sequence[Vector]) -> Sequence[Vector]:
        """Transpose the four bytes of four words, and list their low and then their high halves."""
        rows = list(words)
        for apart, mask in ((2, 0x0000FFFF), (1, 0x00FF00FF)):
            for i in (i for i in range(4) if not i & apart):
                swap = (_shifted_down(rows[i], 8 * apart) ^ rows[i + apart]) & mask
                rows[i], rows[i + apart] = rows[i] ^ swap << 8 * apart, rows[i + apart] ^ swap
        return [_shifted_down(row, places) & _LOW_NIBBLES for places in (0, 4) for row in rows]

    def count(self, code: Int, row: int, weights: Sequence[Vector], tables: View) -> list[Vector]:
        place = View(code + row, torch.uint8, (), ()).item()
        table = load(tables.address + place * 8, torch.uint8, 16)
        table = shuffle(table, table, [lane % 16 for lane in range(tables.lanes)])
        _, name = _BYTE_SHUFFLES[table.lanes]
        picks = (_viewed(x, torch.uint8).value for x in weights)
        return [table.like(call(name, table.value.type, table.value, x)) for x in picks]

    def add(self, total: Vector, count: Vector) -> Vector:
        """It never saturates. But LLVM would regroup plain sums, and run out of registers."""
        return intrinsic("uadd.sat", total, count)

    def widened(self, total: Vector) -> list[Vector]:
        return _bytes_of(total)


def counter_for(processor: Processor) -> Counter:
    """Return the fastest counter that a processor can run."""
    if processor.has("avx512vpopcntdq"):
        return Words()
    feature, _ = _BYTE_SHUFFLES[processor.vector_bytes]
    return Nibbles() if processor.has(feature) else Bytes()
