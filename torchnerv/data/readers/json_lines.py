"""A manifest of audio in JSON Lines, as NeMo has them: one object on each line."""

import json
import math
import os
from pathlib import Path
from typing import Any

from torchnerv.data.readers.files import lines
from torchnerv.data.readers.recording import Recording, split_named
from torchnerv.data.readers.segments import key_of, segment_of, time_name
from torchnerv.errors import UserError

SUFFIXES = (".json", ".jsonl", ".ndjson")

_PATHS = ("audio_filepath", "path")
_CHANNELS = ("channel", "channel_selector")
_READ = (*_PATHS, "label", "split")


def _fields(line: str, where: str) -> dict[str, Any]:
    """Return the fields that have a value, under their names in lower case."""
    cure = 'each line must be one whole object, as in {"path": "a.wav", "label": "yes"}'
    try:
        pairs = json.loads(line, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where}, column {error.colno} is not JSON ({error.msg}): {cure}"
        ) from None
    if not isinstance(pairs, tuple):
        raise UserError(f"{where} is not an object: {cure}")
    fields: dict[str, Any] = {}
    for spelling, value in pairs:
        if value in (None, "") or (isinstance(value, float) and math.isnan(value)):
            continue
        if (name := spelling.strip().lower()) in _CHANNELS:
            raise UserError(
                f"{where}: the field {name} is not supported: save that channel as a file of its "
                "own, or rename the field if the whole file is meant"
            )
        read = name in _READ or time_name(name)
        if read and name in fields:
            raise UserError(f"{where} has two fields named {name}")
        if read and isinstance(value, list | tuple):
            raise UserError(f"{where}: {name} must be one value, not a list or an object")
        fields[name] = value
    return fields


def _path(fields: dict[str, Any], where: str) -> str:
    paths = {str(fields[name]).replace("\\", "/") for name in _PATHS if name in fields}
    if not paths:
        raise UserError(f"{where} has no field audio_filepath or path")
    if len(paths) > 1:
        raise UserError(f"{where}: audio_filepath and path differ: keep one of them")
    return paths.pop()


def _label(value: Any) -> str:
    """Return a label as text. JSON has one kind of number, so 1.0 is the same label as 1."""
    if isinstance(value, str):
        return value.strip()
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _folder_of(path: str, manifest: Path) -> Path:
    """Return the folder that a relative path starts from: the manifest's, or the working one."""
    found = (folder for folder in (manifest.parent, Path.cwd()) if os.path.isfile(folder / path))  # noqa: PTH113
    return next(found, manifest.parent)


def read_json_lines(manifest: Path, encoding: str = "utf-8") -> list[Recording]:
    """Read the fields `audio_filepath` or `path`, `label`, `split`, and a segment's times.

    The first relative path decides where all of them start from, so that a missing file is never
    replaced by one of the same name elsewhere. A segment's key is `PATH@OFFSET`, unless it starts
    at 0.
    """
    recordings: list[Recording] = []
    folder = None
    for number, line in lines(manifest, encoding):
        fields = _fields(line, where := f"{manifest}, line {number}")
        key = _path(fields, where)
        if not (file := Path(os.path.expanduser(key))).is_absolute():  # noqa: PTH111
            file = (folder := folder or _folder_of(key, manifest)) / file
        if not os.path.isfile(file):  # noqa: PTH113
            raise UserError(f"{where}: there is no file {str(file)!r}")
        split = split_named(fields["split"], where) if "split" in fields else None
        if recordings and (split is None) != (recordings[0].split is None):
            raise UserError(f"{where}: either every line has a split, or none has")
        label = _label(fields["label"]) if "label" in fields else None
        segment = segment_of(fields, where)
        recordings.append(Recording(key_of(key, segment), file, label, split, segment, where))
    return recordings
