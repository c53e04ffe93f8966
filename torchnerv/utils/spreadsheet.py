"""Writing CSV files that people will open in a spreadsheet."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchnerv.utils.atomic import replacing


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula and not re.fullmatch(r"[+-][\d.]+", cell) else cell


@contextmanager
def csv_rows(path: Path) -> Iterator[Any]:
    """A writer for a file that appears whole or not at all."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        yield csv.writer(stream, lineterminator="\n")
