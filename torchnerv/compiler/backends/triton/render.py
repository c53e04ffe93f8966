"""A schedule's nests as the source of a Triton kernel, whose programs take some rows each."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.triton import expressions as e
from torchnerv.compiler.backends.triton.chip import Chip
from torchnerv.compiler.backends.triton.layout import BufferMap, number_name
from torchnerv.compiler.backends.triton.lines import Lines
from torchnerv.compiler.backends.triton.memory import Memory, Needs
from torchnerv.compiler.backends.triton.strategy import Strategy, tile_elements
from torchnerv.compiler.backends.triton.tiles import Tile
from torchnerv.compiler.ir.schedule import Access, Nest, Phase, Product, Store
from torchnerv.compiler.ir.values import REDUCTIONS, Value, leaf, wide
from torchnerv.compiler.passes.parts import Parts, identity

Work = Nest | Product

_PROLOGUE = """\
program, group = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
part, rows = program % {parts}, program // {parts} * {rows} + tl.arange(0, {rows})
slots = (group * tl.num_programs(0) + program) * {rows} + tl.arange(0, {rows})
valid = rows < batch
ends = tl.where(ragged != 0, tl.load(lengths + rows, valid & (ragged != 0), 0), steps)
ends = tl.minimum(tl.maximum(ends, 0), steps)"""


class Source(NamedTuple):
    """A kernel's body, whose programs take so many `rows` and so many bytes of scratch for each."""

    lines: list[str]
    rows: int
    parts: int
    scratch_bytes: int
    warps: int


def _neutral(store: Store) -> str:
    dtype = wide(store.element.dtype)
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    return e.constant(0 if store.how == "sum" else lowest, dtype)


class Renderer:
    """Writes one kernel.

    Args:
        works: All that its programs do for one step, here or in the other kernels of that step.
        known: What an earlier writing of those kernels has found to need memory, if there was one.
    """

    def __init__(
        self,
        strategy: Strategy,
        layout: BufferMap,
        chip: Chip,
        works: Sequence[Work],
        known: Needs | None,
    ) -> None:
        self._strategy, self._chip = strategy, chip
        nests = [work for work in works if isinstance(work, Nest)]
        self._has_dots = len(nests) < len(works)
        self._rows = strategy.rows(nests, self._has_dots)
        self._elements = min(self._rows * strategy.largest(nests), tile_elements(chip))
        stores = [(nest, store) for nest in nests for store in nest.stores]
        self._nexts = [(n, store.target) for n, store in stores if store.target.array.op == "next"]
        added = {identity(store.target.array) for _, store in stores if store.how == "add"}
        in_loop = any(store.phase == Phase.LOOP for _, store in stores)
        self._parts = strategy.parts if in_loop else Parts()
        self.lines = Lines()
        self.memory = Memory(self.lines, layout, self._parts, added, known, chip.registers // 4)
        # What registers hold through all steps:
        self._carries: dict[Hashable, tuple[str, list[int]]] = {}
        self._sums: list[tuple[Tile, Access, str]] = []

    def _tile(self, work: Work, width: int = 0) -> Tile:
        axis = self._parts.axes.get(id(work))
        if isinstance(work, Nest):
            tile = Tile.of(self._rows, self._strategy.sizes(work), axis, tile_elements(self._chip))
        else:
            tile = Tile.of(self._rows, (1, width), axis, None)
        names = (self.lines.once(tile.arange(k), "i") for k in range(len(tile.sizes)))
        return tile._replace(counters=tuple(names))

    def _loops(self, tile: Tile, axes: Iterator[int]) -> Iterator[Tile]:
        """Yield the tile once, within a loop over each of these axes that it does not cover."""
        axis = next((k for k in axes if tile.blocks[k] < tile.sizes[k]), None)
        if axis is None:
            yield tile
            return
        counters, bounds = list(tile.counters), f"0, {tile.sizes[axis]}, {tile.blocks[axis]}"
        with self.lines.block(f"for start{axis} in range({bounds}):"):
            counters[axis] = self.lines.let(f"start{axis} + {counters[axis]}", "i")
            yield from self._loops(tile._replace(counters=tuple(counters)), axes)

    def _values(self, tile: Tile, nest: Nest) -> dict[Value, str]:
        names, lines = dict[Value, str](), self.lines
        for value in nest.values():
            args = [names[arg] for arg in value.args]
            if value.op == "load":
                names[value] = self.memory.load(tile, value.attr, *args)
            elif value.op == "constant":
                names[value] = lines.once(e.constant(value.attr, value.dtype))
            elif value.op == "number":
                names[value] = lines.once(e.number(number_name(value), value.dtype))
            elif value.op == "position":
                zero = lines.once(e.constant(0, torch.int64))
                names[value] = lines.let(" + ".join([zero, *tile.terms(value.attr)]))
            elif value.op != "at":
                names[value] = lines.let(e.formula(value, args))
        return names

    def _write(self, tile: Tile, store: Store, names: dict[Value, str]) -> None:
        target, element = store.target, store.element
        if store.how == "set":
            self.memory.store(tile, target, names[element])
        elif element.op == "at":
            self.memory.add(tile, target, *(names[arg] for arg in element.args))
        elif tile.is_whole and self._strategy.kind != "graph":
            zeros = f"tl.zeros({tile.shape()}, {e.in_register(element.dtype)})"
            total = self.lines.let(zeros, "total", before=True)
            self.lines.emit(f"{total} += tl.where({tile.by_row('live')}, {names[element]}, 0)")
            self._sums.append((tile, target, total))
        else:
            self.memory.add(tile, target, names[element])

    def _take(self, tile: Tile, store: Store, name: str, total: str) -> None:
        """Let each element of a tile's running sums or maxima take in one more."""
        neutral = self.lines.once(_neutral(store))
        term = f"{name}.to({e.in_register(wide(store.element.dtype))})"
        if bounds := tile.bounds():
            term = f"tl.where({' & '.join(bounds)}, {term}, {neutral})"
        formula = e.FORMULAS["add" if store.how == "sum" else "maximum"]
        self.lines.emit(f"{total} = {formula.format(total, self.lines.let(term))}")

    def _reduce(self, tile: Tile, store: Store, total: str, axes: range) -> None:
        dtype = store.element.dtype
        function = (
            "largest" if store.how == "max" and dtype.is_floating_point else f"tl.{store.how}"
        )
        for axis in axes:
            total = self.lines.let(f"{function}({total}, {axis + 1}, keep_dims=True)")
        self.memory.store(tile, store.target, self.lines.let(e.cast(total, wide(dtype), dtype)))

    def _nest(self, nest: Nest) -> None:
        whole, kept = self._tile(nest), len(nest.sizes) - nest.reduced
        loads = (value for value in nest.values() if value.op == "load")
        read = (v.attr.array for v in loads if v.args or not self.memory.holds(whole, v.attr))
        self.memory.barrier([*read, *(s.target.array for s in nest.stores if s.how == "add")])
        reducing = range(kept, len(nest.sizes))
        for outer in self._loops(whole, iter(range(kept))):
            totals = {
                store: self.lines.let(
                    f"tl.broadcast_to({self.lines.once(_neutral(store))}, {whole.shape()})"
                )
                for store in nest.stores
                if store.how in REDUCTIONS
            }
            for tile in self._loops(outer, iter(reducing)):
                names = self._values(tile, nest)
                for store in nest.stores:
                    if store in totals:
                        self._take(tile, store, names[store.element], totals[store])
                    else:
                        self._write(tile, store, names)
            for store, total in totals.items():
                self._reduce(outer, store, total, reducing)

    def _matrix(self, product: Product, depth: int, width: int) -> str:
        """Load a product's weights before the loop, with zeros up to that depth and width."""
        weight, block = product.weight, product.block
        (height, columns), (rows, across, transposed) = weight.shape[-2:], block
        k, n = f"tl.arange(0, {depth})[:, None]", f"tl.arange(0, {width})[None, :]"
        row, column = (n, k) if transposed else (k, n)
        start = f"{weight.name} + part * {height * columns} + {rows.start * columns + across.start}"
        mask = f"({k} < {len(block.depth)}) & ({n} < {len(block.width)})"
        return self.lines.once(
            f"tl.load({start} + {row} * {columns} + {column}, {mask}, 0.0)", "matrix"
        )

    def _product(self, product: Product) -> None:
        dtype, block = product.weight.dtype, product.block
        given, made = (self._tile(product, len(side)) for side in (block.depth, block.width))
        result, operand = (
            x._replace(strides=(0, *x.strides)[-3::2]) for x in (product.result, product.operand)
        )
        if not self.memory.holds(given, operand):
            self.memory.barrier([operand.array])
        x, (_, depth), (_, width) = self.memory.load(given, operand), given.blocks, made.blocks
        for bound in given.bounds():
            x = self.lines.let(f"tl.where({bound}, {x}, 0)")
        zeros = f"tl.zeros([{self._rows}, {width}], {e.in_register(dtype)})"
        precision = "tf32" if self._chip.tf32 and dtype == torch.float32 else "ieee"
        x, matrix = f"tl.reshape({x}, [{self._rows}, {depth}])", self._matrix(product, depth, width)
        y = self.lines.let(e.rounded(f"dot({x}, {matrix}, {zeros}, {precision!r})", dtype))
        self.memory.store(made, result, f"tl.reshape({y}, {made.shape()})")

    def step(self, works: Iterable[Work], number: str) -> None:
        """Write the work of the step that is the `number`-th to run."""
        self.lines.emit(
            f"t = tl.where(reverse != 0, steps - 1 - {number}, {number})",
            "live = valid & (t < ends)",
        )
        if self._nexts:
            self.lines.emit("done = tl.where(reverse != 0, ends - 1 - t, t)")
        self.memory.registers = dict(self._carries)
        for work in works:
            if isinstance(work, Product):
                self._product(work)
            elif work.stores:
                self._nest(work)
        for nest, access in self._nexts:
            if (key := (tile := self._tile(nest)).key(access)) in self._carries:
                (old, _), (new, _) = self._carries[key], self.memory.registers["next", key]
                self.lines.emit(f"{old} = tl.where({tile.by_row('live')}, {new}, {old})")
        self.memory.barrier()

    def copy_carries(self, end: str, in_registers: bool) -> None:
        """Write the copy of each carry from its `first` value, or to its `last`."""
        if self._nexts:
            self.lines.emit("done = ends" if end == "last" else "done = 0 * ends")
        self.memory.registers = dict(self._carries)
        carries = {carry.attr: carry for carry in self._strategy.schedule.carries}
        for nest, access in self._nexts:
            carry, whole = carries[access.array.attr], self._tile(nest)
            ours, theirs = (access._replace(array=x) for x in (carry, leaf(end, carry.attr, carry)))
            source, target = (theirs, ours) if end == "first" else (ours, theirs)
            for tile in self._loops(whole, iter(range(len(whole.sizes)))):
                self.memory.store(
                    tile, target, self.memory.load(tile, source, rows="valid"), "valid"
                )
            if end == "first" and in_registers and whole.is_whole:
                self._carries[whole.key(ours)] = self.memory.registers[whole.key(ours)]
        if end == "first" and self._nexts:
            self.memory.barrier(always=True)  # the first and the last may be one tensor

    def source(self) -> Source:
        for tile, access, total in self._sums:
            self.memory.barrier([access.array])
            self.memory.add(tile, access, total, rows="valid")
        prologue = _PROLOGUE.format(parts=self._parts.number, rows=self._rows).splitlines()
        fewest = 4 if self._has_dots else min(4, self._elements // 32)
        warps = max(fewest, self._elements // 256)
        lines, width = [*prologue, *self.lines.all()], self.memory.scratch.width
        return Source(lines, self._rows, self._parts.number, width, max(1, min(8, warps)))
