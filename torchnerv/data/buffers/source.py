"""Several readers side by side, as pieces of rows."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from threading import Event
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torchnerv.data.buffers.blocks import Block, Blocks, Reader
from torchnerv.errors import UserError

T = TypeVar("T")

_PIECES = 64  # in a fill, where blocks are longer than that fill


def until(cancel: Event, items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if cancel.is_set():
            raise CancelledError
        yield item


def _piece_rows(fill: int) -> int:
    return max(fill // _PIECES, min(4, fill))


def _with_cuts(borders: np.ndarray, longest: int, rows: int) -> np.ndarray:
    """Return the borders, with one more every `rows` rows within each block of over `longest`."""
    long = np.flatnonzero(np.diff(borders) > longest)
    cuts = [np.arange(borders[i] + rows, borders[i + 1], rows) for i in long]
    return np.sort(np.concatenate([borders, *cuts]))


class Piece(NamedTuple):
    """Rows `start` to `stop`, and the blocks of all readers that hold them."""

    blocks: list[Block]
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def cut(self, begin: int, end: int) -> "Piece":
        return Piece(self.blocks, self.start + begin, min(self.start + end, self.stop))


class Source:
    """The first reader's blocks, cut to `max_block_rows`, are the pieces. The others follow it.

    Attributes:
        rows: Of an epoch, if known.
        random_access: Any piece can be read alone, at no more cost than in its turn.
        reorders: A generator gives the blocks another order.
        has_cut: A block has been cut for being longer than a fill.
    """

    def __init__(
        self, readers: Sequence[Reader], max_block_rows: int | None, reach: int = 0
    ) -> None:
        if not readers:
            raise UserError("a buffer needs at least one reader")
        self.readers = [Blocks(reader, number, reach) for number, reader in enumerate(readers)]
        self.max_block_rows, self.has_cut = max_block_rows, False
        totals = {r.number: int(r.borders[-1]) for r in self.readers if r.borders is not None}
        if len(set(totals.values())) > 1:
            ends = ", ".join(f"reader {number} at {rows}" for number, rows in totals.items())
            raise UserError(f"the readers end at different rows: {ends}")
        self.rows = totals.get(0)
        if self.rows == 0:
            raise UserError("there is no data: the readers have no rows")
        lead = self.readers[0].borders
        self.random_access = lead is not None and all(
            r.indexed and r.borders is not None and (r.in_memory or np.isin(lead, r.borders).all())
            for r in self.readers
        )
        self.reorders = self.random_access or (len(readers) == 1 and self.readers[0].indexed)

    @cached_property
    def borders(self) -> np.ndarray:
        """The rows at which pieces start, and the end. Only with known sizes."""
        assert self.readers[0].borders is not None
        borders, longest = np.unique(self.readers[0].borders), self.max_block_rows
        if longest is None or longest >= int(borders[-1]):
            return borders
        return _with_cuts(borders, longest, longest)

    def has_sizes_of(self, other: "Source") -> bool:
        own, others = self.readers[0].borders, other.readers[0].borders
        return own is others if own is None or others is None else np.array_equal(own, others)

    def piece(self, index: int, borders: np.ndarray | None = None) -> Piece:
        start, stop = (self.borders if borders is None else borders)[index : index + 2].tolist()
        return Piece([b for r in self.readers for b in r.covering(start, stop)], start, stop)

    def span(
        self,
        start: int,
        stop: int,
        rng: np.random.Generator | None,
        cancel: Event,
        fill: int | None = None,
    ) -> Iterator[Piece]:
        """Those rows of an epoch in the order that `rng` draws. Only with known sizes.

        A block of over `fill` rows is cut into pieces. They are shuffled with all other blocks if
        they can be read alone, and else among themselves.
        """
        at, pieces = 0, self.walk(rng, whole=False, fill=fill)
        if self.random_access and rng is not None:
            borders = self.borders
            if fill is not None and np.diff(borders).max() <= fill:
                fill = None
            if fill is not None and all(reader.cuts_freely(fill) for reader in self.readers):
                borders, fill = _with_cuts(borders, fill, _piece_rows(fill)), None
            order = rng.permutation(len(borders) - 1)
            starts = np.cumsum(np.append(0, np.diff(borders)[order]))
            skipped = int(starts.searchsorted(start, "right")) - 1
            at, pieces = int(starts[skipped]), (self.piece(i, borders) for i in order[skipped:])
            if fill is not None:
                pieces = self._mixed(pieces, int(rng.integers(2**63)), fill)
        for piece in until(cancel, pieces):
            if at + piece.rows > start:
                yield piece.cut(max(0, start - at), stop - at)
            at += piece.rows
            if at >= stop and stop != self.rows:  # after the last row, all readers must end
                return

    def _mixed(self, pieces: Iterable[Piece], seed: int, fill: int) -> Iterator[Piece]:
        for piece in pieces:  # each has its own generator, since a rank skips those before its own
            rng = np.random.default_rng([seed, piece.start]) if piece.rows > fill else None
            yield from self._cut(piece, rng, fill)

    def walk(
        self, rng: np.random.Generator | None, whole: bool, fill: int | None = None
    ) -> Iterator[Piece]:
        """An epoch, front to back. `rng` shuffles what can be without knowing the sizes.

        Unless pieces must be `whole`, they also end where a block of any reader does. One of
        over `fill` rows is cut further.
        """
        lead: Any = self.readers[0]
        order = None
        if rng is not None and self.reorders:
            order = rng.permutation(len(lead.reader)).tolist()
        walks = [lead.walk(order), *(reader.walk() for reader in self.readers[1:])]
        latest: list[Any] = [None] * len(walks)
        start = 0
        while True:
            for i, block in enumerate(latest):
                if block is None or block.end == start:
                    latest[i] = next(walks[i], None)
            if not any(latest):
                break
            blocks = [self._going_on(latest, i, start) for i in range(len(walks))]
            stop = blocks[0].end if whole else min(block.end for block in blocks)
            for i, walk in enumerate(walks):
                while latest[i].end < stop:
                    row, latest[i] = latest[i].end, next(walk, None)
                    blocks.append(self._going_on(latest, i, row))
            yield from self._cut(Piece(blocks, start, stop), rng, fill)
            start = stop
        if start == 0:
            raise UserError(
                "there is no data: the readers gave no rows. Each must start anew for every epoch"
            )

    @staticmethod
    def _going_on(latest: list[Block | None], reader: int, row: int) -> Block:
        if (block := latest[reader]) is None:
            raise UserError(
                f"the readers end at different rows: reader {reader} at {row}, and another later"
            )
        return block

    def _cut(
        self, piece: Piece, rng: np.random.Generator | None, fill: int | None
    ) -> Iterator[Piece]:
        longest = self.max_block_rows or piece.rows
        if fill is not None and piece.rows > fill:
            longest, self.has_cut = _piece_rows(fill), True
        full, rest = divmod(piece.rows, longest)
        # The short piece stays last, so that the sequence of sizes is that of every epoch.
        order = rng.permutation(full).tolist() if rng is not None and full > 1 else range(full)
        for i in (*order, full) if rest else order:
            yield piece.cut(i * longest, (i + 1) * longest)


class Cursor:
    """Takes any number of rows from a stream of pieces."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces, self._waiting, self._rows = iter(pieces), deque[Piece](), 0

    def has(self, rows: int) -> bool:
        """Whether so many rows are left, which it reads ahead to see."""
        while self._rows < rows and (piece := next(self._pieces, None)):
            self._waiting.append(piece)
            self._rows += piece.rows
        return self._rows >= rows

    def take(self, rows: int, at_once: int | None = None) -> Iterator[Piece]:
        """The next rows, or as many as are left, in pieces of at most `at_once`."""
        while rows and self.has(1):
            piece, wanted = self._waiting.popleft(), min(rows, at_once or rows)
            if piece.rows > wanted:
                self._waiting.appendleft(piece.cut(wanted, piece.rows))
                piece = piece.cut(0, wanted)
            rows -= piece.rows
            self._rows -= piece.rows
            yield piece

    def skip(self, rows: int) -> None:
        deque(self.take(rows), maxlen=0)
