"""Readers side by side, matched by key."""

import warnings

import numpy as np

from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError
from torchnerv.utils.arguments import at_least


def per_utterance(table: Table) -> bool:
    return int(table.block_sizes.max()) == 1


class JoinedReader(Table):
    """Gives each utterance of `features` the fields that `others` have under its key.

    Where one of `others` has a single row for every key, that row is repeated for all frames.

    Args:
        tolerance: Lengths may differ by so many frames. The longer ones then lose their ends.
        on_mismatch: For an utterance whose lengths differ by more, or which one of `others` lacks:
            `"error"`, or `"skip"` to leave it out, with one warning for all.

    Attributes:
        skipped: The reason for each key that was left out.
        trimmed: The number of utterances that lost frames or labels.
    """

    def __init__(
        self, features: Table, *others: Table, tolerance: int = 0, on_mismatch: str = "error"
    ) -> None:
        if on_mismatch not in ("error", "skip"):
            raise UserError(f'on_mismatch must be "error" or "skip", got {on_mismatch!r}')
        self._tables, tolerance = (features, *others), at_least(0, "tolerance", tolerance)
        self._repeated = [False, *map(per_utterance, others)]
        frames, places = features.block_sizes, [np.arange(len(features))]
        shortest, longest = frames, frames
        self.skipped: dict[str, str] = {}
        for other, repeated in zip(others, self._repeated[1:], strict=True):
            places.append(place := np.array([other.positions.get(k, -1) for k in features.keys]))
            if (place < 0).all():
                raise UserError(
                    f"{features.source} and {other.source} share no key: one has "
                    f"{features.keys[0]!r}, and the other {other.keys[0]!r}"
                )
            found = np.where(place < 0, 0, other.block_sizes[place])
            rows = np.where(found > 0, frames, 0) if repeated else found
            for i in np.flatnonzero((place < 0) | (abs(rows - frames) > tolerance)):
                has = "is missing from" if place[i] < 0 else f"{found[i]} rows in"
                key = features.keys[i]
                self.skipped[key] = f"{key!r} has {frames[i]} frames, and {has} {other.source}"
            shortest, longest = np.minimum(shortest, rows), np.maximum(longest, rows)
        kept = np.array([key not in self.skipped for key in features.keys])
        if self.skipped:
            summary = f"{len(self.skipped):,} of {len(features):,} utterances"
            first = next(iter(self.skipped.values()))
            if on_mismatch == "error" or not kept.any():
                raise UserError(
                    f"{first}. {summary} do not match: raise tolerance (now {tolerance}) to trim "
                    "them, or set on_mismatch to skip"
                )
            warnings.warn(f"skipped {summary}. For one, {first}", stacklevel=2)
        self._places = np.stack(places, 1)[kept]
        self.trimmed = int((longest > shortest)[kept].sum())
        keys = [key for key in features.keys if key not in self.skipped]
        files = [file for table in self._tables for file in table.files]
        super().__init__(features.source, keys, shortest[kept], files)
        self.classes = next((table.classes for table in others if table.classes), None)

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        block: Arrays = {}
        places = self._places[index].tolist()
        for table, place, repeated in zip(self._tables, places, self._repeated, strict=True):
            if repeated:
                single = table[place]
                fields = {name: row.repeat(stop - start, 0) for name, row in single.items()}
            else:
                fields = table.read_rows(place, start, stop)
            if twice := block.keys() & fields.keys():
                raise UserError(
                    f"two readers have a field {min(twice)!r}: give one another `field`"
                )
            block |= fields
        return block
