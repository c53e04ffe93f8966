"""A CSV file that lists recordings."""

import csv
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchnerv.data.readers.files import Paths, expand
from torchnerv.errors import UserError

SUFFIXES = (".csv", ".tsv")

_SEPARATORS = ",;\t|"
_COLUMNS = ("path", "label", "split")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


@dataclass(frozen=True, slots=True)
class Recording:
    key: str  # the path as the manifest has it
    file: Path
    label: str | None  # None without the column
    split: str | None  # "train", "val" or "test"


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
    split = SPLITS.get(row["split"].lower()) if "split" in row else None
    if "split" in row and split is None:
        raise UserError(f"{where}: split is {row['split']!r}, not train, val or test")
    return Recording(key, file, row.get("label"), split)


def read_manifest(path: Paths, encoding: str = "utf-8") -> list[Recording]:
    """The rows of manifests with the columns `path` and, optionally, `label` and `split`.

    Paths are relative to their manifest. Other columns, empty rows and all above the header are
    passed over. The separator is a comma, a semicolon, a tab or a bar.
    """
    recordings = []
    for file in expand(path):
        try:
            recordings += [_recording(file, *row) for row in _rows(file, encoding)]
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
