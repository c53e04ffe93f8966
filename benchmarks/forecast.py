"""The whole `torchnerv train experiment=forecast` on ETTh1, at a horizon of 96 hours.

python benchmarks/forecast.py ETTh1.csv --plot docs/forecast.png
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from measure import print_table, processor, verdict

import torchnerv

SPLIT, HORIZON = [8640, 2880, 2880], 96
MOST_ERROR, MOST_SECONDS = 0.365, 300


def plot(table: Path, run: str, file: Path) -> None:
    """Draw the first window of the test rows, for two of the columns."""
    model, frame, origin = torchnerv.load(run), pd.read_csv(table, index_col=0), sum(SPLIT[:2])
    window = torch.tensor(frame[origin - model.lookback : origin].to_numpy())
    forecast = pd.DataFrame(model(window[None])[0].detach().numpy(), columns=model.targets)
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    panels, hours = figure.subplots(2, sharex=True), range(-168, HORIZON)
    for axes, name in zip(panels, ("HUFL", "LUFL"), strict=True):
        axes.plot(hours, frame[name].iloc[origin - 168 : origin + HORIZON], label="measured")
        axes.plot(forecast[name], label="forecast")
        axes.set_ylabel(f"load {name}")
    panels[1].set_xlabel("hours since the first test row of ETTh1")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(file, dpi=90)


def row(table: Path, seed: int, file: Path | None) -> list[object]:
    keys = [f"data.path={table}", f"data.horizon={HORIZON}", f"data.split={SPLIT}", f"seed={seed}"]
    command = [sys.executable, "-m", "torchnerv", "train", "experiment=forecast", *keys]
    with tempfile.TemporaryDirectory() as run:
        start = time.perf_counter()
        subprocess.check_output([*command, "trainer.accelerator=cpu", f"output_dir={run}"])
        seconds = time.perf_counter() - start
        metrics = json.loads(Path(run, "metrics.json").read_text())
        if file:
            plot(table, run, file)
    names = ("val/mse", "test/mse", "test/mse_last_value", "test/mse_last_season")
    goal = (
        f"{MOST_ERROR} {verdict(metrics['test/mse'] <= MOST_ERROR)}; "
        f"{MOST_SECONDS} s {verdict(seconds <= MOST_SECONDS)}"
    )
    return [seed, f"{seconds:.0f}", *(f"{metrics[name]:.4f}" for name in names), goal]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="draw a forecast of the first seed's model")
    given = parser.parse_args()
    print_table(
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        ["seed", "s", "val/mse", "test/mse", "last value", "last day", "targets"],
        [row(given.table, seed, None if seed else given.plot) for seed in range(given.seeds)],
    )


if __name__ == "__main__":
    main()
