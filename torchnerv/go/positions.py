"""The positions of many games, computed once and cached."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.readers.cache import packed, prepared, progress, unpacked
from torchnerv.data.readers.files import Paths, expand, files_below
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError
from torchnerv.go import sgf
from torchnerv.go.rules import MOVE, NOWHERE, replay
from torchnerv.models.go_points import POINTS, SIZE


def _files(paths: Paths) -> list[Path]:
    if not isinstance(paths, str) and isinstance(paths, Sequence):
        return [file for path in paths for file in _files(path)]
    if not (folder := Path(paths).expanduser().absolute()).is_dir():
        return expand(paths)
    if not (files := list(filter(sgf.is_record, map(Path, files_below(folder))))):
        raise UserError(f"{folder} has no .sgf file. For a tar archive, name the archive")
    return files


def _replayed(tree: Any) -> tuple[np.ndarray, np.ndarray]:
    events = sgf.events(tree)
    moves = events[(events[:, 0] == MOVE) & (events[:, 2] != NOWHERE), 2]
    if not len(moves):
        raise ValueError("it has no move")
    positions = np.empty((len(moves), POINTS), np.uint8)
    if (bad := replay(events, positions)) != NOWHERE:
        raise ValueError(f"move {(events[: bad + 1, 0] == MOVE).sum()} is on an occupied point")
    return positions, moves.astype(np.int16)


class SgfReader(Table):
    """A block for each 19x19 game: positions `[moves, 19, 19]` as `"inputs"`, and the points played
    as `"targets"`. Passes and set-up stones are no targets, and variations are left out.

    Args:
        path: SGF files, folders of them or tar archives: a path, a glob or a list.

    Attributes:
        skipped: The reason for each game that was left out, by its file.
        checksums: Of each game's moves, so that copies of a game can be told.
    """

    def __init__(self, path: Paths) -> None:
        self.files = _files(path)
        index, folder = prepared(
            "go", [str(file) for file in self.files], self.files, self._prepare
        )
        self.skipped: dict[str, str] = dict(unpacked(index["skipped"]))
        keys, sizes = unpacked(index["keys"]), index["sizes"]
        reasons = "; ".join(f"{key}: {why}" for key, why in list(self.skipped.items())[:3])
        if not keys:
            raise UserError(f"{path} has no game to learn from. {reasons}".strip())
        if self.skipped:
            warnings.warn(
                f"skipped {len(self.skipped):,} of {len(keys) + len(self.skipped):,} games, which "
                f"{folder / 'skipped.txt'} lists. {reasons}",
                stacklevel=2,
            )
        super().__init__(path, keys, sizes, self.files)
        self.checksums, self._moves = index["checksums"], index["moves"]
        self._lease = index.lease
        self._starts, self._file = np.cumsum(sizes) - sizes, folder / "positions"

    def _games(self) -> Iterator[tuple[str, Any]]:
        for file in self.files:
            for name, contents in sgf.records(file):
                trees = list(sgf.games(contents))
                for number, tree in enumerate(trees, 1):
                    yield name if len(trees) == 1 else f"{name}, game {number}", tree

    def _prepare(self, folder: Path) -> dict[str, Any]:
        games, skipped = dict[str, np.ndarray](), []
        with (folder / "positions").open("wb") as stream:
            for name, tree in progress(self._games(), "Replaying", unit="games"):
                try:
                    if name in games:
                        raise ValueError("it is given twice")
                    positions, games[name] = _replayed(tree)
                    stream.write(positions.data)
                except ValueError as error:
                    skipped.append((name, str(error)))
        listing = "".join(f"{name}: {why}\n" for name, why in skipped)
        (folder / "skipped.txt").write_text(listing, "utf-8", "backslashreplace")
        return {
            "keys": packed(list(games)),
            "skipped": packed(skipped),
            "sizes": np.array([len(moves) for moves in games.values()]),
            "checksums": np.array([zlib.crc32(moves.data) for moves in games.values()]),
            "moves": np.concatenate([np.empty(0, np.int16), *games.values()]),
        }

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        first, count = int(self._starts[index]) + start, stop - start
        positions = np.fromfile(self._file, np.uint8, count * POINTS, offset=first * POINTS)
        return {
            "inputs": positions.reshape(count, SIZE, SIZE),
            "targets": self._moves[first : first + count],
        }
