"""Arguments of Lightning's trainer, and its callbacks, given on the command line."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from tests.cli.runs.test_faults import fault, saved_step
from tests.cli.tiny import logged, metrics

PROFILER = "+trainer.profiler._target_=lightning.pytorch.profilers.SimpleProfiler"


def callback(name, *options):
    options = (f"_target_=lightning.pytorch.callbacks.{name}", *options)
    return [f"+callbacks.x.{option}" for option in options]


@pytest.fixture(autouse=True)
def _not_left_deterministic():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "keys",
    [
        ["+trainer.limit_val_batches=0"],
        ["+trainer.limit_val_batches=1", "data.val_fraction=0.3"],
        ["+trainer.limit_train_batches=3"],
        ["+trainer.overfit_batches=1", "data.val_fraction=0.3"],
        ["+trainer.min_steps=9", "trainer.val_check_interval=3"],
        ["+trainer.deterministic=true"],
        ["trainer.strategy={_target_:lightning.pytorch.strategies.SingleDeviceStrategy}"],
        ["+trainer.plugins=[{_target_:lightning.pytorch.plugins.Precision}]"],
        callback("ModelCheckpoint", "monitor=val/loss"),
        callback("Timer", "duration=00:01:00:00"),
        callback("GradientAccumulationScheduler", "scheduling={0:2}"),
        callback("WeightAveraging"),
    ],
    ids=lambda keys: keys[0].rpartition(".")[2],
)
def test_the_metrics_are_the_last_checkpoints(cli, train, keys):
    train(*keys)
    assert saved_step() == 4
    assert json.loads(cli("evaluate", "checkpoint=run").out) == metrics("run")


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        (["+trainer.profiler=simple"], "FIT Profiler Report"),
        ([PROFILER], "FIT Profiler Report"),
        (callback("ModelSummary"), "Trainable params"),
        (callback("EarlyStopping", "monitor=val/loss", "verbose=true"), "val/loss improved"),
        (callback("TQDMProgressBar"), "Validation DataLoader"),
    ],
)
def test_a_report_is_shown(train, keys, shown):
    assert shown in "".join(train(*keys))


def test_the_rate_is_logged(train):
    train(*callback("LearningRateMonitor"), "trainer.log_every_n_steps=2")
    assert set(logged("run", "lr-RMSprop").values()) == {0.002}


def test_a_dry_run_leaves_the_folder_free(train):
    assert "val/loss" in train("+trainer.fast_dev_run=true").out
    assert not Path("run/checkpoints").exists()
    train()
    assert saved_step() == 4


def test_the_command_to_go_on_trusts_the_trainers_classes(cli, train, capsys):
    with pytest.raises(SystemExit, match="130"):
        train(PROFILER, *fault("SIGINT", 1))
    cli(*shlex.split(capsys.readouterr().err.rpartition("torchnerv ")[2]))
    assert saved_step() == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["+trainer.barebones=true"], "give logger=null callbacks=null"),
        (["+trainer.callbacks=[]"], "+callbacks.NAME._target_"),
        (["+trainer.limit_train_batches=0.01"], "0.01 * 18 < 1"),
        (["trainer.strategy=ddp_spawn"], "Use trainer.strategy=ddp"),
        (["+trainer.plugins._target_=lightning.pytorch.plugins.AsyncCheckpointIO"], "be whole"),
        (["+callbacks.x.patience=2"], "callbacks.x._target_ must name"),
        (callback("EarlyStopping", "monitor=val_loss"), "`val_loss` which is not available"),
        (callback("ModelCheckpoint", "save_last=true"), "write over the run's own last.ckpt"),
        (callback("ModelPruning", "pruning_fn=l1_unstructured"), "renames the weights"),
        (callback("BackboneFinetuning"), "has a `backbone`"),
        ([*callback("LearningRateMonitor"), "logger=null"], "has no logger"),
        ([*callback("Timer"), "trainer.max_time=00:01:00:00"], "give only one"),
    ],
)
def test_what_cannot_work_is_one_line(train, refused, keys, message):
    assert message in refused(train, *keys)
    assert not Path("run/checkpoints").exists()
