"""HTK master label files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.readers.cache import packed, prepared, progress, unpacked
from torchnerv.data.readers.files import Paths, expand, lines
from torchnerv.data.readers.htk import key_of
from torchnerv.data.readers.table import IGNORED, Arrays, Table, in_natural_order
from torchnerv.errors import UserError
from torchnerv.utils.arguments import positive

Lines = list[tuple[int, list[str]]]


def _transcriptions(file: Path) -> Iterator[tuple[str, Lines]]:
    """Each key with the words of its lines. Of several alternatives, the first."""
    key, found, later = None, Lines(), False
    for number, line in lines(file):
        if line.upper() == "#!MLF!#" and key is None:
            continue
        if key is None:
            name = key_of(line.strip('"'))
            if not re.fullmatch('"[^"]+"', line) or {"*", "?"} & set(name):
                raise UserError(
                    f'{file}, line {number}: expected one utterance\'s name, like "*/a.lab", '
                    f"got {line!r}"
                )
            key, found, later = name, [], False
        elif line == ".":
            yield key, found
            key = None
        elif not (later := later or line == "///"):
            found.append((number, line.split()))
    if key is not None:
        raise UserError(f"{file} is cut off: {key!r} does not end with a line that is a full stop")


class MlfReader(Table):
    """Reads a label for each frame from the first level of timed transcriptions in HTK's MLF.

    A frame that no segment covers gets -100, which the loss leaves out. A transcription that is one
    name without times is a label for its whole utterance, and has one row.

    Args:
        field: The name of the blocks' one field, whose values index `classes`.
        frame_period: The features', in HTK's units of 100 ns.
    """

    def __init__(self, path: Paths, field: str = "targets", *, frame_period: int = 100_000) -> None:
        self.field, self._period = field, positive("frame_period", frame_period)
        self.files = expand(path)
        index, folder = prepared("mlf", self._period, self.files, self._prepare)
        super().__init__(path, unpacked(index["keys"]), index["rows"], self.files)
        names = unpacked(index["names"])
        self.classes = in_natural_order(names)
        ids = {name: number for number, name in enumerate(self.classes)}
        self._ids = np.array([*(ids[name] for name in names), IGNORED])
        self._borders, self._runs, self._lease = index["borders"], folder / "runs", index.lease

    def _segments(self, file: Path, found: Lines) -> Iterator[tuple[int, str | None]]:
        """The frame at which each run of one label ends. A gap has None."""
        reached = 0
        for number, words in found:
            if len(words) < 3 or not (words[0] + words[1]).isdecimal():
                if len(found) == 1 and not (words[1:] and words[0][0].isdecimal()):
                    yield 1, words[0]
                    return
                raise UserError(
                    f"{file}, line {number}: {words[0]!r} has no times, and frame labels need "
                    "START END NAME, as a forced alignment writes them"
                )
            start, end = ((int(time) + self._period // 2) // self._period for time in words[:2])
            if not reached <= start <= end < 2**31:
                raise UserError(
                    f"{file}, line {number}: its times overlap others, or run backwards"
                )
            if start < end:
                if start > reached:
                    yield start, None
                yield end, words[2]
                reached = end

    def _prepare(self, folder: Path) -> dict[str, Any]:
        keys, rows, borders = [], [], [0]
        names: dict[str, int] = {}
        everything = ((file, *found) for file in self.files for found in _transcriptions(file))
        with (folder / "runs").open("wb") as output:
            for file, key, found in progress(everything, "Reading labels"):
                runs = [
                    (end, -1 if name is None else names.setdefault(name, len(names)))
                    for end, name in self._segments(file, found)
                ]
                output.write(np.array(runs, "<i4").tobytes())
                keys.append(key)
                rows.append(runs[-1][0] if runs else 0)
                borders.append(borders[-1] + len(runs))
        return {
            "keys": packed(keys),
            "names": packed(list(names)),
            "rows": rows,
            "borders": borders,
        }

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        first, last = self._borders[index : index + 2].tolist()
        runs = np.fromfile(self._runs, "<i4", 2 * (last - first), offset=8 * first)
        ends, labels = runs.reshape(-1, 2).T
        return {self.field: self._ids[labels[ends.searchsorted(np.arange(start, stop), "right")]]}
