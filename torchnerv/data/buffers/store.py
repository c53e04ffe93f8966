"""The rows of one fill: written by the reading thread, then gathered by the consumer."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchnerv.data.buffers.column import Column, Layout, SplicedColumn
from torchnerv.data.buffers.memory import HOST, require_free
from torchnerv.data.buffers.source import Piece
from torchnerv.errors import UserError
from torchnerv.utils.transfer import mirrored

Batch = dict[str, Tensor]
Context = Mapping[str, tuple[int, int]]
Layouts = dict[int, dict[str, Layout]]  # of each reader's fields

MAX_ROWS = 2**30  # of a fill, whose indices have 32 bits
_INDEX_BYTES = 4
_ON_THE_HOST = nullcontext()


def reach_of(context: Context) -> int:
    """Return the most rows before or after a row that are given with it."""
    return max((max(sides) for sides in context.values()), default=0)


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


def row_bytes(layouts: Layouts, context: Context) -> int:
    """Return the bytes of a row of all fields, each with its context."""
    return sum(
        layout.row_bytes * (1 + sum(context.get(name, ())))
        for fields in layouts.values()
        for name, layout in fields.items()
    )


def require_room(layouts: Layouts, rows: int, fills: int, device: torch.device, cure: str) -> None:
    each, twice = row_bytes(layouts, {}), ", twice over to read ahead" if fills > 1 else ""
    needed = rows * (fills * each + _INDEX_BYTES)
    require_free(needed, device, f"{rows:,} rows of {each:,} bytes{twice}", cure)
    if device.type != "cpu":  # it is drawn on the host, and pinned in up to twice its size
        require_free(rows * 3 * _INDEX_BYTES, HOST, f"the order of {rows:,} rows", cure)
    if rows > MAX_ROWS:
        raise UserError(
            f"the buffer would hold {rows:,} rows, over the limit of {MAX_ROWS:,}: {cure}"
        )


def require_batch_room(layouts: Layouts, rows: int, context: Context, device: torch.device) -> None:
    places = sum(sum(sides) + 1 for sides in context.values()) * 2 * _INDEX_BYTES
    cure = "lower its size, or the context" if context else "lower its size"
    needed = rows * (row_bytes(layouts, context) + places)
    require_free(needed, device, f"one batch of {rows:,} rows", cure)


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream on which all stores of a GPU are written.

    torch hands out the 32 streams of each priority in turn. Graphs are captured on those of the
    usual priority, and a store that shared one would be captured along.
    """
    return torch.cuda.Stream(device, priority=-1)


class Store:
    """On a GPU it is written on a side stream, which takes turns with the consumer's."""

    def __init__(self, layouts: Layouts, rows: int, context: Context, device: torch.device) -> None:
        self.layouts, self.device, self.capacity, self.rows = layouts, device, rows, 0
        self._stream = _upload_stream(device) if device.type == "cuda" else None
        self._filled: torch.cuda.Event | None = None
        self._gathered: torch.cuda.Event | None = None
        self._reach = reach_of(context)
        self._tensors: list[Tensor] = []

        def column(name: str, layout: Layout) -> Column:
            if name in context:
                return SplicedColumn(name, layout, rows, device, context[name])
            return Column(name, layout, rows, device)

        with self._writing():
            self._by_reader = {
                reader: {name: column(name, layout) for name, layout in fields.items()}
                for reader, fields in sorted(layouts.items())
            }
        self._columns = [c for columns in self._by_reader.values() for c in columns.values()]

    def _writing(self, values: Iterable[Any] = ()) -> AbstractContextManager[None]:
        return _ON_THE_HOST if self._stream is None else self._on_stream(self._stream, values)

    @contextmanager
    def _on_stream(self, stream: torch.cuda.Stream, values: Iterable[Any]) -> Iterator[None]:
        """Work within waits for what computes the `values`, and what overwrites them for it."""
        gpus = {value.device for value in values if isinstance(value, Tensor) and value.is_cuda}
        readers = [torch.cuda.current_stream(gpu) for gpu in gpus]
        for reader in readers:
            stream.wait_stream(reader)
        # Leaving a stream returns to the device before it, and opens a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield
        for reader in readers:
            reader.wait_stream(stream)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Rows are added within. Their reader runs there too, so the stream stays the thread's."""
        self.rows, self._tensors = 0, []
        for column in self._columns:
            column.clear()
        if self._stream is not None and self._gathered is not None:
            self._stream.wait_event(self._gathered)
        yield
        with self._writing():
            self._tensors += [tensor for column in self._columns for tensor in column.finish()]
        if self._stream is not None:
            self._filled = self._stream.record_event()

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
            with self._writing(fields.values()):
                for name, value in fields.items():
                    columns[name].add(block, value, low, start, stop)
            block.unstored -= stop - start
        self.rows += piece.rows

    def add_zeros(self) -> None:
        """One row for padding to point at. It must be the last."""
        with self._writing():
            for column in self._columns:
                column.add_zeros()

    def attach(self, tensor: Tensor) -> Tensor:
        """Send a tensor from the host along with the rows. The host keeps a copy."""
        with self._writing():
            self._tensors.append(mirrored(tensor, self.device))
        return self._tensors[-1]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Gathers within wait for the fill, and the next fill for them. The host never waits."""
        if self._filled is None:
            yield
            return
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(self._filled)
        for tensor in self._tensors:
            tensor.record_stream(consumer)
        try:
            yield
        finally:
            self._gathered = consumer.record_event()

    def gather(self, index: Tensor, alone: bool = False) -> Iterator[Batch]:
        """A batch for each entry on the first axis of `index`.

        Args:
            alone: There is no other fill, so the gather may take all cores and more memory.
        """
        fields = [(column.name, column.gather(index, alone)) for column in self._columns]
        for _ in range(len(index)):
            yield {name: next(rows) for name, rows in fields}
