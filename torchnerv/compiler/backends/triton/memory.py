"""A kernel's loads, stores and barriers.

A value stays in registers where it is read as it was written. Any other goes through memory, with
a barrier at which only the program's own threads meet.
"""

import math
from collections.abc import Collection, Hashable, Iterable

import torch

from torchnerv.compiler.backends.triton import expressions as e
from torchnerv.compiler.backends.triton.layout import BufferMap, bytes_of, row_of, sum_name
from torchnerv.compiler.backends.triton.lines import Lines
from torchnerv.compiler.backends.triton.tiles import Tile
from torchnerv.compiler.ir.loop import OF_FRAMES, SUMS
from torchnerv.compiler.ir.schedule import Access
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.passes.parts import CARRIES, Parts, identity

Needs = dict[Hashable, int]
"""The arrays that are read from memory, each with the bytes that it takes in a row of `scratch`."""


def _written_as(array: Value) -> Hashable:
    """Return the key under which a write counts. A step does not read its next carries."""
    return array if array.op == "next" else identity(array)


class Memory:
    """Writes a kernel's accesses.

    Args:
        added: The arrays to which something is added, which registers cannot stand for.
        known: The `needs` of an earlier writing of the kernel, or None to store everything.
        free_registers: The registers that may hold weights through all steps.

    Attributes:
        registers: The name and the shape of each value that is at hand, by `Tile.key`.
    """

    def __init__(
        self,
        lines: Lines,
        layout: BufferMap,
        parts: Parts,
        added: Collection[Hashable],
        known: Needs | None,
        free_registers: int,
    ) -> None:
        self._lines, self._layout, self._parts = lines, layout, parts
        self._added, self._known, self._free_registers = added, known, free_registers
        self.scratch = row_of({key: size for key, size in (known or {}).items() if size})
        self.needs: Needs = {}
        self.registers: dict[Hashable, tuple[str, list[int]]] = {}
        self._written, self._has_read = set[Hashable](), False  # since the last barrier

    def barrier(self, arrays: Iterable[Value] | None = None, always: bool = False) -> None:
        """Wait for the threads that have written one of the arrays, or else that have used any."""
        if arrays is None:
            always |= bool(self._written or self._has_read)
        if always or not self._written.isdisjoint(map(_written_as, arrays or ())):
            self._lines.emit("tl.debug_barrier()")
            self._written, self._has_read = set(), False

    def _size(self, array: Value) -> int:
        return bytes_of(array) // (self._parts.number if self._is_divided(array) else 1)

    def _is_divided(self, array: Value) -> bool:
        """Whether a program's memory has only its own part of the array."""
        return identity(array) in self._parts.divided and self._layout.buffer(array) == "scratch"

    def _start(self, array: Value, is_scattered: bool) -> str:
        """Return the address of an array in each row, or in all if it is the same there."""
        buffer, dtype = self._layout.buffer(array), f"tl.pointer_type({e.in_memory(array.dtype)})"
        if array.op in SUMS:
            name = sum_name(array, is_scattered)
            return name if name != buffer else f"{name} + (group * batch + rows) * {array.size}"
        if buffer == array.name:
            start = f"{buffer}.to({dtype})" if array.dtype == torch.bool else buffer
            if array.op in OF_FRAMES:
                start += f" + t * {buffer}_step"
            return start if array.op == "weight" else f"{start} + rows * {buffer}_row"
        if buffer != "scratch":
            row, width = self._layout.offset(array), self._layout.rows[buffer].width
            frames = "rows" if buffer == "shared" else "(t * batch + rows)"
            return f"({buffer} + {frames} * {width} + {row}).to({dtype})"
        offset = self.scratch.offsets.get(identity(array), 0)
        start = f"(scratch + slots * {self.scratch.width} + {offset}).to({dtype})"
        if array.op not in CARRIES:
            return start
        turn = "(done + 1)" if array.op == "next" else "done"  # a carry's two halves change places
        return f"{start} + {turn} % 2 * {self._size(array) // array.dtype.itemsize}"

    def _address(self, tile: Tile, access: Access, indirect: str = "") -> str:
        array, start = access.array, self._start(access.array, bool(indirect))
        if array.op in CARRIES:  # whose address depends on more than the step
            start = self._lines.let(start, "at")
        elif not start.isidentifier():
            of_step = array.op in OF_FRAMES or self._layout.buffer(array) in ("tape", "chunk")
            start = self._lines.once(start, "at", before=not of_step)
        if array.op != "weight" and not (array.op == "weight_grad" and indirect):
            start = tile.by_row(start)
        terms = tile.terms(access, not self._is_divided(array))
        return " + ".join([start, *terms, indirect] if indirect else [start, *terms])

    def holds(self, tile: Tile, access: Access) -> bool:
        """Whether registers have the value."""
        return tile.is_whole and tile.key(access) in self.registers

    def load(self, tile: Tile, access: Access, indirect: str = "", rows: str = "live") -> str:
        """Return the name of a value, and write its load unless registers hold it.

        Args:
            indirect: The name of an index that is added to the address, for a gather.
            rows: The name of the mask of the rows that are read.
        """
        array, shape = access.array, tile.shape(access.strides)
        buffer = self._layout.buffer(array)
        if not indirect and self.holds(tile, access):
            name, own = self.registers[tile.key(access)]
            return name if own == shape else self._lines.let(f"tl.reshape({name}, {shape})")
        halves = 0 if buffer != "scratch" else 2 if array.op in CARRIES else 1
        self.needs[identity(array)] = halves * self._size(array)
        self._has_read |= buffer == "scratch"
        elements = math.prod(shape[1:] if array.op == "weight" else shape)
        size = elements * max(1, array.dtype.itemsize // 4)
        is_resident = (
            array.op in ("weight", "row")
            and tile.is_whole
            and not indirect
            and size <= self._free_registers
        )
        mask = tile.bounds(None if indirect else access.strides)
        if array.op != "weight" or indirect:
            mask.insert(0, tile.by_row("valid" if is_resident else rows))
        address = self._address(tile, access, indirect)
        if indirect:
            address += f" + tl.zeros({tile.shape()}, tl.int32)"
        arguments = f"{address}, {' & '.join(mask)}, 0.0" if mask else address
        text = e.loaded(f"tl.load({arguments})", array.dtype)
        if not is_resident:
            return self._lines.let(text)
        self._free_registers -= size
        return self._lines.once(text)

    def _is_read(self, array: Value) -> bool:
        return self._known is None or identity(array) in self._known

    def store(self, tile: Tile, access: Access, name: str, rows: str = "live") -> None:
        array, key, buffer = access.array, tile.key(access), self._layout.buffer(access.array)
        shape = tile.shape(access.strides)
        if tile.is_whole and identity(array) not in self._added and array.op not in OF_FRAMES:
            name = self._lines.let(f"tl.broadcast_to({name}, {shape})")
            self.registers[("next", key) if array.op == "next" else key] = name, shape
        if buffer == "scratch" and not self._is_read(array):
            return
        if buffer in ("tape", "chunk"):  # torch's products read the padding too
            zero = self._lines.once(e.constant(0, array.dtype))
            name, rows = f"tl.where({tile.by_row(rows)}, {name}, {zero})", "valid"
        mask = " & ".join([tile.by_row(rows), *tile.bounds(access.strides)])
        value = e.stored(name, array.dtype)
        self._lines.emit(f"tl.store({self._address(tile, access)}, {value}, {mask})")
        if self._is_read(array) or identity(array) in self._added:
            self._written.add(_written_as(array))

    def add(
        self, tile: Tile, access: Access, name: str, indirect: str = "", rows: str = "live"
    ) -> None:
        """Add to memory. Other programs do so at the same place only if it is found by an index."""
        if self._layout.buffer(access.array) == "scratch" and not self._is_read(access.array):
            return
        mask = [tile.by_row(rows), *tile.bounds()]
        if self._parts.number > 1 and tile.divided is None:
            mask.append("(part == 0)")
        address = self._address(tile, access, indirect)
        self._lines.emit(
            f"add_to({address}, {name}, {' & '.join(mask)}, tl.zeros({tile.shape()}, tl.int32))"
        )
        self._written.add(_written_as(access.array))
