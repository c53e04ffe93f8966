"""A manifest of audio in CSV, as spreadsheets and scripts save it."""

import csv
import gzip
import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchnerv.data.readers.files import gzipped
from torchnerv.data.readers.recording import Recording, split_named
from torchnerv.data.readers.segments import Segment, key_of, segment_of, time_name, time_names
from torchnerv.data.readers.sound import Sound
from torchnerv.errors import UserError

SUFFIXES = (".csv", ".tsv")

_SEPARATORS = ",;\t|"
_COLUMNS = ("path", "label", "split")
_NUMBER = re.compile(r"\d*\.?(\d*)")
_WITH_COMMA = re.compile(r"-?\d*,\d+(e[+-]?\d+)?|[\d:]+:\d\d,\d+", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_CHANNEL = re.compile(r"\d{1,2}|[ablr]|left|right", re.IGNORECASE)

Row = dict[str, str]


def read_rows(file: Path, encoding: str, all_named: bool = False) -> Iterator[tuple[str, Row]]:
    """Yield the rows under the first line that has a cell `path`, each with where it stands.

    The columns' names are in lower case. With `all_named`, every column that has a name will be
    read, so no two may share one.
    """
    with (gzip.open if gzipped(file) else open)(
        file, "rt", encoding=encoding, newline=""
    ) as stream:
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
        read: Iterator[str] = (name for name in header if name in _COLUMNS or time_name(name))
        read = filter(None, header) if all_named else read
        if twice := [name for name in read if header.count(name) > 1]:
            raise UserError(f"{file} has two columns named {twice[0]}")
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        for row in reader:
            cells, where = [cell.strip() for cell in row], f"{file}, line {above + reader.line_num}"
            if any(cells[len(header) :]):
                raise UserError(
                    f"{where} has more cells than the header: put quotes around a value with "
                    f"{separator!r} in it"
                )
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield where, dict(zip(header, cells + [""] * len(header), strict=False))


def has_decimal_commas(rows: list[tuple[str, Row]], columns: list[str]) -> bool:
    """Say whether any cell, such as `0,25`, shows that the columns' commas are decimal ones."""
    cells = (row[name] for _, row in rows for name in columns)
    return any(_WITH_COMMA.fullmatch(x) and not _MAYBE_THOUSANDS.fullmatch(x) for x in cells)


def with_point(cell: str, name: str, where: str, decimal_commas: bool) -> str:
    """Return a number with a decimal point for its comma, or refuse one that is ambiguous."""
    if _MAYBE_THOUSANDS.fullmatch(cell) and ("." if decimal_commas else ",") in cell:
        raise UserError(
            f"{where}: {name} is {cell!r}, which may be a fraction or thousands: write all numbers "
            "with a decimal point, and without a separator of thousands"
        )
    return cell.replace(",", ".") if _WITH_COMMA.fullmatch(cell) else cell


def _segment(times: Row, where: str, lone_duration: bool) -> Segment:
    """Return a row's segment. A duration with no start beside it is often the file's, rounded."""
    segment = segment_of({name: cell for name, cell in times.items() if cell}, where)
    if not lone_duration:
        return segment._replace(must_fit=segment.duration is not None)
    if segment.duration is None:
        return segment
    cell = next(filter(None, times.values()))
    last_digit = segment.duration / (float(cell) or 1) / 10 ** len(cell.partition(".")[2])
    return segment._replace(rounding=last_digit)


def _require_all_channels(row: Row, file: Path, where: str) -> None:
    """Refuse to average the channels of a file of which the row picks one."""
    for name in ("channel", "channel_selector"):
        if _CHANNEL.fullmatch(row.get(name, "")):
            with Sound.open(file) as sound:
                if sound.channels > 1:
                    raise UserError(
                        f"{where}: the column {name} is not supported: save that channel as a "
                        "file of its own, or rename the column if the whole file is meant"
                    )


def file_in(manifest: Path, row: Row, column: str, where: str) -> Path:
    """Return the file that a cell names, relative to the manifest. It must exist."""
    path = row.get(column, "").replace("\\", "/")
    if not os.path.isfile(file := manifest.parent / path):  # noqa: PTH113
        raise UserError(f"{where}: there is no file {file}" if path else f"{where} has no {column}")
    return file


def _recording(manifest: Path, row: Row, segment: Segment, where: str) -> Recording:
    path, file = row["path"].replace("\\", "/"), file_in(manifest, row, "path", where)
    if re.search(r"[\r\n]", row.get("label", "")):
        raise UserError(f"{where}: the label has several lines. Is a quote left open?")
    _require_all_channels(row, file, where)
    split = split_named(row["split"], where) if "split" in row else None
    return Recording(key_of(path, segment), file, row.get("label"), split, segment, where)


def read_csv(manifest: Path, encoding: str = "utf-8") -> list[Recording]:
    """Read the columns `path`, `label` and `split`, and those that `segment_of` knows.

    Paths are relative to the manifest. Other columns, empty rows and all above the header are
    passed over. The separator is a comma, a semicolon, a tab or a bar.
    """
    rows = list(read_rows(manifest, encoding))
    names = time_names(rows[0][1] if rows else ())
    lone_duration = all(found.word in ("duration", "dur") for found in names.values())
    decimal_commas, recordings = has_decimal_commas(rows, list(names)), []
    for where, row in rows:
        times = {name: with_point(row[name], name, where, decimal_commas) for name in names}
        if lone_duration:  # one such as "3 min" only describes the file
            times = {name: x for name, x in times.items() if x != "." and _NUMBER.fullmatch(x)}
        recordings.append(_recording(manifest, row, _segment(times, where, lone_duration), where))
    return recordings
