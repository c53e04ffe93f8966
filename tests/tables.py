"""Small tables for the recipe `forecast`."""

from pathlib import Path

import numpy as np
import pandas as pd

TINY_FORECAST = (
    "experiment=forecast",
    "data.path=table.csv",
    "data.horizon=4",
    "data.lookback=30",
    "data.batch_size=16",
    "model.hidden_size=8",
    "trainer.accelerator=cpu",
    "output_dir=run",
)


def hourly(rows=300):
    """`load` has a daily wave, `wind` is noise, and `power` follows `wind` by four hours."""
    noise = np.random.default_rng(0).normal(size=(rows + 4, 2))
    columns = {
        "date": pd.date_range("2024-01-05", periods=rows, freq="h"),
        "load": 1200 + 300 * np.sin(np.arange(rows) * np.pi / 12) + 10 * noise[:rows, 0],
        "wind": noise[4:, 1],
        "power": 50 - 3 * noise[:rows, 1],
    }
    return pd.DataFrame(columns).round({"load": 2, "wind": 2, "power": 2})


def write_table(path="table.csv", rows=300):
    hourly(rows).to_csv(path, index=False)
    return Path(path)
