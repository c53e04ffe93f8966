import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.buffers.readers import (
    KINDS,
    Lazy,
    Stream,
    blocks,
    contexts,
    kinds,
    rows_of,
    spliced,
    two_cuttings,
)
from torchnerv.data import NumpyReader, ShuffleBuffer
from torchnerv.data.buffers import column
from torchnerv.errors import UserError


@settings(max_examples=120)
@given(
    cuttings=two_cuttings(),
    kind=st.tuples(kinds, st.none() | kinds),
    sizes=st.tuples(st.integers(1, 8), st.integers(0, 60)),
    context=contexts,
    options=st.fixed_dictionaries(
        {"shuffle": st.booleans(), "max_block_rows": st.none() | st.integers(1, 9)}
    ),
    world_size=st.integers(1, 3),
    staged=st.booleans(),
)
def test_every_row_comes_once_with_its_context(
    cuttings, kind, sizes, context, options, world_size, staged
):
    readers = [KINDS[kind[0]]([block | {"near": block["row"]} for block in blocks(cuttings[0])])]
    readers += [KINDS[kind[1]](blocks(cuttings[1], "other"))] if kind[1] else []
    fields = dict(zip(("near", "other"), cuttings[: len(readers)], strict=False))
    options |= {"batch_size": sizes[0], "buffer_size": sum(sizes), "world_size": world_size}
    options |= {"context": context and dict.fromkeys(fields, context), "even_ranks": False}
    buffers = [ShuffleBuffer(*readers, rank=rank, **options) for rank in range(world_size)]
    with pytest.MonkeyPatch.context() as patch:  # the way to a GPU, through three rows at a time
        patch.setattr(column, "needs_staging", lambda device: staged)
        patch.setattr(column, "STAGING_BYTES", 24)
        epochs = [[list(buffer) for buffer in buffers] for _ in range(2)]
    tables = {name: context and spliced(cutting, context) for name, cutting in fields.items()}
    for ranks in epochs:
        seen = [row for batches in ranks for row in rows_of(batches)]
        in_order = not options["shuffle"] and (world_size == 1 or buffers[0].sized)
        assert (seen if in_order else sorted(seen)) == list(range(sum(cuttings[0])))
        for buffer, batches in zip(buffers, ranks, strict=True):
            assert not buffer.sized or len(buffer) == len(batches)
            assert all(len(batch["row"]) == sizes[0] for batch in batches[:-1])
            for batch in batches:
                for name, table in tables.items():
                    row = batch["row"]
                    assert torch.equal(batch[name], table[row] if context else row)


@given(kinds, st.integers(24, 150), st.integers(8, 70), st.integers(1, 3), st.booleans())
def test_even_ranks_take_as_many_steps_and_lose_little(kind, rows, size, world_size, drop_last):
    reader = KINDS[kind](blocks([rows - 20, 10, 10]))
    options = {
        "batch_size": 8,
        "buffer_size": size,
        "drop_last": drop_last,
        "world_size": world_size,
    }
    buffers = [ShuffleBuffer(reader, rank=rank, **options) for rank in range(world_size)]
    for _ in range(2):
        ranks = [list(buffer) for buffer in buffers]
        seen = [row for batches in ranks for row in rows_of(batches)]
        assert {len(batches) for batches in ranks} == {
            len(buffers[0] if buffers[0].sized else ranks[0])
        }
        assert len(set(seen)) == len(seen) > rows - 8 * world_size
        assert not drop_last or len(seen) == 8 * world_size * len(ranks[0])


@pytest.mark.parametrize("options", [{"drop_last": True}, {"rank": 0, "world_size": 2}])
@pytest.mark.parametrize("size", [8, 100])
def test_no_row_is_left_out_for_good(options, size):
    def seen(**place):
        buffer = ShuffleBuffer(blocks([3] * 3), batch_size=4, buffer_size=size, **options | place)
        return {row for _ in range(20) for row in rows_of(buffer)}

    assert (seen() | seen(rank=1) if "rank" in options else seen()) == set(range(9))


@pytest.mark.parametrize("kind", [k for k in KINDS if k != "list"])
def test_data_that_fits_stays_once_two_readings_agree(kind):
    reader = KINDS[kind](blocks([10] * 6))
    buffer = ShuffleBuffer(reader, batch_size=4, buffer_size=60)
    assert len({tuple(rows_of(buffer)) for _ in range(5)}) == 5
    assert reader.read == 2 * 60 + 3 * 10  # and one block in each later epoch


@pytest.mark.parametrize("size", [40, 1000])
def test_a_rank_reads_only_its_share(size):
    reader = Lazy(blocks([10] * 100), sized=True)
    list(ShuffleBuffer(reader, batch_size=4, buffer_size=size, rank=2, world_size=4))
    assert reader.read == 250


def test_sorted_utterances_mix_from_the_first_batch():
    reader = [{"label": np.full(100, i)} for i in range(100)]
    distinct = [
        len(b["label"].unique()) for b in ShuffleBuffer(reader, batch_size=100, buffer_size=10**4)
    ]
    assert distinct[0] > 54
    assert np.mean(distinct) == pytest.approx(100 * (1 - 0.99**100), abs=1.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_a_block_longer_than_the_buffer_is_mixed_throughout(kind):
    reader = KINDS[kind](blocks([10_000]))
    rows = rows_of(ShuffleBuffer(reader, batch_size=100, buffer_size=1000))
    assert sorted(rows) == list(range(10_000))
    assert {row // 2000 for row in rows[:100]} == set(range(5))
    assert getattr(reader, "read", 10_000) == 10_000


@pytest.mark.parametrize("save", [None, np.savez, np.savez_compressed])
def test_long_blocks_mix_with_each_other_unless_each_piece_would_unpack_one(save, tmp_path):
    reader = found = blocks([6000] * 3)
    if save:
        save(tmp_path / "rows.npz", *(block["row"] for block in found))
        reader = NumpyReader(tmp_path / "rows.npz", "row")
    rows = rows_of(ShuffleBuffer(reader, batch_size=100, buffer_size=5000))
    assert sorted(rows) == list(range(18_000))
    assert len({row // 6000 for row in rows[:100]}) == (1 if save is np.savez_compressed else 3)


def test_a_fill_is_whole_batches_and_only_a_sequence_changes_its_order():
    def first_fill(*readers):
        return sorted(rows_of(ShuffleBuffer(*readers, batch_size=4, buffer_size=23))[:20])

    found, other = blocks([10] * 20), blocks([200], "other")
    assert first_fill(Stream(found)) == list(range(20))
    assert first_fill(found, Lazy(other, sized=True)) == list(range(20))  # or it were read 20 times
    for readers in ([found], [Lazy(found)], [found, other]):
        assert first_fill(*readers) != list(range(20))


@pytest.mark.parametrize("size", [4, 100])
def test_fields_keep_their_dtype_and_shape(size):
    read_only = np.arange(10, dtype=">f4")[::-1]
    read_only.flags.writeable = False
    block = {
        "row": list(range(10)),
        "image": np.random.default_rng(0).integers(256, size=(10, 3, 2), dtype=np.uint8),
        "half": torch.randn(10, 2, requires_grad=True).bfloat16(),
        "flag": np.arange(10) % 2 == 0,
        "double": torch.randn(2, 10, dtype=torch.float64).t(),
        "nothing": np.zeros((10, 0)),
    }
    buffer = ShuffleBuffer([block | {"odd": read_only}], batch_size=4, buffer_size=size)
    for batch in list(buffer):
        expected = {name: torch.as_tensor(value)[batch["row"]] for name, value in block.items()}
        torch.testing.assert_close(batch, expected | {"odd": 9.0 - batch["row"]}, rtol=0, atol=0)
    buffer.load_state_dict(buffer.state_dict())


def test_batches_gathered_together_stay_apart():
    x, weight = torch.randn(4096, 16), torch.ones(16, requires_grad=True)
    batches = list(ShuffleBuffer([{"x": x}], batch_size=4, buffer_size=4096, shuffle=False))[:3]
    assert {batch["x"].data_ptr() % 64 for batch in batches} == {0}
    sum((batch["x"].add_(1) * weight).sum() for batch in batches).backward()
    torch.testing.assert_close(weight.grad, (x[:12] + 1).sum(0))


@pytest.mark.parametrize("context", [None, {"x": 5}])
def test_holds_two_fills_and_each_row_once(context):
    """The stores are NumPy's memory, which tracemalloc sees."""
    block = {"x": np.zeros((40, 100), np.float32)}
    buffer = ShuffleBuffer(
        Lazy([block] * 1000, sized=True), batch_size=100, buffer_size=4000, context=context
    )
    next(iter(ShuffleBuffer([block], batch_size=1, buffer_size=1, context=context)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in range(2) for _ in buffer) == 800
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2 <= peak / (4000 * 400) < 2.1


def test_a_long_block_is_read_in_parts():
    class Long(Lazy):
        def read_rows(self, index, start, stop):
            return self._give({"row": self.blocks[index]["row"][start:stop]})

    reader = Long(blocks([20_000]), sized=True)
    buffer = ShuffleBuffer(reader, batch_size=500, buffer_size=2000, max_block_rows=100)
    assert sorted(rows := rows_of(buffer)) == list(range(20_000))
    assert max(rows[:2000]) > 10_000
    assert reader.read == 20_001  # one row shows the fields


def test_too_large_a_buffer_is_refused_after_one_block():
    reader = Stream([{"x": np.zeros((2, 250_000), np.float32)}] * 100)
    with pytest.raises(UserError, match=r"needs 2,000,004,000,000,000 bytes on cpu .*buffer_size"):
        next(iter(ShuffleBuffer(reader, batch_size=1, buffer_size=10**9)))
    assert reader.read == 2
    assert len(list(ShuffleBuffer(reader.blocks[:2], batch_size=1, buffer_size=10**9))) == 4


def test_too_few_rows_for_every_rank():
    with pytest.raises(UserError, match="does not fill one batch of 8 rows"):
        list(ShuffleBuffer(blocks([7]), batch_size=8, buffer_size=8, drop_last=True))
    with pytest.raises(UserError, match="cannot hold one batch"):
        ShuffleBuffer(blocks([7]), batch_size=8, buffer_size=7)
