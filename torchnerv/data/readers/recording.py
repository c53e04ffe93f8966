"""One row of a manifest of audio, whatever the manifest's format."""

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


def split_named(name: object, where: str) -> str:
    """Return `"train"`, `"val"` or `"test"` for any of their spellings."""
    if (split := SPLITS.get(str(name).strip().lower())) is None:
        raise UserError(f"{where}: split is {name!r}, not train, val or test")
    return split
