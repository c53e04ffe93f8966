"""Training that is cut short, and the same command given again."""

import errno
import os
import signal
from pathlib import Path

import lightning
import pytest
import torch

from tests.cli.tiny import TINY, TINY_IMAGES, assert_same_weights, logged, metrics
from tests.forks import forked_python
from tests.helpers import ROOT, python
from tests.images import write_classes
from torchnerv.serialization.checkpoint import Checkpoint

OPTIONS = ("model.dropout=0.3", "data.shuffle=true", "trainer.log_every_n_steps=2")


class Fault(lightning.Callback):
    """Strikes before the batch of that number, counted over all epochs, on the last rank."""

    def __init__(self, kind, batch):
        self.kind, self.batch = kind, batch

    def on_train_batch_start(self, trainer, task, *_):
        last = trainer.global_rank + 1 == trainer.world_size
        if last and trainer.fit_loop.epoch_loop.total_batch_idx == self.batch:
            if self.kind == "crash":
                raise SystemExit(9)
            if self.kind == "NaN weight":
                next(task.parameters()).detach().fill_(torch.nan)
            else:
                signal.raise_signal(getattr(signal, self.kind))


def fault(kind, batch):
    keys = {"_target_": "tests.cli.runs.test_faults.Fault", "kind": kind, "batch": batch}
    return [f"+callbacks.fault.{key}={value}" for key, value in keys.items()]


def saved_step(folder="run"):
    return Checkpoint.read(folder).contents["global_step"]


@pytest.mark.parametrize(
    ("kind", "batch", "saved", "keys"),
    [
        ("crash", 7, 3, ["callbacks.checkpoints.every_steps=3"]),
        ("crash", 19, 9, ["callbacks.checkpoints.every_steps=3"]),  # an epoch's end
        ("crash", 22, 10, ["callbacks.checkpoints.every_minutes=0"]),
        ("crash", 7, 3, ["trainer.val_check_interval=5"]),  # between two updates
        ("SIGTERM", 4, 3, []),
        ("SIGTERM", 17, 9, []),
    ],
)
def test_the_same_command_goes_on(train, kind, batch, saved, keys):
    keys = (*OPTIONS, *keys, "trainer.max_steps=14", "trainer.accumulate_grad_batches=2")
    train(*keys, "output_dir=unbroken")
    with pytest.raises(SystemExit, match="9" if kind == "crash" else "143"):
        train(*keys, *fault(kind, batch))
    assert saved_step() == saved
    with Path("run/metrics.csv").open("a") as history:
        history.write("1,")  # as a kill can leave it
    assert f"goes on from step {saved}" in train(*keys).err
    assert_same_weights("run", "unbroken")
    assert metrics("run") == metrics("unbroken")
    assert logged("run", "train/loss").items() <= logged("unbroken", "train/loss").items()


def test_the_same_command_after_the_end_trains_nothing(cli):
    write_classes("images")
    cli("train", *TINY_IMAGES, "trainer.max_epochs=1", "output_dir=first")
    command = ("train", *TINY_IMAGES, "trainer.max_epochs=1", "seed=null", "init_from=first")
    cli(*command)
    before, figures = Path("run/checkpoints/last.ckpt").read_bytes(), metrics("run")
    Path("run/metrics.json").unlink()
    assert "finished at step 4" in cli(*command).err
    assert (Path("run/checkpoints/last.ckpt").read_bytes(), metrics("run")) == (before, figures)


def test_a_cut_off_checkpoint(train, refused):
    keys = (*OPTIONS, "trainer.max_steps=8", "trainer.val_check_interval=3")
    train(*keys, "output_dir=unbroken")
    with pytest.raises(SystemExit):
        train(*keys, *fault("crash", 7))
    os.truncate(last := Path("run/checkpoints/last.ckpt"), 1000)
    assert "is cut off, or is no checkpoint. Move it away to go on from best" in refused(
        train, *keys
    )
    last.unlink()
    assert Checkpoint.read("run").path.name == "best.ckpt"
    train(*keys)
    assert_same_weights("run", "unbroken")


def test_a_full_disk(train, refused, monkeypatch):
    save = lightning.Trainer.save_checkpoint

    def until_full(trainer, path, **options):
        save(trainer, path, **options)
        if trainer.global_step > 2:
            os.truncate(path, 1000)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(lightning.Trainer, "save_checkpoint", until_full)
    line = refused(train, "trainer.max_steps=9", "callbacks.checkpoints.every_steps=2")
    assert "cannot write run/checkpoints/last.ckpt (No space left on device)" in line
    assert ([p.name for p in Path("run/checkpoints").iterdir()], saved_step()) == (["last.ckpt"], 2)


@pytest.mark.parametrize(("every", "sign"), [(4, "weights are"), (6, "train/loss is")])
def test_nan_stops_training_and_is_never_saved(train, refused, every, sign):
    keys = ("trainer.max_steps=100", f"callbacks.checkpoints.every_steps={every}")
    assert f"{sign} not finite at step" in refused(train, *keys, *fault("'NaN weight'", 6))
    assert saved_step() == every
    assert all(weight.isfinite().all() for weight in Checkpoint.read("run").weights.values())


@pytest.mark.parametrize(("kind", "saved"), [("SIGKILL", [4]), ("SIGTERM", range(6, 11))])
def test_a_signal_to_one_of_two_ranks(kind, saved):
    """They hear of it by the next logging step."""
    keys = ("trainer.devices=2", "trainer.max_steps=50", "callbacks.checkpoints.every_steps=4")
    command = ("-m", "torchnerv", "train", *TINY, *keys, *fault(kind, 5))
    ended = forked_python(*command, cwd=".", check=False, PYTHONPATH=ROOT)
    assert (
        "error: another rank has stopped" if kind == "SIGKILL" else "Terminated"
    ) in ended.stderr
    assert ended.returncode != 0
    assert "Traceback" not in ended.stderr
    assert saved_step() in saved


def test_ctrl_c_does_not_wait_for_the_least_number_of_steps(train):
    with pytest.raises(SystemExit, match="130"):
        train("trainer.max_steps=20", "+trainer.min_steps=15", *fault("SIGINT", 2))
    assert saved_step() == 3


def test_a_few_kills_at_random_moments():
    options = ("--kills", 3, "--steps", 40, "--ranks", 1, 2)
    printed = python("scripts/kill_and_restart.py", *options).stdout
    assert "1 ranks: 3 kills" in printed
    assert "2 ranks: 3 kills" in printed
