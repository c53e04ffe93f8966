"""A text as training and validation batches."""

import math
import os
from typing import Any

from lightning import LightningDataModule

from torchnerv.data.lanes import Lanes, checksum
from torchnerv.data.text import read_text
from torchnerv.errors import UserError
from torchnerv.nn.arguments import positive
from torchnerv.vocabulary import Vocabulary


class TextDataModule(LightningDataModule):
    """Reads a text, numbers its characters, and keeps its end for validation.

    Args:
        path, encoding, pattern: As for `read_text`.
        batch_size: Lanes on each rank.
        chunk_size: Steps in a batch, which is how far gradients go back.
        val_fraction: The share of the text, at its end, for validation. 1 leaves no training.
        shuffle, seed: Cut the training lanes at other places in each epoch.
        vocabulary: Ids that must stay as they are.
        extend_vocabulary: Give the text's other characters the next ids, or else refuse them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        batch_size: int = 50,
        chunk_size: int = 50,
        val_fraction: float = 0.05,
        encoding: str = "utf-8",
        pattern: str = "*",
        shuffle: bool = False,
        seed: int = 0,
        vocabulary: Vocabulary | None = None,
        extend_vocabulary: bool = True,
    ) -> None:
        super().__init__()
        self.batch_size = positive("data.batch_size", batch_size)
        self.chunk_size = positive("data.chunk_size", chunk_size)
        if not isinstance(val_fraction, int | float) or not 0 < val_fraction <= 1:
            raise UserError(
                f"data.val_fraction must be above 0 and at most 1, got {val_fraction!r}"
            )
        self.val_fraction = val_fraction
        self.seed = seed if shuffle else None
        self.source = "Python's standard library" if path is None else str(path)
        text = read_text(path, encoding, pattern)
        self.vocabulary = vocabulary or Vocabulary()
        if extend_vocabulary:
            self.vocabulary = self.vocabulary.extended(text)
        self.ids = self.vocabulary.encode(text, self.source)
        self._train: Lanes | None = None
        self._restored: dict[str, Any] | None = None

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

    def _place(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "rank": trainer.global_rank if trainer else 0,
            "world_size": trainer.world_size if trainer else 1,
        }

    def setup(self, stage: str) -> None:
        if stage == "fit" and self._train is not None:  # another run starts from the beginning
            self._train = self._restored = None

    def train_dataloader(self) -> Lanes:
        if self._train is None:
            place = self._place()
            self.require_training_text(place["world_size"])
            lanes = self.batch_size * place["world_size"]
            self._train = Lanes(self.ids[: self.split], lanes, self.chunk_size, self.seed, **place)
            if self._restored is not None:
                self._train.load_state_dict(self._restored)
        return self._train

    def val_dataloader(self) -> Lanes:
        """The lanes do not depend on the number of ranks, so neither do the metrics."""
        self._require_validation_text()
        ids = self.ids[self.split :]
        lanes = max(1, min(self.batch_size, len(ids) // self.chunk_size))
        return Lanes(ids, lanes, self.chunk_size, restart=True, **self._place())

    def state_dict(self) -> dict[str, Any]:
        lanes = self._restored if self._train is None else self._train.state_dict()
        return {"checksum": checksum(self.ids), "split": self.split, "train": lanes}

    def same_split(self, state: dict[str, Any]) -> bool:
        """Whether a `state_dict` was taken on this text, cut in the same place."""
        return (state["checksum"], state["split"]) == (checksum(self.ids), self.split)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["train"]
        if self._train is not None and self._restored is not None:
            self._train.load_state_dict(self._restored)
