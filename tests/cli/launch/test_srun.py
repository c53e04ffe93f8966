"""A plain `srun`, played by setting its variables. All ranks talk over loopback."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import lightning
import psutil
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.cli.one_process import WITNESS, assert_ranks_share
from tests.cli.tiny import TINY, metrics
from tests.forks import forked_python
from tests.helpers import ROOT, python, threads
from torchnerv.cli.launch import cores, environment
from torchnerv.cli.launch.topology import with_topology
from torchnerv.cli.launch.trainer import launched_externally, make_trainer
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint

DEFAULTS = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}


@pytest.fixture
def slurm(monkeypatch):
    """Sets variables, of which the lower-case ones get the prefix `SLURM_`."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "MASTER_"))]:
        monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name if name.isupper() else f"SLURM_{name.upper()}", str(value))

    yield set_variables
    lightning.pytorch.utilities.rank_zero_only.rank = 0


def srun(*commands, run=python):
    """Runs the commands as two tasks. `RANK` in an argument becomes the task's number."""
    shared = {"PYTHONPATH": ROOT, "SLURM_NTASKS": 2, "MASTER_PORT": find_free_network_port()}

    def task(rank):
        own = json.dumps(commands).replace("RANK", str(rank))
        return run(
            "-m", "tests.cli.one_process", own, cwd=".", check=False, SLURM_PROCID=rank, **shared
        )

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(task, range(2)))


def test_two_tasks_are_one_run(cli, train, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    halves = ["train", *TINY, "data.batch_size=3"]
    unnamed = [key for key in halves if "output_dir" not in key]
    first, second = srun(
        [*unnamed, WITNESS, "+typo=1"],
        halves,
        halves,
        ["evaluate", "checkpoint=run"],
        [*halves, "output_dir=own_RANK"],
    )
    for task in (first, second):
        assert "only some have output_dir='own_0'" in task.stderr.splitlines()[-1], task.stderr
        assert (task.returncode, "Traceback" in task.stderr) == (1, False)
    assert (first.stderr + second.stderr).count("nothing reads the key typo") == 1
    assert "finished at step 4" in first.stderr
    assert (first.stdout.count('"val/loss"'), second.stdout.count("val/loss")) == (1, 0)
    assert json.loads(first.stdout[first.stdout.rindex("{") :]) == metrics("run")
    (folder,) = Path("runs").iterdir()
    assert_ranks_share(folder)
    assert len(Checkpoint.read(folder).contents["torchnerv"]["ranks"]) == 2
    train("output_dir=whole")
    torch.testing.assert_close(Checkpoint.read(folder).weights, Checkpoint.read("whole").weights)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ntasks": 2, "procid": 1}, (2, 1, 1, 0, "127.0.0.1")),
        ({"ntasks": 2, "procid": 0, "job_name": "bash"}, (2, 1, 0, 0, "127.0.0.1")),
        ({"ntasks": 2, "procid": 1, "nodelist": "n7", "localid": 1}, (2, 1, 1, 0, "127.0.0.1")),
        ({"ntasks": 2, "procid": 1, "ENVIRONMENT": "BATCH", "step_id": 0}, (2, 1, 1, 0, None)),
        ({"ntasks": 4, "procid": 3, "nodelist": "g[08-09]"}, (2, 2, 1, 1, "g08")),
        ({"ntasks": 4, "procid": 2, "ntasks_per_node": 2}, (2, 2, 0, 1, "127.0.0.1")),
        ({"ntasks": 2, "procid": 1, "nnodes": 2, "MASTER_ADDR": "localhost"}, (1, 2, 0, 1, None)),
        ({"ntasks": 4, "procid": 1, "nnodes": 2, "nodeid": 1, "localid": 0}, (2, 2, 0, 1, None)),
        ({"ntasks": 5, "procid": 3, "step_tasks_per_node": "2(x2),1"}, (1, 5, 0, 3, None)),
        (  # a step on a part of its job
            {"ntasks": 2, "procid": 1, "ntasks_per_node": 8, "nnodes": 4, "step_num_nodes": 1},
            (2, 1, 1, 0, None),
        ),
    ],
)
def test_the_layout_follows_from_the_variables(slurm, variables, expected):
    slurm(**variables)
    trainer = make_trainer(DEFAULTS, logger=False)
    assert (trainer.world_size, trainer.global_rank) == (variables["ntasks"], variables["procid"])
    layout = trainer.num_devices, trainer.num_nodes, trainer.local_rank, trainer.node_rank
    assert layout == expected[:4]
    address = expected[4] or variables.get("MASTER_ADDR", "127.0.0.1")
    assert trainer.strategy.cluster_environment.main_address == address


def test_each_step_has_its_own_port(slurm):
    ports = []
    for variables in ({}, {"job_id": 7}, {"step_id": 1}, {"job_id": 8}, {"MASTER_PORT": 4321}):
        slurm(ntasks=2, procid=0, **variables)
        ports.append(environment.srun_step().port)
    assert (len(set(ports)), ports[-1]) == (5, 4321)


@pytest.mark.parametrize(
    ("visible", "tasks", "expected"),
    [(1, "4", (1, 4, 0)), (4, "4", (4, 1, 1)), (4, "3,1", ([1], 4, 0))],
)
def test_a_task_takes_a_gpu_that_it_sees(slurm, monkeypatch, visible, tasks, expected):
    slurm(ntasks=4, procid=1, step_tasks_per_node=tasks)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    given = DEFAULTS | {"accelerator": "cuda", "devices": "auto", "plugins": []}
    options = with_topology(given, parallel=True)
    (cluster,) = options["plugins"]
    assert (options["devices"], options["num_nodes"], cluster.local_rank()) == expected
    assert (cluster.global_rank(), cluster.world_size()) == (1, 4)


def test_torchrun_inside_srun_numbers_the_ranks(slurm):
    slurm(ntasks=2, procid=1, TORCHELASTIC_RUN_ID="x", WORLD_SIZE=6, LOCAL_WORLD_SIZE=3)
    slurm(RANK=5, LOCAL_RANK=2, GROUP_RANK=1)
    trainer = make_trainer(DEFAULTS, logger=False)
    assert (trainer.num_devices, trainer.num_nodes, trainer.global_rank) == (3, 2, 5)


@pytest.mark.parametrize(
    "variables",
    [
        {"procid": 0, "ENVIRONMENT": "BATCH"},
        {"procid": 0, "ENVIRONMENT": "BATCH", "ntasks_per_node": 2, "nnodes": 1},
        {"procid": 0, "step_id": 0, "pty_port": 40000},
        {"procid": 0, "step_id": 4294967290},
        {},  # salloc's shell on the login node
    ],
)
def test_a_script_or_a_shell_is_no_launch(slurm, train, refused, variables):
    slurm(ntasks=2, **variables)
    assert "Running as one rank" in train().err
    assert len(Checkpoint.read("run").contents["torchnerv"]["ranks"]) == 1
    own = make_trainer(DEFAULTS | {"devices": 2}, logger=False)
    assert (own.world_size, launched_externally(own)) == (2, False)
    assert "start the command with srun" in refused(train, "trainer.num_nodes=2")


@pytest.mark.parametrize(("terminal", "launched"), [("/dev/pts/1", False), (None, True)])
def test_srun_from_an_interactive_shell_is_a_launch(slurm, monkeypatch, terminal, launched):
    slurm(ntasks=2, procid=0, step_id=1, pty_port=40000, task_pid=os.getppid())
    monkeypatch.setattr(psutil, "Process", lambda _: SimpleNamespace(terminal=lambda: terminal))
    assert (environment.srun_step() is not None) == launched


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("trainer.devices=3", "trainer.devices=3 does not match srun's 2 tasks"),
        ("trainer.devices=1", "trainer.devices=1 does not match"),
        ("trainer.num_nodes=2", "trainer.num_nodes=2 does not match"),
        ("trainer.strategy=single_device", "2 ranks were started"),
        ("seed=null", "give a seed"),
    ],
)
def test_what_contradicts_the_launch_is_refused(slurm, train, refused, key, message):
    slurm(ntasks=2, procid=0)
    assert message in refused(train, key)
    assert not Path("run").exists()


def test_damaged_variables(slurm):
    slurm(ntasks=2, procid=2)
    with pytest.raises(UserError, match="only 2 tasks"):
        environment.srun_step()
    slurm(procid="first")
    with pytest.raises(UserError, match="SLURM_PROCID must be a whole number"):
        environment.srun_step()


class SecondRun(lightning.Callback):
    def on_train_start(self, *_):
        SecondRun.ended = forked_python("-m", "torchnerv", "train", *TINY, cwd=".", check=False)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot lock a folder")
def test_a_folder_has_one_writer(train):
    train(f"+callbacks.second._target_={__name__}.SecondRun")
    assert SecondRun.ended.returncode == 1
    assert SecondRun.ended.stderr.splitlines() == [
        "error: another run is writing run right now: wait for it, or choose another output_dir"
    ]
    assert "finished at step 4" in train().err


def test_a_file_system_without_locks(train, monkeypatch):
    def unsupported(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr("fcntl.flock", unsupported)
    train()
    assert Checkpoint.read("run").contents["global_step"] == 4


@pytest.mark.parametrize(
    ("ranks", "alone", "expected"),
    [
        ([("a", range(8))] * 2, 8, 4),
        ([("a", range(6))] * 3, 6, 2),
        ([("a", range(16))] * 2, 8, 4),  # two threads to a core
        ([("a", range(4)), ("a", range(4, 8))], 8, 4),  # bound to cores of their own
        ([("a", range(4)), ("a", range(4, 8))] * 2, 8, 2),  # bound to sockets
        ([("a", range(8)), ("b", range(8))], 8, 8),
        ([("a", range(2))] * 4, 2, 1),
    ],
)
def test_a_ranks_share_of_the_cores(ranks, alone, expected):
    ranks = [(host, frozenset(allowed)) for host, allowed in ranks]
    assert cores.threads_for(ranks[0], ranks, alone) == expected


def test_the_share_holds_for_a_command_unless_the_user_has_set_one(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    two = [cores.own_cores()] * 2
    with threads(4):
        monkeypatch.setenv("OMP_NUM_THREADS", "4")
        with cores.limit_threads(two):
            assert torch.get_num_threads() == 4
        monkeypatch.delenv("OMP_NUM_THREADS")
        with cores.limit_threads(two):
            assert (torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]) == (2, "2")
        assert (torch.get_num_threads(), "OMP_NUM_THREADS" in os.environ) == (4, False)
