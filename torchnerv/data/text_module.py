"""A text as training and validation batches."""

import math
import os
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from torchnerv.data.buffers.base import Buffer, Device
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.data.buffers.sequence import SequenceBuffer
from torchnerv.data.text import read_text
from torchnerv.errors import UserError
from torchnerv.models.vocabulary import Vocabulary
from torchnerv.utils.arguments import positive, switch

_SHUFFLED_CHUNKS = 16  # in a piece: few enough to mix well, and enough that resets are rare


class _NextTokens(Sequence[dict[str, Tensor]]):
    """One block of ids and their successors. They become int64 only as they are read."""

    def __init__(self, ids: Tensor) -> None:
        self.ids, self.block_sizes = ids, [len(ids) - 1]

    @cached_property
    def fingerprint(self) -> int:
        return zlib.crc32(self.ids.numpy().data)

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return self.read_rows(index, 0, self.block_sizes[index])

    def read_rows(self, index: int, start: int, stop: int) -> dict[str, Any]:
        ids = self.ids.numpy()[start : stop + 1].astype("int64")
        return {"inputs": ids[:-1], "targets": ids[1:]}


class TextDataModule(BufferDataModule):
    """Reads a text, numbers its characters, and keeps its end for validation.

    Args:
        path, encoding, pattern: As for `read_text`.
        batch_size: Lanes on each rank.
        chunk_size: Steps in a batch, which is how far gradients go back.
        val_fraction: The share of the text, at its end, for validation. 1 leaves no training.
        shuffle, seed: Give each lane several pieces of the text, and others in each epoch. Without
            it, a lane is one stretch of the text.
        vocabulary: Ids that must stay as they are.
        extend_vocabulary: Give the text's other characters the next ids, or else refuse them.
        buffer_device: As for `SequenceBufferDataModule`.
    """

    _PREDICTS_WHOLE_BLOCKS = False  # the one block is the text, and its pieces fill the lanes

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        batch_size: int = 50,
        chunk_size: int = 50,
        val_fraction: float = 0.05,
        encoding: str = "utf-8",
        pattern: str = "*",
        shuffle: bool = False,
        seed: int | None = None,
        vocabulary: Vocabulary | None = None,
        extend_vocabulary: bool = True,
        buffer_device: Device = "auto",
    ) -> None:
        super().__init__(buffer_device)
        self.batch_size = positive("data.batch_size", batch_size)
        self.chunk_size = positive("data.chunk_size", chunk_size)
        if not isinstance(val_fraction, int | float) or not 0 < val_fraction <= 1:
            raise UserError(
                f"data.val_fraction must be above 0 and at most 1, got {val_fraction!r}"
            )
        self.val_fraction = val_fraction
        self.shuffle, self.seed = switch("data.shuffle", shuffle), seed
        self.source = "Python's standard library" if path is None else str(path)
        text = read_text(path, encoding, pattern)
        self.vocabulary = vocabulary or Vocabulary()
        if extend_vocabulary:
            self.vocabulary = self.vocabulary.extended(text)
        self.ids = self.vocabulary.encode(text, self.source)
        self._checksum = _NextTokens(self.ids).fingerprint

    @property
    def split(self) -> int:
        """Where validation begins."""
        return int(len(self.ids) * (1 - self.val_fraction))

    def require_training_text(self, world_size: int = 1) -> None:
        """Refuse a text that cannot fill one batch on every rank and leave some for validation."""
        if self.val_fraction == 1:
            raise UserError("data.val_fraction=1 leaves no text for training")
        batch = world_size * self.batch_size * self.chunk_size + 1
        if self.split < batch:
            raise UserError(
                f"{self.source} has {len(self.ids):,} characters, and one batch needs "
                f"{math.ceil(batch / (1 - self.val_fraction)):,}: use more text, or lower "
                "data.batch_size or data.chunk_size"
            )
        self._require_validation_text()

    def _require_validation_text(self) -> None:
        if len(self.ids) - self.split < 2:
            raise UserError(
                f"{self.source} has {len(self.ids):,} characters, and validation needs 2 of them: "
                "use more text, or raise data.val_fraction"
            )

    def _buffer(self, stage: str, **options: Any) -> SequenceBuffer | None:
        if stage == "test":
            return None
        if stage == "train":
            self.require_training_text(world_size := options.get("world_size", 1))
            ids, pieces = self.ids[: self.split], self.batch_size * world_size
            if self.shuffle:
                pieces *= max(2, len(ids) // (pieces * self.chunk_size * _SHUFFLED_CHUNKS))
            options |= {"batch_size": self.batch_size, "shuffle": self.shuffle, "seed": self.seed}
        else:  # the pieces do not depend on the number of ranks, so neither do the metrics
            self._require_validation_text()
            ids = self.ids[self.split :]
            pieces = max(1, min(self.batch_size, len(ids) // self.chunk_size))
            options["batch_size"] = math.ceil(pieces / options.get("world_size", 1))
        rows = math.ceil((len(ids) - 1) / pieces)
        return SequenceBuffer(
            _NextTokens(ids), chunk_size=self.chunk_size, max_block_rows=rows, **options
        )

    def _largest_batch(self, buffer: Buffer) -> int:
        return (self.split - 1) // self.chunk_size // buffer.world_size

    def _split_identity(self) -> dict[str, Any]:
        return {"checksum": self._checksum, "split": self.split}
