"""A table of numbers over time, from a CSV file as people save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.errors import UserError
from torchnerv.utils.extras import require

MAX_CELLS = 200_000_000
_HEAD_LINES, _CHUNK_CELLS = 300, 2_000_000
_NONE = "\x1f"  # the separator of a table with one column
_DATE = re.compile(
    r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d"  # March 2024
    r"|\d[-/.]\d\d?[-/.]\d\d|^\d{8}[ T]"  # 5.1.24 or 20240105 13:00
    r"|^\d{4} ?[-/qm]|^(\d\d?/|q\d\W)\d{4}",  # 2024-01, 2024Q1, 1/2024 or Q1 2024
    re.I,
)
_STAMP = re.compile(r"(19|20)\d{6}|1\d{9,12}")  # as 20240105 or a Unix time
_SERIAL = re.compile(r"[2-5]\d{4}([.,]\d+)?")  # days since 1900
_TIME_NAME = re.compile(r"t|ts|step|year|month|week|day|hour|(unix|date|time).*", re.I)
_QUANTITY = r"\W{0,3}\d[\d.,'\s]*(e[+-]?\d+)?\D{0,4}"  # a number, perhaps with a unit


def _number(decimal: str) -> str:
    """Return the pattern of a number with this decimal mark, and any separators of thousands."""
    group = "[ \xa0\u202f'\u2019" + ",.".replace(decimal, "") + "]"
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+|(?=\{decimal}\d)"
    return rf"[+-]?(?:{whole})(?:\{decimal}\d*)?(?:[eE][+-]?\d+)?"


def _is_value(cell: str) -> bool:
    """Return whether a cell starts as a number does, or has a date."""
    return bool(re.match(r"\W*\d", cell) or _DATE.search(cell))


def _outdone(names: list[str], above: list[str], time: int) -> bool:
    """Return whether the row above may be the header, and `names` units or a damaged row."""
    unlike_names = not names[time][:1].isalpha() or any(map(_is_value, names))
    timed, timed_above = (any(map(_TIME_NAME.fullmatch, row)) for row in (names, above))
    return not timed and (timed_above or unlike_names)


def _header(lines: list[str], separator: str) -> tuple[int, list[str], list[list[str]]] | None:
    """Return the header's line, its names and the rows under it, if this separator gives any.

    The header is the row under which the dates begin, or else the first column of numbers. A title
    is narrower than the data, or has no data right under it.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    filled = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    places, rows = [line for line, _ in filled], [[*map(str.strip, row)] for _, row in filled]
    typical = rows[len(rows) * 3 // 4] if rows else []
    if not (values := [k for k, cell in enumerate(typical) if _is_value(cell)]):
        return None
    key = next((k for k in values if _DATE.search(typical[k])), values[0])
    is_data = [len(row) > key and _is_value(row[key]) for row in rows]
    width = max(values[-1] + 1, 1 if separator == _NONE else 2)
    for k, names in enumerate(rows[:-1]):
        wide = len(names) >= width and 2 * sum(map(bool, names)) >= width
        if wide and is_data[k + 1] and not is_data[k]:
            above = rows[k - 1] if k and places[k - 1] == places[k] - 1 else []
            if len(above) == len(names) > 1 and all(above[1:width]) and _outdone(names, above, key):
                raise UserError(
                    f"line {places[k] - 1} or {places[k]} may be the header: delete a title or a "
                    "row of units there, or mend the time of the first row"
                )
            return places[k], names, rows[k + 1 :]
    return None


class CsvTable:
    """Finds a table's separator and header, and then reads its columns in chunks.

    Args:
        path, encoding, decimal, missing: As for `Series`.
    """

    def __init__(self, path: Path, encoding: str, decimal: str | None, missing: list[str]) -> None:
        self.path, self._encoding, self._decimal, self._missing = path, encoding, decimal, missing
        with path.open(encoding=encoding, newline="") as stream:
            lines = [line.removeprefix("\ufeff") for line in islice(stream, _HEAD_LINES)]
        for self._separator in f"\t;|,{_NONE}":
            if found := _header(lines, self._separator):
                break
        if not found or (self._separator == _NONE and not re.fullmatch(_QUANTITY, found[2][0][0])):
            raise UserError("there is no header right above the numbers, as in date,load,price")
        self._line, self.names, self._head = found

    def find(self, name: str) -> int:
        """Return the place of a column. Letter case counts only where it tells two apart."""
        alike = [k for k, own in enumerate(self.names) if own.lower() == name.strip().lower()]
        if len(found := [k for k in alike if self.names[k] == name] or alike) != 1:
            fault = "there are several columns" if found else "there is no column"
            raise UserError(f"{fault} named {name!r} among {self.names}")
        return found[0]

    def time_columns(self) -> list[int]:
        """Return the first column of dates, or with a time's name, or a first column that counts.

        A column of clock times goes with dates that have none.
        """
        first = dict(enumerate(self._head[0][: len(self.names)]))
        clocks = [k for k, cell in first.items() if re.match(r"\d\d?:\d\d", cell)]
        dates = [k for k, cell in first.items() if _DATE.search(cell)]
        named = [k for k in first if _TIME_NAME.fullmatch(self.names[k]) and k not in clocks]
        steps = np.diff([int(row[0]) if row[0].isdecimal() else np.nan for row in self._head])
        counts = len(steps) and (steps > 0).all() and (steps == steps.min()).mean() > 0.9
        ids = any(_STAMP.fullmatch(cell) for k, cell in first.items() if k)  # beside the times
        for k in dates + named + ([0] if counts and not ids else []):
            if _SERIAL.fullmatch(first[k]):
                raise UserError(
                    f"{first[k]} may be a spreadsheet's serial date: format the column as dates, "
                    "or name it as data.time if it only counts"
                )
            return [k] if ":" in first[k] else [k, *clocks[:1]]
        raise UserError(
            f"the column of times is unclear: name one of {self.names} as "
            "data.time, or set data.time=[] to number the rows"
        )

    def _chunks(self, **options: Any) -> Iterator[Any]:
        """Yield the rows that are not empty, with their lines as the index."""
        pandas, width = require("pandas", "tables"), len(self.names) + 1
        options |= {"sep": self._separator, "names": range(width)}
        options |= {"skip_blank_lines": False, "skipinitialspace": True, "low_memory": False}
        options |= {"chunksize": _CHUNK_CELLS // width, "na_values": self._missing}
        with self.path.open(encoding=self._encoding) as stream:
            list(islice(stream, self._line))
            try:
                for chunk in pandas.read_csv(stream, index_col=False, **options):
                    chunk.index += self._line + 1
                    if chunk.index[-1] * (width - 1) > MAX_CELLS:
                        raise UserError(f"it is over the limit of {MAX_CELLS:,} cells")
                    yield chunk.dropna(how="all")
            except pandas.errors.ParserError as error:
                line = re.search(r"in line (\d+)", str(error))
                where = f"line {int(line[1]) + self._line} has too many cells" if line else error
                raise UserError(str(where)) from error

    def _decimal_mark(self, columns: Sequence[int]) -> str | None:
        """Return the mark that some number proves, as `0,25` and `1,234.5` do."""
        doubt = None
        for chunk in self._chunks(dtype=object):
            text = "\n".join("\n".join(chunk[k].dropna()) for k in columns)
            if self._separator == "," and "." in text and "," not in text:
                return "."
            for mark, other in (".,", ",.") if "." in text or "," in text else ():
                if re.search(f"^(?!{_number(other)} *$){_number(mark)} *$", text, re.M):
                    return mark
            if not doubt and (found := re.search(r"^\W?\d+[.,]\d{3} *$", text, re.M)):
                doubt = f"line {chunk.eq(found[0]).any(axis=1).idxmax()}: {found[0]!r}"
        if doubt:
            raise UserError(f"{doubt} may be a fraction or not: set data.decimal=point or comma")
        return None

    def numbers(self, cells: Any) -> Any:
        """Return a column's cells as floats, with NaN for those that are empty or no numbers."""
        if cells.dtype.kind in "fiu":
            return cells.astype(float)
        text = cells.astype(str).str.strip().str.replace("\u2212", "-")
        plain = text.where(text.str.fullmatch(_number(self.mark), na=False))
        plain = plain.str.replace(rf"[^\deE+\-{self.mark}]", "", regex=True)
        return plain.str.replace(",", ".").astype(float)

    def read(self, time: list[int], wanted: list[int] | None) -> tuple[Any, list[int], np.ndarray]:
        """Return the times as text by their lines, the places of the columns, and their values.

        Without `wanted`, those are all columns with a name and a number in any of their cells.
        """
        pandas, others = require("pandas", "tables"), range(len(self.names))
        columns = wanted or [k for k in others if self.names[k] and k not in time]
        self.mark = self._decimal or self._decimal_mark(columns) or self._decimal_mark(time) or "."
        times, blocks, strays, numeric = [], [], dict[int, str](), set(wanted or ())
        for chunk in self._chunks(dtype=dict.fromkeys(time, object), decimal=self.mark):
            unnamed = [k for k, name in enumerate([*self.names, ""]) if k and not name]
            if (extra := chunk[[k for k in unnamed if k not in time]].notna().any(axis=1)).any():
                raise UserError(f"line {extra.idxmax()} has a cell under no name")
            blocks.append(block := np.empty((len(chunk), len(columns))))
            for place, k in enumerate(columns):
                block[:, place] = values = self.numbers(chunk[k])
                words = chunk[k][~np.isfinite(values)].dropna().astype(str).str.strip()
                if len(words := words[~words.isin(["", *self._missing])]):
                    stray = f"line {words.index[0]}: {self.names[k]} is {words.iloc[0]!r}"
                    strays.setdefault(k, stray)
                if values.notna().any() or (len(words) and words.str.fullmatch(_QUANTITY).all()):
                    numeric.add(k)
            times.append(chunk[time])
        if faulty := [k for k in strays if k in numeric]:
            raise UserError(
                f"{strays[faulty[0]]}, which is no number with the decimal mark {self.mark!r}: "
                "mend it, list it in data.missing, or leave the column out of data.columns"
            )
        if not (kept := [place for place, k in enumerate(columns) if k in numeric]):
            raise UserError("there is no column of numbers beside the times")
        values = np.concatenate([block[:, kept] for block in blocks])
        return pandas.concat(times), [columns[place] for place in kept], values
