"""Files that list recordings: CSV here, and JSON Lines and `wav.scp` through their modules."""

import csv
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from torchnerv.data.readers import json_lines, wav_scp
from torchnerv.data.readers.files import SPECIFIER, Paths, expand, kind
from torchnerv.data.readers.recording import SPLITS as SPLITS
from torchnerv.data.readers.recording import Recording as Recording
from torchnerv.data.readers.recording import split_named
from torchnerv.errors import UserError

SUFFIXES = (".csv", ".tsv", *json_lines.SUFFIXES)

_SEPARATORS = ",;\t|"
_COLUMNS = ("path", "label", "split")


def _rows(file: Path, encoding: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the first line that has a cell `path`, with their line numbers."""
    with file.open(encoding=encoding, newline="") as stream:
        for above, line in enumerate(stream, 1):  # noqa: B007
            line = line.removeprefix("\ufeff").lower()
            headers = {
                s: next(csv.reader([line], delimiter=s, skipinitialspace=True)) for s in _SEPARATORS
            }
            headers = {s: [cell.strip() for cell in cells] for s, cells in headers.items()}
            if separator := next((s for s in headers if "path" in headers[s]), None):
                break
        else:
            raise UserError(f"{file} has no header with a column `path`, as in path,label,split")
        header = headers[separator]
        if twice := [name for name in _COLUMNS if header.count(name) > 1]:
            raise UserError(f"{file} has two columns named {twice[0]}")
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        for row in reader:
            cells, number = [cell.strip() for cell in row], above + reader.line_num
            if any(cells[len(header) :]):
                raise UserError(
                    f"{file}, line {number} has more cells than the header: put quotes around a "
                    f"value with {separator!r} in it"
                )
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield number, dict(zip(header, cells + [""] * len(header), strict=False))


def _recording(manifest: Path, number: int, row: dict[str, str]) -> Recording:
    where, key = f"{manifest}, line {number}", row["path"].replace("\\", "/")
    if not os.path.isfile(file := manifest.parent / key):  # noqa: PTH113
        raise UserError(f"{where}: there is no file {file}" if key else f"{where} has no path")
    if "\n" in row.get("label", ""):
        raise UserError(f"{where}: the label has several lines. Is a quote left open?")
    split = split_named(row["split"], where) if "split" in row else None
    return Recording(key, file, row.get("label"), split, where=where)


def _read_csv(file: Path, encoding: str) -> list[Recording]:
    rows = list(_rows(file, encoding))
    if any(row.get("offset", "").strip("0.,") for _, row in rows):
        warnings.warn(
            f"{file}: the column `offset` is passed over, and recordings are read whole. For "
            "segments, write the manifest in JSON Lines",
            stacklevel=3,
        )
    return [_recording(file, *row) for row in rows]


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


def read_manifest(path: Paths, encoding: str = "utf-8") -> list[Recording]:
    """Read the recordings that CSV files, JSON Lines or Kaldi's `wav.scp` list.

    A CSV file has the columns `path` and, optionally, `label` and `split`. Paths are relative to
    it. Other columns, empty rows and all above the header are passed over. The separator is a
    comma, a semicolon, a tab or a bar. For the others, see `read_json_lines` and `read_wav_scp`.

    Args:
        path: A file, a glob or a list of those. The suffix says which format each has.
        encoding: That of CSV and JSON Lines. Kaldi's files are UTF-8.
    """
    recordings = []
    for file, is_script in _listed(path):
        try:
            if is_script:
                recordings += wav_scp.read_wav_scp(file)
            elif kind(file) in json_lines.SUFFIXES:
                recordings += json_lines.read_json_lines(file, encoding)
            else:
                recordings += _read_csv(file, encoding)
        except UnicodeError as error:
            raise UserError(
                f"{file} is not {encoding}: set data.encoding (such as cp1252 or utf-16)"
            ) from error
        except (csv.Error, LookupError) as error:
            raise UserError(f"{file}: {error}") from error
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(r.label for r in recordings if r.label):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            warnings.warn(f"{path}: {other!r} and {label!r} count as two labels", stacklevel=2)
    return recordings
