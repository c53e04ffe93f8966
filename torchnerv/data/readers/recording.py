"""One row of a manifest of audio, whatever the manifest's format."""

import math
from dataclasses import dataclass, field
from pathlib import Path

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
        offset, duration: The segment, in seconds. A duration of None runs to the end of the file.
        where: The manifest and the line, for messages.
    """

    key: str
    file: Path
    label: str | None
    split: str | None
    offset: float = 0.0
    duration: float | None = None
    where: str = field(default="", compare=False)


def split_named(name: object, where: str) -> str:
    """Return `"train"`, `"val"` or `"test"` for any of their spellings."""
    if (split := SPLITS.get(str(name).strip().lower())) is None:
        raise UserError(f"{where}: split is {name!r}, not train, val or test")
    return split


def seconds(value: object, name: str, where: str) -> float:
    """Return a time that a manifest gives as a number or as text."""
    try:
        if 0 <= (time := float(str(value))) < math.inf:
            return time
    except ValueError:
        pass
    raise UserError(f"{where}: {name} is {value!r}, not a number of seconds from 0 up")
