"""The reader for a path, by what its first file is."""

import os
import re
from itertools import islice
from pathlib import Path

from torchnerv.data.readers import htk, manifest
from torchnerv.data.readers.arrays import NumpyReader
from torchnerv.data.readers.audio import AudioReader, manifest_labels
from torchnerv.data.readers.files import SPECIFIER, Paths, Referents, expand, kind, lines
from torchnerv.data.readers.kaldi import KaldiReader
from torchnerv.data.readers.labels import LabelReader, has_phrases
from torchnerv.data.readers.mlf import MlfReader
from torchnerv.data.readers.table import Table
from torchnerv.data.readers.wav_scp import AUDIO_SUFFIXES
from torchnerv.errors import UserError

_HTK = (".htk", ".mfc", ".mfcc", ".plp", ".fbk", ".fbank", ".fea")
_ARCHIVED = re.compile(r"\S+\s+\[(\s|$|\]|[-+.\d])|.*\0")  # a matrix or a vector, as text or binary


def _lists_htk_files(file: Path) -> bool:
    """A line of Kaldi's has a key and a place, and one of HTK's is a single name."""
    for number, line in lines(file):
        if len(line.split()) == 1:
            return True
        try:
            return Referents().number(htk.entry_of(line)[1], file, number) >= 0
        except UserError:
            break
    return False


def _has_one_label_a_line(file: Path) -> bool:
    """Tell lines of a key and a name from an archive, whose lines have several numbers."""
    try:
        found = [line for _, line in islice(lines(file), None if has_phrases(file) else 100)]
    except UserError:
        return False
    if any(map(_ARCHIVED.match, found)):
        return False
    values = [line.split()[1:] for line in found]
    named = any(not words[0].lstrip("+-").isdecimal() for words in values if words)
    return named or all(len(words) == 1 for words in values)


def open_table(
    path: Paths,
    field: str = "inputs",
    *,
    allow_pipes: bool = False,
    num_bins: int = 40,
    encoding: str = "utf-8",
    frame_period: int = 100_000,
    array: str | None = None,
) -> Table:
    """Open features or labels in any format. Each option goes to the reader that has it.

    For the field `"targets"`, a manifest gives its labels, and so do lines of a key and a name.

    Returns:
        The reader for the format of the first file.

    Raises:
        UserError: A file is missing, or is a recording and not a list of recordings.

    Example:
        >>> import numpy as np
        >>> np.save("features.npy", np.zeros((5, 3)))
        >>> type(open_table("features.npy")).__name__
        'NumpyReader'
    """
    first = path[0] if isinstance(path, list | tuple) and path else path
    if isinstance(first, str | os.PathLike) and manifest.is_manifest(first):
        if field == "targets":
            return manifest_labels(manifest.read_manifest(path, encoding), path, field)
        return AudioReader(path, field, num_bins=num_bins, encoding=encoding)
    if isinstance(first, str) and SPECIFIER.fullmatch(first):
        return KaldiReader(path, field, allow_pipes=allow_pipes)
    suffix = kind(file := expand(first)[0])
    if suffix in (".npy", ".npz"):
        return NumpyReader(path, field, array=array)
    if suffix == ".mlf":
        return MlfReader(path, field, frame_period=frame_period)
    if suffix in _HTK or htk.is_htk(file) or (suffix in htk.SCRIPTS and _lists_htk_files(file)):
        return htk.HtkReader(path, field)
    if suffix in AUDIO_SUFFIXES:
        raise UserError(f"{file} is audio: list the recordings in a CSV file, under `path,label`")
    if suffix != ".scp" and field == "targets" and _has_one_label_a_line(file):
        return LabelReader(path, field)
    return KaldiReader(path, field, allow_pipes=allow_pipes)
