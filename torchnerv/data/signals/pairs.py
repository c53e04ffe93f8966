"""Recordings of what went into an effect and what came out, with the settings of its knobs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchnerv.data.readers import csv_manifest
from torchnerv.data.readers.manifest import faults_named
from torchnerv.data.readers.recording import split_named
from torchnerv.data.readers.segments import Segment, time_names
from torchnerv.data.readers.sound import Sound
from torchnerv.errors import UserError

_CURE = "To pass over that column, name the knobs, as in data.knobs=[gain,tone] or data.knobs=[]"
_DIGITS = re.compile(r"[+\u2212-]?[.,]?\d")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


class Listed(NamedTuple):
    path: Path
    target: Path
    knobs: dict[str, float]
    split: str | None = None


def listed_pairs(file: Path, encoding: str, knobs: Sequence[str] | None) -> Iterator[Listed]:
    """Read a manifest. By default its knobs are the columns in which any cell is a number."""
    with faults_named(file, encoding):
        rows = list(csv_manifest.read_rows(file, encoding, all_named=True))
    if not rows:
        raise UserError(f"{file} lists no recordings")
    if knobs is None:
        others = [name for name in rows[0][1] if name not in ("", "path", "target", "split")]
        if times := time_names(others):
            raise UserError(f"{file} has times in {min(times)}, but pairs are whole files. {_CURE}")
        knobs = [name for name in others if any(_DIGITS.match(row[name]) for _, row in rows)]
    names = [str(name).lower() for name in knobs]
    if missing := [name for name in ("target", *names) if name not in rows[0][1]]:
        raise UserError(f"{file} has no column {missing[0]}")
    commas = csv_manifest.has_decimal_commas(rows, names)
    for where, row in rows:
        cells = {name: row[name].replace("\N{MINUS SIGN}", "-") for name in names}
        cells = {name: csv_manifest.with_point(cells[name], name, where, commas) for name in names}
        if bad := [name for name in names if not _NUMBER.fullmatch(cells[name])]:
            raise UserError(f"{where}: {bad[0]} is {row[bad[0]]!r}, not a plain number. {_CURE}")
        path, target = (csv_manifest.file_in(file, row, name, where) for name in ("path", "target"))
        split = split_named(row["split"], where) if "split" in row else None
        yield Listed(path, target, {name: float(cells[name]) for name in names}, split)


def header_of(file: Path, rate: int | None) -> tuple[int, int, int]:
    """Return a file's samples, channels and rate, which must be any one given."""
    with Sound.open(file) as sound:
        if rate not in (None, sound.rate):
            raise UserError(
                f"{file} has a sample rate of {sound.rate} Hz, but the model and all its "
                f"recordings must share one, here {rate} Hz: resample it"
            )
        if not (length := sound.length()):
            raise UserError(f"{file} has no samples")
        return length, sound.channels, sound.rate


def parts_of(file: Path) -> Iterator[np.ndarray]:
    """Yield finite `[samples, channels]` in parts."""
    with Sound.open(file) as sound:
        for part in sound.frames(Segment()):
            if not np.isfinite(part).all():
                raise UserError(f"{file} has samples that are NaN or infinite")
            yield part


def read_mono(file: Path, notes: list[str]) -> np.ndarray:
    """Return a file's one sounding channel, and add a note if it clips."""
    if not (sounding := [x for x in np.concatenate([*parts_of(file)]).T if np.ptp(x)]):
        raise UserError(f"{file} is silent")
    x = np.ascontiguousarray(sounding[0])
    if not all(np.array_equal(x, other) for other in sounding[1:]):
        raise UserError(f"{file} has channels that differ: save the one that is meant as mono")
    held = x[1:][x[1:] == x[:-1]]
    if (clipped := np.count_nonzero(abs(held) >= 0.999)) > 1:
        notes.append(f"{file} clips: {clipped:,} samples stay at full scale. Record it lower")
    return x
