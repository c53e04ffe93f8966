"""One name for each utterance: its label, or its speaker."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from torchnerv.data.readers.files import Paths, expand, lines
from torchnerv.data.readers.table import Arrays, Table, in_natural_order
from torchnerv.errors import UserError


def has_phrases(file: Path) -> bool:
    """Say whether a file is named like Kaldi's transcripts, whose labels may be several words."""
    return re.split(r"[._-]", file.name.lower())[0] in ("text", "utt2label")


def _read(files: list[Path]) -> dict[str, str]:
    names: dict[str, str] = {}
    for file in files:
        phrases = has_phrases(file)
        for number, line in lines(file):
            words = line.split()
            if phrases and len(words) == 1:
                continue  # an empty transcript is no label
            if phrases:
                words = [words[0], " ".join(words[1:])]
            if len(words) != 2:
                raise UserError(
                    f"{file}, line {number}: expected KEY NAME, got {line[:100]!r}. Only in a file "
                    "called text or utt2label may a name be several words"
                )
            if names.setdefault(*words) != words[1]:
                raise UserError(
                    f"{file}, line {number}: {words[0]!r} is {names[words[0]]!r} already"
                )
    return names


class LabelReader(Table):
    """Reads one label for each key, as a block of one row whose value indexes `classes`.

    Args:
        path: Files with lines of a key and a name, like Kaldi's `utt2spk`. Or a dict of them.
            In a file called `text` or `utt2label`, the name is all the words after the key.
        field: The name of the blocks' one field.

    Example:
        >>> reader = LabelReader({"first": "yes", "second": "no"})
        >>> [reader.classes[block["targets"][0]] for block in reader]
        ['yes', 'no']
    """

    def __init__(
        self, path: Paths | Mapping[str, str], field: str = "targets", *, source: str = "the labels"
    ) -> None:
        if isinstance(path, Mapping):
            files, names = [], {key: str(name) for key, name in path.items()}
        else:
            names, source = _read(files := expand(path)), str(path)
        super().__init__(source, list(names), np.ones(len(names)), files)
        self.field, self.classes = field, in_natural_order(set(names.values()))
        ids = {name: number for number, name in enumerate(self.classes)}
        self.ids = np.array([ids[name] for name in names.values()], np.int64)

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        return {self.field: self.ids[index : index + 1][start:stop].copy()}
