"""A buffer that `fit` gets without a DataModule."""

import warnings
from functools import partial

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint

from tests.data.buffers.readers import Lazy
from tests.tasks.test_lightning import Seen, own, table, trainer
from torchnerv.data import ShuffleBuffer
from torchnerv.data.buffers.bare import BareBuffers
from torchnerv.tasks import Checkpoints, WarmupCosine

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Plain(LightningModule):
    """A module that knows nothing of buffers."""

    def __init__(self, scheduler=None):
        super().__init__()
        self.layer, self.counts_batches = torch.nn.Linear(3, 3), scheduler is not None

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch["inputs"]), batch["targets"])

    def configure_optimizers(self):
        steps = self.trainer.estimated_stepping_batches if self.counts_batches else 1
        return torch.optim.SGD(self.parameters(), 0.1 / steps)


def task(scheduler=None):
    return own(scheduler=scheduler)[0]


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize(("make", "limit"), [(task, None), (task, 1), (Plain, None), (Plain, 3)])
@pytest.mark.parametrize("saver", [Checkpoints, partial(ModelCheckpoint, "checkpoints", "last")])
@pytest.mark.parametrize(
    ("unit", "stop", "end", "scheduler"),
    [
        ("max_epochs", 2, 5, None),
        ("max_steps", 7, 17, None),
        ("max_steps", 9, 17, WarmupCosine),
        ("max_steps", 10, 17, None),
    ],
)
def test_it_resumes_where_it_stopped(make, sized, limit, saver, unit, stop, end, scheduler):
    def batches(until, *saving, checkpoint=None):
        reader = table() if sized else Lazy(table(), sized=False)
        buffer = ShuffleBuffer(reader, batch_size=8, buffer_size=64)
        fitting = trainer(seen := Seen(), *saving, limit_train_batches=limit, **{unit: until})
        fitting.fit(make(scheduler), buffer, ckpt_path=checkpoint)
        return seen.batches

    resumed = batches(stop, saver()) + batches(end, checkpoint="checkpoints/last.ckpt")
    torch.testing.assert_close(resumed, batches(end), rtol=0, atol=0)


@pytest.mark.parametrize("limit", [1, 2])
def test_a_limit_on_all_ranks_gives_new_orders_without_a_warning(limit):
    buffer = ShuffleBuffer(table(), batch_size=4, buffer_size=64, rank=0, world_size=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a pass was abandoned")
        trainer(seen := Seen(), max_epochs=3, limit_train_batches=limit).fit(Plain(), buffer)
    assert len({str(batch) for batch in seen.batches}) == 3 * limit


def test_overfitting_repeats_the_batches_under_any_module():
    buffer = ShuffleBuffer(table(), batch_size=8, buffer_size=64)
    trainer(seen := Seen(), max_epochs=3, overfit_batches=2).fit(Plain(), buffer)
    torch.testing.assert_close(seen.batches, seen.batches[:2] * 3)


def test_epochs_and_validations_follow_data_that_changes_in_size():
    sizes, blocks, counts = [1, 3, 1, 4, 2], table(4), []

    class Changing(Plain):
        def on_train_epoch_start(self):
            blocks[:] = table(4 * sizes[self.current_epoch])
            counts.append([0, 0])

        def on_train_batch_end(self, *_):
            counts[-1][0] += 1

        def validation_step(self, batch):
            counts[-1][1] += 1

    buffers = [ShuffleBuffer(blocks, batch_size=4, buffer_size=64) for _ in range(2)]
    trainer(max_epochs=5, num_sanity_val_steps=0).fit(Changing(), *buffers)
    assert counts == [[size, size] for size in sizes]


def test_the_rate_finder_leaves_whole_epochs_and_the_callback():
    buffer = ShuffleBuffer(table(), batch_size=8, buffer_size=64)
    finder = LearningRateFinder(num_training_steps=7)
    (fitting := trainer(seen := Seen(), finder, max_epochs=2)).fit(task(), buffer)
    assert [len(rows.unique(dim=0)) for rows in torch.cat(seen.batches).split(40)] == [40, 40]
    assert sum(isinstance(callback, BareBuffers) for callback in fitting.callbacks) == 1
