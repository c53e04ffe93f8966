"""Rows in random order."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, count
from threading import Event
from typing import Any

import torch

from torchnerv.data.buffers.base import Buffer, ContextOption, Device
from torchnerv.data.buffers.blocks import Reader
from torchnerv.data.buffers.read_ahead import Fill, Fills, read_ahead
from torchnerv.data.buffers.source import Cursor, Piece, until
from torchnerv.data.buffers.store import Batch, Store
from torchnerv.errors import UserError
from torchnerv.ops.arguments import positive, switch


class ShuffleBuffer(Buffer):
    """Fills `buffer_size` rows on `device`, permutes their indices there, and gathers batches.

    Each `iter()` is one epoch, whose order follows from `seed` and the epoch's number. Data that
    fits is read once and stays. Other data is read a fill ahead, in the background.

    Args:
        readers: Each can be iterated again and again, and yields blocks, which are dicts of arrays
            or tensors with rows on the first axis. Several advance row by row together.
        batch_size: The number of rows in a batch on each rank.
        buffer_size: Rows shuffled together on each rank, rounded down to whole batches.
        drop_last: Whether to leave out an epoch's last batch if it is short.
        context: `{"inputs": (5, 5)}` gives that field as `[batch, 11, ...]`: each row with five
            before and after it, the edge row repeated at the ends of its block.
        shuffle: Whether to shuffle a fill's rows, and the blocks of readers that are a `Sequence`.
        max_block_rows: Longer blocks are cut into pieces, which are shuffled like blocks.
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
        UserError: There is no reader or no row, the readers end at different rows, or `buffer_size`
            is under `batch_size`. Faults in the data may show only during iteration.

    Example:
        >>> blocks = [{"inputs": torch.randn(10, 3), "targets": torch.arange(10)}]
        >>> buffer = ShuffleBuffer(blocks, batch_size=4, buffer_size=100)
        >>> [list(batch["inputs"].shape) for batch in buffer]
        [[4, 3], [4, 3], [2, 3]]
    """

    _CURE = "lower buffer_size, or keep the buffer on another device"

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
        self.buffer_size, self.drop_last = (
            positive("buffer_size", buffer_size),
            switch("drop_last", drop_last),
        )
        if self.buffer_size < self.batch_size:
            raise UserError(f"buffer_size={buffer_size} cannot hold one batch of {batch_size} rows")
        for blocks in self._source.readers:
            if blocks.is_dataset:
                warnings.warn(
                    f"each item of reader {blocks.number} is taken for a block, with rows on its "
                    "first axis. To take items as rows, wrap it in torchnerv.data.DatasetReader. "
                    "If they are blocks, give it `block_sizes`",
                    stacklevel=2,
                )

    @property
    def largest_batch(self) -> int:
        rows = self._source.rows
        return min(self.buffer_size, rows // self.world_size) if rows else self.buffer_size

    def for_prediction(self) -> None:
        super().for_prediction()
        self.drop_last = False

    def _forget_memory(self) -> None:
        super()._forget_memory()
        self._resident: tuple[tuple[int, int], Fill] | None = None

    def _own_settings(self) -> dict[str, Any]:
        return {
            "buffer_size": self.buffer_size,
            "drop_last": self.drop_last,
            "device": self.device.type if self.shuffle else None,  # each has its own generator
        }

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
        place = (self.rank, self.world_size)
        if self._resident is not None and self._resident[0] == place:
            yield self._resident[1]
            return
        # What stays resident lies in the first epoch's order, whichever epoch a process begins at.
        order = 0 if self._fits else epoch
        source = self._source
        reordered = self.shuffle and (source.reorders or source.max_block_rows) and not self._fits
        read = partial(self._read, order, first, taken)
        with closing(read_ahead(read, self._reading_device)) as fills:
            for fill in fills:
                if fill.one_block and fill.first == 0 and self.shuffle and not fill.whole:
                    self._advise(
                        f"one block fills the whole buffer of {self.buffer_size:,} rows, so only "
                        "neighbouring rows are shuffled together: raise buffer_size, or set "
                        f"max_block_rows={max(1, self.buffer_size // 64)}"
                    )
                if fill.whole and not (reordered and self.world_size > 1):
                    if reordered and order != 0:
                        self._spare = [taken.pop()]
                        (fill,) = self._read(0, 0, taken, Event())
                    self._resident = (place, fill)
                    taken.clear()
                yield fill

    def _read(self, epoch: int, first: int, taken: list[Store], stop: Event) -> Fills:
        capacity = self.buffer_size // self.batch_size * self.batch_size
        skipped = first * self.batch_size // capacity * capacity
        if self._source.rows is None:
            cursor = Cursor(
                self._own_stripes(until(stop, self._source.walk(self._rng(epoch), False)))
            )
            cursor.skip(skipped)
        else:
            # A resident share keeps its odd row, so that each epoch leaves out another.
            start, end = self._share(self._source.rows, self.even_ranks and not self._fits)
            if self._fits:
                capacity, skipped = end - start, 0
            span = self._source.span(start + skipped, end, self._rng(epoch), stop)
            cursor = Cursor(span if start + skipped < end else ())
        least = self.batch_size if self.drop_last else 1
        if not cursor.has(least) or (self.sized and len(self) == 0):
            if skipped == 0 and self.even_ranks:
                raise UserError(
                    f"the data does not fill one batch of {self.batch_size} rows on each of "
                    f"{self.world_size} ranks: lower batch_size"
                )
            return
        for number in count(skipped // capacity):
            pieces = cursor.take(capacity, at_once=max(4096, capacity // 32))
            store = self._store(taken, capacity, 1 if self._fits else 2, head := next(pieces))
            uncut = (self._source.max_block_rows or capacity) >= capacity
            with store.filling():
                for piece in until(stop, chain([head], pieces)):
                    store.add(piece)
                    uncut = uncut and piece.blocks[0].first == head.blocks[0].first
            del head, piece
            batches = len(self) if self._fits else self._batches_in(store.rows)
            last = not cursor.has(least)
            whole = number == 0 and not cursor.has(1)
            start, one_block = (
                number * capacity // self.batch_size,
                uncut and store.rows == capacity,
            )
            yield Fill(store, start, batches, last, whole, one_block=one_block)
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
        store, size = fill.store, self.batch_size
        if rng := self._rng(epoch, self.rank + 1, fill.first):
            generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
            order = torch.randperm(
                store.rows, generator=generator, dtype=torch.int32, device=self.device
            )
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
