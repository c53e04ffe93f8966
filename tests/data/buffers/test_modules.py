from itertools import pairwise

import lightning
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from tests.data.buffers.readers import KINDS, blocks, reading_threads
from tests.helpers import QUIET
from torchnerv.data import SequenceBufferDataModule, ShuffleBufferDataModule

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec", "ignore:Be aware", "ignore:You defined a", "error:.*not resumable"
)

MODULES = {
    "rows": lambda *splits, **options: ShuffleBufferDataModule(
        *splits, **{"batch_size": 8, "buffer_size": 24} | options
    ),
    "lanes": lambda *splits, **options: SequenceBufferDataModule(
        *splits, **{"batch_size": 2, "chunk_size": 4, "read_ahead": 2} | options
    ),
}
SIZES = [20, 4, 12, 8, 16, 4]  # eight batches


@pytest.fixture(params=MODULES)
def make(request):
    yield MODULES[request.param]
    assert not reading_threads()


class Recorder(lightning.LightningModule):
    def __init__(self, sized_schedule=False):
        super().__init__()
        self.weight, self.sized_schedule = torch.nn.Parameter(torch.zeros(())), sized_schedule
        self.trained, self.evaluated = [], []

    def _rows(self, batch):
        assert batch["row"].device == self.device
        if "lengths" not in batch:
            return batch["row"].tolist()
        return batch["row"].cpu()[torch.arange(4)[:, None] < batch["lengths"].cpu()].tolist()

    def training_step(self, batch):
        self.trained.append((self.current_epoch, self._rows(batch)))
        return self.weight * 1

    def validation_step(self, batch):
        self.evaluated += self._rows(batch)

    test_step = validation_step

    def configure_optimizers(self):
        assert not self.sized_schedule or self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), lr=0)

    def epoch(self, number):
        return [row for epoch, rows in self.trained if epoch == number for row in rows]


def fit(data, checkpoint=None, sized_schedule=False, **options):
    trainer = Trainer(**QUIET | {"num_sanity_val_steps": 0} | options)
    trainer.fit(model := Recorder(sized_schedule), data, ckpt_path=checkpoint, weights_only=True)
    return model


def saving_every_step(folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    return {"callbacks": [saver], "enable_checkpointing": True}


@pytest.mark.parametrize("kind", ["list", "lazy"])
def test_three_epochs_have_three_orders(make, kind):
    model = fit(make(KINDS[kind](blocks(SIZES))), max_epochs=3)
    assert [sorted(model.epoch(n)) for n in range(3)] == [list(range(64))] * 3
    assert len({tuple(model.epoch(n)) for n in range(3)}) == 3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("list", {}),
        ("list", {"sized_schedule": True}),
        ("list", {"limit_train_batches": 3}),
        ("lazy", {}),
        ("lazy", {"limit_train_batches": 3}),
        ("lazy", {"sized_schedule": True}),
    ],
)
def test_goes_on_from_a_checkpoint_of_any_step(make, tmp_path, kind, options):
    def run(*checkpoint, **more):
        model = fit(make(KINDS[kind](blocks(SIZES))), *checkpoint, max_steps=19, **options, **more)
        return [rows for _, rows in model.trained]

    unbroken = run(**saving_every_step(tmp_path))
    assert all(a != b for a, b in pairwise(unbroken))
    for step in (1, 3, 7, 8, 9, 10):
        assert run(tmp_path / f"step={step}.ckpt") == unbroken[step:]


def test_edited_data_restarts_the_whole_epoch(make, tmp_path):
    fit(make(blocks(SIZES)), max_steps=14, **saving_every_step(tmp_path))
    with pytest.warns(UserWarning, match="the epoch restarts") as warned:
        model = fit(make(blocks([16, 16])), tmp_path / "step=14.ckpt", max_epochs=3)
    assert sum("restarts" in str(warning.message) for warning in warned) == 1
    assert [sorted(model.epoch(n)) for n in (1, 2)] == [list(range(32))] * 2


@pytest.mark.filterwarnings("error:the epoch restarts")
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("kind", ["list", "lazy"])
def test_each_epoch_has_all_rows_of_data_that_grows_and_shrinks(make, hook, kind):
    counts, train, val, validated = [2, 5, 1, 3, 3], blocks([8] * 2), blocks([8] * 2), []

    def resize(trainer, _):
        train[:] = val[:] = blocks([8] * counts[trainer.current_epoch + hook.endswith("end")])

    def note(_, model):
        validated.append(sorted(model.evaluated))
        model.evaluated = []

    splits = (train, val) if kind == "list" else (KINDS[kind](train), KINDS[kind](val))
    callback = LambdaCallback(**{hook: resize}, on_validation_end=note)
    model = fit(make(*splits), max_epochs=4, callbacks=[callback])
    expected = [list(range(8 * count)) for count in counts[:4]]
    assert [sorted(model.epoch(n)) for n in range(4)] == validated == expected


@pytest.mark.filterwarnings("error:the epoch restarts")
def test_a_write_to_the_data_keeps_the_position_under_a_limit(make):
    def write(*_):
        for block in found:
            block["row"] += 100

    found, options = blocks(SIZES), {"max_epochs": 4, "limit_train_batches": 2}
    model = fit(make(found), callbacks=[LambdaCallback(on_train_epoch_end=write)], **options)
    assert sorted(row - 100 * n for n in range(4) for row in model.epoch(n)) == list(range(64))


def test_evaluation_counts_every_row_once(make):
    options = {"drop_last": True} if make is MODULES["rows"] else {}
    data = make(blocks(SIZES), (blocks([5, 6]), blocks([11], "b")), tuple(blocks([3])), **options)
    assert sorted(fit(data, max_epochs=1).evaluated) == list(range(11))
    Trainer(**QUIET).test(model := Recorder(), data, verbose=False)
    assert model.evaluated == [0, 1, 2]


def test_prediction_has_no_reset_within_a_block():
    data = MODULES["lanes"](blocks(SIZES), blocks([11, 3]), max_block_rows=4)
    for loader, starts in (
        (data.predict_dataloader(), [0, 11]),
        (data.val_dataloader(), [0, 4, 8, 11]),
    ):
        assert sorted(row for b in loader for row in b["row"][b["resets"]].tolist()) == starts


def test_a_rank_without_rows_gets_an_empty_batch(make):
    data = make(blocks(SIZES), blocks([1]), rank=1, world_size=3)
    (batch,) = loader = data.val_dataloader()
    assert (len(loader), Recorder()._rows(batch)) == (1, [])


def test_the_same_trainer_goes_on_and_another_starts_afresh(make):
    data, expected = make(blocks(SIZES)), fit(make(blocks(SIZES)), max_epochs=2).trained
    trainer, model = Trainer(**QUIET, max_epochs=1), Recorder()
    trainer.fit(model, data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data)
    assert model.trained == expected == fit(data, max_epochs=2).trained


def test_an_error_in_training_leaves_no_thread(make):
    class Failing(lightning.Callback):
        def on_train_batch_end(self, *_):
            raise KeyError

    with pytest.raises(KeyError) as kept:
        fit(make(blocks([50] * 10)), max_steps=5, callbacks=[Failing()])
    assert kept.traceback
    assert not reading_threads()


@pytest.mark.gpu
@pytest.mark.parametrize(("option", "expected"), [("auto", "cuda"), ("cpu", "cpu")])
def test_batches_arrive_on_the_trainers_gpu(make, option, expected):
    data = make(blocks(SIZES), blocks([5]), buffer_device=option)
    model = fit(data, max_epochs=2, accelerator="cuda", devices=1)
    assert sorted(model.epoch(1)) == list(range(64))
    assert data.train_dataloader().buffer.device.type == expected
