"""A table's values in the order of their times, with a row for every step."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.signals.table import MAX_CELLS, CsvTable
from torchnerv.data.signals.times import Times
from torchnerv.errors import UserError

_MARKS = {None: None, "point": ".", "comma": ","}


def _names(given: Any) -> list[str]:
    """Return a key's text or list as a list of text. A command line gives `2024` as a number."""
    return [] if given is None else [*map(str, given if isinstance(given, list) else [given])]


class Series:
    """Reads a CSV table, sorts its rows, and gives each missing value the one before it.

    Args:
        time: The column of the times, or those of their parts. `[]` numbers the rows.
        columns, targets: The columns to read, and those to forecast. By default, all with numbers.
        decimal, date_order: `"point"` or `"comma"`, and `"dmy"`, `"mdy"` or `"ymd"`, for a file
            that does not show which it has.
        missing: What stands for no value, beside an empty cell, `NaN`, `NA` and their like.

    Attributes:
        values, known: `[rows, columns]` in float64, and where those are the file's own.
        targets: The targets' places among `columns`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        time: str | list[str] | None = None,
        columns: list[str] | None = None,
        targets: list[str] | None = None,
        encoding: str = "utf-8",
        decimal: str | None = None,
        date_order: str | None = None,
        missing: list[str] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UserError("data.path=... is required, and names one CSV table")
        if decimal not in [*_MARKS] or date_order not in (None, "dmy", "mdy", "ymd"):
            raise UserError("data.decimal is point or comma, and data.date_order dmy, mdy or ymd")
        self.path = Path(path).expanduser()
        try:
            table = CsvTable(self.path, encoding, _MARKS[decimal], _names(missing))
            stamps = table.time_columns() if time is None else [*map(table.find, _names(time))]
            chosen = [table.find(name) for name in _names(targets)]
            wanted = [*dict.fromkeys([*map(table.find, _names(columns)), *chosen])]
            cells, places, values = table.read(stamps, wanted if columns else None)
            if absent := [k for k in chosen if k not in places]:
                raise UserError(f"the target {table.names[absent[0]]} is no column of numbers")
            self.columns = [table.names[table.find(table.names[k])] for k in places]  # no twins
            self.times = Times(cells, table.numbers, date_order)
            self._place(values, cells.index)
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from error
        except (UnicodeError, LookupError) as error:
            raise UserError(f"{self.path}: {error}. Set data.encoding, as to cp1252") from error
        self.targets = [places.index(k) for k in dict.fromkeys(chosen or places)]
        self.time_names = [table.names[k] for k in stamps] or ["row"]
        self.left_out = [x for k, x in enumerate(table.names) if x and k not in stamps + places]

    def _place(self, values: np.ndarray, lines: Any) -> None:
        rows = self.times.rows
        if (length := int(rows.max()) + 1) * len(self.columns) > MAX_CELLS:
            raise UserError(f"with its gaps, it is over the limit of {MAX_CELLS:,} cells")
        self.values = np.full((length, len(self.columns)), np.nan)
        self.values[rows] = values
        repeated = np.flatnonzero(np.bincount(rows)[rows] > 1)
        same = np.isclose(values[repeated], self.values[rows[repeated]], 0, 0, equal_nan=True)
        if len(clashes := repeated[~same.all(1)]):
            first, *_, last = lines[rows == rows[clashes[0]]]
            raise UserError(
                f"lines {first} and {last} have the same time and other values: keep one, or list "
                "all the time's columns in data.time. If the clocks went back there, add the "
                "offsets from UTC, or number the rows with data.time=[]"
            )
        self.known = ~np.isnan(self.values)
        self.firsts = np.where(self.known.any(0), self.known.argmax(0), length)
        for k in np.flatnonzero(~self.known.all(0) & (self.firsts < length)):
            latest = np.where(self.known[:, k], np.arange(length), self.firsts[k])
            self.values[:, k] = self.values[np.maximum.accumulate(latest), k]
        self.mended = {
            "rows out of order": int((np.diff(rows) < 0).sum()),
            "repeated rows dropped": len(repeated) - len(np.unique(rows[repeated])),
            "values missing": int(self.known.size - self.known.sum()),
        }

    def __str__(self) -> str:
        facts = [f"{count:,} {what}" for what, count in self.mended.items() if count]
        facts += [f"left out: {', '.join(self.left_out)}"] if self.left_out else []
        return (
            f"{len(self.values):,} rows of {len(self.columns)} columns from {self.path}, every "
            f"{self.times.step:g} {self.times.unit}" + (f" ({'; '.join(facts)})" if facts else "")
        )
