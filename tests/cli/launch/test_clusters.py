"""Ranks and jobs that something else than Lightning starts."""

import contextlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.cli.commands.test_export_onnx import ALEXNET
from tests.cli.tiny import (
    TINY,
    TINY_BINARY_SPEECH,
    TINY_GO,
    TINY_IMAGES,
    TINY_LSTM,
    TINY_SPEECH,
    logged,
    metrics,
)
from tests.effects import TINY_EFFECT, write_pair
from tests.forks import forked_python
from tests.helpers import ROOT
from tests.stored.write import write_data
from tests.tables import TINY_FORECAST, write_table
from tests.words import TINY_SPOTTER, write_words
from torchnerv.cli.main import config_folder
from torchnerv.serialization.checkpoint import Checkpoint

EXPERIMENTS = {
    "char_rnn": TINY,
    "char_rnn_tuned": TINY,
    "speech_dnn": TINY_SPEECH,
    "speech_dnn_binary": TINY_BINARY_SPEECH,
    "speech_lstm": TINY_LSTM,
    "binary_cnn": TINY_IMAGES,
    "binary_net": TINY_IMAGES,
    "cifar10": TINY_IMAGES,
    "alexnet": (*TINY_IMAGES, *ALEXNET),
    "go": TINY_GO,
    "effect": TINY_EFFECT,
    "forecast": TINY_FORECAST,
    "spotter": (*TINY_SPOTTER, "data.path=words/manifest.csv"),
}


def test_every_experiment_on_two_nodes_under_torchrun(cli):
    assert EXPERIMENTS.keys() == {path.stem for path in config_folder().glob("experiment/*")}
    write_data()
    write_pair()
    write_table()
    Path("words").mkdir()
    with contextlib.chdir("words"):
        write_words()
    commands = [
        ["train", *(k for k in keys if "output_dir" not in k), f"experiment={name}"]
        for name, keys in EXPERIMENTS.items()
    ]
    commands = json.dumps([[*command, "trainer.max_steps=3"] for command in commands])
    meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}")

    def node(rank):
        launcher = ("-m", "torch.distributed.run", *meeting, f"--node-rank={rank}")
        command = *launcher, "-m", "tests.cli.one_process", commands
        return forked_python(*command, cwd=".", PYTHONPATH=ROOT)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(node, range(2)))
    folders = list(Path("runs").iterdir())
    assert len(folders) == len(EXPERIMENTS)
    for folder in folders:
        assert len(Checkpoint.read(folder).contents["torchnerv"]["ranks"]) == 2
        alone = json.loads(cli("evaluate", f"checkpoint={folder}").out)
        assert metrics(folder) == pytest.approx(alone, abs=1e-6)


def test_what_would_split_the_ranks_is_refused(train, refused, monkeypatch):
    place = {"RANK": 0, "GROUP_RANK": 0, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2}
    for name, value in (place | {"TORCHELASTIC_RUN_ID": "x"}).items():
        monkeypatch.setenv(name, str(value))
    assert "give a seed" in refused(train, "seed=null")
    assert "does not match the world size" in refused(train, "trainer.devices=3")


def test_the_slurm_preset_asks_for_a_task_for_each_rank(train, refused, tmp_path, monkeypatch):
    for name in ("sbatch", "srun"):
        (fake := tmp_path / name).write_text(
            '#!/bin/sh\ncp "$1" submitted.sh\necho full >&2\nexit 1'
        )
        fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    line = refused(train, "hydra/launcher=slurm", "trainer.devices=8", "trainer.num_nodes=2")
    assert line.endswith("cannot submit the job: full")
    wanted = {"nodes=2", "ntasks-per-node=8", "gpus-per-node=8", "requeue", "signal=USR2@120"}
    assert wanted <= set(re.findall(r"#SBATCH --(.*)", Path("submitted.sh").read_text()))


def test_tensorboard_comes_beside_the_csv(train):
    train("logger=tensorboard", "trainer.log_every_n_steps=2")
    (events,) = Path("run/tensorboard").glob("events.*")
    assert b"train/loss" in events.read_bytes()
    assert list(logged("run", "train/loss")) == [1, 3]


def test_a_preset_leaves_a_resumed_runs_limits(cli, train):
    train("trainer.val_check_interval=3")
    cli("train", "checkpoint=run", "output_dir=run", "trainer=bf16", "trainer.max_steps=6")
    elsewhere = ("trainer=gpu", "trainer.accelerator=cpu", "trainer.max_steps=7")
    cli("train", "checkpoint=run", "output_dir=run", *elsewhere)
    trainer = Checkpoint.read("run").section("trainer", trust=False)
    assert (trainer["precision"], trainer["val_check_interval"]) == ("bf16-mixed", 3)
