"""Sequences side by side, in chunks for truncated backpropagation through time."""

import math
import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import count
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.data.buffers.base import Buffer, ContextOption, Device
from torchnerv.data.buffers.blocks import Reader
from torchnerv.data.buffers.lanes import Dealer, lanes_in_turn, shuffled
from torchnerv.data.buffers.memory import HOST, require_free
from torchnerv.data.buffers.read_ahead import Fill, Fills, read_ahead
from torchnerv.data.buffers.source import Piece, until
from torchnerv.data.buffers.store import Batch, Store
from torchnerv.errors import UserError
from torchnerv.utils.arguments import at_least, positive
from torchnerv.utils.masks import where
from torchnerv.utils.transfer import unbound

MAX_LANES = 2**20  # of all ranks together
_PLAN_BYTES = 24  # for each step of a lane in a fill, while its row and masks are worked out


def _with_masks(batch: Batch, resets: Tensor, lengths: Tensor, warm: Tensor | None = None) -> Batch:
    """Return the batch with the buffer's own fields. `warm` is true where a warm-up has ended."""
    batch = batch | {"resets": resets, "lengths": lengths}
    if warm is not None:
        batch["mask"] = where(warm, batch["mask"], False) if "mask" in batch else warm
    return batch


class SequenceBuffer(Buffer):
    """Lays the first reader's blocks end to end in `batch_size` lanes, and walks along all at once.

    A batch has every field, with `"resets"` (true at a block's first row) and `"lengths"` (each
    lane's real steps). Lane b goes on where lane b of the batch before stopped. Only an epoch's end
    has padding, which is zeros. The arguments that are not listed here are `ShuffleBuffer`'s.

    Args:
        batch_size: The number of lanes on each rank.
        chunk_size: The number of steps in a batch.
        read_ahead: The number of batches in a fill. One fill is in use while the next is read.
        shuffle: Whether to shuffle the blocks of readers that are a `Sequence`, and the pieces of
            any block.
        max_block_rows: Longer blocks are cut into pieces, each of which starts with a reset.
        warm_up: The number of steps after each reset that do not count. Above 0, batches have a
            `"mask"`, which is false at those steps, in the padding, and where a reader's own is.
        even_ranks: Whether to give all ranks as many batches, by adding some that are all padding.

    Shape:
        - block: `[rows, ...]` for each field.
        - batch: `[chunk_size, batch_size, ...]` for each field.
        - resets, mask: `[chunk_size, batch_size]`. A reader's own mask keeps its shape.
        - lengths: `[batch_size]`.

    Raises:
        UserError: There is no reader or no row, the readers end at different rows, a field is named
            `resets` or `lengths`, no piece outlasts the warm-up, there are over 2**20 lanes, or the
            sizes need more memory than is free. Faults in the data may show only during iteration.

    Example:
        >>> blocks = [{"inputs": torch.tensor([1, 2, 3])}, {"inputs": torch.tensor([4, 5])}]
        >>> for batch in SequenceBuffer(blocks, batch_size=1, chunk_size=4, shuffle=False):
        ...     print(batch["inputs"][:, 0], batch["resets"][:, 0], batch["lengths"])
        tensor([1, 2, 3, 4]) tensor([ True, False, False,  True]) tensor([4])
        tensor([5, 0, 0, 0]) tensor([False, False, False, False]) tensor([1])
    """

    _RESERVED = ("resets", "lengths")
    _CURE = "lower batch_size, chunk_size or read_ahead"

    _warned_of_padding = False
    warm_up = 0

    def __init__(
        self,
        *readers: Reader,
        batch_size: int,
        chunk_size: int,
        read_ahead: int = 8,
        context: ContextOption = None,
        shuffle: bool = True,
        max_block_rows: int | None = None,
        warm_up: int = 0,
        device: Device = "cpu",
        batch_device: Device | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: bool = True,
    ) -> None:
        place = (device, batch_device, seed, rank, world_size, even_ranks)
        super().__init__(readers, batch_size, context, shuffle, max_block_rows, *place)
        self.chunk_size = positive("chunk_size", chunk_size)
        self.read_ahead = positive("read_ahead", read_ahead)
        self.warm_up = at_least(0, "warm_up", warm_up)
        self._plans: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._last_ends: np.ndarray | None = None
        if (lanes := self.batch_size * self.world_size) > MAX_LANES:
            raise UserError(
                f"batch_size={self.batch_size:,} on {self.world_size:,} ranks makes {lanes:,} "
                f"lanes, over the limit of {MAX_LANES:,}: lower batch_size"
            )
        self._require_plan_room(1)
        if self.warm_up:
            self._require_steps_that_count()

    def _require_steps_that_count(self) -> None:
        source = self._source
        longest = int(np.diff(source.borders).max()) if self.sized else source.max_block_rows
        if longest is not None and longest <= self.warm_up:
            cure = ", or raise max_block_rows" if longest == source.max_block_rows else ""
            raise UserError(
                f"no step would count, since warm_up is {self.warm_up:,} and at most {longest:,} "
                f"rows follow a reset: lower warm_up{cure}"
            )

    def _require_plan_room(self, batches: int) -> None:
        steps = batches * self.chunk_size
        what = f"the masks of {self.batch_size:,} lanes of {steps:,} steps"
        require_free(steps * self.batch_size * _PLAN_BYTES, HOST, what, self._CURE)

    def _survey(self, max_block_rows: int | None) -> None:
        self._plans, self._last_ends = {}, None
        super()._survey(max_block_rows)

    def _batch_rows(self, stored: int) -> int:
        return self.chunk_size * self.batch_size

    @property
    def _store_rows(self) -> int:
        """Those of a fill, and one for the padding."""
        rows = self.read_ahead * self.chunk_size * self.batch_size
        return min(rows, self._source.rows or rows) + 1

    def _own_settings(self) -> dict[str, Any]:
        return {"chunk_size": self.chunk_size}

    @property
    def _planned(self) -> bool:
        return self.shuffle and self._source.random_access

    def _plan(self) -> tuple[np.ndarray, np.ndarray]:
        """The lanes of all ranks: one for each piece as it is dealt, and the rows of each."""
        if (lanes := self.batch_size * self.world_size) not in self._plans:
            sizes = np.diff(self._source.borders)
            sizes = np.sort(sizes)[::-1] if self._planned else sizes
            dealt = lanes_in_turn(sizes.tolist(), lanes)
            self._plans[lanes] = dealt, np.bincount(dealt, sizes, lanes).astype(np.int64)
        return self._plans[lanes]

    def _own(self, ends: np.ndarray) -> np.ndarray:
        return ends[self.rank :: self.world_size]

    def _batches_for(self, ends: np.ndarray) -> int:
        return -(-int((ends if self.even_ranks else self._own(ends)).max()) // self.chunk_size)

    def _length(self, rows: int) -> int:
        return self._batches_for(self._plan()[1])

    @property
    def padding_share(self) -> float | None:
        """The share of this rank's epoch that is padding, from 0 to 1.

        Without block sizes it is that of the last epoch, and at first None.
        """
        sized = self._current_source().rows is not None
        if (ends := self._plan()[1] if sized else self._last_ends) is None:
            return None
        places = self._batches_for(ends) * self.chunk_size * self.batch_size
        return 1 - int(self._own(ends).sum()) / places if places else 0.0

    def _dealt(self, epoch: int) -> Iterator[tuple[int, int, int, Piece | int]]:
        """Every rank's pieces as first step, lane and rows, and the piece or else its number."""
        rng = self._rng(epoch)
        if rng is not None and self._planned:
            sizes = np.diff(self._source.borders)
            for step, lane, number in shuffled(sizes, self._plan()[0], rng):
                yield step, lane, int(sizes[number]), number
        else:
            dealer = Dealer(self.batch_size * self.world_size)
            for piece in self._with_room(self._source.walk(rng, whole=True), self._store_rows, 2):
                yield *dealer.deal(piece.rows), piece.rows, piece

    def _fills(self, epoch: int, first: int, taken: list[Store]) -> Fills:
        if self.sized:
            self._check_padding(self._plan()[1])
        read = partial(self._read, epoch, first, taken)
        with closing(read_ahead(read, self._reading_device)) as fills:
            for fill in fills:
                if fill.last and self._last_ends is not None:
                    self._check_padding(self._last_ends)
                yield fill

    def _check_padding(self, ends: np.ndarray) -> None:
        """Evaluation, whose ranks are not evened, only takes longer for its padding."""
        share = 1 - ends.mean() / ends.max()
        poor = self.even_ranks and share > 0.5 and ends.max() > self.chunk_size
        if poor and not self._warned_of_padding:
            self._warned_of_padding = True
            warnings.warn(
                f"{share:.0%} of an epoch is padding, because long blocks outlast the others in "
                f"{len(ends):,} lanes: lower batch_size, or set max_block_rows="
                f"{max(self.chunk_size, math.ceil(ends.mean()))} or less",
                stacklevel=2,
            )

    @property
    def largest_batch(self) -> int | None:
        source = self._current_source()
        return (len(source.borders) - 1) // self.world_size if self.sized else None

    def _read(self, epoch: int, first: int, taken: list[Store], stop: Event) -> Fills:
        rank, world_size, size = self.rank, self.world_size, self.batch_size
        span = self.read_ahead * self.chunk_size
        rng = self._rng(epoch, rank + 1)
        columns = range(size) if rng is None else rng.permutation(size).tolist()
        lanes: list[list[tuple[int, Piece]]] = [[] for _ in range(size)]  # pieces, by first step
        ends = np.zeros(size * world_size, np.int64)
        dealt = until(stop, self._dealt(epoch))
        for batch in count(first, self.read_ahead):
            begin = batch * self.chunk_size
            while ends.min() <= begin + span and (found := next(dealt, None)):
                step, lane, rows, piece = found
                ends[lane] = step + rows
                if lane % world_size == rank and step + rows > begin:
                    piece = self._source.piece(piece) if isinstance(piece, int) else piece
                    lanes[columns[lane // world_size]].append((step, piece))
            left = self._batches_for(ends) - batch
            if left <= self.read_ahead:
                self._last_ends = ends
            if left <= 0:
                return
            some = next((pieces[0][1] for pieces in lanes if pieces), None)
            store = self._store(taken, self._store_rows, 2, some)
            batches = min(left, self.read_ahead)
            if batch == first:
                self._require_plan_room(batches)
            with store.filling():
                plan = self._lay_out(store, lanes, begin, batches)
            yield Fill(store, batch, batches, left == batches, plan=plan)

    def _lay_out(
        self, store: Store, lanes: list[list[tuple[int, Piece]]], begin: int, batches: int
    ) -> tuple[Tensor, ...]:
        """Move steps from the lanes to the store. Returns the batches' rows, and their masks."""
        steps = batches * self.chunk_size
        resets, borders = np.zeros((steps, len(lanes)), bool), [0]
        warm = np.ones_like(resets) if self.warm_up else None
        for column, pieces in enumerate(lanes):
            for step, piece in pieces:
                if (offset := step - begin) < steps:
                    store.add(piece.cut(max(0, -offset), steps - offset))
                    resets[max(0, offset), column] = offset >= 0
                    if warm is not None:
                        cold = min(self.warm_up, piece.rows)
                        warm[max(0, offset) : max(0, offset + cold), column] = False
            pieces[:] = [(step, p) for step, p in pieces if step + p.rows > begin + steps]
            borders.append(store.rows)
        store.add_zeros()
        time = np.arange(steps).reshape(batches, -1, 1)
        real = time < np.diff(borders)
        rows = np.where(real, time + borders[:-1], store.rows).astype(np.int32)
        plan = [rows, resets.reshape(rows.shape), real.sum(1, np.int64)]
        if warm is not None:
            plan.append(warm.reshape(rows.shape) & real)
        return tuple(store.attach(torch.from_numpy(array)) for array in plan)

    def _batches(self, fill: Fill, epoch: int, skipped: int) -> Iterator[Batch]:
        rows, *masks = fill.plan
        batches = zip(fill.store.gather(rows), *map(unbound, masks), strict=True)
        for parts in batches:
            yield _with_masks(*parts)

    def _nothing(self, zeros: Store) -> Batch:
        rows = torch.zeros(self.chunk_size, self.batch_size, dtype=torch.int32, device=self.device)
        warm = rows.bool() if self.warm_up else None
        return _with_masks(next(zeros.gather(rows[None])), rows.bool(), rows[0].long(), warm)
