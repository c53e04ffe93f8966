"""One reader: its blocks, their sizes, and the checks on what it yields."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from torchnerv.errors import UserError

Reader = Iterable[Mapping[str, Any]]
Fields = dict[str, np.ndarray | Tensor]

_READ_WHOLE = 4096  # rows. A longer block is read in parts, if its reader can do that.
_AS_ROWS = ". To take the items of a dataset as rows, wrap it in torchnerv.data.DatasetReader"
_CHECKSUMMED = 2**28  # bytes of a list. Of a larger one, evenly spaced rows are.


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


class Block:
    """Rows `first` to `end` of a reader's epoch. Given its size, it is read only when asked."""

    def __init__(self, owner: "Blocks", index: int, first: int, size: int, fields: Fields | None):
        self.owner, self.index, self.first, self.end = owner, index, first, first + size
        self._fields = fields

    def __str__(self) -> str:
        return self.owner.name(self.index)

    def rows(self, start: int, stop: int) -> Fields:
        """Its fields from `start` to `stop`, which count from the start of the epoch."""
        reader: Any = self.owner.reader
        start, stop, size = start - self.first, stop - self.first, self.end - self.first
        if self._fields is None:
            if size > _READ_WHOLE and hasattr(reader, "read_rows"):
                part = reader.read_rows(self.index, start, stop)
                return self.owner.checked(part, self.index, stop - start)[0]
            self._fields = self.owner.checked(reader[self.index], self.index, size)[0]
        if stop - start == size:
            return self._fields
        return {key: value[start:stop] for key, value in self._fields.items()}


class Blocks:
    """What can be known of a reader without reading it, and the ways to walk through it."""

    def __init__(self, reader: Reader, number: int) -> None:
        self.reader, self.number = reader, number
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
        self.in_memory = type(reader) in (list, tuple)
        self.indexed = isinstance(reader, Sequence)
        sizes = getattr(reader, "block_sizes", None)
        if self.in_memory:
            sizes = [self.checked(block, index)[1] for index, block in enumerate(reader)]
        self.borders = None if sizes is None else np.cumsum(np.append(0, sizes), dtype=np.int64)
        if sizes is not None and isinstance(reader, Sequence) and len(sizes) != len(reader):
            raise UserError(
                f"reader {number} has {len(reader)} blocks but {len(sizes)} block_sizes"
            )

    @property
    def is_dataset(self) -> bool:
        """Whether it looks like a map-style dataset, whose items may be meant as rows."""
        mapped = isinstance(self.reader, Dataset) and not isinstance(self.reader, IterableDataset)
        return self.borders is None and (mapped or not isinstance(self.reader, Iterable))

    def name(self, index: int) -> str:
        return f"block {index} of reader {self.number}"

    def checked(self, block: Any, index: int, size: int | None = None) -> tuple[Fields, int]:
        fields, rows = _as_fields(block, self.name(index))
        if size is not None and rows != size:
            raise UserError(f"{self.name(index)} has {rows} rows, but block_sizes says {size}")
        return fields, rows

    def covering(self, start: int, stop: int) -> Iterator[Block]:
        """The blocks, unread, that hold those rows. The reader is indexed, with known sizes."""
        assert self.borders is not None
        index = int(self.borders.searchsorted(start, "right")) - 1
        while (first := int(self.borders[index])) < stop:
            if size := int(self.borders[index + 1]) - first:
                yield Block(self, index, first, size, None)
            index += 1

    def walk(self, order: Iterable[int] | None = None) -> Iterator[Block]:
        """Every block that has rows, in the reader's order or in the one given."""
        reader: Any = self.reader
        if self.indexed and self.borders is not None:
            yield from self.covering(0, self.borders[-1])
            return
        first, sizes = 0, None if self.borders is None else np.diff(self.borders)
        for index, block in enumerate(reader) if order is None else ((i, reader[i]) for i in order):
            expected = None if sizes is None else int(sizes[index : index + 1].sum())
            fields, size = self.checked(block, index, expected)
            if size:
                yield Block(self, index, first, size, fields)
            first += size
        if self.borders is not None and first != self.borders[-1]:
            raise UserError(
                f"reader {self.number} ends at row {first}, but block_sizes says {self.borders[-1]}"
            )

    @cached_property
    def checksum(self) -> int:
        """Of the sizes, and of the reader's own `fingerprint` or the contents of a list."""
        total = zlib.crc32(str(getattr(self.reader, "fingerprint", "")).encode())
        if self.borders is not None:
            total = zlib.crc32(self.borders.data, total)
        if self.in_memory:
            values = [v for block in self.reader for v in _as_fields(block, "")[0].values()]
            step = sum(value.nbytes for value in values) // _CHECKSUMMED + 1
            for value in values:
                if isinstance(sample := value[::step], Tensor):
                    flat = (
                        torch.empty(sample.shape, dtype=sample.dtype, device="cpu")
                        .copy_(sample)
                        .view(-1)
                    )
                    sample = flat.view(torch.uint8).numpy()
                total = zlib.crc32(sample.tobytes(), total)
        return total
