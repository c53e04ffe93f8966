"""Writes a sum of products with a weight: a linear layer, a convolution, or any such contraction.

Vectors run along the *columns*, which are the results that differ only in their weights. A tile
keeps the sums of some columns and some *rows*, which share their weights, in registers. Its size
depends on the processor's vectors, so the preprocessor chooses it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchnerv.compiler.backends.c.formulas import Formulas
from torchnerv.compiler.backends.c.memory import Place
from torchnerv.compiler.backends.c.tables import Tables
from torchnerv.compiler.backends.c.text import WIDTHS, Code, by_width, index
from torchnerv.compiler.ir.schedule import Access, Nest, Store, dense_strides
from torchnerv.compiler.ir.values import Shape, Value, ancestors

_MOST_PADDING = 0.2  # the share by which a row of weights may grow, to fill its last vector
_SUMS = {16: 24, 8: 12, 4: 12, 1: 12}  # that fit the registers, by the processor's lanes
_NEAR = 2**15  # bytes of weights, which may stay in the first-level cache
_PANEL = 96  # columns, which is a tile of vectors of 8
_IN_FLIGHT = 8  # multiply-adds, which is how many sums keep a processor busy


@dataclass(frozen=True)
class Product:
    """The sum of `operand` times `weights` over the last loops of `sizes`, from the loop `kept` on.

    Attributes:
        operand: An expression that is the same for all columns.
        weights: Has an axis for each loop, of size 1 where they do not differ.
        column: The loop of the columns, or None if there is only one.
    """

    sizes: Shape
    kept: int
    target: Access
    operand: Value
    weights: Tensor
    column: int | None

    visits_once = False
    sum_type, splat = "@floats", "@splat"

    @classmethod
    def find(cls, nest: Nest, store: Store, tables: Tables) -> "Product | None":
        """Return one of a nest's stores as a product, if it is one."""
        element, kept = store.element, len(nest.sizes) - nest.reduced
        if (store.how, element.op, element.dtype) != ("sum", "mul", torch.float32):
            return None
        for weight, operand in (element.args, element.args[::-1]):
            is_load = weight.op == "load" and not weight.args
            if is_load and tables.is_free_to_move(weight.attr, nest.sizes):
                read = [x.attr for x in ancestors([operand]) if x.op in ("load", "position")]
                columns = (k for k in range(kept) if not any(x.strides[k] for x in read))
                varying = (k for k in columns if weight.attr.strides[k])
                column = max(varying, key=nest.sizes.__getitem__, default=None)
                weights = tables.read(weight.attr, nest.sizes)
                weights = weights.expand(*weights.shape[:kept], *nest.sizes[kept:])
                return cls(nest.sizes, kept, store.target, operand, weights, column)
        return None

    @property
    def reads(self) -> list[Access]:
        return [value.attr for value in ancestors([self.operand]) if value.op == "load"]

    @property
    def writes(self) -> list[Access]:
        return [self.target]

    @property
    def columns(self) -> int:
        return 1 if self.column is None else self.sizes[self.column]

    @property
    def depth(self) -> int:
        return math.prod(self.sizes[self.kept :])

    @cached_property
    def width(self) -> int:
        """The most lanes that its vectors get."""
        count = self.columns
        return next(n for n in WIDTHS if n <= count and -count % n <= _MOST_PADDING * count)

    @cached_property
    def _panels(self) -> int:
        """The parts of its table. Weights that one row reads from afar are best read in order."""
        is_far = self._rows == 1 and self.weight_bytes > _NEAR
        return -(-self.columns // _PANEL) if is_far else 1

    @property
    def pitch(self) -> int:
        """The columns of a panel. The last panel, or else vector, overlaps the one before."""
        return -(-self.columns // (self._panels * self.width)) * self.width

    @property
    def _overlap(self) -> tuple[int, int]:
        """From which of the table's columns on they are shifted back, and by how many."""
        total = self._panels * self.pitch
        return total - (self.pitch if self._panels > 1 else self.width), total - self.columns

    @cached_property
    def _row(self) -> int | None:
        rows = (axis for axis in reversed(range(self.kept)) if self.weights.shape[axis] == 1)
        return max(rows, key=self.sizes.__getitem__, default=None)

    @property
    def _rows(self) -> int:
        return 1 if self._row is None else self.sizes[self._row]

    def _tile(self, lanes: int) -> tuple[int, int, int]:
        """Return the rows and the vectors of the best tile, and in how many parts it sums."""
        rows, most = self._rows, self.most_sums(lanes)
        vectors = self.pitch // min(lanes, self.width)

        def cost(tile: tuple[int, int]) -> float:
            r, v = tile
            return -(-rows // r) * -(-vectors // v) * (max(r * v, r + v, _IN_FLIGHT) + (r + v) / 8)

        tiles = [(r, v) for r in range(1, rows + 1) for v in range(1, min(vectors, most // r) + 1)]
        r, v = min(
            (own for own in tiles if sum(own) + math.prod(own) <= 1.4 * most or own[0] == 1),
            key=cost,
        )
        splits = (n for n in (4, 2) if n * r * v <= 2 * _IN_FLIGHT - 1 and self.sizes[-1] % n == 0)
        return r, v, next(splits, 1) if self.depth >= _IN_FLIGHT else 1

    @property
    def weight_bytes(self) -> int:
        return self.weights.nbytes

    def most_sums(self, lanes: int) -> int:
        return _SUMS[lanes]

    def address(
        self,
        tables: Tables,
        values: Tensor,
        counters: Sequence[str],
        dtype: torch.dtype = torch.float32,
    ) -> str:
        """Put values in a table with the columns last, and return where a vector of them lies."""
        column = values.dim() if self.column is None else self.column
        moved = values[..., None] if self.column is None else values.movedim(column, -1)
        start, shift = self._overlap
        moved = moved[..., [*range(start), *range(start - shift, self.columns)]].to(dtype)
        moved = moved.unflatten(-1, (self._panels, self.pitch)).movedim(-2, 0)
        of_panel, *strides, last = dense_strides(moved.shape)
        strides.insert(column, last)
        pairs = zip([of_panel, *strides], [self._panels, *values.shape], strict=False)
        used = [stride if size > 1 else 0 for stride, size in pairs]
        return f"&{tables.name(moved)}[{index(0, used, ['panel', *counters])}]"

    def counters(self) -> list[str]:
        """Return the position along each loop, for row `r`, vector `v` and part `s` of a tile."""
        names = [f"i{axis}" for axis in range(len(self.sizes))]
        names[-1] = f"({names[-1]} + s)"
        if self._row is not None:
            names[self._row] = "(row + r)"
        if self.column is not None:
            names[self.column] = f"(column + v * @LANES_{self.width})"
        return names

    def begin_tile(self, code: Code) -> None:
        """Declare what a tile needs besides its sums."""

    @contextmanager
    def terms(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> Iterator[str]:
        """Read the operand of one row, and yield the term of one vector of its columns."""
        operand = self.read_operand(code, places, tables)
        weights = self.address(tables, self.weights, self.counters())
        yield f"{operand} * @load_{self.width}({weights})"

    def read_operand(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> str:
        formulas = Formulas(code, places, tables, self.sizes, self.counters())
        formulas.compute([self.operand])
        return f"@splat_{self.width}({formulas.number(self.operand)})"

    def result(self, tables: Tables, total: str) -> str:
        """Return one vector of results, given its sum."""
        return total

    def _store(self, code: Code, place: Place, tables: Tables) -> None:
        counters, width = self.counters(), self.width
        code.add(f"{self.sum_type}_{width} total = sums[0][r][v];")
        code.add("@UNROLL for (int s = 1; s < PARTS; ++s) total += sums[s][r][v];")
        stride = 1
        if self.column is not None:
            at, stride = counters[self.column], self.target.strides[self.column]
            at = f"(panel * {self.pitch} + {at})" if self._panels > 1 else at
            start, shift = self._overlap
            counters[self.column] = f"({at} - ({at} < {start} ? 0 : {shift}))" if shift else at
        position = place.position(self.target, counters)
        code.add(place.store(position, stride, width, self.result(tables, "total")))

    def write(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> None:
        width, shapes = self.width, [*zip(*map(self._tile, WIDTHS), strict=True)]
        rows, vectors, parts = map(by_width, shapes)
        with code.block(), ExitStack() as tile:
            code.add(f"enum {{ ROWS = {rows} }};", f"enum {{ VECTORS = {vectors} }};")
            code.add(f"enum {{ PARTS = {parts} }};")
            if self._panels > 1:
                tile.enter_context(code.loop("panel", self._panels))
            if self.column is not None:
                tile.enter_context(
                    code.tiles("column", self.pitch, f"VECTORS * @LANES_{width}", False)
                )
            for axis in range(self.kept):
                if axis not in (self.column, self._row):
                    tile.enter_context(code.loop(f"i{axis}", self.sizes[axis]))
            if self._row is not None:
                tile.enter_context(code.tiles("row", self._rows, "ROWS", False))
            code.add(f"{self.sum_type}_{width} sums[PARTS][ROWS][VECTORS];")
            with _unrolled(code, "srv"):
                code.add(f"sums[s][r][v] = {self.splat}_{width}(0);")
            self.begin_tile(code)
            with ExitStack() as depth:
                for axis in range(self.kept, len(self.sizes)):
                    step = "PARTS" if axis == len(self.sizes) - 1 else 1
                    depth.enter_context(code.loop(f"i{axis}", self.sizes[axis], step, "@ROLLED"))
                depth.enter_context(_unrolled(code, "sr"))
                with self.terms(code, places, tables) as term, _unrolled(code, "v"):
                    code.add(f"sums[s][r][v] += {term};")
            with _unrolled(code, "rv"):
                self._store(code, places[self.target.array], tables)


def _unrolled(code: Code, counters: Sequence[str]) -> ExitStack:
    """Open the loops over some of a tile's parts, rows and vectors."""
    sizes, stack = {"s": "PARTS", "r": "ROWS", "v": "VECTORS"}, ExitStack()
    for counter in counters:
        stack.enter_context(code.loop(counter, sizes[counter], hint="@UNROLL"))
    return stack
