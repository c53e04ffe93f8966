"""A table's times: how they are written, their step, and the times that follow the last."""

import re
from typing import Any

import numpy as np

from torchnerv.errors import UserError
from torchnerv.utils.extras import require

_HOUR, _DAY, _MONTH = 3600, 86_400, 2_629_746
_MOST_SPREAD = 10  # rows after the gaps are filled, for each row of the file
_DATE_AND_CLOCK = r"^(.*?)[\sT,_]*(\d\d?:\d\d.*)?$"
_ORDERS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_PLAIN = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_MONTHLY = ("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d([0-2]\d(\d\d){0,2})?)?")  # as 20240131


def _tokens(date: str) -> str:
    """Return a date's numbers and month between spaces: `Mon, 1st March 2021` is `1 mar 2021`."""
    date = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)", "", date.lower())
    date = re.sub(r"q([1-4])", lambda quarter: f" {int(quarter[1]) * 3 - 2} ", date)
    date = re.sub(r"^(\d{4})m?(\d\d)(\d\d)?$", r"\1 \2 \3", date)
    return " ".join(x if x.isdigit() else x[:3] for x in re.findall(r"\d+|[^\W\d]+", date))


def _refuse(cells: Any, faulty: Any, fault: str) -> None:
    if faulty.any():
        first = int(np.argmax(faulty))
        raise UserError(f"line {cells.index[first]}: the time {cells.iloc[first]!r} {fault}")


def _dates(cells: Any, order: str | None) -> Any:
    """Return the times, all with the latest one's offset from UTC if that has one."""
    pandas = require("pandas", "tables")
    if re.match(r"\d{10}", cells.iloc[0]):
        cells = cells.str[:8] + "T" + cells.str[8:]
    if re.match(r"\d{4}-\d\d-\d\d|\d{8}T", cells.iloc[0]):
        times = pandas.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
        if times.notna().all():
            offset = pandas.Timestamp(cells[times.idxmax()]).tz
            return pandas.DatetimeIndex(times).tz_convert(offset)
    parts = cells.str.extract(_DATE_AND_CLOCK, flags=re.S)  # each distinct part is then read once
    (day, days), (clock, clocks) = parts[0].factorize(), parts[1].fillna("0:00").factorize()
    orders = [order] if order else ["dmy", "mdy"] + (["ymd"] if "-" in days[0] else [])
    formats = [*_PLAIN, *_MONTHLY, *(x for name in orders for x in _ORDERS[name])]
    readings = [pandas.to_datetime(days.map(_tokens), format=x, errors="coerce") for x in formats]
    best, *others = sorted(readings, key=lambda reading: reading.isna().sum())
    _refuse(cells, best.isna()[day], "is no date like 2024-01-31, or contradicts data.date_order")
    for other in (reading for reading in others if reading.notna().all()):
        _refuse(cells, (other != best)[day], "is ambiguous: set data.date_order=dmy, mdy or ymd")
    if not re.search(r"\d{4}", days[0]):  # `Jan 05` may be a day, and the year 65 may be 1965
        daily = len(_tokens(days[0]).split()) == 2 and (np.diff(best.month) == 0).any()
        _refuse(cells, (daily | (best.year > 2050))[day], "needs a year of four digits")
    # The parser would take `GMT+1` for an hour behind.
    clocks = "2000-01-01 " + clocks.str.replace("(UTC|GMT)(?=[+-])", "", regex=True)
    hours = pandas.to_datetime(clocks, format="mixed", utc=True, errors="coerce")
    _refuse(cells, hours.isna()[clock], "has no clock time such as 13:30, 1:30 PM or 13:30+01:00")
    times = best.tz_localize("UTC")[day] + (hours - pandas.Timestamp("2000", tz="UTC"))[clock]
    return times.tz_convert(pandas.Timestamp(clocks[clock[times.argmax()]]).tz)


class Times:
    """Puts a table's rows on a steady step, which they may miss by a quarter.

    Args:
        parts: The columns of the times, as text by their lines. With none, the rows are numbered.
        numbers: Reads a column as numbers, with NaN for the cells that are none.
        order: The `date_order` of `Series`.

    Attributes:
        rows: For each line, the number of steps since the earliest.
        step, unit: The step, in `"seconds"`, `"business days"`, `"months"` or `"counts"`.
    """

    def __init__(self, parts: Any, numbers: Any, order: str | None) -> None:
        self._pandas = pandas = require("pandas", "tables")
        texts = [parts[k].fillna("").str.strip() for k in parts]
        texts = texts or [pandas.Series(range(1, len(parts) + 1), parts.index).astype(str)]
        cells = texts[0].str.cat(texts[1:], sep=" ") if texts[1:] else texts[0]
        _refuse(cells, (texts[0] == "").to_numpy(), "is missing")
        self._unix, self.unit = 0, "counts"
        worded = texts[1:] or numbers(cells[:100]).isna().mean() > 0.5
        if worded or all(map(_COMPACT.fullmatch, cells)):
            self._times, self.unit = _dates(cells, order), "seconds"
            at = ((self._times - self._times.min()) / pandas.Timedelta(1, "s")).to_numpy()
        else:
            self._times = at = numbers(cells).to_numpy()
            _refuse(cells, np.isnan(at), "is no number, unlike the others")
            self._unix = next((n for n in (1, 10**3, 10**6, 10**9) if 3e8 < at[0] / n < 5e9), 0)
            if self._unix:
                at, self.unit = at / self._unix, "seconds"
        self.rows = self._on_steps(cells, at)

    def _on_steps(self, cells: Any, at: np.ndarray) -> np.ndarray:
        at, firsts, places = np.unique(at, return_index=True, return_inverse=True)
        if not len(gaps := np.diff(at)):
            raise UserError("all rows have the same time: name another column as data.time")
        step = float(np.quantile(gaps, 0.5, method="lower"))
        if self.unit == "seconds" and (gaps == step).mean() < 0.8:  # a clock that jitters
            even = _DAY / round(_DAY / step) if step < 1.5 * _DAY else step
            step = round(even) if even > 2 and abs(even / step - 1) < 0.02 else step
        self.step, months = float(f"{step:.6g}") if step % 1 else step, round(step / _MONTH)
        if self.unit == "seconds" and not self._unix:
            weekly = not (gaps % (7 * _DAY)).any()  # four weeks are no month
            if months and abs(step - months * _MONTH) < 3 * _DAY and not weekly:
                self.step, self.unit, step = months, "months", months * _MONTH
            elif step == _DAY and len(at) > 6:
                local = self._times[firsts].tz_localize(None) + np.timedelta64(1, "h")
                if np.is_busday(days := local.to_numpy("M8[D]")).all():
                    self.step, self.unit, step = 1, "business days", 1
                    gaps = np.busday_count(days[:-1], days[1:])
        steps, later = np.rint(gaps / step), cells.iloc[firsts[1:]]
        uneven = (steps == 0) | (abs(gaps / step - steps) > 0.25 + 0.02 * (steps - 1))
        _refuse(later, uneven, f"is off the step of {self.step:g} {self.unit}: resample the table")
        if self.unit == "counts" and re.fullmatch(r"(19|20)\d\d[.,]?\d\d", cells.iloc[0]):
            _refuse(later, steps > 40, "seems to be a year and its week or month: use dates")
        if steps.sum() > _MOST_SPREAD * len(at):
            _refuse(later, steps == steps.max(), "follows a gap, and gaps are most of the table")
        self._times = self._times[firsts]
        return np.append(0, steps.cumsum()).astype(np.int64)[places]

    @property
    def season(self) -> int:
        """The rows in a day, week or year, or for fast steps in an hour or a minute, or else 1."""
        periods = {"months": [12], "business days": [5], "counts": []}
        seconds = [_DAY, _HOUR, 60] if self.step < _DAY else [7 * _DAY, 364 * _DAY]
        sizes = (period / self.step for period in periods.get(self.unit, seconds))
        return next((round(n) for n in sizes if 2 <= n <= 1440 and abs(n - round(n)) < 0.01), 1)

    def after_last(self, steps: range) -> Any:
        """Return the times so many steps after the last, as numbers if the table has numbers."""
        last, offsets = self._times[-1], self._pandas.offsets
        if isinstance(self._times, np.ndarray):
            times = (last + np.array(steps) * self.step * (self._unix or 1)).round(9)
            return self._pandas.Index(times if (times % 1).any() else times.astype(np.int64))
        if self.unit == "months":
            day = 31 if self._times.is_month_end.all() else None
            shifts = [offsets.DateOffset(months=k * self.step, day=day) for k in steps]
        elif self.unit == "business days":
            shifts = [offsets.BusinessDay(k) for k in steps]
        else:
            shifts = [self._pandas.Timedelta(round(k * self.step * 1e6), "us") for k in steps]
        return self._pandas.DatetimeIndex([last + shift for shift in shifts])
