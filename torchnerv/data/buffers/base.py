"""What both buffers share: the readers, the stores, and the way from those to batches."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from inspect import GEN_SUSPENDED, getgeneratorstate
from typing import Any

import numpy as np
import torch

from torchnerv._compat.trainer import trainer_setting_up
from torchnerv.data.buffers.blocks import Reader
from torchnerv.data.buffers.position import Position
from torchnerv.data.buffers.read_ahead import Fill, Fills
from torchnerv.data.buffers.seeds import RUN_SEED, run_seed
from torchnerv.data.buffers.source import Piece, Source
from torchnerv.data.buffers.store import (
    Batch,
    Layouts,
    Store,
    layouts_of,
    reach_of,
    require_batch_room,
    require_room,
)
from torchnerv.errors import UserError
from torchnerv.utils.arguments import at_least, positive, switch
from torchnerv.utils.transfer import mirrored, to_device

Device = torch.device | str | int
ContextOption = Mapping[str, int | Sequence[int]] | None


def sides(name: str, context: Any) -> tuple[int, int]:
    pair = [context] * 2 if isinstance(context, int) else context
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise UserError(f"{name} is the rows before and after, like [5, 5], got {context!r}")
    return at_least(0, name, pair[0]), at_least(0, name, pair[1])


def _indexed(device: Device) -> torch.device:
    """Another thread has another current GPU."""
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError(f"the buffer cannot use {device}: torch sees no GPU")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


class Buffer(Position, ABC):
    """Hands out the batches of its readers, an epoch for each `iter()`."""

    _RESERVED: tuple[str, ...] = ()
    _CURE: str

    _seedless = False
    _unshared_seed: int | None = None  # the seed, if each rank may have been given another
    resizings = 0  # how often the readers' blocks have changed in size or number

    def __init__(
        self,
        readers: Sequence[Reader],
        batch_size: int,
        context: ContextOption,
        shuffle: bool,
        max_block_rows: int | None,
        device: Device,
        batch_device: Device | None,
        seed: int | None,
        rank: int | None,
        world_size: int | None,
        even_ranks: bool,
    ) -> None:
        self.batch_size, self._seedless = positive("batch_size", batch_size), seed is None
        self.seed = run_seed() if seed is None else at_least(0, "seed", seed)
        if seed is None and RUN_SEED.get() is None:
            self._unshared_seed = self.seed
        if not isinstance(context or {}, Mapping):
            raise UserError(f'context names its fields, like {{"inputs": (5, 5)}}, got {context!r}')
        self.context = {key: sides("context", value) for key, value in (context or {}).items()}
        self.shuffle, self.even_ranks = switch("shuffle", shuffle), switch("even_ranks", even_ranks)
        self.device = _indexed(device)
        self.batch_device = self.device if batch_device is None else _indexed(batch_device)
        if (rank is None) != (world_size is None) and not self._distributed():
            raise UserError("give both rank and world_size, or neither")
        self._rank = None if rank is None else at_least(0, "rank", rank)
        self._world_size = None if world_size is None else positive("world_size", world_size)
        if self.rank >= self.world_size:
            raise UserError(f"rank {self.rank} is not among world_size={self.world_size} ranks")
        longest = None if max_block_rows is None else positive("max_block_rows", max_block_rows)
        self._source = Source(readers, longest, reach_of(self.context))
        self._layouts: Layouts | None = None
        self._position = (0, 0)
        self._restored = False
        self._forget_memory()

    def _forget_memory(self) -> None:
        self._spare: list[Store] = []  # from the epoch before, whose pages are mapped already
        self._iterations = weakref.WeakSet[Generator[Batch, None, None]]()

    def _survey(self, max_block_rows: int | None) -> None:
        """Look at the readers anew, and forget what followed from their blocks."""
        readers = [blocks.given for blocks in self._source.readers]
        before, self._source = self._source, Source(readers, max_block_rows, reach_of(self.context))
        self._layouts = None
        if not self._source.has_sizes_of(before):
            self.resizings += 1
            self._peeked_from = self._peeked_from and (self._peeked_from[0], 0)
            if self._restored and self._position[1] > 0:
                self._restart("data")

    def _follow_readers(self) -> None:
        """Take in blocks that were added, removed or replaced."""
        if any(blocks.outdated() for blocks in self._source.readers):
            self._survey(self._source.max_block_rows)

    def _current_source(self) -> Source:
        """Return the readers as they are, or within an epoch as they were at its start."""
        suspended = (getgeneratorstate(each) == GEN_SUSPENDED for each in self._iterations)
        if self._position[1] == 0 or not any(suspended):
            self._follow_readers()
        return self._source

    def _look_at_contents(self) -> None:
        self._follow_readers()
        for blocks in self._source.readers:
            blocks.look()

    @property
    def _reading_device(self) -> torch.device:
        """The reading thread's current device. A reader may use it even if the rows stay here."""
        return self.batch_device if self.device.type == "cpu" else self.device

    @property
    def _common_seed(self) -> int:
        """Ranks that drew different orders would share some rows and miss others."""
        several = self._distributed() and self.world_size > 1
        return 0 if several and self.seed == self._unshared_seed else self.seed

    @property
    def sized(self) -> bool:
        """Whether the first reader's block sizes are known, and so `len()`."""
        return self._source.rows is not None

    def __len__(self) -> int:
        if (rows := self._current_source().rows) is None:
            raise TypeError("the number of batches is unknown: give the reader `block_sizes`")
        return self._length(rows)

    def __bool__(self) -> bool:
        return True

    def _follow_trainer(self) -> None:
        """Keep in step with the epochs of a Lightning trainer that has got this buffer bare."""
        if (trainer := trainer_setting_up(self)) is not None:
            from torchnerv.data.buffers.bare import BareBuffers  # which imports Lightning

            BareBuffers.attach(trainer)

    def __iter__(self) -> Generator[Batch, None, None]:
        self._follow_trainer()
        self._iterations.add(iteration := self._iterate())
        return iteration

    def _iterate(self) -> Generator[Batch, None, None]:
        while True:
            self._look_at_contents()
            epoch, done = self._position = self._first_position()
            self._peeked_from = (epoch, done) if self._restored or self._chosen else None
            self._restored = self._chosen = False
            with closing(self._epoch(epoch, done)) as batches:
                for batch in batches:
                    yield batch
                    self._peeked_from, self._peeked = None, False
            self._peeked_from = None
            if self._restored:  # in mid-iteration
                continue
            if done == 0 or self._position != (epoch, done):
                self._position = (epoch + 1, 0) if self.epoch == epoch else self._position
                return
            self._restart("data")  # it ends before the saved position

    def _epoch(self, epoch: int, done: int) -> Generator[Batch, None, None]:
        moved, taken = self.batch_device != self.device, list[Store]()
        try:
            with closing(self._fills(epoch, done, taken)) as fills:
                for fill in fills:
                    end = fill.first + fill.batches if fill.last else None
                    with fill.store.reading():
                        for batch in self._batches(fill, epoch, done - fill.first):
                            done, self._chosen = done + 1, False
                            self._position = (epoch + 1, 0) if done == end else (epoch, done)
                            yield self._moved(batch) if moved else batch
                            if self._restored:
                                return
        finally:
            self._spare = (self._spare + taken)[:2]

    def _moved(self, batch: Batch) -> Batch:
        masks = (*self._RESERVED, "mask")
        return {
            name: (mirrored if name in masks else to_device)(value, self.batch_device)
            for name, value in batch.items()
        }

    def _rng(self, epoch: int, *more: int) -> np.random.Generator | None:
        return np.random.default_rng([self._common_seed, epoch, *more]) if self.shuffle else None

    def _learn_layouts(self, piece: Piece | None = None) -> Layouts:
        if self._layouts is None:
            piece = piece or next(self._source.walk(None, whole=False))
            self._layouts = layouts_of(piece, self.context, self._RESERVED)
        return self._layouts

    def _require_room(self, rows: int, fills: int, piece: Piece | None) -> None:
        layouts = self._learn_layouts(piece)
        require_room(layouts, rows, fills, self.device, self._CURE)
        require_batch_room(layouts, self._batch_rows(rows), self.context, self.device)

    def _with_room(self, pieces: Iterable[Piece], rows: int, fills: int) -> Iterator[Piece]:
        """The pieces, but only one of them if there is no room for that many fills of rows."""
        for number, piece in enumerate(pieces):
            if number == 0 and not self._has_spare(rows, piece):
                self._require_room(rows, fills, piece)
            yield piece

    def _has_spare(self, rows: int, piece: Piece | None) -> bool:
        """Whether a store of an earlier epoch will do. Any that will not are freed."""
        layouts = self._learn_layouts(piece)
        self._spare = [s for s in self._spare if s.capacity >= rows and s.layouts == layouts]
        return bool(self._spare)

    def _store(self, taken: list[Store], rows: int, fills: int, piece: Piece | None) -> Store:
        """The store for an iteration's next fill. `taken` lists the two that it alternates."""
        if len(taken) == 2:
            taken.reverse()
        elif self._has_spare(rows, piece):
            taken.append(self._spare.pop())
        else:
            if not taken:
                self._require_room(rows, fills, piece)
            taken.append(Store(self._learn_layouts(), rows, self.context, self.device))
        return taken[-1]

    def empty_batch(self) -> Batch:
        """Return a batch with the usual fields and no row that counts."""
        self._current_source()
        store = Store(self._learn_layouts(), 1, self.context, self.device)
        with store.filling():
            store.add_zeros()
        with store.reading():
            return self._moved(self._nothing(store))

    def close(self) -> None:
        """End any iteration with its thread, and free the memory. The buffer can be used again."""
        for iteration in list(self._iterations):
            iteration.close()
        self._forget_memory()

    def for_prediction(self) -> None:
        """Give every row once from here on, in the readers' order, with no cut within a block."""
        self.close()
        self.shuffle = self.even_ranks = False
        self._position, self._restored, self._peeked_from = (0, 0), False, None
        self._survey(None)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("_spare", "_iterations", "_resident"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_memory()

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and what the order depends on, as plain values that ranks share."""
        source = self._current_source() if self._position[1] == 0 else self._source
        return {
            "epoch": self._position[0],
            "batch": self._position[1],
            "data": [reader.checksum for reader in source.readers],
            "world_size": self.world_size,
            "batch_size": self.batch_size,
            "seed": self._common_seed if self.shuffle else None,
            "max_block_rows": self._source.max_block_rows,
            "even_ranks": self.even_ranks,
        } | self._own_settings()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the saved run's next batch the next one to be drawn.

        If the data or a setting that the order depends on differs, the saved epoch restarts with a
        warning.

        Args:
            state: What `state_dict` returned.

        Example:
            >>> from torchnerv.data import ShuffleBuffer
            >>> blocks = [{"inputs": torch.arange(6)}]
            >>> first, second = (ShuffleBuffer(blocks, batch_size=2, buffer_size=6) for _ in "ab")
            >>> batches = iter(first)
            >>> _ = next(batches)
            >>> second.load_state_dict(first.state_dict())
            >>> [b["inputs"].tolist() for b in second] == [b["inputs"].tolist() for b in batches]
            True
        """
        self._follow_trainer()
        self._restored = False
        self._look_at_contents()
        self.seek(state.get("epoch", 0), state.get("batch", 0))
        if self._seedless and state.get("seed") not in (None, self._common_seed):
            self.seed, self._unshared_seed = state["seed"], None
        changed = [key for key, value in self.state_dict().items() if state.get(key) != value]
        if changed:
            self._restart(", ".join(changed))

    @property
    def largest_batch(self) -> int | None:
        """The highest `batch_size` that the data can fill on each rank, if it is known."""
        return None

    @abstractmethod
    def _length(self, rows: int) -> int: ...

    @abstractmethod
    def _batch_rows(self, stored: int) -> int:
        """The most rows in a batch, padding included, from a store of that many."""

    @abstractmethod
    def _own_settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def _fills(self, epoch: int, first: int, taken: list[Store]) -> Fills:
        """From the one that holds batch number `first`."""

    @abstractmethod
    def _batches(self, fill: Fill, epoch: int, skipped: int) -> Iterator[Batch]: ...

    @abstractmethod
    def _nothing(self, zeros: Store) -> Batch: ...
