"""Rows in random order."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, count
from threading import Event
from typing import Any, NamedTuple

import torch

from torchnerv.data.buffers.base import Buffer, ContextOption, Device
from torchnerv.data.buffers.blocks import Blocks, Reader
from torchnerv.data.buffers.memory import HOST, require_free
from torchnerv.data.buffers.read_ahead import Fill, Fills, read_ahead
from torchnerv.data.buffers.source import Cursor, Piece, until
from torchnerv.data.buffers.store import MAX_ROWS, Batch, Store, row_bytes
from torchnerv.errors import UserError
from torchnerv.utils.arguments import positive, switch
from torchnerv.utils.transfer import to_device

_ORDER = 2
"""In a state, the rules by which the order is drawn. A state that names none has the first rules,
which cut no block unasked and permute on the buffer's device. Its epoch ends by those."""


class _Resident(NamedTuple):
    """A fill with all the rows of a rank, and what they were read for and from."""

    fill: Fill
    place: tuple[int, int]  # the rank and the number of ranks
    writes: list[list[int] | None]  # of each reader


class ShuffleBuffer(Buffer):
    """Fills `buffer_size` rows on `device`, permutes their indices there, and gathers batches.

    Each `iter()` is one epoch, whose order follows from `seed` and the epoch's number. Data that
    fits stays for as long as it does not change. Other data is read a fill ahead, by a thread.

    Args:
        readers: Each can be iterated again and again, and yields blocks, which are dicts of arrays
            or tensors with rows on the first axis. Several advance row by row together.
        batch_size: The number of rows in a batch on each rank.
        buffer_size: Rows shuffled together on each rank, rounded down to whole batches.
        drop_last: Whether to leave out an epoch's last batch if it is short.
        context: `{"inputs": (5, 5)}` gives that field as `[batch, 11, ...]`: each row with five
            before and after it, the edge row repeated at the ends of its block.
        shuffle: Whether to shuffle a fill's rows, and the blocks of readers that are a `Sequence`.
        max_block_rows: Longer blocks are cut into pieces, which are shuffled like blocks. By
            default only those that are longer than the buffer are.
        device: Where the rows are kept.
        batch_device: Where batches go, by default `device`.
        seed: By default the run's: that of `torchnerv train` or `lightning.seed_everything`, or 0.
        rank: This process's number, by default `torch.distributed`'s. Ranks get disjoint rows.
        world_size: The number of ranks, by default `torch.distributed`'s.
        even_ranks: Whether to give all ranks as many batches, which loses at most one batch a rank.

    Shape:
        - block: `[rows, ...]` for each field.
        - batch: `[batch_size, ...]` for each field, or `[batch_size, before + 1 + after, ...]` with
          context. An epoch's last batch may have fewer rows.

    Raises:
        UserError: There is no reader or no row, the readers end at different rows, `buffer_size`
            is under `batch_size`, or a reader is a map-style dataset, which needs a
            `DatasetReader`. Faults in the data may show only during iteration.

    Example:
        >>> blocks = [{"inputs": torch.randn(10, 3), "targets": torch.arange(10)}]
        >>> buffer = ShuffleBuffer(blocks, batch_size=4, buffer_size=100)
        >>> [list(batch["inputs"].shape) for batch in buffer]
        [[4, 3], [4, 3], [2, 3]]
    """

    _CURE = "lower buffer_size, or keep the buffer on another device"

    _overflowed = False  # whether the latest reading took more than one fill

    def __init__(
        self,
        *readers: Reader,
        batch_size: int,
        buffer_size: int,
        drop_last: bool = False,
        context: ContextOption = None,
        shuffle: bool = True,
        max_block_rows: int | None = None,
        device: Device = "cpu",
        batch_device: Device | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: bool = True,
    ) -> None:
        place = (device, batch_device, seed, rank, world_size, even_ranks)
        super().__init__(readers, batch_size, context, shuffle, max_block_rows, *place)
        self.buffer_size = positive("buffer_size", buffer_size)
        self.drop_last = switch("drop_last", drop_last)
        self._first_rules: tuple[int, str] | None = None  # their epoch, and the kind of device
        if self.buffer_size < self.batch_size:
            raise UserError(f"buffer_size={buffer_size} cannot hold one batch of {batch_size} rows")
        for blocks in self._source.readers:
            if blocks.is_dataset:
                raise UserError(
                    f"reader {blocks.number} is a dataset, whose items may be rows or blocks of "
                    "rows. To take them as rows, as a DataLoader does, wrap it in "
                    "torchnerv.data.DatasetReader. If they are blocks, give it `block_sizes` or "
                    "make it a collections.abc.Sequence"
                )

    @property
    def largest_batch(self) -> int:
        rows = self._current_source().rows
        return min(self.buffer_size, rows // self.world_size) if rows else self.buffer_size

    def for_prediction(self) -> None:
        super().for_prediction()
        self.drop_last = False

    def _forget_memory(self) -> None:
        super()._forget_memory()
        self._resident: _Resident | None = None

    def _evict(self) -> None:
        if self._resident is not None:
            self._spare, self._resident = [self._resident.fill.store], None

    def _survey(self, max_block_rows: int | None) -> None:
        super()._survey(max_block_rows)
        self._evict()

    def _first_rules_on(self, epoch: int) -> str | None:
        """Return the kind of device that permutes, if the epoch goes by the first rules."""
        return self._first_rules[1] if self._first_rules and self._first_rules[0] == epoch else None

    def _own_settings(self) -> dict[str, Any]:
        settings = {"buffer_size": self.buffer_size, "drop_last": self.drop_last}
        if (kind := self._first_rules_on(self.epoch)) is not None:
            return settings | {"device": kind if self.shuffle else None}
        return settings | {"order": _ORDER}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first_rules = None
        if "order" not in state and state.get("batch"):
            kind = self.device.type if state.get("device") == self.device.type else "cpu"
            self._first_rules = (state.get("epoch", 0), kind)
        super().load_state_dict({"order": _ORDER, **state})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_first_rules" not in state:
            self._first_rules = (self.epoch, self.device.type) if self._position[1] else None

    def _batch_rows(self, stored: int) -> int:
        return min(self.batch_size, stored)

    def _require_room(self, rows: int, fills: int, piece: Piece | None) -> None:
        super()._require_room(rows, fills, piece)
        if not self.sized and self.even_ranks and self.world_size > 1:  # as `_own_stripes` reads
            needed = self.world_size * self.batch_size * row_bytes(self._learn_layouts(), {})
            what = f"a batch for each of {self.world_size:,} ranks"
            require_free(needed, HOST, what, "lower batch_size or world_size")

    def _share(self, rows: int, even: bool) -> tuple[int, int]:
        if even:
            return self.rank * (each := rows // self.world_size), (self.rank + 1) * each
        return self.rank * rows // self.world_size, (self.rank + 1) * rows // self.world_size

    def _batches_in(self, rows: int) -> int:
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)

    def _length(self, rows: int) -> int:
        start, stop = self._share(rows, self.even_ranks)
        return self._batches_in(stop - start)

    @property
    def _fits(self) -> bool:
        rows = self._source.rows
        return rows is not None and rows <= self.buffer_size * self.world_size

    def _fills(self, epoch: int, first: int, taken: list[Store]) -> Fills:
        source, place, resident = self._source, (self.rank, self.world_size), self._resident
        if (
            resident is not None
            and resident.place == place
            and all(map(Blocks.is_as_read, source.readers, resident.writes))
        ):
            yield resident.fill
            return
        # What stays resident lies in the first epoch's order, whichever epoch a process begins at.
        order = 0 if self._fits or resident is not None else epoch
        del resident
        self._evict()
        unasked = self.shuffle and not (self._fits or source.max_block_rows)
        cuts = unasked and self._first_rules_on(epoch) is None
        for last_try in (False, True):  # only a reading shows whether data without sizes fits
            with closing(self._watched(order, first, cuts, taken)) as fills:
                for fill in fills:
                    varies = source.reorders or source.max_block_rows or source.has_cut
                    reordered = self.shuffle and varies and not self._fits
                    stays = fill.whole and not (reordered and self.world_size > 1)
                    misplaced = reordered and order != (0 if stays else epoch)
                    if misplaced and fill.first <= first and not last_try:
                        break
                    if stays:
                        self._resident = _Resident(fill, place, [b.writes for b in source.readers])
                        taken.clear()
                    yield fill
                else:
                    return
            order, self._spare = 0 if stays else epoch, taken.copy()
            taken.clear()

    def _watched(self, epoch: int, first: int, cuts: bool, taken: list[Store]) -> Fills:
        """The fills in an epoch's order. If one may hold all rows, the readers are watched."""
        may_stay = self._fits or (not self.sized and not self._overflowed)
        watches = [b.watch for b in self._source.readers if b.runs_own_code and may_stay]
        for watch in watches:
            watch.begin()
        read = partial(self._read, epoch, first, cuts, taken)
        with closing(read_ahead(read, self._reading_device)) as fills:
            for fill in fills:
                while watches:
                    watches.pop().end(fill.whole)
                self._overflowed = not fill.whole
                yield fill

    def _read(self, epoch: int, first: int, cuts: bool, taken: list[Store], stop: Event) -> Fills:
        source, fits = self._source, self._fits
        capacity = self.buffer_size // self.batch_size * self.batch_size
        skipped = first * self.batch_size // capacity * capacity
        longest, fills = capacity if cuts else None, 1 if fits else 2
        if source.rows is None:
            length, walk = None, until(stop, source.walk(self._rng(epoch), False, longest))
            cursor = Cursor(self._own_stripes(self._with_room(walk, capacity, fills)))
            cursor.skip(skipped)
        else:
            # A resident share keeps its odd row, so that each epoch leaves out another.
            start, end = self._share(source.rows, self.even_ranks and not fits)
            if fits:
                capacity, skipped = end - start, 0
            length = self._length(source.rows)
            span = source.span(start + skipped, end, self._rng(epoch), stop, longest)
            cursor = Cursor(self._with_room(span, capacity, fills) if start + skipped < end else ())
        least = self.batch_size if self.drop_last else 1
        if length == 0 or not cursor.has(least):
            if skipped == 0 and self.even_ranks:
                raise UserError(
                    f"the data does not fill one batch of {self.batch_size} rows on each of "
                    f"{self.world_size} ranks: lower batch_size"
                )
            return
        for number in count(skipped // capacity):
            pieces = cursor.take(capacity, at_once=max(4096, capacity // 32))
            store = self._store(taken, capacity, fills, head := next(pieces))
            with store.filling():
                for piece in until(stop, chain([head], pieces)):
                    store.add(piece)
            del head, piece
            batches = length if length and fits else self._batches_in(store.rows)
            last = not cursor.has(least)
            whole = number == 0 and not cursor.has(1)
            yield Fill(store, number * capacity // self.batch_size, batches, last, whole)
            if last:
                return

    def _own_stripes(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """With no end in sight, all ranks read everything and take a batch's rows in turn."""
        if self.world_size == 1:
            yield from pieces
            return
        cursor, size = Cursor(pieces), self.batch_size
        while cursor.has(self.world_size * size if self.even_ranks else 1):
            cursor.skip(self.rank * size)
            yield from cursor.take(size)
            cursor.skip((self.world_size - self.rank - 1) * size)

    def _batches(self, fill: Fill, epoch: int, skipped: int) -> Iterator[Batch]:
        store, size = fill.store, min(self.batch_size, MAX_ROWS + 1)
        if rng := self._rng(epoch, self.rank + 1, fill.first):
            # On the host, since a GPU's permutation depends on its model and takes far more room.
            place = HOST if self._first_rules_on(epoch) in (None, "cpu") else self.device
            generator = torch.Generator(place).manual_seed(int(rng.integers(2**63)))
            order = torch.randperm(store.rows, generator=generator, dtype=torch.int32, device=place)
            order = to_device(order, self.device)
        else:
            order = torch.arange(store.rows, dtype=torch.int32, device=self.device)
        if self._source.rows is not None and self.even_ranks:
            order = order[: self._source.rows // self.world_size]
        order = order[skipped * size : fill.batches * size]
        whole = len(order) // size * size
        parts = order[:whole].view(-1, size), order[None, whole:]
        return chain.from_iterable(store.gather(p, fill.whole) for p in parts if p.numel())

    def _nothing(self, zeros: Store) -> Batch:
        return next(zeros.gather(torch.zeros(1, 0, dtype=torch.int32, device=self.device)))
