"""One row of a manifest of audio, whatever the manifest's format."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from torchnerv.data.readers.segments import Segment
from torchnerv.errors import UserError

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


@dataclass(frozen=True, slots=True)
class Recording:
    """An audio file, or a segment of one.

    Attributes:
        key: Its name in the manifest, which is its path unless the format has ids.
        label: None if the manifest has no labels.
        split: `"train"`, `"val"` or `"test"`, if the manifest says.
        segment: The part of the file that is meant.
        where: The manifest and the line, for messages.
    """

    key: str
    file: Path
    label: str | None
    split: str | None
    segment: Segment = Segment()  # noqa: RUF009, since it is immutable
    where: str = field(default="", compare=False)


def shared_audio(recordings: list[Recording]) -> dict[str, str]:
    """Return, for each key that is much the same audio as an earlier one, the first such key.

    Two segments of a file count as that if they share at least a quarter of the shorter one, as
    sliding windows do. Neighbouring utterances, which share only their padding, do not.
    """
    found: dict[str, str] = {}
    place, first, longest, end = "", "", 0.0, 0.0
    for file, start, duration, key in sorted(
        (os.path.normpath(r.file), r.segment.offset, r.segment.duration or math.inf, r.key)
        for r in recordings
    ):
        if file == place and end - start >= min(duration, longest) / 4:
            found[key] = first
        else:
            place, first, end = file, key, 0.0
        if start + duration >= end:
            longest, end = duration, start + duration
    return found


def split_named(name: object, where: str) -> str:
    """Return `"train"`, `"val"` or `"test"` for any of their spellings."""
    if (split := SPLITS.get(str(name).strip().lower())) is None:
        raise UserError(f"{where}: split is {name!r}, not train, val or test")
    return split
