"""Kills training at random moments, repeats its command, and compares with an unbroken run.

python scripts/kill_and_restart.py [--kills 50] [--ranks 1 2] [--seed 0]

Processes are forked with the libraries imported, so that the kills land in torchnerv's own work.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from torchnerv.cli.main import main as command_line
from torchnerv.serialization.checkpoint import Checkpoint

KEYS = [
    *("model.hidden_size=16", "model.dropout=0.3", "data.batch_size=4", "data.chunk_size=20"),
    *("data.shuffle=true", "scheduler.step_size=7", "trainer.accumulate_grad_batches=2"),
    *("trainer.val_check_interval=25", "callbacks.checkpoints.every_steps=3"),
    *("trainer.accelerator=cpu", "sample_length=0"),
]
PROCESSES = multiprocessing.get_context("forkserver")


def rank(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("a") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    torch.set_num_threads(1)
    sys.argv = ["torchnerv", "train", *arguments]
    command_line()


def finishes(folder: Path, keys: list[str], ranks: int, seconds: float) -> bool:
    """Runs the command, and kills it with SIGKILL if it lasts that long."""
    arguments, log = (
        [*keys, f"trainer.devices={ranks}", f"output_dir={folder}"],
        folder.parent / "log",
    )
    shared = {"MASTER_PORT": str(find_free_network_port()), "TMPDIR": str(folder.parent)}
    running = [
        PROCESSES.Process(target=rank, args=(arguments, shared | {"LOCAL_RANK": str(number)}, log))
        for number in range(ranks)
    ]
    for process in running:
        process.start()
    end = time.monotonic() + seconds
    for process in running:
        process.join(max(0, end - time.monotonic()))
    codes = [process.exitcode for process in running]
    for process in running:
        process.kill()
    for process in running:
        process.join()
    if any(codes):
        sys.exit(f"a restart failed:\n{log.read_text()[-3000:]}")
    return None not in codes


def check(place: Path, ranks: int, kills: int, steps: int, draw: random.Random) -> str:
    words = ["the ", "cat ", "sat ", "on ", "a ", "mat.\n"]
    (place / "text").write_text("".join(draw.choices(words, k=1500)))
    keys = [*KEYS, f"data.path={place / 'text'}", f"trainer.max_steps={steps}"]
    finishes(place / "warm", [*keys, "trainer.max_steps=1"], ranks, 300)  # compiles the kernel
    start = time.monotonic()
    if not finishes(place / "unbroken", keys, ranks, 300):
        sys.exit("the unbroken run hangs")
    longest, killed, resumed = 0.7 * (time.monotonic() - start), 0, set()
    for number in count(1):
        folder = place / str(number)
        while not finishes(
            folder, keys, ranks, draw.uniform(0, longest) if killed < kills else 300
        ):
            if (killed := killed + 1) > kills:
                sys.exit("a restart hangs")
            if (folder / "checkpoints" / "last.ckpt").exists():
                resumed.add((number, Checkpoint.read(folder).contents["global_step"]))
        for name in ("last.ckpt", "best.ckpt"):
            found, expected = (
                Checkpoint.read(run / "checkpoints" / name).weights
                for run in (folder, place / "unbroken")
            )
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
        if killed == kills:
            break
    return (
        f"{ranks} ranks: {killed} kills in {number} runs, which went on from {len(resumed)} "
        "checkpoints, and ended with the unbroken run's weights"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    PROCESSES.set_forkserver_preload(
        ["torchnerv.cli.main", "torchnerv.cli.commands.train", "torch._dynamo"]
    )
    for ranks in given.ranks:
        with tempfile.TemporaryDirectory() as place:
            print(check(Path(place), ranks, given.kills, given.steps, random.Random(given.seed)))


if __name__ == "__main__":
    main()
