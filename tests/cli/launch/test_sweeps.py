"""Sweeps, here and on a stand-in for Slurm."""

import os
import re
import signal
import sys
from pathlib import Path

import lightning
import pytest
import submitit
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.cli.launch import fake_slurm
from tests.cli.tiny import metrics
from tests.helpers import ROOT


class Mishap(lightning.Callback):
    """Strikes on the last rank."""

    def __init__(self, kind):
        self.kind = kind

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank + 1 < trainer.world_size:
            return
        if self.kind == "bug":
            raise KeyError("colour")
        if self.kind == "oom":
            print("slurmstepd: error: out of memory", file=sys.stderr, flush=True)
            signal.raise_signal(signal.SIGKILL)
        if self.kind == "interrupt" and trainer.global_step == 0:
            signal.raise_signal(signal.SIGINT)


def mishaps(kinds):
    return f"+callbacks.x._target_={__name__}.Mishap", f"+callbacks.x.kind={kinds}"


def table(capsys):
    printed = capsys.readouterr()
    lines = printed.out[printed.out.rindex("\ntrial") :].strip().splitlines()
    return [re.split(" {2,}", line) for line in lines], printed.err


def figures(folder):
    return [f"{value:.4f}" for value in metrics(folder).values()]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    for name in ("sbatch", "srun", "sacct"):
        script = f'#!/bin/sh\nexec "{sys.executable}" -I "{fake_slurm.__file__}" {name} "$@"\n'
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MASTER_PORT", str(find_free_network_port()))
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    submitit.SlurmJob.watcher.clear()


def test_a_diverged_trial_leaves_the_others(train, refused, capsys):
    line = refused(train, "-m", "optimizer.lr=0.01,1e38,0.02", "+optimiser.lr=1")
    assert "1 of 3 trials failed. Trial 1: the model has diverged" in line
    (header, first, second, third), said = table(capsys)
    assert header == ["trial", "overrides", "val/loss", "val/accuracy"]
    assert first == ["0", "optimizer.lr=0.01", *figures("run/0")]
    assert second[:2] == ["1", "optimizer.lr=1e+38"]
    assert second[2].startswith("failed: the model has diverged")
    assert third == ["2", "optimizer.lr=0.02", *figures("run/2")]
    assert said.count("nothing reads the key optimiser") == 1


def test_a_fault_in_the_code_shows_its_traceback_and_ends_only_its_trial(train, refused, capsys):
    assert "Trial 0: KeyError: 'colour'" in refused(train, "-m", *mishaps("bug,none"))
    rows, said = table(capsys)
    assert rows[2][2:] == figures("run/1")
    assert "Traceback" in said


def test_ctrl_c_ends_the_sweep(train):
    with pytest.raises(SystemExit, match="130"):
        train("-m", *mishaps("interrupt,none"))
    assert not Path("run/1").exists()


def test_a_sweep_of_evaluations(cli, train):
    train("hydra.mode=MULTIRUN", "seed=1,2")
    last = cli("evaluate", "-m", "checkpoint=run/0,run/1").err.splitlines()[-1]
    assert last.split() == ["1", "checkpoint=run/1", *figures("run/1")]


def test_slurms_trials_also_after_a_killed_job(slurm, train, refused, capsys):
    line = refused(train, "hydra/launcher=slurm", *mishaps("oom,none"), "+typo=1")
    assert "job 71_0 ended as FAILED, without a result: slurmstepd: error: out of memory" in line
    assert line.endswith(f"(log: {Path('run/.submitit/71_0/71_0_0_log.err').absolute()})")
    rows, said = table(capsys)
    assert [row[:2] for row in rows[1:]] == [
        ["0", "+callbacks.x.kind=oom"],
        ["1", "+callbacks.x.kind=none"],
    ]
    assert rows[2][2:] == figures("run/1")
    assert "nothing reads the key typo" in said


def test_a_failed_job_gives_the_error_of_the_rank_that_had_it(slurm, train, refused):
    line = refused(train, "hydra/launcher=slurm", "trainer.devices=2", *mishaps("bug"))
    log = Path("run/.submitit/71/71_1_log.err").absolute()
    assert line == f"error: KeyError: 'colour' (log: {log})"
    assert "Traceback" in log.read_text()
