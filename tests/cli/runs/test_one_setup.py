"""The final metrics are of the validation set that training had."""

from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, random_split

from tests.cli.tiny import metrics

EXPERIMENT = f"""# @package _global_
defaults: [override /model: null, override /data: null]
model: {{_target_: torch.nn.Embedding, num_embeddings: 100, embedding_dim: 10}}
data: {{_target_: {__name__}.SplitAtRandom, own_generator: false}}
task: {{_target_: torchnerv.tasks.Task}}
optimizer: {{lr: 0.3}}
trainer: {{max_steps: 20}}
"""
SWA = "+callbacks.x={_target_:lightning.pytorch.callbacks.StochasticWeightAveraging,swa_lrs:0.1}"


class SplitAtRandom(lightning.LightningDataModule):
    """Its labels can only be learnt by heart, so only training rows are classed well."""

    def __init__(self, own_generator):
        super().__init__()
        self.generator = torch.Generator() if own_generator else torch.default_generator
        self.calls = []

    def setup(self, stage):
        self.calls.append("setup")
        rows = [{"inputs": i, "targets": i % 10} for i in torch.arange(100)]
        self.train, self.val = random_split(rows, [70, 30], self.generator)

    def teardown(self, stage):
        self.train = self.val = None
        Path("calls").write_text(" ".join([*self.calls, "teardown"]))

    def train_dataloader(self):
        return DataLoader(self.train, 35, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 10)


@pytest.mark.parametrize(
    "keys",
    [
        ["+trainer.limit_val_batches=0"],
        ["+trainer.limit_val_batches=1", "data.own_generator=true"],
        [SWA, "trainer.max_epochs=10"],
    ],
    ids=["none", "own generator", "swa"],
)
def test_no_training_row_is_scored(cli, keys):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/split.yaml").write_text(EXPERIMENT)
    cli("train", "--config-dir", "mine", "experiment=split", "output_dir=run", *keys)
    assert metrics("run")["val/accuracy"] < 0.35
    assert Path("calls").read_text() == "setup teardown"
