"""What holds for both buffers: epochs, resuming, threads and bad readers."""

import copy
import json
import pickle
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from tests.data.buffers.readers import KINDS, Lazy, Stream, blocks, reading_threads, rows_of
from torchnerv.data import SequenceBuffer, ShuffleBuffer
from torchnerv.errors import UserError

BUFFERS = {
    "streamed": partial(ShuffleBuffer, batch_size=8, buffer_size=64),
    "resident": partial(ShuffleBuffer, batch_size=8, buffer_size=256),
    "lanes": partial(SequenceBuffer, batch_size=2, chunk_size=4, read_ahead=8),
}
SIZES = [30, 0, 7, 70, 1, 22, 19, 51]


@pytest.fixture(params=BUFFERS)
def make(request):
    yield BUFFERS[request.param]
    assert not reading_threads()


def assert_same(first, second):
    assert [{k: v.tolist() for k, v in b.items()} for b in first] == [
        {k: v.tolist() for k, v in b.items()} for b in second
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 2, "max_block_rows": 9}])
def test_goes_on_after_every_possible_step(make, kind, options):
    def new():
        return make(KINDS[kind](blocks(SIZES)), context={"row": (1, 2)}, **options)

    unbroken = new()
    steps = [(b, json.dumps(unbroken.state_dict())) for _ in range(2) for b in unbroken]
    batches = [*(batch for batch, _ in steps), *unbroken]
    for done, (_, state) in enumerate(steps, 1):
        restored = new()
        restored.load_state_dict(json.loads(state))
        rest = list(restored)
        assert rest
        assert_same(rest, batches[done : done + len(rest)])
        assert restored.state_dict()["batch"] == 0
        assert restored.epoch == json.loads(state)["epoch"] + 1


@pytest.mark.parametrize("make", ["streamed", "lanes"], indirect=True)
def test_resuming_reads_at_most_two_fills(make):
    first, second = (make(reader := Lazy(blocks([8] * 500), sized=True)) for _ in range(2))
    assert len(list(islice(first, 403))) == 403
    second.load_state_dict(first.state_dict())
    reader.read = 0
    next(iter(second))
    assert 0 < reader.read <= 2 * 64 + 2 * 8


def test_a_position_applies_to_an_iterator_that_exists_already(make):
    buffer = make(blocks(SIZES))
    batches = iter(buffer)
    _, state, expected = next(batches), buffer.state_dict(), list(batches)
    for drawn in (0, 5):
        batches = iter(buffer)
        list(islice(batches, drawn))
        buffer.load_state_dict(state)
        buffer.set_epoch(0)
        assert_same(batches, expected)


@pytest.mark.parametrize("kind", ["list", "lazy"])
def test_the_order_follows_from_seed_and_epoch_alone(make, kind):
    buffer = make(KINDS[kind](blocks(SIZES)))
    before = torch.get_rng_state()
    epochs = [rows_of(buffer) for _ in range(3)]
    assert torch.equal(torch.get_rng_state(), before)
    assert len({*map(tuple, epochs), tuple(rows_of(make(blocks(SIZES), seed=1)))}) == 4
    for used in (buffer, make(KINDS[kind](blocks(SIZES)))):
        used.set_epoch(1)
        next(iter(used))  # a look does not use up the epoch
        assert [rows_of(used), rows_of(used)] == epochs[1:]


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_batch_moves_to_the_next_epoch_and_ends_the_thread(make, kind):
    steps = len(list(make(KINDS[kind](blocks(SIZES)))))
    batches = iter(buffer := make(KINDS[kind](blocks(SIZES))))
    assert [buffer.epoch for _ in islice(batches, steps)] == [0] * (steps - 1) + [1]
    assert not reading_threads()


@pytest.mark.parametrize(
    ("found", "options", "cause"),
    [
        (blocks(SIZES), {"rank": 0, "world_size": 2}, "world_size"),
        (blocks(SIZES), {"batch_size": 4}, "batch_size"),
        (blocks(SIZES[::-1]), {}, "data"),
        ([{"row": block["row"] + (i == 3)} for i, block in enumerate(blocks(SIZES))], {}, "data"),
    ],
)
def test_a_change_restarts_the_epoch(make, found, options, cause):
    old, new, fresh = make(blocks(SIZES)), make(found, **options), make(found, **options)
    old.set_epoch(3)
    list(islice(old, 5))
    with pytest.warns(UserWarning, match=f"the epoch restarts.*: {cause}$"):
        new.load_state_dict(old.state_dict())
    fresh.set_epoch(3)
    assert_same(new, fresh)


def test_a_stream_that_now_ends_before_the_position_restarts(make):
    old, new = make(Stream(blocks(SIZES))), make(Stream(blocks([8, 8])))
    list(islice(old, 20))
    new.load_state_dict(old.state_dict())
    with pytest.warns(UserWarning, match="the epoch restarts"):
        assert sorted(rows_of(new)) == list(range(16))


def test_break_and_close_leave_no_thread(make):
    buffer = make(blocks([50] * 10))
    for _ in buffer:
        assert reading_threads()
        break
    assert not reading_threads()
    next(kept := iter(buffer))
    buffer.close()
    assert not list(kept)


def test_a_readers_error_reaches_the_caller(make):
    class Failing:
        def __iter__(self):
            yield from blocks([150])
            raise KeyError("from the reader")

    with pytest.raises(KeyError, match="from the reader"):
        list(make(Failing()))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copies(make, clone):
    list(buffer := make(blocks(SIZES)))
    assert_same(clone(buffer), buffer)


class Once:
    def __init__(self):
        self._blocks = iter(blocks([300]))

    def __iter__(self):
        return self._blocks


def wrong_sizes(kind, sizes):
    reader = kind(blocks([5, 5]))
    reader.block_sizes = sizes
    return [reader]


@pytest.mark.parametrize(
    ("readers", "message"),
    [
        ([], "at least one reader"),
        ([[]], "there is no data"),
        ([Stream(blocks([0, 0]))], "there is no data"),
        ([(block for block in blocks([5]))], "generator, which cannot be iterated again"),
        ([blocks([5])[0]], "is a dict, but a reader yields"),
        ([[np.zeros(3)]], "a block is a dict of arrays"),
        ([[{"x": [1, 2], "label": 3}]], "'label' is one value"),
        ([[{"x": [1, 2], "y": [3]}]], r"differ in length: \{'x': 2, 'y': 1\}"),
        ([[{"x": ["a"]}]], "takes numbers"),
        ([blocks([5]), blocks([5])], "readers 0 and 1 both have a field 'row'"),
        ([blocks([5]), blocks([6], "b")], "reader 0 at 5, reader 1 at 6"),
        ([blocks([5]), Stream(blocks([6], "b"))], "different rows: reader 0 at 5"),
        ([Stream(blocks([5])), Stream(blocks([2, 2], "b"))], "different rows: reader 1 at 4"),
        ([Stream([{"x": [1]}, {"y": [1]}])], r"block 1 of reader 0 has the fields \['y'\]"),
        ([Stream([{"x": [1]}, {"x": [1.5]}])], "has 'x' as rows of shape .* in torch.float64"),
        ([Stream([{"x": [[1, 2]]}, {"x": [[1]]}])], r"shape \[1\] .* earlier blocks .* \[2\]"),
        (wrong_sizes(Lazy, [5, 6]), "block 1 of reader 0 has 5 rows, but block_sizes says 6"),
        (wrong_sizes(Lazy, [5]), "2 blocks but 1 block_sizes"),
        (wrong_sizes(Stream, [5]), "has 5 rows, but block_sizes says 0"),
        (wrong_sizes(Stream, [5, 5, 5]), "ends at row 10, but block_sizes says 15"),
    ],
)
def test_bad_readers(make, readers, message):
    with pytest.raises(UserError, match=message):
        list(make(*readers, shuffle=False))


def test_a_reader_that_does_not_start_anew_is_an_error(make):
    list(buffer := make(Once()))
    with pytest.raises(UserError, match="must start anew for every epoch"):
        list(buffer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": {"x": 1}}, r"context names 'x', but the fields are \['row'\]"),
        ({"context": (5, 5)}, "context names its fields"),
        ({"context": {"row": (1, -1)}}, "context must be at least 0"),
        ({"rank": 2, "world_size": 2}, "not among"),
        ({"rank": 1}, "both rank and world_size"),
    ],
)
def test_bad_options(make, options, message):
    with pytest.raises(ValueError, match=message):
        list(make(blocks([20]), **options))
