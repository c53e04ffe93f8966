"""Writing CSV files that people will open in a spreadsheet."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from torchnerv.utils.atomic import replacing

# Spreadsheets skip blank and invisible characters, and some take the full-width signs too.
_FORMULA = re.compile(r"[\s\x00-\x1f\u200b-\u200f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-](?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|-inf", re.ASCII)
# All that some reader takes for the end of a cell or of a row. Python's `csv.writer` quotes only
# its own separator and line end, and so would leave a carriage return or a semicolon bare.
_BORDER = re.compile(r'[,;"\x00-\x1f\x85\u2028\u2029]')


def as_text(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _cell(value: str | float) -> str:
    if not isinstance(value, str):
        return str(value)
    text = as_text(value)
    return '"' + text.replace('"', '""') + '"' if _BORDER.search(text) else text


class CsvWriter:
    """Writes rows in which each string stays one cell of text, whatever it holds."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def writerow(self, row: Iterable[str | float]) -> None:
        self.writerows([row])

    def writerows(self, rows: Iterable[Iterable[str | float]]) -> None:
        self._stream.writelines(",".join(map(_cell, row)) + "\n" for row in rows)


@contextmanager
def csv_rows(path: Path) -> Iterator[CsvWriter]:
    """Yield a writer for a file that appears whole or not at all."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        yield CsvWriter(stream)
