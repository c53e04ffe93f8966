"""Tables as people save them, which also covers `table.py` and `times.py`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables import hourly
from torchnerv.data.signals import table
from torchnerv.data.signals.series import Series
from torchnerv.errors import UserError

CLEAN = hourly(400)
VALUES = CLEAN.iloc[:, 1:].to_numpy()
TEXT = CLEAN.to_csv(index=False)


@pytest.fixture(autouse=True)
def _in_a_folder_and_in_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "_CHUNK_CELLS", 700)


def read(text, **options):
    Path("t.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
    return Series("t.csv", **options)


def saved(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def of_times(times):
    return "time;x\n" + "".join(f"{time};{k}\n" for k, time in enumerate(times))


def following(series):
    return str(series.times.after_last(range(1, 2))[0])


def grouped(thousands, decimal):
    marks = str.maketrans({",": thousands, ".": decimal})
    return saved(sep=";", float_format=lambda x: f"{x:,.2f}".translate(marks))


SAVED = {
    "tabs": saved(sep="\t"),
    "bars": saved(sep="|"),
    "decimal commas": saved(sep=";", decimal=","),
    "quoted decimal commas": saved(decimal=","),
    "1,234.5": saved(float_format="{:,.2f}".format),
    "1.234,5": grouped(".", ","),
    "1 234,5": grouped("\xa0", ","),
    "1'234.5": grouped("'", "."),
    "all quoted": saved(quoting=1),
    "BOM and CRLF": "\ufeff" + saved(lineterminator="\r\n"),
    "title": "2024 report; north, all sites\nExported,2024-02-01\n\n" + TEXT,
    "padded title": "Report,,,\n,,,\n" + TEXT,
    "a title that is a number": "2024\n" + TEXT,
    "a title as wide as the table": "Report, north, all, 2024\n" + TEXT.replace("date", "when"),
    "ids": saved(CLEAN.set_axis([f"INV-{k}" for k in range(1000, 1400)]).reset_index(names="id")),
    "empty rows and columns": TEXT.replace("\n", ",,\n,,,,,\n\n"),
    "spaces": TEXT.replace(",", " , "),
    "an index": CLEAN.to_csv(),
    "no name for the times": TEXT.removeprefix("date"),
    "times last": saved(CLEAN[["load", "wind", "power", "date"]]),
    "a column of text": saved(CLEAN.assign(site="North; 2nd hall")),
    "shuffled": saved(CLEAN.sample(frac=1, random_state=0)),
    "rows repeated": saved(pd.concat([CLEAN, CLEAN[5:9]])),
    "date and clock": saved(date_format="%d.%m.%Y@%H:%M")
    .replace("@", ",")
    .replace("e,", "e,at,", 1),
} | {
    form: saved(date_format=form)
    for form in (
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%Y/%m/%d %H:%M:%S",
        "%a, %d %B %Y %H:%M",
        "%b %d, %Y %H:%M",
        "%d-%b-%y %H:%M",
        "%Y%m%d %H:%M",
        "%Y%m%d%H%M",
        "%Y%m%dT%H%M%S",
    )
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it(how):
    series = read(SAVED[how])
    assert series.columns == ["load", "wind", "power"]
    np.testing.assert_allclose(series.values, VALUES, rtol=1e-15)
    assert (following(series), series.times.season) == ("2024-01-21 16:00:00", 24)


def berlin(start, step, rows=40):
    return pd.date_range(start, periods=rows, freq=step, tz="Europe/Berlin")


def dates(step, form="%Y-%m-%d"):
    return pd.date_range("2020-01-01", periods=30, freq=step).strftime(form)


@pytest.mark.parametrize(
    ("times", "step", "season", "after"),
    [
        (dates("MS"), (1, "months"), 12, "2022-07-01 00:00:00"),
        (dates("ME"), (1, "months"), 12, "2022-07-31 00:00:00"),
        (dates("MS", "%b-%y"), (1, "months"), 12, "2022-07-01 00:00:00"),
        (dates("MS", "%B %Y"), (1, "months"), 12, "2022-07-01 00:00:00"),
        (dates("MS", "%Y%m"), (1, "months"), 12, "2022-07-01 00:00:00"),
        (dates("MS", "%YM%m"), (1, "months"), 12, "2022-07-01 00:00:00"),
        (pd.period_range("2020", periods=9, freq="Q"), (3, "months"), 4, "2022-04-01 00:00:00"),
        (dates("YS"), (12, "months"), 1, "2050-01-01 00:00:00"),
        (dates("B")[:28], (1, "business days"), 5, "2020-02-10 00:00:00"),
        (dates("D"), (86400, "seconds"), 7, "2020-01-31 00:00:00"),
        (dates("W"), (604800, "seconds"), 52, "2020-08-02 00:00:00"),
        (dates("28D"), (2419200, "seconds"), 13, "2022-04-20 00:00:00"),
        (berlin("2024-10-26", "h"), (3600, "seconds"), 24, "2024-10-27 15:00:00+01:00"),
        (berlin("2024-03-01", "D"), (86400, "seconds"), 7, "2024-04-10 00:00:00+02:00"),
        (berlin("2020-01-01", "MS"), (1, "months"), 12, "2023-05-01 00:00:00+02:00"),
        (berlin("2020-01-01", "ME"), (1, "months"), 12, "2023-05-31 00:00:00+02:00"),
        (range(1_700_000_000, 1_700_009_000, 900), (900, "seconds"), 96, "1700009000"),
        (range(1_700_000_000_000, 1_700_000_009_000, 1000), (1, "seconds"), 60, "1700000009000"),
        (
            [1_700_000_000 + 60 * k + k * k % 5 for k in range(41)],
            (60, "seconds"),
            1440,
            "1700002460",
        ),
        (range(1990, 2020), (1, "counts"), 1, "2020"),
        ([f"0,{k}" for k in range(1, 9)], (0.1, "counts"), 1, "0.9"),
    ],
)
def test_steps_and_what_follows(times, step, season, after):
    series = read(of_times(times))
    assert (series.times.step, series.times.unit, series.times.season) == (*step, season)
    assert series.values[:, 0].tolist() == [*range(len(times))]
    assert following(series) == after


def test_local_times_through_daylight_saving_are_refused_or_numbered():
    text = of_times(berlin("2024-10-26", "h").tz_localize(None))
    with pytest.raises(UserError, match=r"lines 28 and 29 have the same time.*clocks went back"):
        read(text)
    assert read(text, time=[]).values.tolist() == [[k] for k in range(40)]


def test_day_and_month_are_told_by_the_column_or_by_a_key():
    text = of_times(dates("MS", "%d/%m/%Y"))
    with pytest.raises(UserError, match=r"line 3: the time '01/02/2020' .* data\.date_order"):
        read(text)
    assert read(text, date_order="dmy").times.unit == "months"


@pytest.mark.parametrize(
    ("mark", "own", "other"), [(".", "point", "comma"), (",", "comma", "point")]
)
def test_a_fraction_or_thousands_are_told_by_the_file_or_by_a_key(mark, own, other):
    text = "t;x\n" + "".join(f"{k};1{mark}234\n" for k in range(500))
    with pytest.raises(UserError, match=rf"line 2: '1\{mark}234' .* data\.decimal"):
        read(text)
    assert read(text, decimal=own).values[0, 0] == 1.234
    assert read(text, decimal=other).values[0, 0] == 1234
    assert read(f"{text}500;0{mark}125").values[0, 0] == 1.234
    assert read(f"{text}500;1{mark}234{mark}567").values[0, 0] == 1234


def with_cell(line, column, cell):
    rows = [row.split(",") for row in TEXT.splitlines()]
    rows[line - 1][column] = cell
    return "\n".join(map(",".join, rows))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (with_cell(390, 2, "offline"), {}, "line 390: wind is 'offline'.*data.missing"),
        (with_cell(2, 2, "inf"), {}, "line 2: wind is 'inf'"),
        (with_cell(9, 2, '"0,5"'), {}, "line 9: wind is '0,5'"),
        (with_cell(142, 2, "0,5"), {}, "line 142 has a cell under no name"),
        (with_cell(9, 2, "0,5,6,7"), {}, "line 9"),
        (with_cell(9, 0, ""), {}, "line 9: the time '' is missing"),
        (with_cell(9, 0, "soon"), {}, "line 9: the time 'soon' is no date"),
        (with_cell(2, 0, "soon"), {}, "line 1 or 2 may be the header"),
        (TEXT.replace("\n", "\n-,kW,m/s,kW\n", 1), {}, "a row of units"),
        (TEXT + "Total,1,2,3", {}, "line 402: the time 'Total' is no date"),
        (saved(CLEAN.assign(date=range(45_000, 45_400))), {}, "45000 .* serial date"),
        (of_times(pd.date_range("2021", "2022")[:-1].strftime("%b %d")), {}, "four digits"),
        (of_times(pd.date_range("1960", "1990", freq="MS").strftime("%b-%y")), {}, "four digits"),
        (of_times([202350, 202351, 202352, 202401]), {}, "'202401' seems to be a year and its"),
        ("id,created,x\n1,1700000060,5\n2,1700000000,6\n", {}, "data.time"),
        ("Sales\n" + saved(header=False), {}, "no header"),
        ("when,load\n-,kW\n2024-01-01,5\n2024-01-02,6\n", {}, "a row of units"),
        (saved(CLEAN[:99], date_format="%d/%m/%Y %H:%M"), {}, "data.date_order=dmy"),
        (with_cell(9, 0, "2024-01-05 07:30:00"), {}, "line 9: .* off the step of 3600 seconds"),
        (with_cell(9, 0, "2042-01-05 07:00:00"), {}, "line 9: .* follows a gap"),
        (with_cell(9, 0, "2024-01-05 06:00:00"), {}, "lines 8 and 9 have the same time"),
        (with_cell(1, 2, "load"), {}, "several columns named 'load'"),
        (saved(CLEAN.assign(share="12%")), {}, "line 2: share is '12%'"),
        (saved(CLEAN.iloc[:, 1:]), {}, "data.time"),
        (saved(header=False), {}, "no header"),
        ("", {}, "no header"),
        (TEXT, {"targets": ["sun"]}, "no column named 'sun'"),
        (TEXT, {"targets": ["date"]}, "date is no column of numbers"),
        (TEXT, {"decimal": "dot"}, "data.decimal"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 60 else "",
)
def test_a_fault_is_named(text, options, message):
    with pytest.raises(UserError, match=message):
        read(text, **options)


def test_the_keys():
    series = read(with_cell(9, 2, "off"), missing=["off"], columns=["WIND"], targets="Power")
    assert (series.columns, series.targets) == (["wind", "power"], [1])
    assert np.argwhere(~series.known).tolist() == [[7, 0]]
    assert not read(with_cell(9, 2, "-999.0"), missing=[-999]).known[7, 1]
    assert following(read(saved(CLEAN.iloc[:, 1:]), time=[])) == "401"
    assert read("x\n1,5\n2,5\n3\n", time=[]).values.tolist() == [[1.5], [2.5], [3]]
    text = "year,month,x\n2020,11,5\n2020,12,6\n2021,1,7\n"
    assert following(read(text, time=["year", "month"])) == "2021-02-01 00:00:00"
    assert read(TEXT.replace("wind", "°C"), encoding="cp1252").columns[1] == "°C"
    with pytest.raises(UserError, match=r"data\.encoding"):
        Series("t.csv")
    assert "left out: site" in str(read(SAVED["a column of text"]))


def test_a_first_column_that_starts_late_is_not_taken_for_a_title():
    frame = CLEAN.assign(wind=CLEAN["wind"][100:], power=CLEAN["power"][100:])
    series = read(saved(frame[["wind", "load", "power", "date"]]))
    assert series.known.sum(0).tolist() == [300, 400, 300]


def test_names_that_are_numbers():
    assert read(TEXT.replace("load,wind,power", "101,0.5,2024")).columns == ["101", "0.5", "2024"]


def test_a_table_over_the_limit(monkeypatch):
    monkeypatch.setattr(table, "MAX_CELLS", 1000)
    with pytest.raises(UserError, match="over the limit of 1,000 cells"):
        read(TEXT)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sets(st.integers(1, 38), max_size=8), st.sets(st.integers(1, 39)), st.integers(0, 99))
def test_a_missing_value_is_the_one_before_it(tmp_path_factory, gaps, empty, seed):
    frame, file = CLEAN[:40].copy(), tmp_path_factory.mktemp("t") / "t.csv"
    frame.loc[[*empty], "wind"] = np.nan
    frame.drop([*gaps]).sample(frac=1, random_state=seed).to_csv(file, index=False)
    expected, series = frame.drop([*gaps]).reindex(range(40)).iloc[:, 1:], Series(file)
    np.testing.assert_allclose(series.values, expected.ffill(), rtol=1e-15)
    np.testing.assert_array_equal(series.known, expected.notna())
