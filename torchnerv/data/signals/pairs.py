"""Recordings of what went into an effect and what came out, with the settings of its knobs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchnerv.data.readers import csv_manifest
from torchnerv.data.readers.manifest import faults_named
from torchnerv.data.readers.recording import split_named
from torchnerv.data.readers.segments import Segment, time_names
from torchnerv.data.readers.sound import Sound
from torchnerv.errors import UserError

MAX_SAMPLES = 2**29  # of all inputs together, and of all targets
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


class Listed(NamedTuple):
    path: Path
    target: Path
    knobs: dict[str, float]
    split: str | None = None


def knob_values(given: Any, names: Sequence[str]) -> dict[str, float]:
    """Return what `data.knobs` says, which must be a number for each of the names, in any case."""
    found = {str(k).lower(): v for k, v in given.items()} if isinstance(given, Mapping) else {}
    if given and not names:
        raise UserError("data.knobs does not apply: there are no knobs without a manifest of them")
    if found.keys() != set(names) or not all(type(v) in (int, float) for v in found.values()):
        example = ",".join(f"{name}:NUMBER" for name in names)
        raise UserError(f"the model's knobs need a number each: set 'data.knobs={{{example}}}'")
    return {name: found[name] for name in names}


def listed_pairs(file: Path, encoding: str, knobs: Sequence[str] | None) -> Iterator[Listed]:
    """Read a manifest. By default its knobs are the columns in which any cell is a number."""
    with faults_named(file, encoding):
        rows = list(csv_manifest.read_rows(file, encoding, all_named=True))
    if not rows:
        raise UserError(f"{file} lists no recordings")
    if knobs is None:
        knobs = [name for name in rows[0][1] if name not in ("", "path", "target", "split")]
        knobs = [
            k for k in knobs if any(re.match(r"[+\u2212-]?[.,]?\d", row[k]) for _, row in rows)
        ]
        if times := time_names(knobs):
            raise UserError(
                f"{file} has a column {min(times)}, but an effect takes whole files. If those are "
                "meant, name the knobs, as in data.knobs=[gain,tone] or data.knobs=[]"
            )
    names = [str(name).lower() for name in knobs]
    if missing := [name for name in ("target", *names) if name not in rows[0][1]]:
        raise UserError(f"{file} has no column {missing[0]}")
    commas = csv_manifest.has_decimal_commas(rows, names)
    for where, row in rows:
        cells = {name: row[name].replace("\N{MINUS SIGN}", "-") for name in names}
        cells = {name: csv_manifest.with_point(cells[name], name, where, commas) for name in names}
        if bad := [name for name in names if not _NUMBER.fullmatch(cells[name])]:
            raise UserError(
                f"{where}: {bad[0]} is {row[bad[0]]!r}, not a plain number. If that column is no "
                "knob, name those that are, as in data.knobs=[gain,tone]"
            )
        path, target = (csv_manifest.file_in(file, row, name, where) for name in ("path", "target"))
        split = split_named(row["split"], where) if "split" in row else None
        yield Listed(path, target, {name: float(cells[name]) for name in names}, split)


def parts_of(file: Path, rate: int | None) -> Iterator[tuple[np.ndarray, int]]:
    """Yield finite `[samples, channels]` in parts, with their rate, which must be any one given."""
    with Sound.open(file) as sound:
        if rate not in (None, sound.rate):
            raise UserError(
                f"{file} has a sample rate of {sound.rate} Hz, but the model and all its "
                f"recordings must share one, here {rate} Hz: resample it"
            )
        for part in sound.frames(Segment()):
            if not np.isfinite(part).all():
                raise UserError(f"{file} has samples that are NaN or infinite")
            yield part, sound.rate


def read_mono(file: Path, rate: int | None, room: int, notes: list[str]) -> tuple[np.ndarray, int]:
    """Return a file's one sounding channel, of at most `room` samples, and its rate."""
    parts, clipped = [], 0
    for part, rate in parts_of(file, rate):  # noqa: B007, B020
        if (room := room - len(part)) < 0:
            raise UserError(f"{file} takes the recordings over {MAX_SAMPLES:,} samples: use fewer")
        clipped += int(((abs(part[1:]) >= 0.999) & (part[1:] == part[:-1])).any(1).sum())
        parts.append(part)
    channels = list(np.concatenate(parts).T) if parts else []
    if rate is None or not (sounding := [one for one in channels if np.ptp(one)]):
        raise UserError(f"{file} is silent")
    if not all(np.array_equal(one, sounding[0]) for one in sounding[1:]):
        raise UserError(
            f"{file} has {len(channels)} channels that differ, and an effect learns from one: "
            "save the channel that is meant as a mono file"
        )
    if clipped > 1:
        notes.append(f"{file} clips: {clipped:,} samples stay at full scale. Record it lower")
    return np.ascontiguousarray(sounding[0]), rate
