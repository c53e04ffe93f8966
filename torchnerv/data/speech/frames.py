"""Utterances as a model takes them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.data.readers.labels import LabelReader
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.data.speech.survey import survey
from torchnerv.errors import UserError
from torchnerv.serialization.metadata import SpeechFacts


class Frames(Table):
    """A table's `"inputs"` in float32, each speaker's normalised if there is a `utt2spk`.

    Args:
        known: Speakers whose statistics are given. The others' come from their utterances here.
        settings: As for `survey`.

    Attributes:
        numbered: Add the field `"utterances"`: for each frame, its utterance's number and length.
    """

    numbered = False

    def __init__(
        self, table: Table, utt2spk: LabelReader | None, known: Mapping[str, Tensor], settings: Any
    ) -> None:
        super().__init__(table.source, table.keys, table.block_sizes, table.files)
        self._table, self._groups, names = table, None, []
        self.trimmed = getattr(table, "trimmed", 0)
        if utt2spk is not None:
            if missing := [key for key in table.keys if key not in utt2spk.positions]:
                raise UserError(
                    f"data.utt2spk: {utt2spk.source} has no speaker for {missing[0]!r} "
                    f"({len(missing):,} of {len(table):,} utterances)"
                )
            ids = utt2spk.ids[[utt2spk.positions[key] for key in table.keys]]
            present, self._groups = np.unique(ids, return_inverse=True)
            names = [(utt2spk.classes or [])[i] for i in present]
        self.survey = survey(table, self._groups, settings)
        self.width = self.survey.statistics.shape[2]
        own = zip(names, self.survey.statistics, strict=False)
        self.speakers = {name: known.get(name, torch.tensor(found)) for name, found in own}
        self._statistics = [statistics.numpy() for statistics in self.speakers.values()]

    def require_like(self, facts: SpeechFacts, sample_rate: int | None) -> None:
        """Refuse features that a model with those facts cannot take."""
        if self.width != facts.width:
            raise UserError(
                f"{self.source} has features of width {self.width}, and the model's training data "
                f"of width {facts.width}"
            )
        if sample_rate and facts.sample_rate and sample_rate != facts.sample_rate:
            raise UserError(
                f"{self.source} is sampled at {sample_rate} Hz, and the model's training data at "
                f"{facts.sample_rate}: resample it"
            )
        if bool(self.speakers) != (facts.speakers is not None):
            cure = "set data.utt2spk" if facts.speakers else "leave data.utt2spk out"
            how = "was" if facts.speakers else "was not"
            raise UserError(f"the model's training data {how} normalised by speaker: {cure}")

    @cached_property
    def fingerprint(self) -> int:
        return self.survey.checksum

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        block = self._table.read_rows(index, start, stop)
        if self._groups is not None:
            mean, std = self._statistics[self._groups[index]]
            block["inputs"] = (block["inputs"] - mean) / std
        block["inputs"] = block["inputs"].astype(np.float32, copy=False)
        if self.numbered:
            block["utterances"] = np.full((stop - start, 2), (index, self.block_sizes[index]))
        return block
