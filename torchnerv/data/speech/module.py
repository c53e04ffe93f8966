"""Features and labels as training and validation batches."""

import os
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from torchnerv.data.buffers.base import Buffer, Device
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.data.readers.files import Paths
from torchnerv.data.readers.join import JoinedReader
from torchnerv.data.readers.labels import LabelReader
from torchnerv.data.readers.table import Table
from torchnerv.data.speech.batching import Batching
from torchnerv.data.speech.corpus import Corpus, Part
from torchnerv.data.speech.frames import Frames
from torchnerv.data.speech.targets import MAX_CLASSES, Targets, read_classes, whole_number
from torchnerv.errors import UserError
from torchnerv.serialization.metadata import SpeechFacts
from torchnerv.utils.arguments import positive


class SpeechDataModule(BufferDataModule):
    """Delivers batches of speech frames as `"inputs"`, with their `"targets"`.

    Making one prepares its indexes, features and statistics, so that is done before DDP starts.

    Args:
        path: Features in any format of `open_table`'s, or a manifest of audio. With None, there is
            no training, and `facts` must be given.
        labels: For each frame or each utterance. By default the manifest's.
        val_path, val_labels: By default the manifest's `val` rows, or else `val_fraction` of the
            utterances. The labels default to `labels`.
        num_classes: By default one more than the highest id. With it, labels that are whole numbers
            are the ids themselves, not names.
        classes: The names in the order of their ids, or a file of them. By default sorted.
        regression: Take labels for real values, even if they are whole.
        normalize: Scale features to mean 0 and variance 1: each speaker's if `utt2spk` is given,
            and else by the model's `Normalize`, with the statistics of all training frames.
        tolerance, on_mismatch: As for `JoinedReader`.
        chunk_size: For a recurrent model: batches are that many steps of `batch_size` lanes.
        label_delay: Frames by which labels come late, which is how far such a model looks ahead.
        facts: Those of a trained model, whose classes and normalisation must stay.
        reader_options: `open_table`'s, and `label_array` for the labels' `array`.

    The other arguments are `ShuffleBufferDataModule`'s.
    """

    _tested: tuple[Part, Paths | None] | None = None  # the test rows, and where their labels are

    def __init__(
        self,
        path: Paths | None,
        labels: Paths | None = None,
        val_path: Paths | None = None,
        val_labels: Paths | None = None,
        *,
        val_fraction: float = 0.1,
        num_classes: int | None = None,
        classes: str | os.PathLike[str] | Sequence[object] | None = None,
        regression: bool = False,
        normalize: bool = True,
        utt2spk: Paths | None = None,
        tolerance: int = 0,
        on_mismatch: str = "error",
        context: int | Sequence[int] | None = (5, 5),
        batch_size: int = 256,
        buffer_size: int = 81_920,
        chunk_size: int | None = None,
        label_delay: int = 0,
        drop_last: bool = False,
        max_block_rows: int | None = None,
        buffer_device: Device = "auto",
        seed: int | None = None,
        facts: SpeechFacts | None = None,
        **reader_options: Any,
    ) -> None:
        super().__init__(buffer_device)
        self.batching = Batching(batch_size, buffer_size, context, chunk_size, label_delay)
        self._training: dict[str, Any] = {
            "drop_last": drop_last,
            "max_block_rows": max_block_rows,
            "seed": seed,
        }
        self.batching.buffer([{"a": [0]}], **self._training)  # refuses before the long work
        if not isinstance(normalize, bool) or (utt2spk is not None and not normalize):
            raise UserError("data.normalize is true or false, and data.utt2spk needs it true")
        self._corpus, self._reading = Corpus(**reader_options), reader_options
        self._utt2spk = None if utt2spk is None else LabelReader(utt2spk)
        self._joining: dict[str, Any] = {"tolerance": tolerance, "on_mismatch": on_mismatch}

        self.train: Frames | None = None
        if path is not None:
            train, val = self._corpus.train_and_val(path, val_path, val_fraction)
            found = self._corpus.labels(labels, train)
            names = (
                facts.classes if facts else _class_names(found, classes, num_classes, regression)
            )
            targets = Targets(found, names, facts.regression if facts else regression)
            self.train = self._frames(train, targets, facts)
            first = facts or _facts_of(self.train, names, normalize, train.sample_rate)
            self.train.require_like(first, train.sample_rate)
            if "test" in train.splits:
                self._tested = train.split("test"), labels
        elif facts is not None and val_path is not None:
            val, first = self._corpus.features(val_path).split_or_all("val", "test"), facts
        else:
            raise UserError("data.path=... is required")
        found = self._corpus.labels(labels if val_labels is None else val_labels, val)
        self.val = self._frames(val, Targets(found, first.classes, first.regression), first)
        self.val.require_like(first, val.sample_rate)
        self.val_name, self.val_labels_name = val.name, found.source
        self.facts = self._with_outputs(first, facts.outputs if facts else num_classes)
        self.val.numbered = _has_votes(self.val, self.facts)

    @property
    def batch_size(self) -> int:
        return self.batching.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.batching = replace(self.batching, batch_size=size)

    @cached_property
    def test(self) -> Frames | None:
        """The manifest's `test` rows, if it has any. They are prepared when first asked for."""
        if self._tested is None:
            return None
        (part, labels), facts = self._tested, self.facts
        found = self._corpus.labels(labels, part)
        frames = self._frames(part, Targets(found, facts.classes, facts.regression), facts)
        frames.require_like(facts, part.sample_rate)
        frames.numbered = _has_votes(frames, facts)
        return frames

    def _frames(self, part: Part, targets: Targets, facts: SpeechFacts | None) -> Frames:
        joined = JoinedReader(part.features, targets, **self._joining)
        known = (facts.speakers if facts else None) or {}
        return Frames(joined, self._utt2spk, known, [self._reading, targets.settings])

    def _with_outputs(self, facts: SpeechFacts, outputs: int | None) -> SpeechFacts:
        """The facts with room for the labels of both sets, and with training's counts."""
        sets = [frames for frames in (self.train, self.val) if frames is not None]
        for frames in sets:
            if frames.survey.target_width != (facts.outputs if facts.regression else 0):
                raise UserError(
                    f"the labels of {frames.source} are not of the model's type or width"
                )
            if not facts.regression and not frames.survey.class_counts.any():
                raise UserError(f"no frame of {frames.source} has a label")
        if facts.regression:
            return facts
        needed = max(len(facts.classes or ()), *(len(f.survey.class_counts) for f in sets))
        if not needed <= positive("data.num_classes", outputs or needed) <= MAX_CLASSES:
            raise UserError(
                f"the labels need {needed:,} classes, and the model has {outputs:,} "
                f"(data.num_classes, at most {MAX_CLASSES:,}). Kaldi alignments must be pdf ids, "
                "from ali-to-pdf"
            )
        if self.train is None:
            return facts
        counts, found = torch.zeros(outputs or needed, dtype=torch.int64), self.train.survey
        counts[: len(found.class_counts)] = torch.from_numpy(found.class_counts)
        validated = torch.from_numpy(self.val.survey.class_counts).nonzero()[:, 0].tolist()
        if facts.classes and (unseen := [facts.classes[i] for i in validated if not counts[i]]):
            warnings.warn(f"only validation has the labels {unseen[:8]}", stacklevel=3)
        return replace(facts, outputs=len(counts), class_counts=counts)

    def _buffer(self, stage: str, **options: Any) -> Buffer | None:
        if (frames := getattr(self, stage)) is None:
            return None
        return self.batching.buffer(
            frames, **options | (self._training if stage == "train" else {})
        )

    def padding_share(self, world_size: int = 1) -> float | None:
        """Of the first rank's training epoch, if it has lanes."""
        return getattr(self._buffer("train", rank=0, world_size=world_size), "padding_share", None)

    def _split_identity(self) -> dict[str, Any]:
        return {"validation": self.val.fingerprint}


def _has_votes(frames: Frames, facts: SpeechFacts) -> bool:
    """Say whether each utterance has one class, on which its frames can vote."""
    return facts.per_utterance and frames.survey.per_utterance and not facts.regression


def _class_names(
    labels: Table, given: Any, num_classes: int | None, regression: bool
) -> list[str] | None:
    if given is not None:
        return read_classes(given)
    ids = num_classes is not None and all(whole_number(n) is not None for n in labels.classes or ())
    if regression or ids:
        return None
    if isinstance(labels, LabelReader):  # an MLF's phones often differ by case alone
        require_one_spelling(labels, ", or name all classes in data.classes if they are two")
    return labels.classes


def require_one_spelling(labels: LabelReader, other_cure: str = "") -> None:
    """Refuse labels that differ only in letter case or spaces, or as `2` and `2.0` do."""
    spellings: dict[str, str] = {}
    for name in labels.classes or ():
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        plain = plain.partition(".")[0] if whole_number(plain) is not None else plain
        if (other := spellings.setdefault(plain, name)) != name:
            raise UserError(
                f"{labels.source} has the labels {other!r} and {name!r}: spell them alike"
                + other_cure
            )


def _facts_of(
    train: Frames, classes: list[str] | None, normalize: bool, sample_rate: int | None
) -> SpeechFacts:
    found = train.survey
    mean, std = torch.tensor(found.statistics[0])
    if train.speakers or not normalize:
        mean, std = torch.zeros_like(mean), torch.ones_like(std)
    target_mean, target_std = torch.tensor(found.target_statistics)
    return SpeechFacts(
        width=train.width,
        outputs=found.target_width or len(found.class_counts),
        classes=classes,
        class_counts=None if found.target_width else torch.from_numpy(found.class_counts),
        per_utterance=found.per_utterance,
        mean=mean,
        std=std,
        speakers=train.speakers or None,
        sample_rate=sample_rate,
        target_mean=target_mean if found.target_width else None,
        target_std=target_std if found.target_width else None,
    )
