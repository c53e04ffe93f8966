import csv

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from torchnerv.tasks.prediction import write_labels
from torchnerv.utils.spreadsheet import csv_rows


def read(path, delimiter=","):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream, delimiter=delimiter))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text("a =+-@\r\n\t,;\"'\u2028"))
@example("a\r=1+1.png")
def test_any_text_is_one_cell_and_no_formula(tmp_path_factory, text):
    with csv_rows(path := tmp_path_factory.getbasetemp() / "cells.csv") as writer:
        writer.writerow([text, text])
    formula = text.strip().startswith(("=", "+", "-", "@"))
    assert read(path) == [[f"'{text}" if formula else text] * 2]


@pytest.mark.parametrize("separator", ";\t")
def test_another_separator_does_not_split_a_name(tmp_path, separator):
    with csv_rows(path := tmp_path / "a.csv") as writer:
        writer.writerow([f"a{separator}=1+1"])
    assert read(path, separator) == [[f"a{separator}=1+1"]]


def test_numbers_stay_numbers(tmp_path):
    with csv_rows(path := tmp_path / "a.csv") as writer:
        writer.writerows([[-1, "-2.5e-07", "-inf", "nan"], ["-1+1", "\ufeff=1", "\uff1d1", ""]])
    assert path.read_text("utf-8") == "-1,-2.5e-07,-inf,nan\n'-1+1,'\ufeff=1,'\uff1d1,\n"


def test_speech_keys_and_classes_are_text_and_nan_has_no_label(tmp_path):
    scores = [("k\r=1", 2, [torch.tensor([[0, 1], [torch.nan, 0]])])]
    write_labels(path := tmp_path / "a.csv", scores, ["a", "=b"], per_frame=True)
    assert read(path)[1:] == [["k\r=1", "0", "'=b"], ["k\r=1", "1", ""]]
    write_labels(path, scores, ["a", "=b"], per_frame=False)
    assert read(path)[1:] == [["k\r=1", ""]]
