"""Opening features and labels, and choosing the utterances of training and validation."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchnerv.data.readers.audio import AudioReader
from torchnerv.data.readers.files import Paths, kind
from torchnerv.data.readers.formats import open_table
from torchnerv.data.readers.join import per_utterance
from torchnerv.data.readers.kaldi import KaldiReader
from torchnerv.data.readers.labels import LabelReader, has_phrases
from torchnerv.data.readers.recording import SPLITS
from torchnerv.data.readers.table import Subset, Table, held_out
from torchnerv.errors import UserError


@dataclass(frozen=True)
class Part:
    """Some or all utterances of an opened path."""

    whole: Table
    features: Table
    name: str

    @classmethod
    def all_of(cls, whole: Table) -> "Part":
        return cls(whole, whole, whole.source)

    @property
    def sample_rate(self) -> int | None:
        return getattr(self.whole, "sample_rate", None)

    @property
    def splits(self) -> dict[str, list[int]]:
        return getattr(self.whole, "splits", {})

    def split(self, name: str) -> "Part":
        if (name := SPLITS.get(str(name).lower(), name)) not in self.splits:
            raise UserError(f"{self.whole.source} has no row whose split is {name}")
        rows = Subset(self.whole, self.splits[name])
        return Part(self.whole, rows, f"the {name} rows of {self.whole.source}")

    def for_training(self) -> "Part":
        """Return the `train` rows, and those of any manifest among the files that has no splits."""
        if not self.splits:
            return self
        apart = {row for name in ("val", "test") for row in self.splits.get(name, ())}
        if not (rest := [row for row in range(len(self.whole)) if row not in apart]):
            raise UserError(f"{self.whole.source} has no row whose split is train")
        return Part(self.whole, Subset(self.whole, rest), f"the train rows of {self.whole.source}")

    def split_or_all(self, *names: str) -> "Part":
        """The first of those splits that it has."""
        return next((self.split(name) for name in names if name in self.splits), self)

    def hold_out(self, fraction: float) -> tuple["Part", "Part"]:
        """The rest, and that share. A hash of its key picks an utterance, whatever the seed."""
        features = self.features
        if len(features) < 2:
            raise UserError(f"{self.name} has one utterance, so validation needs data.val_path")
        # Overlapping segments stay together, or validation's audio would be trained on.
        first = self.whole.shared_audio() if isinstance(self.whole, AudioReader) else {}
        hashes = [zlib.crc32(first.get(key, key).encode()) for key in features.keys]
        held = held_out(hashes, fraction, f"utterances in {self.name}")
        rest, share = (Subset(features, np.flatnonzero(part)) for part in (~held, held))
        return Part(self.whole, rest, self.name), Part(self.whole, share, f"a share of {self.name}")


def _are_spoken_numbers(labels: Table, features: Table) -> bool:
    """Tell transcripts such as `0 0 7` from alignments, which have a number for each frame."""
    if not isinstance(labels, KaldiReader) or per_utterance(labels):
        return False
    if not all(has_phrases(file) and kind(file) in ("", ".txt") for file in labels.files):
        return False
    places = [(labels.positions.get(key), i) for i, key in enumerate(features.keys)]
    sizes = [(labels.block_sizes[j], features.block_sizes[i]) for j, i in places if j is not None]
    return bool(sizes) and all(2 * words <= frames for words, frames in sizes)


class Corpus:
    """Opens paths with one set of options, which are `open_table`'s, and no label file twice."""

    def __init__(
        self, frame_period: int | None = None, label_array: str | None = None, **options: Any
    ) -> None:
        self._frame_period, self._label_array, self._options = frame_period, label_array, options
        self._labels: dict[str, Table] = {}

    def features(self, path: Paths) -> Part:
        return Part.all_of(open_table(path, **self._options))

    def labels(self, path: Paths | None, part: Part) -> Table:
        """Those of `path`, or else of the part's manifest."""
        if path is None:
            if not isinstance(part.whole, AudioReader):
                raise UserError(f"{part.whole.source} has features alone: set data.labels")
            return part.whole.labels()
        if str(path) not in self._labels:
            period = self._frame_period or getattr(part.whole, "frame_period", 100_000)
            own: dict[str, Any] = {"frame_period": period, "array": self._label_array}
            table = open_table(path, "targets", **self._options | own)
            spoken = _are_spoken_numbers(table, part.whole)
            self._labels[str(path)] = LabelReader(table.files) if spoken else table
        return self._labels[str(path)]

    def train_and_val(
        self, path: Paths, val_path: Paths | None, fraction: float
    ) -> tuple[Part, Part]:
        given = self.features(path)
        train = given.for_training()
        if val_path is not None:
            return train, self.features(val_path).split_or_all("val", "test")
        return (train, given.split("val")) if "val" in given.splits else train.hold_out(fraction)
