"""Slurm's warning of a time limit, with a stand-in for `scontrol`."""

import os
import signal
from pathlib import Path

import pytest

from tests.cli.launch.test_srun import slurm as slurm
from tests.cli.launch.test_srun import srun
from tests.cli.runs.test_faults import fault, saved_step
from tests.cli.tiny import TINY, assert_same_weights
from tests.forks import forked_python
from torchnerv.cli.recipes.text import TextRecipe

UNNAMED = [key for key in TINY if "output_dir" not in key]


@pytest.fixture(autouse=True)
def _job(slurm, tmp_path, monkeypatch):
    """`scontrol` writes down its arguments, and the checkpoints that there are by then."""
    (fake := tmp_path / "scontrol").write_text(
        '#!/bin/sh\necho "$@" $(find . -name "*.ckpt" -printf "%f ") >> calls\nexit ${FAILS:-0}'
    )
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    slurm(job_id=71, ntasks=1, procid=0)


def test_a_job_without_an_output_dir_goes_on(cli, train, slurm):
    slurm(array_job_id=70, array_task_id=1)
    command = "train", *UNNAMED, *fault("SIGUSR1", 1)
    with pytest.raises(SystemExit, match="138"):
        cli(*command)
    assert Path("calls").read_text() == "requeue 70_1 last.ckpt\n"
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    slurm(restart_count=1)
    assert "goes on from step 2" in cli(*command).err
    (folder,) = Path("runs").iterdir()
    train()
    assert_same_weights(folder, "run")


def test_a_signal_before_training_and_a_failure_to_requeue(train, refused, monkeypatch):
    monkeypatch.setenv("FAILS", "1")
    monkeypatch.setattr(TextRecipe, "summary", lambda _: signal.raise_signal(signal.SIGUSR1))
    assert "the run is saved, but the job cannot be requeued" in refused(train)
    assert saved_step() == 1


def test_a_run_without_checkpoints_is_not_requeued(train):
    train("callbacks.checkpoints=null", *fault("SIGUSR1", 1))
    assert (Path("run/metrics.json").exists(), Path("calls").exists()) == (True, False)


def test_submitits_handler_is_called_after_the_save(train, monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    saved = []
    earlier = signal.signal(signal.SIGUSR2, lambda *_: saved.append(saved_step()))
    try:
        with pytest.raises(SystemExit):
            train(*fault("SIGUSR2", 1))
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert (saved, Path("calls").exists()) == ([2], False)


def test_two_ranks_stop_at_one_update():
    """Each gets the signal at another batch, and a `setup` that draws is alike on both."""
    command = ["train", *TINY, "trainer.max_steps=30"]
    signals = ["+callbacks.limit._target_=tests.cli.one_process.TimeLimit"]
    signals += ["data._target_=tests.cli.one_process.DrawingText"]
    first, second = srun([*command, *signals], run=forked_python)
    assert (first.returncode, second.returncode) == (138, 0), first.stderr + second.stderr
    assert Path("calls").read_text() == "requeue 71 last.ckpt\n"
    assert 3 <= saved_step() <= 10
    assert Path("drawn0").read_text() == Path("drawn1").read_text()
