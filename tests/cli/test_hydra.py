"""Hydra's flags, which fail here if a private name of it moves, and mistyped keys."""

import argparse
import pickle
from pathlib import Path

import pytest
import yaml
from hydra._internal.utils import get_args_parser

from tests.cli.tiny import TINY
from torchnerv.cli.hydra_app import make_parser
from torchnerv.data.buffers.seeds import RUN_SEED
from torchnerv.serialization.checkpoint import Checkpoint


def experiment(text):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(f"# @package _global_\n{text}")
    return "-cd", "mine", "experiment=own"


def warnings(printed):
    return [line for line in printed.err.splitlines() if line.startswith("warning: nothing reads")]


def test_the_flags_are_hydras(monkeypatch):
    def flags(parser):
        return {(a.dest, *a.option_strings): (a.nargs, a.choices) for a in parser._actions}

    ours = make_parser("train")
    assert all(isinstance(action.help, str) for action in ours._actions)
    monkeypatch.setattr(argparse.ArgumentParser, "_check_help", lambda *_: None, raising=False)
    assert flags(ours) == flags(get_args_parser())


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--cfg job seed=7", "seed: 7"),
        ("seed=7 -c job trainer.devices=3", "devices: 3"),
        ("--cfg job --resolve -p name", "char_rnn"),
        ("--cfg hydra hydra/launcher=slurm", "timeout_min: 240"),
        ("--info defaults", "experiment/char_rnn"),
        ("--hydra-help", "--config-dir,-cd"),
        ("--version", "Hydra 1.3"),
        ("-cn sample --cfg job", "temperature"),
        ("-sc install=bash", "hydra_bash_completion"),
    ],
)
def test_a_flag_shows(cli, arguments, shown):
    assert shown in cli("train", *arguments.split()).out
    assert not Path("runs").exists()


def test_configs_of_your_own(cli, train, refused):
    train(*experiment("seed: 5"))
    assert Checkpoint.read("run").section("seed", False) == 5
    copied = cli("train", "-cp", Path("run").absolute(), "-cn", "config", "output_dir=copy")
    assert (Checkpoint.read("copy").section("seed", False), warnings(copied)) == (5, [])
    assert "there is no folder" in refused(train, "--config-dir", "missing")
    assert "--resolve needs" in refused(train, "--resolve")


@pytest.mark.filterwarnings("ignore:Experimental rerun")
def test_a_pickled_job_runs_again(cli, train, monkeypatch):
    from hydra.core.hydra_config import HydraConfig

    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # a rerun leaves its config there
    train()
    keep = "+hydra.callbacks.keep._target_=hydra.experimental.callbacks.PickleJobInfoCallback"
    first = cli("sample", "checkpoint=run", "seed=1", keep, "hydra.output_subdir=kept").out
    assert pickle.loads(Path("kept/config.pickle").read_bytes()).seed == 1
    assert cli("sample", "--experimental-rerun", "kept/config.pickle").out == first


def test_the_runs_seed_ends_with_the_command(train):
    before = RUN_SEED.get()
    train("seed=41")
    assert RUN_SEED.get() == before != 41


def test_a_key_that_nothing_reads(cli, train):
    (line,) = warnings(train(*experiment("optimiser: {lr: 0.02, again: '${optimiser.lr}'}")))
    assert line.endswith("key optimiser, so it has no effect. The nearest known key is optimizer")
    for command, key, meant in (
        ("evaluate", "+traner.devices=1", "trainer"),
        ("sample", "+temp=0", "temperature"),
    ):
        (line,) = warnings(cli(command, "checkpoint=run", key))
        assert line.endswith(f"is {meant}")


def test_a_key_that_is_interpolated_is_read(cli):
    own = {
        "rate": 0.01,
        "sizes": {"wide": 8},
        "decay": 0.9,
        "every": 2,
        "minutes": 5,
        "HOME": 1,
        "path": "unread",
        "optimizer": {"lr": "${rate}", "alpha": "${oc.select:decay,0.5}"},
        "model": {"embedding_size": "${..sizes.wide}"},
        "scheduler": {"step_size": "${ every }"},
        "callbacks": {"progress": {"unit": "${oc.env:HOME,x} ${data.path} \\${path}"}},
        "hydra": {"sweep": {"subdir": "${minutes}"}},
    }
    printed = cli("train", *TINY, *experiment(yaml.safe_dump(own)), "scheduler.gamma=0.9")
    assert [line.split()[5] for line in warnings(printed)] == ["HOME,", "path,"]


@pytest.mark.parametrize(
    ("argument", "nearest", "addable"),
    [
        ("optimiser.lr=0.1", "optimizer.lr", False),
        ("lr=0.1", "optimizer.lr", False),
        ("max_steps=1", "trainer.max_steps", False),
        ("data.batchsize=3", "data.batch_size", False),
        ("experimnt=go", "experiment", False),
        ("trainer.min_steps=3", "trainer.max_steps", True),
        ("trainer.min_epochs=3", "trainer.max_epochs", True),
    ],
)
def test_a_key_that_does_not_exist(train, refused, argument, nearest, addable):
    key = argument.partition("=")[0]
    line = refused(train, argument, "another.typo=1")
    assert f"there is no key {key}: the nearest is {nearest}," in line
    assert (f"+{key}=" in line) == addable
