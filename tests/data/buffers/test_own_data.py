"""A user's own loop and data: abandoned passes, peeks, seeds, datasets and poor layouts."""

import threading
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

from tests.data.buffers.readers import Lazy
from torchnerv.data import DatasetReader, SequenceBuffer, ShuffleBuffer, ShuffleBufferDataModule
from torchnerv.data.buffers.base import Buffer
from torchnerv.data.buffers.read_ahead import read_ahead
from torchnerv.data.buffers.seeds import following
from torchnerv.errors import UserError

pytestmark = pytest.mark.filterwarnings("error")

TABLE = [{"i": torch.arange(1000)}]
BLOCKS = [{"i": rows} for rows in torch.arange(1000).split(10)]
BUFFERS = {
    "resident": partial(ShuffleBuffer, TABLE, batch_size=64, buffer_size=1024),
    "streamed": partial(ShuffleBuffer, BLOCKS, batch_size=64, buffer_size=256),
    "lanes": partial(SequenceBuffer, BLOCKS, batch_size=8, chunk_size=8),
}
EACH = pytest.mark.parametrize("make", BUFFERS.values(), ids=BUFFERS)


def rows(buffer, batches=None):
    return [row for batch in islice(buffer, batches) for row in batch["i"].flatten().tolist()]


@EACH
@pytest.mark.parametrize("batches", [1, 3])
def test_a_pass_after_an_abandoned_one_is_the_next_epoch(make, batches):
    capped, whole = make(), make()
    for _ in range(4):
        assert rows(capped, batches) == rows(whole)[: 64 * batches]


@EACH
def test_set_epoch_and_load_state_dict_choose_the_next_pass(make):
    buffer = make()
    state, first = buffer.state_dict(), rows(buffer, 3)
    buffer.set_epoch(0)
    assert rows(buffer, 3) == first
    buffer.load_state_dict(state)
    assert rows(buffer, 3) == first != rows(buffer, 3)


@EACH
def test_a_peek_keeps_a_restored_position_once(make):
    buffer = make()
    rows(batches := iter(buffer), 5)
    state, rest = buffer.state_dict(), rows(batches)
    buffer.load_state_dict(state)
    assert rows(buffer, 1) == rest[:64]
    assert rows(buffer) == rest
    following_epoch = rows(buffer)

    buffer.load_state_dict(state)
    assert rows(buffer, 1) == rows(buffer, 1)
    with pytest.warns(UserWarning, match="If that was a peek"):
        assert rows(buffer) == following_epoch


def test_a_peek_at_a_data_module_keeps_its_position():
    data = ShuffleBufferDataModule(TABLE, batch_size=64, buffer_size=1024)
    rows(batches := iter(data.train_dataloader()), 5)
    state, rest = data.state_dict(), rows(batches)
    (other := ShuffleBufferDataModule(TABLE, batch_size=64, buffer_size=1024)).load_state_dict(
        state
    )
    rows(other.train_dataloader(), 1)
    other.setup("fit")
    assert rows(other.train_dataloader()) == rest


@pytest.mark.parametrize("reader", [TABLE, Lazy(TABLE, sized=False)], ids=["sized", "unsized"])
def test_one_warning_of_padding_names_a_max_block_rows_that_helps(reader):
    make = partial(SequenceBuffer, batch_size=8, chunk_size=25)
    buffer = make(reader)
    with pytest.warns(UserWarning, match="max_block_rows=") as caught:
        assert rows(buffer) + rows(buffer)
    (warning,) = caught
    advised = int(str(warning.message).split("max_block_rows=")[1].split()[0])
    assert sorted(rows(make(reader, max_block_rows=advised))) == list(range(1000))
    assert rows(make(reader, shuffle=False, even_ranks=False))  # as in validation


class Windows(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return {"x": torch.full((24, 5), range(50)[index]), "y": np.full(24, index)}


@pytest.mark.parametrize("buffer_size", [16, 64])
def test_a_datasets_items_as_rows(buffer_size):
    with pytest.raises(UserError, match="DatasetReader"):
        ShuffleBuffer(Windows(), batch_size=8, buffer_size=64)
    reader = DatasetReader(Windows(), block_rows=3)
    batches = list(ShuffleBuffer(reader, batch_size=8, buffer_size=buffer_size))
    assert batches[0]["x"].shape == (8, 24, 5)
    x, y = (torch.cat([batch[name] for batch in batches]) for name in "xy")
    assert torch.equal(x[:, :, 0], y)
    assert sorted(y[:, 0].tolist()) == list(range(50)) != y[:, 0].tolist()


def test_items_of_other_kinds():
    pairs = TensorDataset(torch.ones(3, 2), torch.arange(3))
    torch.testing.assert_close(
        DatasetReader(pairs)[0], {"inputs": torch.ones(3, 2), "targets": torch.arange(3)}
    )
    assert DatasetReader([([1, 2, 3], 0.5)] * 2)[0]["inputs"].shape == (2, 3)
    with pytest.raises(UserError, match="items 0 to 1 cannot be rows"):
        DatasetReader([torch.ones(2), torch.ones(3)])[0]
    with pytest.raises(UserError, match="as many `names`"):
        DatasetReader([(1, 2, 3)])[0]
    with pytest.raises(UserError, match="needs len"):
        DatasetReader(iter([]))


@EACH
def test_without_a_seed_it_follows_the_runs(make, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert rows(make()) == rows(make(seed=5)) != rows(make(seed=0))
    with following(6):
        assert rows(make()) == rows(make(seed=6))

    rows(batches := iter(saved := make(seed=0)), 2)
    (resumed := make()).load_state_dict(saved.state_dict())
    assert rows(resumed) == rows(batches)


def test_ranks_that_were_seeded_apart_still_share_out_the_rows(monkeypatch):
    monkeypatch.setattr(Buffer, "_distributed", lambda _: True)
    found = []
    for rank in range(2):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(40 + rank))
        found += rows(BUFFERS["streamed"](rank=rank, world_size=2))
    assert sorted(found) == list(range(1000))


def test_the_reading_thread_takes_its_ranks_gpu_first(monkeypatch):
    events = []
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda d: events.append((d, threading.get_ident()))
    )

    def read(_):
        events.append(("read", threading.get_ident()))
        yield from ()

    assert not list(read_ahead(read, gpu := torch.device("cuda", 3)))
    assert [event for event, _ in events] == [gpu, "read"]
    assert events[0][1] == events[1][1] != threading.get_ident()


@EACH
def test_a_peek_on_one_rank_keeps_the_ranks_in_one_epoch(make):
    peeking, other = (make(rank=0, world_size=2) for _ in range(2))
    for _ in range(3):
        assert rows(peeking, 1)
        assert rows(peeking) == rows(other)


@EACH
@pytest.mark.parametrize("batches", [1, 3])
def test_ranks_are_warned_of_other_abandoned_passes(make, batches):
    capped, whole = (make(rank=0, world_size=2) for _ in range(2))
    for _ in range(2 if batches == 1 else 1):
        first = rows(capped, batches)
    assert first == rows(whole)[: 64 * batches]
    for _ in range(3):
        with pytest.warns(UserWarning, match="call set_epoch"):
            assert rows(capped, batches) == rows(whole)[: 64 * batches]
    capped.set_epoch(whole.epoch)
    assert rows(capped) == rows(whole)
