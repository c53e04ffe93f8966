"""Runs the commands of a JSON list in one process, to pay for Python's start only once."""

import json
import os
import sys

import lightning

from torchnerv.cli.main import main


class StopAt(lightning.Callback):
    """Unlike a lower step limit, it leaves the schedule as it is."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == self.step


if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["torchnerv", *command], "0"
        main()
