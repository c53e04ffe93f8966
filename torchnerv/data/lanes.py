"""One long sequence of tokens as batches for truncated backpropagation through time."""

import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Lanes:
    """Cuts `ids` into `lanes` stretches of nearly equal length, and walks along all at once.

    A batch has `"inputs"` and `"targets"` (the next tokens), both `[chunk_size, lanes]`, and row b
    goes on where row b of the batch before stopped. `"resets"` marks the start of a stretch, and
    `"lengths"` comes with a batch that has padding. An epoch has every target once.

    Iterating gives `len(self)` batches from the current position, which runs on into the next
    epoch. So a run that was stopped anywhere goes on with the batches of an unbroken one.

    Args:
        seed: If given, each epoch cuts the stretches at other places, chosen by it and the epoch.
        restart: Begin every iteration at the first batch, as evaluation needs.
        rank, world_size: This rank takes every `world_size`-th lane. All take as many steps.
    """

    def __init__(
        self,
        ids: Tensor,
        lanes: int,
        chunk_size: int,
        seed: int | None = None,
        restart: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.ids, self.chunk_size, self.seed, self.restart = ids, chunk_size, seed, restart
        self.position = 0  # batches handed out, over all epochs
        self._targets = len(ids) - 1
        self._layout = [self._targets, lanes, chunk_size]
        borders = torch.arange(lanes + 1) * self._targets // lanes
        self._longest = int(borders.diff().max())
        # A rank with no lane left gets an empty one.
        own = torch.arange(min(rank, lanes), max(lanes, rank + 1), world_size).clamp(max=lanes)
        self._starts = borders[own]
        self._lengths = borders[(own + 1).clamp(max=lanes)] - self._starts

    def __len__(self) -> int:
        return -(-self._longest // self.chunk_size)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        if self.restart:
            self.position = 0
        for _ in range(len(self)):
            self.position += 1
            yield self._batch(*divmod(self.position - 1, len(self)))

    def _batch(self, epoch: int, index: int) -> dict[str, Tensor]:
        shift = (
            0
            if self.seed is None
            else int(np.random.default_rng([self.seed, epoch]).integers(self._targets))
        )
        first = index * self.chunk_size
        steps = torch.arange(first, first + self.chunk_size)[:, None]
        places = (shift + self._starts + steps) % self._targets
        batch = {
            "inputs": self.ids[places].long(),
            "targets": self.ids[places + 1].long(),
            "resets": (steps == 0) | (places == 0),  # a shifted lane may run past the text's end
        }
        lengths = (self._lengths - first).clamp(0, self.chunk_size)
        return batch | {"lengths": lengths} if lengths.min() < self.chunk_size else batch

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "layout": self._layout, "checksum": checksum(self.ids)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state == self.state_dict() | {"position": state["position"]}:
            self.position = state["position"]
        else:
            self.position = 0
            warnings.warn(
                "the text, the batch size, the chunk size or the number of ranks has changed, "
                "so the epoch restarts",
                stacklevel=1,
            )


def checksum(ids: Tensor) -> int:
    return zlib.crc32(ids.contiguous().numpy().data)
