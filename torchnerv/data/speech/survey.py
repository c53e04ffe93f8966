"""One pass over a set of utterances: its statistics, and the faults that would show in training."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.moments import Moments
from torchnerv.data.readers.cache import prepared, progress
from torchnerv.data.readers.table import IGNORED, Arrays, Table
from torchnerv.data.speech.targets import MAX_CLASSES
from torchnerv.errors import UserError

_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Survey:
    statistics: np.ndarray  # [groups, 2, width]: the mean and deviation of each group's features
    class_counts: np.ndarray  # empty without classes
    target_width: int  # 0 unless the targets are real
    target_statistics: np.ndarray  # [2, target_width]
    per_utterance: bool
    checksum: int


def features_of(block: Arrays, width: int | None, where: str) -> np.ndarray:
    """A block's inputs, which must be `[frames, width]` and finite."""
    inputs = block["inputs"]
    if inputs.ndim != 2 or inputs.shape[1] != (width or max(1, inputs.shape[1])):
        wanted = f"[frames, {width or 'width'}]"
        raise UserError(f"{where} has features of shape {list(inputs.shape)}, not {wanted}")
    if not np.isfinite(inputs).all():
        raise UserError(f"{where} has a feature that is NaN or infinite")
    return inputs


class _Targets:
    def __init__(self) -> None:
        self.counts, self.width, self.per_utterance = np.zeros(0, np.int64), -1, True
        self.moments = Moments(0)
        self._latest: tuple[int, np.ndarray] | None = None  # an utterance, and its first target

    def add(self, index: int, targets: np.ndarray, where: str) -> None:
        width = targets.shape[1] if targets.ndim == 2 else 0
        if self.width not in (-1, width):
            raise UserError(f"{where} has labels of another width or type than those before it")
        if self.width < 0:
            self.width, self.moments = width, Moments(width)
        if self._latest is None or self._latest[0] != index:
            self._latest = index, targets[0]
        self.per_utterance &= bool((targets == self._latest[1]).all())
        if width:
            if not np.isfinite(targets).all():
                raise UserError(f"{where} has a target that is NaN or infinite")
            self.moments.add(targets)
            return
        ids = targets[targets != IGNORED]
        if (odd := ids[(ids < 0) | (ids >= MAX_CLASSES)]).size:
            raise UserError(
                f"{where} has the label {odd[0]}: ids are from 0 to {MAX_CLASSES - 1:,}"
            )
        if (missing := ids.max(initial=-1) + 1 - len(self.counts)) > 0:
            self.counts = np.pad(self.counts, (0, missing))
        np.add.at(self.counts, ids, 1)


def _parts(table: Table) -> Iterator[tuple[int, Arrays]]:
    for index in progress(range(len(table)), "Statistics"):
        for start in range(0, size := int(table.block_sizes[index]), _ROWS_AT_ONCE):
            yield index, table.read_rows(index, start, min(size, start + _ROWS_AT_ONCE))


def survey(table: Table, groups: np.ndarray | None, settings: Any) -> Survey:
    """Of a table with `"inputs"` and perhaps `"targets"`. It is cached.

    Args:
        groups: For each utterance, the number of its speaker. With None, all are one group.
        settings: Plain values: what the table's contents depend on, apart from its files.
    """
    numbers = np.zeros(len(table), np.int64) if groups is None else groups

    def prepare(folder: Path) -> dict[str, Any]:
        moments: list[Moments] = []
        targets, checksum = _Targets(), 0
        for index, block in _parts(table):
            where = f"{table.source}: {table.keys[index]!r}"
            inputs = features_of(block, len(moments[0].mean) if moments else None, where)
            moments = moments or [Moments(inputs.shape[1]) for _ in range(numbers.max() + 1)]
            moments[numbers[index]].add(inputs)
            if "targets" in block:
                targets.add(index, block["targets"], f"{table.keys[index]!r}")
            for value in block.values():
                checksum = zlib.crc32(np.ascontiguousarray(value).data, checksum)
        if not moments:
            raise UserError(f"there is no data: {table.source} has no frames")
        return {
            "statistics": [(each.mean, each.std) for each in moments],
            "class_counts": targets.counts,
            "target_statistics": [targets.moments.mean, targets.moments.std],
            "numbers": [max(0, targets.width), targets.per_utterance, checksum],
        }

    layout = [zlib.crc32(array.tobytes()) for array in (table.block_sizes, numbers)]
    found, _ = prepared("survey", [settings, table.fingerprint, layout], table.files, prepare)
    width, per_utterance, checksum = found["numbers"].tolist()
    return Survey(
        found["statistics"],
        found["class_counts"],
        width,
        found["target_statistics"],
        bool(per_utterance),
        checksum,
    )
