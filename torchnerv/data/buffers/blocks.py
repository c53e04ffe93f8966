"""One reader: its blocks, their sizes, and the checks on what it yields."""

import mmap
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from torchnerv.data.buffers.changes import CHECKSUMMED, Part, Watch, crc, writes_to
from torchnerv.data.readers.dataset import DatasetReader
from torchnerv.data.readers.table import Table
from torchnerv.errors import UserError

Reader = Iterable[Mapping[str, Any]]
Fields = dict[str, np.ndarray | Tensor]

_READ_WHOLE = 4096  # rows. A longer block is read in parts, if its reader can do that.
_AS_ROWS = ". To take the items of a dataset as rows, wrap it in torchnerv.data.DatasetReader"
_SCRATCH_BYTES = 2**28  # A larger mapped file is taken for data, and not for room that is refilled.
_END = object()


def _as_fields(block: Any, name: str) -> tuple[Fields, int]:
    if not isinstance(block, Mapping):
        raise UserError(
            f"{name} is a {type(block).__name__}, but a block is a dict of arrays{_AS_ROWS}"
        )
    fields: Fields = {
        key: value.detach() if isinstance(value, Tensor) else np.asarray(value)
        for key, value in block.items()
    }
    for key, value in fields.items():
        if value.ndim == 0:
            raise UserError(
                f"{name}: {key!r} is one value, but a field has one for each row{_AS_ROWS}"
            )
    sizes = {key: len(value) for key, value in fields.items()}
    if len(set(sizes.values())) > 1:
        raise UserError(f"{name} has fields that differ in length: {sizes}")
    return fields, max(sizes.values(), default=0)


def _kept(value: np.ndarray | Tensor) -> np.ndarray | Tensor:
    """Return the rows in memory that their reader will not write to."""
    if isinstance(value, Tensor):
        return value.clone()
    base: Any = value
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap) and (memoryview(base).readonly or len(base) > _SCRATCH_BYTES):
        return value
    return value.copy()


def _with_parts(reader: Any) -> Iterator[Any]:
    """Yield a reader, and the file readers that it joins or takes a subset of."""
    yield reader
    for value in vars(reader).values() if isinstance(reader, Table) else ():
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, Table):
                yield from _with_parts(part)


def _reads_parts(reader: Any) -> bool:
    """Whether it has a `read_rows` that would not pass over a subclass's own `__getitem__`."""
    for kind in type(reader).__mro__:
        if "read_rows" in vars(kind):
            return True
        if "__getitem__" in vars(kind) and issubclass(kind, Table):
            return False
    return hasattr(reader, "read_rows")


class Block:
    """Rows `first` to `end` of a reader's epoch. Given its size, it is read only when asked.

    Attributes:
        unstored: How many of the `needed` rows are not in a store yet.
    """

    def __init__(self, owner: "Blocks", index: int, first: int, size: int, needed: range) -> None:
        self.owner, self.index, self.first, self.end = owner, index, first, first + size
        self._needed, self.unstored = needed, len(needed)
        self._fields: Fields | None = None
        self._held = (first, self.end)  # the rows that `_fields` has

    def __str__(self) -> str:
        return self.owner.name(self.index)

    def borrow(self, fields: Fields) -> None:
        """Hold the reader's own arrays, until it is asked for more."""
        self._fields = fields
        if self.owner.runs_own_code:
            self.owner.borrower = weakref.ref(self)

    def give_back(self) -> None:
        """Copy the rows that are still needed, since the reader may refill its arrays."""
        if self.unstored:
            reach = self.owner.reach
            low = max(self.first, self._needed.start - reach)
            high = min(self.end, self._needed.stop + reach)
            fields = {key: _kept(value) for key, value in self.rows(low, high).items()}
            self._fields, self._held = fields, (low, high)

    def rows(self, start: int, stop: int) -> Fields:
        """Its fields from `start` to `stop`, which count from the start of the epoch."""
        if self._fields is None:
            size = self.end - self.first
            if size > _READ_WHOLE and self.owner.reads_parts:
                part = Part(self.index, (start - self.first, stop - self.first))
                return self.owner.read(part, stop - start)[0]
            self.borrow(self.owner.read(Part(self.index), size)[0])
        assert self._fields is not None
        if (start, stop) == self._held:
            return self._fields
        low = self._held[0]
        return {key: value[start - low : stop - low] for key, value in self._fields.items()}


class Blocks:
    """What can be known of a reader without reading it, and the ways to walk through it.

    Args:
        reach: The most rows before or after a row that are given with it.

    Attributes:
        given: The user's reader.
        reader: The same, or of a list a copy, which stays as it is for the length of an epoch.
        runs_own_code: It is neither a list nor one of the package's file readers, so it may refill
            its arrays, and give other rows each time.
        writes: Of a list, what `writes_to` said at the latest `look`.
    """

    def __init__(self, reader: Reader, number: int, reach: int = 0) -> None:
        if isinstance(reader, Iterator):
            raise UserError(
                f"reader {number} is a {type(reader).__name__}, which cannot be iterated again for "
                "a second epoch: pass a list, or an object whose __iter__ starts anew"
            )
        if isinstance(reader, Mapping | str | np.ndarray | Tensor):
            raise UserError(
                f"reader {number} is a {type(reader).__name__}, but a reader yields dicts of "
                'arrays, as [{"inputs": x, "targets": y}] does'
            )
        self.given = self.reader = reader
        self.number, self.reach = number, reach
        self.in_memory = type(reader) in (list, tuple)
        self.indexed = isinstance(reader, Sequence)
        sizes = getattr(reader, "block_sizes", None)
        if self.in_memory:
            self.reader = [dict(block) if isinstance(block, dict) else block for block in reader]
            sizes = [self.checked(block, index)[1] for index, block in enumerate(self.reader)]
        self.borders = None if sizes is None else np.cumsum(np.append(0, sizes), dtype=np.int64)
        if sizes is not None and isinstance(reader, Sequence) and len(sizes) != len(reader):
            raise UserError(
                f"reader {number} has {len(reader)} blocks but {len(sizes)} block_sizes"
            )
        self.reads_parts = _reads_parts(reader)
        self.runs_own_code = not self.in_memory and any(
            isinstance(part, DatasetReader) or not type(part).__module__.startswith("torchnerv.")
            for part in _with_parts(reader)
        )
        self.writes: list[int] | None = None
        self.borrower: weakref.ref[Block] | None = None
        self._stale = False

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("watch", "borrower")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"given": state["reader"]} | state, _stale=True)

    @property
    def is_dataset(self) -> bool:
        """Whether it looks like a map-style dataset, whose items may be meant as rows."""
        mapped = isinstance(self.reader, Dataset) and not isinstance(self.reader, IterableDataset)
        unsaid = self.borders is None and not self.indexed
        return unsaid and (mapped or not isinstance(self.reader, Iterable))

    def cuts_freely(self, rows: int) -> bool:
        """Whether a piece of any block with more rows than these costs only its own reading."""
        seekable = all(getattr(part, "seekable", True) for part in _with_parts(self.reader))
        return self.in_memory or (self.reads_parts and seekable and rows >= _READ_WHOLE)

    def name(self, index: int) -> str:
        return f"block {index} of reader {self.number}"

    def checked(self, block: Any, index: int, size: int | None = None) -> tuple[Fields, int]:
        fields, rows = _as_fields(block, self.name(index))
        if size is not None and rows != size:
            raise UserError(f"{self.name(index)} has {rows} rows, but block_sizes says {size}")
        return fields, rows

    def _call_in(self) -> None:
        """Take the reader's arrays back from the block that has them."""
        if self.borrower is not None:
            block, self.borrower = self.borrower(), None
            if block is not None:
                block.give_back()

    def _noted(self, block: Any, part: Part, size: int | None) -> tuple[Fields, int]:
        fields, rows = self.checked(block, part.number, size)
        if self.runs_own_code:
            self.watch.note(part, fields)
        return fields, rows

    def read(self, part: Part, size: int | None = None) -> tuple[Fields, int]:
        """Return the fields of an indexed reader's part, and their rows, which must be `size`."""
        self._call_in()
        reader: Any = self.reader
        index, rows = part
        return self._noted(reader.read_rows(index, *rows) if rows else reader[index], part, size)

    def _streamed(self) -> Iterator[tuple[int, Fields, int]]:
        sizes = None if self.borders is None else np.diff(self.borders)
        blocks = iter(self.reader)
        for index in count():
            self._call_in()
            if (block := next(blocks, _END)) is _END:
                return
            expected = None if sizes is None else int(sizes[index : index + 1].sum())
            yield index, *self._noted(block, Part(index), expected)

    def covering(self, start: int, stop: int) -> Iterator[Block]:
        """The blocks, unread, that hold those rows. The reader is indexed, with known sizes."""
        assert self.borders is not None
        index = int(self.borders.searchsorted(start, "right")) - 1
        while (first := int(self.borders[index])) < stop:
            if (end := int(self.borders[index + 1])) > first:
                needed = range(max(first, start), min(end, stop))
                yield Block(self, index, first, end - first, needed)
            index += 1

    def walk(self, order: Iterable[int] | None = None) -> Iterator[Block]:
        """Every block that has rows, in the reader's order or in the one given."""
        if self.indexed and self.borders is not None:
            yield from self.covering(0, int(self.borders[-1]))
            return
        first = 0
        blocks = self._streamed() if order is None else ((i, *self.read(Part(i))) for i in order)
        for index, fields, size in blocks:
            if size:
                block = Block(self, index, first, size, range(first, first + size))
                block.borrow(fields)
                yield block
            first += size
        if self.borders is not None and first != self.borders[-1]:
            raise UserError(
                f"reader {self.number} ends at row {first}, but block_sizes says {self.borders[-1]}"
            )

    def outdated(self) -> bool:
        """Whether the reader has other sizes by now, or the list other arrays."""
        given: Any = self.given
        if self._stale or not (self.in_memory or self.runs_own_code):
            return self._stale
        sizes = None if self.borders is None else np.diff(self.borders).tolist()
        if not self.in_memory:
            found = getattr(given, "block_sizes", None)
            if found is None or sizes is None:
                return found is not sizes
            return list(found) != sizes or (self.indexed and len(given) != len(sizes))
        assert sizes is not None
        return len(given) != len(sizes) or not all(map(_same_arrays, given, self.reader, sizes))

    def look(self) -> None:
        """Take note of writes to a list's arrays, and of another `fingerprint`."""
        before = self.writes
        if isinstance(self.reader, list) and self.in_memory:
            self.writes = writes_to(self.reader)
        if (self.in_memory or self.runs_own_code) and (before is None or before != self.writes):
            vars(self).pop("checksum", None)

    @cached_property
    def watch(self) -> Watch:
        reader: Any = self.reader
        by_items = type(reader) is DatasetReader
        return Watch(reader.dataset if by_items else reader, first_row=by_items)

    def is_as_read(self, writes: list[int] | None) -> bool:
        """Whether it would repeat its last reading, before which it had those `writes`."""
        if not self.runs_own_code:
            return not self.in_memory or (writes is not None and writes == self.writes)
        if (part := self.watch.next_probe(self.indexed)) is None:
            return False
        reader: Any = self.reader
        if type(reader) is DatasetReader:
            start = part.number * reader.block_rows
            fields = self.checked(reader.items(start, start + 1), part.number)[0]
        elif not self.indexed:
            fields = next(self._streamed(), (0, {}))[1]
        elif part.number < len(reader):
            fields = self.read(part)[0]
        else:
            return False
        return self.watch.confirms(part, fields)

    @cached_property
    def checksum(self) -> int:
        """Of the sizes, and of the reader's own `fingerprint` or the contents of a list."""
        total = zlib.crc32(str(getattr(self.reader, "fingerprint", "")).encode())
        if self.borders is not None:
            total = zlib.crc32(self.borders.data, total)
        if self.in_memory:
            values = [v for block in self.reader for v in _as_fields(block, "")[0].values()]
            step = sum(value.nbytes for value in values) // CHECKSUMMED + 1
            for value in values:
                total = crc(value[::step], total)
        return total


def _same_arrays(block: Any, copy: Any, rows: int) -> bool:
    if not (isinstance(block, dict) and isinstance(copy, dict)):
        return block is copy
    return block.keys() == copy.keys() and all(
        value is copy[key] and len(value) == rows for key, value in block.items()
    )
