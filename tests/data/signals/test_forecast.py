import numpy as np
import pandas as pd
import pytest
import torch

from torchnerv.data import ForecastDataModule
from torchnerv.data.signals import forecast
from torchnerv.errors import UserError


@pytest.fixture
def counting(tmp_path):
    """Each value is its row's number. Rows 50 to 59 are absent, and `late` begins at row 30."""
    frame = pd.DataFrame({name: np.arange(100.0) for name in ("t", "x", "late")})
    frame.loc[:29, "late"] = np.nan
    frame.drop(range(50, 60)).to_csv(file := tmp_path / "t.csv", index=False)
    keys = {"horizon": 3, "lookback": 5, "split": [70, 10, 20], "batch_size": 1}
    return lambda **options: ForecastDataModule(file, **keys | options)


def test_no_filled_value_is_a_target_and_no_input_is_from_the_future(counting):
    data = counting()
    expected = {
        "train": [*range(5, 50), *range(58, 68)],
        "val": range(70, 78),
        "test": range(80, 98),
    }
    for stage, origins in expected.items():
        found = torch.cat([batch["origins"] for batch in getattr(data, f"{stage}_dataloader")()])
        assert sorted(found.tolist()) == [*origins]
        batch = data.on_before_batch_transfer({"origins": found}, 0)
        assert (batch["inputs"] < found[:, None, None]).all()
        rows = (found[:, None] + torch.arange(3)).double()
        rows[(rows >= 50) & (rows < 60)] = torch.nan
        late = torch.where(found[:, None] > 30, rows, torch.nan)
        torch.testing.assert_close(batch["targets"], torch.stack([rows, late], 2), equal_nan=True)


def test_statistics_are_of_the_training_rows_own_values(counting):
    expected = [np.std([*range(first, 50), *range(60, 70)]) for first in (0, 30)]
    assert counting().statistics()[0].tolist() == pytest.approx(expected)
    with pytest.raises(UserError, match="late has no value in the training rows"):
        counting(split=[30, 10, 0]).statistics()


def test_validation_is_bounded_and_the_test_is_whole(counting, monkeypatch):
    monkeypatch.setattr(forecast, "_SERIES_IN_VALIDATION", 4)
    monkeypatch.setattr(forecast, "_FEWEST_IN_VALIDATION", 3)
    assert [len(counting().origins[stage]) for stage in ("val", "test")] == [3, 18]


def test_the_split_and_the_window_follow_from_the_table(counting):
    assert counting(split=[0.7, 0.1, 0.2]).split == [70, 10, 20]
    data = counting(split=None, lookback=None, horizon=20, season=7)
    assert (data.split, data.lookback, data.season) == ([60, 20, 20], 13, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": [90, 10, 1]}, "at most the 100 rows"),
        ({"split": [0.5, 0.2, 0.2]}, "shares that sum to 1"),
        ({"split": "val"}, "TRAIN,VAL,TEST"),
        ({"horizon": 11}, "the 10 val rows .* no window of 11 rows"),
        ({"horizon": 2001}, "over the limit of 2,000"),
        ({"season": 6}, "shorter than data.season"),
    ],
)
def test_what_is_refused(counting, options, message):
    with pytest.raises(UserError, match=message):
        counting(**options)
