import csv
import json
import random
from pathlib import Path

import torch

from torchnerv.serialization.checkpoint import Checkpoint

WORDS = ["the ", "cat ", "sat ", "on ", "a ", "mat.\n", "añо中🙂 ", "你好, ", "b #1e3 "]
CORPUS = "".join(random.Random(0).choices(WORDS, k=500))

OWN, TRUSTED = "tests.cli.own", ("checkpoint=run", "trust_checkpoint=true")

TINY = (
    "data.path=text.txt",
    "data.batch_size=6",
    "data.chunk_size=20",
    "model.hidden_size=16",
    "trainer.accelerator=cpu",
    "trainer.max_steps=4",
    "output_dir=run",
    "sample_length=20",
)

TINY_SPEECH = (
    "experiment=speech_dnn",
    "data.path=manifest.csv",
    "data.batch_size=16",
    "data.buffer_size=64",
    "data.num_bins=8",
    "model.hidden_sizes=[16]",
    "trainer.accelerator=cpu",
    "output_dir=run",
)

TINY_BINARY_SPEECH = (*TINY_SPEECH, "experiment=speech_dnn_binary", "model.hidden_sizes=[16,16]")

TINY_LSTM = (
    "experiment=speech_lstm",
    "data.path=manifest.csv",
    "data.batch_size=3",
    "data.chunk_size=4",
    "data.num_bins=8",
    "model.sizes={front:8,c:6,r:4}",
    "trainer.accelerator=cpu",
    "output_dir=run",
)

TINY_IMAGES = (
    "experiment=binary_cnn",
    "data.path=images",
    "data.batch_size=6",
    "data.buffer_size=12",
    "trainer.accelerator=cpu",
    "output_dir=run",
)

TINY_GO = (
    "experiment=go",
    "data.path=games",
    "data.batch_size=4",
    "data.buffer_size=16",
    "model.filters=4",
    "trainer.accelerator=cpu",
    "output_dir=run",
)


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def logged(folder, name):
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    return {int(row["step"]): float(row[name]) for row in rows if row[name]}


def assert_same_weights(first, second):
    torch.testing.assert_close(
        Checkpoint.read(first).weights, Checkpoint.read(second).weights, rtol=0, atol=0
    )
