"""A table of numbers over time, from a CSV file as people save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from torchnerv.errors import UserError
from torchnerv.utils.extras import require

MAX_CELLS = 200_000_000
_HEAD_LINES, _CHUNK_CELLS = 300, 2_000_000
_NONE = "\x1f"  # the separator of a table with one column
# The start of a number or a date, such as `-3`, `Mon, 5 Jan`, `Q1 2024` or `March 2024`.
_VALUE = re.compile(
    r"\W*\d|[a-z]{3,9}\W+\d+\W+\d|(q[1-4]|[a-z]{3}|[a-z]+(ary|ch|il|ne|ly|st|ber))\W+\d\d", re.I
)
_QUANTITY = r"\W{0,3}\d[\d.,'\s]*(e[+-]?\d+)?\D{0,4}"  # a number, perhaps with a unit
_CLOCK = re.compile(r"\d\d?:\d\d")
_TIME_NAME = re.compile(
    r"(t|ts|step|index|year|month|week|day|hour|period|epoch|(unix|date|time).*)"
)


def _number(decimal: str) -> str:
    """Return the pattern of a number with this decimal mark, and any separators of thousands."""
    group = "[ \xa0\u202f'\u2019" + ",.".replace(decimal, "") + "]"
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d\d)*(?:{group}\d{{3}})+|\d+|(?=\{decimal}\d)"
    return rf"[+\-\u2212]?(?:{whole})(?:\{decimal}\d*)?(?:[eE][+-]?\d+)?"


def _header(lines: list[str], separator: str) -> tuple[int, list[str], list[list[str]]] | None:
    """Return the header's line, its cells and the rows under it, if this separator gives any."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [c.strip() for c in row]) for row in reader if "".join(row).strip()]
    if len(rows) < 2:
        return None
    width = median_low(
        max(k for k, cell in enumerate(row) if cell) + 1 for _, row in rows[len(rows) // 2 :]
    )
    cells = [row + [""] * width for _, row in rows]
    values = np.array([[bool(_VALUE.match(cell)) for cell in row[:width]] for row in cells])
    first = values[:, (values[len(rows) // 2 :].mean(0) > 0.5).argmax()]
    for k, (line, names) in enumerate(rows[:-1]):
        alone = separator == _NONE and not re.search("[\t;|,]", names[0])
        wide = (alone or len(names) >= max(width, 2)) and 2 * sum(map(bool, names)) >= width
        if wide and first[k + 1] and not first[k]:
            above = rows[k - 1][1] if k else []
            timed = [_TIME_NAME.fullmatch(row[0].lower()) for row in (names, above) if row]
            if len(above) == len(names) and timed[1] and not timed[0] and not values[k].any():
                names = above  # which has a row of units under it
            elif not timed[0] and any(re.fullmatch(r"-?\d+[.,]\d+", name) for name in names):
                return None  # it is a row of data, whose time is damaged
            return line, names, [(row + [""] * len(names))[: len(names)] for row in cells[k + 1 :]]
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
        else:
            raise UserError(
                "there is no header over rows of times and numbers, as in date,load,price"
            )
        self._line, self.names, rows = found
        self._samples = [[cell for cell in column if cell] for column in zip(*rows, strict=True)]

    def find(self, name: str) -> int:
        """Return the place of a column. Letter case counts only where it tells two apart."""
        alike = [k for k, own in enumerate(self.names) if own.lower() == name.strip().lower()]
        if len(found := [k for k in alike if self.names[k] == name] or alike) != 1:
            fault = "there are several columns" if found else "there is no column"
            raise UserError(f"{fault} named {name!r} among {self.names}")
        return found[0]

    def time_columns(self) -> list[int]:
        """Return the first column of dates and any of clock times, or else one that counts."""
        firsts = {k: cells[0] for k, cells in enumerate(self._samples) if cells}
        written = [k for k, x in firsts.items() if _VALUE.match(x)]
        clocks = [k for k in written if _CLOCK.match(firsts[k])]
        numbers = [k for k in written if re.fullmatch(f"{_number('.')}|{_number(',')}", firsts[k])]
        dated = (k for k in written if k not in clocks + numbers)
        if dates := [
            k for k in dated if re.search(r"\d{4}|\d\W\d+\W\d|[a-zA-Z]{3}\W\d", firsts[k])
        ]:
            return dates[:1] + ([] if ":" in firsts[dates[0]] else clocks[:1])
        if named := [k for k in numbers if _TIME_NAME.fullmatch(self.names[k].lower())]:
            return named[:1] + clocks[:1]
        counts = [int(x) if x.isdecimal() else np.nan for x in self._samples[0]]
        if len(steps := np.diff(counts)) and (steps == np.median(steps)).mean() > 0.9 and steps[0]:
            return [0]
        raise UserError(
            f"there is no column of dates or counts: name one of {self.names} as "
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
            plain = self._separator == "," and "," not in text  # so that its points are decimal
            for mark, other in (".,", ",.") if "." in text or "," in text else ():
                proof = f"^(?!{_number(other)} *$){_number(mark)} *$"
                if re.search(proof, text, re.M) or plain:
                    return mark
            if not doubt and (found := re.search(r"^\W?\d+[.,]\d{3} *$", text, re.M)):
                doubt = f"line {chunk.eq(found[0]).any(axis=1).idxmax()}: {found[0]!r}"
        if doubt:
            raise UserError(
                f"{doubt} may be a fraction or thousands: set data.decimal=point or "
                "data.decimal=comma"
            )
        return None

    def numbers(self, cells: Any) -> Any:
        """Return a column's cells as floats, with NaN for those that are empty or no numbers."""
        if cells.dtype.kind in "fiu":
            return cells.astype(float)
        text = cells.astype(str).str.strip()
        plain = text.where(text.str.fullmatch(_number(self.mark), na=False))
        plain = plain.str.replace("\u2212", "-").str.replace(
            rf"[^\deE+\-{self.mark}]", "", regex=True
        )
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
                    strays.setdefault(
                        k, f"line {words.index[0]}: {self.names[k]} is {words.iloc[0]!r}"
                    )
                if values.notna().any() or (len(words) and words.str.fullmatch(_QUANTITY).all()):
                    numeric.add(k)
            times.append(chunk[time])
        if faulty := [k for k in strays if k in numeric]:
            raise UserError(
                f"{strays[faulty[0]]}, which is no number with the decimal mark "
                f"{self.mark!r}: mend it, list it in data.missing if it means no value, or leave "
                "the column out of data.columns"
            )
        if not (kept := [place for place, k in enumerate(columns) if k in numeric]):
            raise UserError("there is no column of numbers beside the times")
        values = np.concatenate([block[:, kept] for block in blocks])
        return pandas.concat(times), [columns[place] for place in kept], values
