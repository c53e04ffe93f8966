"""Runs stopped in mid-epoch and resumed by other processes, on one rank and on two."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.cli.tiny import (
    TINY,
    TINY_GO,
    TINY_IMAGES,
    TINY_LSTM,
    TINY_SPEECH,
    assert_same_weights,
    metrics,
)
from tests.forks import forked_python
from tests.go.records import write_games
from tests.helpers import ROOT, threads
from tests.images import write_classes
from tests.speech import write_recordings
from torchnerv.serialization.checkpoint import Checkpoint

RECIPES = {
    "text": (*TINY, "model.dropout=0.3", "data.shuffle=true", "data.batch_size=3"),
    "speech": (*TINY_SPEECH, "model.dropout=0.3", "model.batch_norm=true", "data.batch_size=8"),
    "lstm": (*TINY_LSTM, "data.chunk_size=3"),
    "pictures": (*TINY_IMAGES, "data.batch_size=2", "model.pad=1", "model.dot=1e-4"),
    "go": (*TINY_GO, "data.batch_size=2", "model.depth=2"),
}
STOP = ("+callbacks.stop._target_=tests.cli.one_process.StopAt", "+callbacks.stop.step=11")


def run(commands, ranks):
    """Returns what the first rank printed."""
    commands = json.dumps([[*command, f"trainer.devices={ranks}"] for command in commands])
    shared = {"PYTHONPATH": ROOT, "MASTER_PORT": find_free_network_port(), "OMP_NUM_THREADS": 1}

    def rank(number):
        command = "-m", "tests.cli.one_process", commands
        return forked_python(*command, cwd=".", LOCAL_RANK=number, **shared)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(rank, range(ranks)))[0]  # noqa: RUF015


def first_runs():
    write_recordings()
    write_classes("images", 20, (8, 8))
    write_games()
    for name, recipe in RECIPES.items():
        steps = f"trainer.max_steps={32 if name in ('pictures', 'go') else 45}"
        yield ["train", *recipe, steps, f"output_dir={name}-unbroken"]
        yield ["train", *recipe, steps, f"output_dir={name}", *STOP]


def assert_resumes(ranks):
    for name in RECIPES:
        stopped = Checkpoint.read(name).contents
        (data,) = (state for key, state in stopped.items() if key.endswith("DataModule"))
        assert (data["train"]["batch"], data["train"]["world_size"]) == (11, ranks), name
    resume = [["train", f"checkpoint={name}", f"output_dir={name}"] for name in RECIPES]
    printed = run([[*command, "trainer.accelerator=cpu"] for command in resume], ranks)
    assert "the epoch restarts" not in printed.stderr
    for name in RECIPES:
        assert Checkpoint.read(name).contents["epoch"] >= 1
        assert_same_weights(name, f"{name}-unbroken")
        assert metrics(name) == metrics(f"{name}-unbroken")


def test_one_rank(cli):
    with threads(1):
        for command in first_runs():
            cli(*command)
    assert_resumes(1)


def test_two_ranks(cli):
    rng = np.random.default_rng(0)
    np.savez(
        "x", **{key: rng.normal(size=(n, 3)) for key, n in {"a": 1000, "b": 10, "c": 10}.items()}
    )
    np.savez("one", a=np.zeros((1, 3)))
    np.savez("y", a=0, b=1, c=0)
    speech = ["train", *TINY_SPEECH, "data.path=x.npz", "data.labels=y.npz", "trainer.max_epochs=1"]
    uneven = {
        "split": [*speech, "data.val_path=x.npz"],  # both ranks have some of the long utterance
        "idle": [*speech, "data.val_path=one.npz"],  # one has nothing to validate
        "padded": [
            "train",
            *TINY_LSTM,
            *speech[-3:],
            "data.val_path=x.npz",
            "data.batch_size=1",
            "data.chunk_size=143",
        ],
        "idle-lanes": ["train", *TINY, "data.val_fraction=0.01"],
        "halves": ["train", *TINY, "data.batch_size=3"],
    }
    run([*first_runs(), *([*command, f"output_dir={name}"] for name, command in uneven.items())], 2)
    for name in uneven:
        alone = json.loads(cli("evaluate", f"checkpoint={name}").out)
        assert metrics(name) == pytest.approx(alone, abs=1e-6)
    assert_resumes(2)

    with pytest.warns(UserWarning, match="the epoch restarts.*world_size"):
        cli("train", "checkpoint=halves", "trainer.max_epochs=1", "output_dir=alone")
    assert Checkpoint.read("alone").contents["global_step"] == 4 + 35
