import csv
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from matplotlib.figure import Figure

import torchnerv
from tests.cli.tiny import CORPUS, OWN, TINY, TRUSTED
from torchnerv.cli.main import main


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(CORPUS, "utf-8")


@pytest.fixture(autouse=True, scope="package")
def _each_curve_drawn_once():
    """Many runs have the same losses, and drawing them takes as long as the run."""
    savefig, drawn = Figure.savefig, {}

    def save_or_copy(figure, file, **options):
        lines = tuple(line.get_xydata().tobytes() for line in figure.axes[0].lines)
        if lines and lines in drawn:
            file.write_bytes(drawn[lines])
        else:
            savefig(figure, file, **options)
            drawn[lines] = file.read_bytes()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", save_or_copy)
        yield


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["torchnerv", *map(str, arguments)])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr()

    return run


@pytest.fixture
def train(cli):
    return lambda *arguments: cli("train", *TINY, *arguments)


@pytest.fixture
def refused():
    """Checks that a command stops with one line, and returns it."""

    def run(command, *arguments):
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        (line,) = stop.value.code.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture
def fit(cli, monkeypatch):
    """Trains a model of the user's on their data, for two steps, and returns it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # it is slow

    def run(model, data, *keys, loss="torch.nn.CrossEntropyLoss", load=True, **options):
        Path("mine/experiment").mkdir(parents=True, exist_ok=True)
        experiment = {
            "defaults": [{"override /model": None}, {"override /data": None}],
            "model": {"_target_": f"{OWN}.{model}"},
            "data": {"_target_": data if "." in data else f"{OWN}.{data}", **options},
            "task": {"_target_": "torchnerv.tasks.Task"},
            "loss": {"_target_": loss},
        }
        Path("mine/experiment/e.yaml").write_text(f"# @package _global_\n{yaml.dump(experiment)}")
        short = ("trainer.max_steps=2", "trainer.accelerator=cpu", "output_dir=run")
        cli("train", "--config-dir", "mine", "experiment=e", *short, *keys)
        return torchnerv.load("run", trust_checkpoint=True).requires_grad_(False) if load else None

    return run


@pytest.fixture
def predict(cli):
    """Returns the header and the numbers of a table, or an array. Keeps what was said."""

    def run(output, *keys):
        run.said = cli("predict", *TRUSTED, f"output={output}", "overwrite=true", *keys).err
        if output.endswith(".npy"):
            return torch.from_numpy(np.load(output))
        header, *rows = csv.reader(Path(output).read_text().splitlines())
        return header, torch.tensor([[float(cell or -1) for cell in row] for row in rows])

    return run
