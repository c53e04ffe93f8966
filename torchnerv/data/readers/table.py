"""What the readers of files have in common."""

import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.errors import UserError

Arrays = dict[str, np.ndarray]

IGNORED = -100
"""The label of a frame that has none. Cross-entropy leaves it out."""

_SAMPLED = 8  # utterances whose first rows go into a fingerprint


class Table(Sequence[Arrays]):
    """A block for each key. `table[3]` and `table["key"]` read one.

    Attributes:
        source: Where it comes from, for messages.
        block_sizes: The rows of each block, known without reading it.
        files: All that it reads.
        classes: Where its labels are names, the name of each id.
    """

    classes: list[str] | None = None

    def __init__(
        self, source: object, keys: list[str], block_sizes: Any, files: Iterable[Path]
    ) -> None:
        self.source, self.keys, self.files = str(source), keys, list(files)
        self.block_sizes = np.asarray(block_sizes, np.int64)
        if not keys:
            raise UserError(f"{source} has no utterances")
        if len(set(keys)) < len(keys):
            ((key, times),) = Counter(keys).most_common(1)
            raise UserError(f"{source} has the key {key!r} {times} times")

    @abstractmethod
    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        """Part of a block."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.keys)}

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self, range(len(self))[index])
        index = self.positions[index] if isinstance(index, str) else range(len(self))[index]
        return self.read_rows(index, 0, int(self.block_sizes[index]))

    @cached_property
    def fingerprint(self) -> int:
        """Of the keys and a few rows, so that it holds for a copy on another machine."""
        total = zlib.crc32("\n".join(self.keys).encode())
        filled = np.flatnonzero(self.block_sizes)
        for index in filled[:: len(filled) // _SAMPLED + 1].tolist():
            for value in self.read_rows(index, 0, 1).values():
                total = zlib.crc32(value.tobytes(), total)
        return total


class Subset(Table):
    """The blocks of `table` at `indices`, in that order."""

    def __init__(self, table: Table, indices: Iterable[int]) -> None:
        self._table, self._indices = table, np.fromiter(indices, np.int64)
        keys = [table.keys[i] for i in self._indices]
        super().__init__(table.source, keys, table.block_sizes[self._indices], table.files)
        self.classes = table.classes

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        return self._table.read_rows(int(self._indices[index]), start, stop)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Whole numbers by their value, and then the other names."""
    return sorted(names, key=lambda n: (0, int(n), n) if n.isdecimal() else (1, 0, n))


def held_out(hashes: Any, fraction: float, what: str) -> np.ndarray:
    """A mask of that share of the entries, picked by their CRCs. Equal ones stay together."""
    if not isinstance(fraction, int | float) or not 0 < fraction < 1:
        raise UserError(f"data.val_fraction must be above 0 and under 1, got {fraction!r}")
    mixed = np.asarray(hashes, np.uint32) * np.uint32(2654435761)  # like keys have like CRCs
    if len(distinct := np.unique(mixed)) < 2:
        raise UserError(f"there are too few {what} to hold some out: give data.val_path")
    return mixed < distinct[min(max(1, round(fraction * len(distinct))), len(distinct) - 1)]
