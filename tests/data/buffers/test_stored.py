"""States that a release stored go on with the rows that would have come there."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch

from tests.data.buffers.readers import rows_of
from tests.stored import write_positions
from tests.stored.write_positions import CASES, buffer_for
from torchnerv.data.buffers import shuffle

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*is padding")

FILE = Path(write_positions.__file__).parent / "version_1" / "positions.jsonl"
STORED = {key: rest for key, *rest in map(json.loads, FILE.read_text().splitlines())}


@pytest.mark.parametrize("key", CASES)
def test_no_row_is_repeated_or_missed(key):
    (state, rest), (first, second, fresh) = STORED[key], (buffer_for(*CASES[key]) for _ in "abc")
    first.load_state_dict(state)
    start = rows_of(islice(batches := iter(first), 1))
    second.load_state_dict(first.state_dict())
    assert start + rows_of(batches) == start + rows_of(second) == rest
    fresh.set_epoch(2)
    assert rows_of(first) == rows_of(fresh)


def test_only_an_epoch_that_began_with_a_gpus_permutation_ends_with_it(monkeypatch):
    places, generator, randperm = [], torch.Generator, torch.randperm
    buffer = buffer_for(*CASES[key := "resident; list; 1"])
    list(buffer)
    buffer.device = buffer.batch_device = torch.device("cuda", 0)  # the rows stay where they are
    monkeypatch.setattr(torch, "Generator", lambda on: places.append(on.type) or generator())
    monkeypatch.setattr(torch, "randperm", lambda *a, device, **k: randperm(*a, **k))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(shuffle, "to_device", lambda order, device: order)
    buffer.load_state_dict(STORED[key][0] | {"device": "cuda"})
    assert rows_of(buffer) == STORED[key][1]
    start = rows_of(islice(buffer, 3))
    assert places == ["cuda", "cpu"]
    monkeypatch.undo()
    (on_host := buffer_for(*CASES[key])).load_state_dict(buffer.state_dict())
    assert sorted(start + rows_of(on_host)) == list(range(40))
