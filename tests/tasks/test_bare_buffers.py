"""A buffer that `fit` gets without a DataModule."""

import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.data.buffers.readers import Lazy
from tests.tasks.test_lightning import Seen, own, table, trainer
from torchnerv.data import ShuffleBuffer
from torchnerv.tasks import Checkpoints, WarmupCosine

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("sized", [True, False], ids=["sized", "unsized"])
@pytest.mark.parametrize("limit", [None, 1, 3])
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
def test_it_resumes_where_it_stopped(sized, limit, saver, unit, stop, end, scheduler):
    def batches(until, *saving, checkpoint=None):
        reader = table() if sized else Lazy(table(), sized=False)
        buffer = ShuffleBuffer(reader, batch_size=8, buffer_size=64)
        fitting = trainer(seen := Seen(), *saving, limit_train_batches=limit, **{unit: until})
        fitting.fit(own(scheduler=scheduler)[0], buffer, ckpt_path=checkpoint)
        return seen.batches

    resumed = batches(stop, saver()) + batches(end, checkpoint="checkpoints/last.ckpt")
    torch.testing.assert_close(resumed, batches(end), rtol=0, atol=0)


@pytest.mark.parametrize("limit", [1, 2])
def test_a_limit_on_all_ranks_gives_new_orders_without_a_warning(limit):
    buffer = ShuffleBuffer(table(), batch_size=4, buffer_size=64, rank=0, world_size=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a pass was abandoned")
        trainer(seen := Seen(), max_epochs=3, limit_train_batches=limit).fit(own()[0], buffer)
    assert len({str(batch) for batch in seen.batches}) == 3 * limit
