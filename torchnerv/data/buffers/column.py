"""One field's rows on a device, and the gather that splices their context."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnerv.data.buffers.blocks import Block
from torchnerv.data.buffers.memory import require_free
from torchnerv.errors import UserError
from torchnerv.utils.transfer import copies_in_background, to_device

STAGING_BYTES = 2**24  # sent to an accelerator at once
_LOCATED = 2**14  # places in `data` that are worked out at once
_GATHERED_BYTES = 2**21  # at once, unless one batch is more
_ALIGNMENT = 64  # of torch's allocations
_IN_NUMPY = {torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhiqefdFD"}


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, value: np.ndarray | Tensor) -> "Layout":
        if isinstance(value, Tensor):
            return cls(value.dtype, tuple(value.shape[1:]))
        if value.dtype.kind not in "biufc":
            raise UserError(f"the field {name!r} holds {value.dtype}, but a buffer takes numbers")
        return cls(torch.from_numpy(np.empty(0, value.dtype.name)).dtype, value.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def empty(self, rows: int, device: torch.device) -> Tensor:
        if device.type != "cpu" or not rows * self.row_bytes:
            return torch.empty((rows, *self.shape), dtype=self.dtype, device=device)
        # NumPy asks the system for huge pages, without which most rows of a gather miss the TLB.
        memory = torch.from_numpy(np.empty(rows * self.row_bytes, np.uint8))
        return memory.view(self.dtype).view(rows, *self.shape)

    def __str__(self) -> str:
        return f"rows of shape {list(self.shape)} in {self.dtype}"


def needs_staging(device: torch.device) -> bool:
    return device.type != "cpu"


class Column:
    """Rows end to end. Those bound for an accelerator first gather in pinned memory."""

    _spliced = 1  # rows that a gather gives for each

    def __init__(self, name: str, layout: Layout, rows: int, device: torch.device) -> None:
        self.name, self.layout, self._staged = name, layout, needs_staging(device)
        self.data = layout.empty(rows, device)
        self._accepted: object = None
        self.clear()

    def clear(self) -> None:
        self._used = self._sent = 0
        self._staging: Tensor | None = None

    def add(self, block: Block, value: np.ndarray | Tensor, at: int, start: int, stop: int) -> None:
        """Append rows `start` to `stop` of a block. `value` is its field from row `at` on."""
        self._check(block, value)
        self._append(value[start - at : stop - at])

    def add_zeros(self) -> None:
        self._append(torch.zeros((1, *self.layout.shape), dtype=self.layout.dtype, device="cpu"))

    def _check(self, block: Block, value: np.ndarray | Tensor) -> None:
        if (kind := (value.dtype, value.shape[1:])) != self._accepted:
            if (found := Layout.of(self.name, value)) != self.layout:
                raise UserError(
                    f"{block} has {self.name!r} as {found}, but earlier blocks have {self.layout}"
                )
            self._accepted = kind

    def _append(self, rows: np.ndarray | Tensor) -> None:
        if not self._staged or (isinstance(rows, Tensor) and not rows.is_cpu):
            self._send()
            _copy(self.data, self._used, rows)
            self._sent = self._used = self._used + len(rows)
            return
        while len(rows):
            if self._staging is None:
                # Always a new one: torch's allocator reuses pinned memory once its copy has run.
                size = min(len(self.data), STAGING_BYTES // max(1, self.layout.row_bytes) or 1)
                shape, pinned = (size, *self.layout.shape), self.data.is_cuda
                self._staging = torch.empty(
                    shape, dtype=self.layout.dtype, device="cpu", pin_memory=pinned
                )
            room = len(self._staging) - (self._used - self._sent)
            part, rows = rows[:room], rows[room:]
            _copy(self._staging, self._used - self._sent, part)
            self._used += len(part)
            if len(part) == room:
                self._send()

    def _send(self) -> None:
        if self._staging is not None:
            waiting = self._staging[: self._used - self._sent]
            later = copies_in_background(self.data.device)
            self.data[self._sent : self._used].copy_(waiting, non_blocking=later)
            self._sent, self._staging = self._used, None

    def finish(self) -> list[Tensor]:
        """Send what is left, and return the tensors that a gather reads."""
        self._send()
        return [self.data]

    def gather(self, index: Tensor, alone: bool) -> Iterator[Tensor]:
        """The rows for each entry on the first axis of `index`, in memory that is never reused.

        Small batches are gathered several at once. Each is then aligned as if it were allocated
        alone, so that no rounding depends on its place, and has its own version for autograd.
        """
        rows = index.shape[1:].numel() * self._spliced
        size = rows * self.layout.row_bytes
        most = min(_GATHERED_BYTES, self.data.nbytes // (16 if alone else 64))
        together = 1 if size % _ALIGNMENT or not size else most // size or 1
        for many in index.split(max(together, _LOCATED // max(1, rows))):
            for places in self.locate(many).split(together):
                taken = self._take(places.flatten(0, 1), alone)
                yield from taken.unsafe_chunk(len(places)) if len(places) > 1 else (taken,)

    def _take(self, places: Tensor, alone: bool) -> Tensor:
        data, shape = self.data, (*places.shape, *self.layout.shape)
        if alone or not data.is_cpu or data.dtype not in _IN_NUMPY:
            return data.index_select(0, places.flatten()).view(shape)
        # torch's threads would fight the reading one for the cores, and wait for each other.
        taken = data.new_empty(shape)
        data.numpy().take(places.numpy(), 0, taken.numpy(), "clip")  # "raise" would copy twice
        return taken

    def locate(self, index: Tensor) -> Tensor:
        """The rows of `data` that make up the rows `index` of the fill, on further axes."""
        return index


def _copy(target: Tensor, at: int, rows: np.ndarray | Tensor) -> None:
    if isinstance(rows, Tensor):
        target[at : at + len(rows)] = rows
    else:  # NumPy takes any byte order and read-only maps, and starts no threads
        target.numpy()[at : at + len(rows)] = rows


class SplicedColumn(Column):
    """Gives each row with its neighbours, which are stored only once.

    A run is a stretch of one block. Where it was cut from that block, the neighbours beyond the cut
    are stored with it. A table of the runs, not of the rows, bounds each row's neighbours.
    """

    def __init__(
        self, name: str, layout: Layout, rows: int, device: torch.device, context: tuple[int, int]
    ) -> None:
        (self._left, self._right), self._spliced = context, sum(context) + 1
        super().__init__(name, layout, rows + self._left + self._right, device)
        self._offsets = torch.arange(-self._left, self._right + 1, dtype=torch.int32, device=device)

    def clear(self) -> None:
        super().clear()
        self._rows = 0
        # Its end in the fill, the shift from there to `data`, and its first and last row in `data`.
        self._runs: list[tuple[int, int, int, int]] = []
        self._open: tuple[Block, int, int] | None = None  # the last run's block, stop, stored stop

    def add(self, block: Block, value: np.ndarray | Tensor, at: int, start: int, stop: int) -> None:
        self._check(block, value)
        low, high = max(block.first, start - self._left), min(block.end, stop + self._right)
        if self._open is not None and self._open[:2] == (block, start):
            low, (_, shift, first, _) = self._open[2], self._runs.pop()
        else:
            shift, first = self._used + start - low - self._rows, self._used
        self._append(value[low - at : high - at])
        self._rows += stop - start
        self._runs.append((self._rows, shift, first, self._used - 1))
        self._open = (block, stop, high)

    def add_zeros(self) -> None:
        self._runs.append((self._rows + 1, self._used - self._rows, self._used, self._used))
        super().add_zeros()

    def _append(self, rows: np.ndarray | Tensor) -> None:
        if (needed := self._used + len(rows)) > len(self.data):  # by the neighbours of many cuts
            old, grown = self.data, needed + needed // 32
            what, cure = f"{grown:,} rows, with the context of each cut", "raise max_block_rows"
            require_free(grown * self.layout.row_bytes, old.device, what, cure)
            self.data = self.layout.empty(grown, old.device)
            self.data[: self._sent] = old[: self._sent]
        super()._append(rows)

    def finish(self) -> list[Tensor]:
        runs = np.array(self._runs, np.int32).reshape(-1, 4).T.copy()
        self._table, self._open = to_device(torch.from_numpy(runs), self.data.device), None
        self._runs = []
        return [*super().finish(), self._table, self._offsets]

    def locate(self, index: Tensor) -> Tensor:
        run = torch.searchsorted(self._table[0], index, right=True)
        shift, first, last = self._table[1:, run, None]
        return (index[..., None] + shift + self._offsets).clamp_(first, last)
