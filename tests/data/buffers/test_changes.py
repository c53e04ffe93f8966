"""Readers that refill their arrays, draw at random, or change between epochs."""

import random
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset

from tests.data.buffers.readers import KINDS, Lazy, Stream, blocks, contexts, rows_of, sizes
from tests.data.buffers.test_base import assert_same
from torchnerv.data import DatasetReader, JoinedReader, NumpyReader, SequenceBuffer, ShuffleBuffer
from torchnerv.data.buffers.store import Store

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*is padding")

BUFFERS = {
    "resident": partial(ShuffleBuffer, batch_size=4, buffer_size=400),
    "streamed": partial(ShuffleBuffer, batch_size=4, buffer_size=12),
    "lanes": partial(SequenceBuffer, batch_size=2, chunk_size=3, read_ahead=2),
}
EACH = pytest.mark.parametrize("make", BUFFERS.values(), ids=BUFFERS)
resident = BUFFERS["resident"]


def values(batches, field="row"):
    found = []
    for batch in batches:
        rows = batch[field]
        if "lengths" in batch:
            rows = rows[torch.arange(len(rows))[:, None] < batch["lengths"]]
        found += rows.flatten().tolist()
    return sorted(found)


def refilling(reader, scratch):
    def give(block):
        ((name, rows),) = block.items()
        scratch[:] = -1
        scratch[: len(rows)] = torch.from_numpy(rows) if torch.is_tensor(scratch) else rows
        return {name: scratch[: len(rows)]}

    reader._give = give
    return reader


@settings(max_examples=40)
@given(
    sizes=sizes,
    kinds=st.lists(st.sampled_from([k for k in KINDS if k != "list"]), min_size=1, max_size=2),
    make=st.sampled_from([*BUFFERS.values(), partial(BUFFERS["streamed"], drop_last=True)]),
    library=st.sampled_from([np, torch]),
    context=contexts,
    options=st.fixed_dictionaries(
        {
            "shuffle": st.booleans(),
            "max_block_rows": st.none() | st.integers(1, 9),
            "world_size": st.integers(1, 2),
        }
    ),
)
def test_a_refilled_array_gives_what_fresh_ones_give(sizes, kinds, make, library, context, options):
    def epochs(wrap):
        fields = zip(kinds, (sizes, sizes[::-1]), ("row", "other"), strict=False)
        readers = [wrap(KINDS[kind](blocks([*cuts, 9], name))) for kind, cuts, name in fields]
        buffer = make(*readers, rank=0, context=context and {"row": context}, **options)
        return [batch for _ in range(3) for batch in buffer]

    scratch = partial(library.zeros, 25, dtype=library.int64)
    assert_same(epochs(lambda reader: refilling(reader, scratch())), epochs(lambda reader: reader))


def test_a_refilled_map_of_a_file(tmp_path):
    scratch = np.memmap(tmp_path / "scratch", np.int64, "w+", shape=5)
    reader = refilling(Stream(blocks([5] * 20)), scratch)
    assert values(BUFFERS["lanes"](reader)) == list(range(100))


class Items(Dataset):
    def __init__(self, change=lambda self, index: 0, size=40):
        self.change, self.size, self.reads, self.noise = change, size, 0, 0
        self.rng, self.table = np.random.default_rng(0), np.zeros(size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return {"row": index + float(self.change(self, index))}


def test_a_dataset_that_refills_one_item():
    class Refilling(Items):
        def __getitem__(self, index):
            self.table[0] = index
            return {"row": self.table[:1]}

    assert values(resident(DatasetReader(Refilling()))) == list(range(40))


@pytest.mark.parametrize(
    "change",
    [
        lambda self, index: torch.rand(()),
        lambda self, index: random.random(),
        lambda self, index: self.rng.random(),
        lambda self, index: np.random.default_rng().random() * (index == 29),
        lambda self, index: self.reads,
    ],
    ids=["torch", "random", "its own generator", "one item, unseeded", "a counter"],
)
def test_each_epoch_has_fresh_draws(change):
    buffer = resident(DatasetReader(data := Items(change)))
    assert len({tuple(values(buffer)) for _ in range(5)}) == 5
    assert data.reads == 5 * 40


@pytest.mark.parametrize(
    "draw",
    [lambda self: torch.rand(()), lambda self: random.random(), lambda self: self.rng.random()],
)
def test_a_dataset_that_draws_is_read_in_each_epoch_although_no_draw_has_changed_it_yet(draw):
    data = Items(lambda self, index: draw(self) < 1e-9)
    buffer = resident(DatasetReader(Subset(data, range(40))))
    assert [values(buffer) for _ in range(5)] == [list(range(40))] * 5
    assert data.reads == 5 * 40


def test_a_dataset_that_does_not_change_stays_resident():
    buffer = resident(DatasetReader(data := Items()))
    for reads in (40, 40, 1, 1, 1):
        data.reads = 0
        assert values(buffer) == list(range(40))
        assert data.reads == reads


@pytest.mark.parametrize(
    "edit",
    [
        lambda data, outer: setattr(data, "noise", 0.5),
        lambda data, outer: data.table.put(29, 0.5),
        lambda data, outer: outer.append(0.5),
        lambda data, outer: setattr(data, "size", 35),
    ],
    ids=["an attribute", "one value of an array", "outside it", "its length"],
)
def test_a_resident_dataset_that_is_changed_later(edit):
    outer = []
    data = Items(lambda self, index: self.noise * (index == 29) + self.table[index] + sum(outer))
    buffer = resident(DatasetReader(data))
    for _ in range(4):
        before = values(buffer)
    edit(data, outer)
    assert before != values(buffer) == sorted(data[i]["row"] for i in range(len(data)))


def test_a_write_to_a_resident_tensor_dataset():
    buffer = resident(DatasetReader(TensorDataset(rows := torch.arange(40)), "row"))
    assert [values(buffer) for _ in range(3)] == [list(range(40))] * 3
    rows[29] = 99
    assert values(buffer)[-1] == 99


def test_a_stream_of_another_epoch_each_time():
    class Epochs:
        def __iter__(self):
            yield {"row": np.full(4, next(numbers))}

    numbers, buffer = count(), resident(Epochs())
    assert [values(buffer)[0] for _ in range(4)] == [0, 1, 2, 3]


def test_a_file_reader_is_read_once_unless_a_subclass_has_a_say(tmp_path, monkeypatch):
    class Noisy(NumpyReader):
        def read_rows(self, index, start, stop):
            return {"row": super().read_rows(index, start, stop)["inputs"] + random.random()}

    class NoisyBlocks(NumpyReader):
        def __getitem__(self, index):
            return {"row": super().__getitem__(index)["inputs"] + random.random()}

    np.save(file := tmp_path / "rows.npy", np.arange(5000.0))
    make = partial(ShuffleBuffer, batch_size=5000, buffer_size=5000)
    for reader in (JoinedReader(Noisy(file))[:1], NoisyBlocks(file)):
        buffer = make(reader)
        assert len({values(buffer)[0] for _ in range(3)}) == 3
    first = values(buffer := make(JoinedReader(NumpyReader(file, "row"))))
    monkeypatch.setattr(NumpyReader, "read_rows", None)
    assert values(buffer) == first


def tensors(sizes):
    return [{"row": torch.tensor(block["row"])} for block in blocks(sizes)]


EDITS = {
    "append": lambda found: found.append({"row": found[0]["row"] + 100}),
    "pop": lambda found: found.pop(0),
    "replace a block": lambda found: found.__setitem__(1, {"row": found[1]["row"] + 100}),
    "replace a field": lambda found: found[1].update(row=found[1]["row"][2:] + 100),
    "another dtype": lambda found: [block.update(row=block["row"] / 2) for block in found],
    "write": lambda found: found[1]["row"].__setitem__(33, 100),
    "write by NumPy": lambda found: np.asarray(found[1]["row"].data).put(33, 100),
}


@EACH
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("build", [blocks, tensors])
def test_a_list_that_changes_between_epochs_is_as_a_new_buffer_finds_it(make, edit, build):
    buffer = make(found := build([6, 40, 9]))
    for _ in range(2):
        list(buffer)
        buffer.state_dict()
        EDITS[edit](found) if len(found) > 2 else None
        (fresh := make(found)).set_epoch(buffer.epoch)
        assert len(buffer) == len(fresh)
        assert_same(islice(batches := iter(buffer), 2), islice(fresh, 2))
        (resumed := make(found)).load_state_dict(buffer.state_dict())
        assert_same(batches, resumed)
        assert values(buffer) == sorted(row for block in found for row in block["row"].tolist())


def test_a_list_of_tensors_stays_resident_until_one_is_written_to(monkeypatch):
    list(buffer := resident(found := tensors([6, 40])))
    with monkeypatch.context() as patch:
        patch.setattr(Store, "add", None)
        assert values(buffer) == list(range(46))
    found[1]["row"].data += 1
    assert values(buffer) == [*range(6), *range(7, 47)]


@EACH
def test_a_change_within_an_epoch_waits_for_the_next(make):
    buffer, batches = make(found := blocks([6] * 20)), []
    length = len(buffer)
    for batch in buffer:
        batches.append(batch)
        if len(batches) == 1:
            del found[:10]
            assert len(buffer) == length
    assert values(batches) == list(range(120))
    assert values(buffer) == list(range(60, 120))


class Growing(Sequence):
    def __init__(self, blocks):
        self.blocks = blocks

    def __len__(self):
        return len(self.blocks)

    def __getitem__(self, index):
        return self.blocks[index]

    @property
    def block_sizes(self):
        return [len(block["row"]) for block in self.blocks]


@EACH
@pytest.mark.parametrize("kind", [Growing, Lazy, Stream, deque])
@pytest.mark.parametrize("more", [2, 90], ids=["a little", "past the buffer"])
def test_other_readers_that_grow(make, kind, more):
    buffer = make(reader := kind(blocks([5] * 4)))
    for _ in range(3):
        list(buffer)
    getattr(reader, "blocks", reader).extend(blocks([5] * (4 + more))[4:])
    (fresh := make(kind(blocks([5] * (4 + more))))).set_epoch(3)
    assert_same(batches := list(buffer), fresh)
    assert values(batches) == list(range(20 + 5 * more))


@EACH
def test_growth_after_a_position_was_loaded_restarts_the_epoch(make):
    buffer = make(found := blocks([20]))
    assert rows_of(islice(buffer, 2))
    buffer.load_state_dict(buffer.state_dict())
    found.append(blocks([20, 20])[1])
    with pytest.warns(UserWarning, match="the epoch restarts"):
        assert values(buffer) == list(range(40))


@pytest.mark.parametrize("place", ["transform", "class", "method"])
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, range(64))], ids=["", "subset"])
def test_one_item_changes_in_what_the_datasets_code_reaches(place, wrap):
    tables = {name: np.zeros(64) for name in ("transform", "class", "method")}
    of_transform, of_method = tables["transform"], tables["method"]

    class Base(Dataset):
        table = tables["class"]

        def look_up(self, i):
            return of_method[i]

    class Reaching(Base):
        def __len__(self):
            return 64

        def __getitem__(self, i):
            return {"row": self.transform(i) + self.table[i] + self.look_up(i)}

    (dataset := Reaching()).transform = lambda i: of_transform[i]
    buffer = resident(DatasetReader(wrap(dataset)))
    assert [sum(values(buffer)) for _ in range(3)] == [0] * 3
    tables[place][37] = 1
    assert sum(values(buffer)) == 1


def test_a_stream_that_counts_its_passes():
    class Curriculum:
        epoch = 0

        def __iter__(self):
            yield {"row": np.zeros(4)}
            yield {"row": np.full(1, self.epoch // 3, float)}
            self.epoch += 1

    buffer = resident(Curriculum())
    assert [sum(values(buffer)) for _ in range(7)] == [0, 0, 0, 1, 1, 1, 2]
