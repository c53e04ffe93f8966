"""Files that list recordings: CSV, JSON Lines or a `wav.scp`, each read by its own module."""

import csv
import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchnerv.data.readers import csv_manifest, json_lines, wav_scp
from torchnerv.data.readers.files import SPECIFIER, Paths, expand, kind
from torchnerv.data.readers.recording import Recording
from torchnerv.errors import UserError

SUFFIXES = (*csv_manifest.SUFFIXES, *json_lines.SUFFIXES)


def _listed(path: Paths) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and whether it is a Kaldi script by its suffix or by `scp:` in front."""
    for one in [path] if isinstance(path, str | os.PathLike) else path:
        match = SPECIFIER.fullmatch(one) if isinstance(one, str) else None
        for file in expand(match[2] if match else one):
            yield file, match[1] == "scp" if match else kind(file) == ".scp"


def is_manifest(path: str | os.PathLike[str]) -> bool:
    """Say whether the first file of a path or a glob lists recordings."""
    if isinstance(path, str) and (match := SPECIFIER.fullmatch(path)) and match[1] == "ark":
        return False
    file, is_script = next(_listed(path))
    return wav_scp.lists_audio(file) if is_script else kind(file) in SUFFIXES


def manifest_files(path: Paths) -> list[Path]:
    """Return all the files that `read_manifest` reads."""
    files = [file for file, _ in _listed(path)]
    return files + list(filter(None, map(wav_scp.segments_of, files)))


@contextmanager
def faults_named(file: Path, encoding: str) -> Iterator[None]:
    """Turn a failure to decode a manifest into a `UserError` that names it."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{file} is not {encoding}: set data.encoding (such as cp1252 or utf-16)"
        ) from error
    except (csv.Error, LookupError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{file}: {error}") from error


def read_manifest(path: Paths, encoding: str = "utf-8") -> list[Recording]:
    """Read the recordings that CSV files, JSON Lines or Kaldi's `wav.scp` list.

    `read_csv`, `read_json_lines` and `read_wav_scp` describe the formats.

    Args:
        path: A file, a glob or a list of those. The suffix says which format each has.
        encoding: That of CSV and JSON Lines. Kaldi's files are UTF-8.
    """
    recordings = []
    for file, is_script in _listed(path):
        with faults_named(file, encoding):
            if is_script:
                recordings += wav_scp.read_wav_scp(file)
            elif kind(file) in json_lines.SUFFIXES:
                recordings += json_lines.read_json_lines(file, encoding)
            else:
                recordings += csv_manifest.read_csv(file, encoding)
    return recordings
