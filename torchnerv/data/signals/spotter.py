"""A manifest of words as streams to train and validate a spotter on."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from torchnerv.data.buffers.base import Buffer, Device
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.data.buffers.sequence import SequenceBuffer
from torchnerv.data.readers.audio import AudioReader
from torchnerv.data.readers.files import Paths
from torchnerv.data.readers.labels import LabelReader
from torchnerv.data.readers.recording import Recording
from torchnerv.data.readers.segments import Segment
from torchnerv.data.signals.word_streams import STEPS, Clips, Streams
from torchnerv.data.speech.corpus import Corpus, Part
from torchnerv.data.speech.module import require_one_spelling
from torchnerv.errors import UserError
from torchnerv.models.spotter import FIRST_WORD, NO_WORD
from torchnerv.utils.arguments import positive

MAX_WORDS = 1000
_WORDS_IN_A_STREAM = 40  # roughly


def _recordings(part: Any) -> list[Recording]:
    whole = part.whole
    listed = isinstance(whole, AudioReader)
    return [whole.recordings[whole.positions[key]] for key in part.features.keys if listed]


def _audio(recording: Recording) -> tuple[str, Segment]:
    return os.path.normpath(recording.file), recording.segment


class _FreshStreams(SequenceBuffer):
    """Has its `Streams` draw other blocks in each epoch."""

    def _dealt(self, epoch: int) -> Iterator[Any]:
        streams: Any = self._source.readers[0].reader
        streams.seed, streams.epoch = self._common_seed, epoch
        return super()._dealt(epoch)


class SpotterDataModule(BufferDataModule):
    """Joins recordings of single words into streams, and delivers steps of those in lanes.

    Args:
        path: A manifest of audio. With None, there is no training.
        labels, val_path, val_labels, val_fraction, encoding: As for `SpeechDataModule`.
        keywords: The labels to spot, by default all. Recordings with any other are no word.
        sample_rate: That of a trained model, which the recordings must have.
        batch_size, chunk_size, seed, buffer_device: As for `SequenceBufferDataModule`.

    Attributes:
        words, sample_rate: The arguments for a `Spotter`.
    """

    def __init__(
        self,
        path: Paths | None,
        labels: Paths | None = None,
        val_path: Paths | None = None,
        val_labels: Paths | None = None,
        *,
        val_fraction: float = 0.1,
        keywords: Sequence[object] | None = None,
        sample_rate: int | None = None,
        encoding: str = "utf-8",
        batch_size: int = 32,
        chunk_size: int = 64,
        seed: int | None = None,
        buffer_device: Device = "auto",
    ) -> None:
        super().__init__(buffer_device)
        self.batch_size, self.seed = positive("data.batch_size", batch_size), seed
        self.chunk_size, corpus = positive("data.chunk_size", chunk_size), Corpus(encoding=encoding)
        if keywords is not None and (not isinstance(keywords, list | tuple) or not keywords):
            raise UserError(f"data.keywords is a list of labels, like [yes,no], got {keywords!r}")
        self.words = [*dict.fromkeys(map(str, keywords or ()))]
        self.sample_rate, self.train = sample_rate or 0, None
        if path is not None:
            train, val = corpus.train_and_val(path, val_path, val_fraction)
            self.train = self._clips(train, labels)
            if {*map(_audio, _recordings(train))} & {*map(_audio, _recordings(val))}:
                raise UserError(f"{val.name} has recordings of {train.name}: keep the two apart")
            for label, word in enumerate(self.words, FIRST_WORD):
                if label not in self.train.rows[:, 0]:
                    raise UserError(
                        f"there is no {word!r} in {train.name}: check data.keywords, and put "
                        "quotes around a label there that looks like a number"
                    )
        elif val_path is not None:
            val = corpus.features(val_path).split_or_all("val", "test")
        else:
            raise UserError("data.path=... is required")
        self.val, self.val_name = self._clips(val, val_labels or labels), val.name
        self._identity = [val.features.fingerprint, int(self.val.rows.sum())]

    def _clips(self, part: Part, labels: Paths | None) -> Clips:
        if not isinstance(whole := part.whole, AudioReader):
            raise UserError(f"a spotter needs a manifest of audio, and {whole.source} has features")
        table = whole.labels() if labels is None else LabelReader(labels)
        require_one_spelling(table)
        names, keys = table.classes or [], part.features.keys
        if bare := [key for key in keys if key not in table.positions]:
            raise UserError(f"{table.source} has no label for {bare[0]!r}")
        own = [names[table.ids[table.positions[key]]] for key in keys]
        self.sample_rate = self.sample_rate or whole.sample_rate
        self.words = self.words or sorted({*own}, key=names.index)
        if len(self.words) > MAX_WORDS:
            raise UserError(f"a spotter takes at most {MAX_WORDS:,} words: set data.keywords")
        ids = {word: number for number, word in enumerate(self.words, FIRST_WORD)}
        classes = [ids.get(name, NO_WORD) for name in own]
        return Clips(_recordings(part), part.features, classes, self.sample_rate)

    def _buffer(self, stage: str, **options: Any) -> Buffer | None:
        if stage == "val":  # whole streams, so that no word is cut
            return SequenceBuffer(
                Streams(self.val), batch_size=2, chunk_size=STEPS, read_ahead=1, **options
            )
        if stage != "train" or self.train is None:
            return None
        lanes = self.batch_size * options.get("world_size", 1)
        count = lanes * math.ceil(len(self.train.rows) / _WORDS_IN_A_STREAM / lanes)
        options |= {"batch_size": self.batch_size, "chunk_size": self.chunk_size, "seed": self.seed}
        return _FreshStreams(Streams(self.train, count), **options)

    def _split_identity(self) -> dict[str, Any]:
        return {"validation": self._identity}
