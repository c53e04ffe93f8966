"""The rows of one fill: written by the reading thread, then gathered by the consumer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from torchnerv.data.buffers.column import Column, Layout, SplicedColumn
from torchnerv.data.buffers.source import Piece
from torchnerv.errors import UserError
from torchnerv.ops.transfer import mirrored

Batch = dict[str, Tensor]
Context = Mapping[str, tuple[int, int]]
Layouts = dict[int, dict[str, Layout]]  # of each reader's fields

MAX_ROWS = 2**30  # of a fill, whose indices have 32 bits
_INDEX_BYTES = 4


def layouts_of(piece: Piece, context: Context, reserved: tuple[str, ...]) -> Layouts:
    """The fields of all readers, from the first row of a piece."""
    layouts: Layouts = {}
    owners: dict[str, int] = {}
    for block in piece.blocks:
        if block.first <= piece.start < block.end:
            fields, reader = block.rows(piece.start, piece.start + 1), block.owner.number
            layouts[reader] = {name: Layout.of(name, value) for name, value in fields.items()}
            for name in fields:
                if owners.setdefault(name, reader) != reader:
                    raise UserError(
                        f"readers {owners[name]} and {reader} both have a field {name!r}"
                    )
                if name in reserved:
                    raise UserError(f"reader {reader} has a field {name!r}, which the buffer adds")
    if unknown := context.keys() - owners.keys():
        raise UserError(f"context names {min(unknown)!r}, but the fields are {list(owners)}")
    return layouts


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_room(layouts: Layouts, rows: int, fills: int, device: torch.device, cure: str) -> None:
    row_bytes = sum(layout.row_bytes for fields in layouts.values() for layout in fields.values())
    needed, free = rows * (fills * row_bytes + _INDEX_BYTES), _free_bytes(device)
    if needed > free:
        twice = ", twice over to read ahead" if fills > 1 else ""
        raise UserError(
            f"the buffer needs {needed:,} bytes on {device} ({rows:,} rows of {row_bytes:,} bytes"
            f"{twice}), and {free:,} are free: {cure}"
        )
    if rows > MAX_ROWS:
        raise UserError(
            f"the buffer would hold {rows:,} rows, over the limit of {MAX_ROWS:,}: {cure}"
        )


class Store:
    """On a GPU it is written on a stream of its own, which takes turns with the consumer's."""

    def __init__(self, layouts: Layouts, rows: int, context: Context, device: torch.device) -> None:
        self.device, self.capacity, self.rows = device, rows, 0
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._reach = max((max(sides) for sides in context.values()), default=0)
        self._tensors: list[Tensor] = []

        def column(name: str, layout: Layout) -> Column:
            if name in context:
                return SplicedColumn(name, layout, rows, device, context[name])
            return Column(name, layout, rows, device)

        with self._on_own_stream():
            self._by_reader = {
                reader: {name: column(name, layout) for name, layout in fields.items()}
                for reader, fields in sorted(layouts.items())
            }
        self._columns = [c for columns in self._by_reader.values() for c in columns.values()]

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            # Leaving a stream returns to the device before it, and opens a context there.
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield

    @contextmanager
    def filling(self) -> Iterator[None]:
        self.rows, self._tensors = 0, []
        for column in self._columns:
            column.clear()
        with self._on_own_stream():
            yield
            self._tensors += [tensor for column in self._columns for tensor in column.finish()]

    def add(self, piece: Piece) -> None:
        for block in piece.blocks:
            start, stop = max(piece.start, block.first), min(piece.stop, block.end)
            if start >= stop:
                continue
            low, high = max(block.first, start - self._reach), min(block.end, stop + self._reach)
            fields, columns = block.rows(low, high), self._by_reader[block.owner.number]
            if fields.keys() != columns.keys():
                raise UserError(
                    f"{block} has the fields {list(fields)}, but earlier blocks {list(columns)}"
                )
            for name, value in fields.items():
                if self._stream is not None and isinstance(value, Tensor) and value.is_cuda:
                    self._stream.wait_stream(torch.cuda.default_stream(value.device))
                    value.record_stream(self._stream)
                columns[name].add(block, value, low, start, stop)
        self.rows += piece.rows

    def add_zeros(self) -> None:
        """One row for padding to point at. It must be the last."""
        for column in self._columns:
            column.add_zeros()

    def attach(self, tensor: Tensor) -> Tensor:
        """Send a tensor from the host along with the rows. The host keeps a copy."""
        self._tensors.append(mirrored(tensor, self.device))
        return self._tensors[-1]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Gathers within wait for the fill, and the next fill for them. The host never waits."""
        if self._stream is None:
            yield
            return
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_stream(self._stream)
        for tensor in self._tensors:
            tensor.record_stream(consumer)
        try:
            yield
        finally:
            self._stream.wait_stream(consumer)

    def gather(self, index: Tensor, alone: bool = False) -> Iterator[Batch]:
        """A batch for each entry on the first axis of `index`.

        Args:
            alone: There is no other fill, so the gather may take all cores and more memory.
        """
        fields = [(column.name, column.gather(index, alone)) for column in self._columns]
        for _ in range(len(index)):
            yield {name: next(rows) for name, rows in fields}
