"""Runs the commands of a JSON list in one process, to pay for Python's start only once."""

import json
import os
import signal
import sys
from pathlib import Path

import lightning
import torch

from torchnerv.cli.main import main
from torchnerv.data import TextDataModule


class StopAt(lightning.Callback):
    """Unlike a lower step limit, it leaves the schedule as it is."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == self.step


class Witness(lightning.Callback):
    """Writes down a rank's folder, and its threads both before training and during it."""

    def __init__(self):
        self.threads = torch.get_num_threads()

    def on_train_start(self, trainer, _):
        seen = [trainer.default_root_dir, self.threads, torch.get_num_threads()]
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))


class TimeLimit(lightning.Callback):
    """Gives each rank SIGUSR1 in the middle of another step."""

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == 2 + trainer.global_rank:
            signal.raise_signal(signal.SIGUSR1)


class DrawingText(TextDataModule):
    def setup(self, stage):
        super().setup(stage)
        Path(f"drawn{self.trainer.global_rank}").write_text(str(torch.rand(3)))


WITNESS = "+callbacks.witness._target_=tests.cli.one_process.Witness"


def assert_ranks_share(folder):
    for rank in (0, 1):
        seen, before, during = json.loads(Path(f"rank{rank}.json").read_text())
        assert seen == str(folder)
        assert before == during <= max(1, os.cpu_count() // 2)


if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        sys.argv = ["torchnerv", *command]
        main()
