"""Products whose weights differ only in their signs, which are then stored as one bit each.

Such weights are found by their values, so it does not matter how the step has made them. With a
float operand, each bit flips the operand's sign. With an operand of +1, -1 and zero padding, that
is packed too, and a word of terms is an XOR and a population count.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.compiler.backends.c.memory import Place
from torchnerv.compiler.backends.c.products import Product
from torchnerv.compiler.backends.c.tables import Tables
from torchnerv.compiler.backends.c.text import Code, index, width_for
from torchnerv.compiler.ir.schedule import Access, dense_strides
from torchnerv.compiler.ir.values import MOVES, Value, make

_WORD = 32
_CHOOSING = {*MOVES, "concat", "copy", "where", "cast", "max"}
_LEAST_DEPTH = 3  # terms, whose weights take more room as floats than as a word and a scale
_MOST_PADDING = 1 / 3  # the share by which the channels may grow, to fill their last word


def _words(is_negative: Tensor, axis: int) -> Tensor:
    """Pack booleans along an axis, from the lowest bit of the first word on."""
    bits = is_negative.movedim(axis, -1)
    bits = F.pad(bits, (0, -bits.shape[-1] % _WORD)).unflatten(-1, (-1, _WORD))
    words = sum(bits[..., k].long() << k for k in range(_WORD))
    return torch.as_tensor(words).movedim(-1, axis)


def _numbers_in(array: Value) -> set[float] | None:
    """Return all numbers that an array can hold, if it only chooses among constants."""
    numbers, waiting, seen = set[float](), [array], set[Value]()
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if value.op == "constant":
            numbers.add(value.attr)
        elif value.op in _CHOOSING and value.dtype != torch.uint8:  # in which -1 is 255
            waiting += value.args[value.op == "where" :]
        else:
            return None
    return numbers


@dataclass(frozen=True)
class BinaryProduct(Product):
    """A product whose `weights` are +1 and -1, and whose results are multiplied by `scales`."""

    scales: Tensor

    @classmethod
    def of(cls, product: Product) -> "BinaryProduct | None":
        sizes = product.weights.flatten(product.kept).abs()
        scales = sizes[..., 0]
        if product.depth < _LEAST_DEPTH or not sizes.equal(scales[..., None].expand_as(sizes)):
            return None
        shape = product.sizes, product.kept, product.target, product.operand
        return cls(*shape, product.weights.sign(), product.column, scales)

    @property
    def weight_bytes(self) -> int:
        return self.weights.numel() // 8

    def most_sums(self, lanes: int) -> int:
        return super().most_sums(lanes) * 2 // 3

    @contextmanager
    def terms(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> Iterator[str]:
        words = _words(self.weights.flatten(self.kept) < 0, -1)
        counters, width = self.counters(), self.width
        term = index(0, dense_strides(self.sizes[self.kept :]), counters[self.kept :])
        code.add(f"const ptrdiff_t term = {term};")
        operand = self.read_operand(code, places, tables)
        at = [*counters[: self.kept], f"(term / {_WORD})"]
        word = self.address(tables, words, at, torch.uint32)
        yield f"@flipped_{width}({operand}, @load_bits_{width}({word}), term % {_WORD})"

    def result(self, tables: Tables, total: str) -> str:
        if self.scales.eq(1).all():
            return total
        return f"{total} * @load_{self.width}({self.address(tables, self.scales, self.counters())})"


@dataclass(frozen=True)
class Packing:
    """Packs an array of `[outer, channels, inner]` along its channels.

    Attributes:
        signs, counted: Their bits are set for -1, and for all but zeros. Without zeros there is no
            need of the second.
    """

    source: Value
    channels: int
    inner: int
    signs: Value
    counted: Value | None

    visits_once = False

    @property
    def reads(self) -> list[Access]:
        return [Access(self.source, 0, ())]

    @property
    def writes(self) -> list[Access]:
        return [Access(array, 0, ()) for array in (self.signs, self.counted) if array]

    def write(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> None:
        signs, counted = (places[x].pointer if x else "NULL" for x in (self.signs, self.counted))
        sizes = f"{self.signs.shape[0]}, {self.channels}, {self.inner}"
        source = places[self.source].pointer
        code.add(f"@pack_{width_for(self.inner)}({source}, {sizes}, {signs}, {counted});")


@dataclass(frozen=True)
class XorProduct(BinaryProduct):
    """A binary product on packed signs. One of its loops runs over words, which `weights` holds.

    Attributes:
        access: Where it reads the arrays of its `packing`.
        term_count: How many terms each sum has, with those of zeros.
    """

    packing: Packing
    access: Access
    term_count: int

    sum_type, splat = "@bits", "@splat_bits"

    @classmethod
    def on_signs(cls, product: BinaryProduct) -> "XorProduct | None":
        """Return the product in this form, if its operand has only signs, in whole words."""
        operand, sizes = product.operand, product.sizes
        if operand.op != "load" or operand.args:
            return None
        array, offset, strides = operand.attr
        axis = max(range(product.kept, len(sizes)), key=sizes.__getitem__)
        channels, inner, numbers = sizes[axis], strides[axis], _numbers_in(array)
        words, block = -(-channels // _WORD), channels * inner
        is_dense = -channels % _WORD <= _MOST_PADDING * channels or channels == product.depth
        if not numbers or numbers - {1, -1, 0} or inner < 1 or array.size % block or not is_dense:
            return None
        within = [
            (n - 1) * s
            for k, (n, s) in enumerate(zip(sizes, strides, strict=True))
            if k != axis and s % block
        ]
        if min(within, default=0) < 0 or offset % block + sum(within) >= inner:
            return None

        def moved(count: int) -> int:
            return count // block * words * inner + count % block

        shape = array.size // block, words, inner
        signs, counted = (
            make(op, (array,), shape, torch.uint32, channels) for op in ("signs", "counted")
        )
        packing = Packing(array, channels, inner, signs, counted if 0 in numbers else None)
        packed = replace(
            product,
            sizes=(*sizes[:axis], words, *sizes[axis + 1 :]),
            weights=_words(product.weights < 0, axis),
        )
        access = Access(signs, moved(offset), tuple(map(moved, strides)))
        fields = {name: getattr(packed, name) for name in BinaryProduct.__dataclass_fields__}
        return cls(**fields, packing=packing, access=access, term_count=product.depth)

    @property
    def reads(self) -> list[Access]:
        return self.packing.writes

    def begin_tile(self, code: Code) -> None:
        if self.packing.counted:
            code.add("uint32_t counted[ROWS] = {0};")

    @contextmanager
    def terms(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> Iterator[str]:
        counters, width = self.counters(), self.width
        at = index(self.access.offset, self.access.strides, counters)
        weights = (
            f"@load_bits_{width}({self.address(tables, self.weights, counters, torch.uint32)})"
        )
        code.add(f"const uint32_t signs = {places[self.packing.signs].element(at)};")
        unlike = f"@splat_bits_{width}(signs) ^ {weights}"
        if self.packing.counted:
            code.add(f"const uint32_t mask = {places[self.packing.counted].element(at)};")
            code.add("counted[r] += @count_ones_1(mask);")
            unlike = f"({unlike}) & @splat_bits_{width}(mask)"
        yield f"@count_ones_{width}({unlike})"

    def result(self, tables: Tables, total: str) -> str:
        count = "counted[r]" if self.packing.counted else f"{self.term_count}u"
        return super().result(tables, f"@to_floats_{self.width}({count} - 2u * {total})")
