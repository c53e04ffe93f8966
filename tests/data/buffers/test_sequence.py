from itertools import islice, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.buffers.readers import KINDS, Lazy, blocks, contexts, kinds, spliced, two_cuttings
from torchnerv.data import SequenceBuffer, SequenceBufferDataModule
from torchnerv.errors import UserError
from torchnerv.nn import GRU


def sequences(batches, field="row"):
    """What lies between the resets of each lane. Checks that only its end is padding, of zeros."""
    found = []
    for lane in range(len(batches[0]["lengths"]) if batches else 0):
        values, resets = (
            torch.cat([b[name][:, lane] for b in batches]) for name in (field, "resets")
        )
        chunk, lengths = len(batches[0]["resets"]), [int(b["lengths"][lane]) for b in batches]
        total = sum(lengths)
        assert lengths == [min(max(total - i * chunk, 0), chunk) for i in range(len(batches))]
        assert not values[total:].any()
        assert not resets[total:].any()
        assert resets[0] or total == 0
        found += [values[a:b].tolist() for a, b in pairwise([*resets.nonzero()[:, 0], total])]
    return found


@settings(max_examples=100)
@given(
    cuttings=two_cuttings(),
    kind=st.tuples(kinds, st.none() | kinds),
    context=contexts,
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 4),
            "chunk_size": st.integers(1, 9),
            "read_ahead": st.integers(1, 4),
            "shuffle": st.booleans(),
            "max_block_rows": st.none() | st.integers(1, 9),
            "world_size": st.integers(1, 3),
            "even_ranks": st.booleans(),
        }
    ),
)
def test_every_piece_comes_once_and_whole(cuttings, kind, context, options):
    found = blocks(cuttings[0])
    readers = [KINDS[kind[0]]([block | {"near": block["row"]} for block in found])]
    readers += [KINDS[kind[1]](blocks(cuttings[1], "other"))] if kind[1] else []
    fields = dict(zip(("near", "other"), cuttings[: len(readers)], strict=False))
    longest = options["max_block_rows"] or 25
    pieces = [
        b["row"][i : i + longest].tolist() for b in found for i in range(0, len(b["row"]), longest)
    ]
    options["context"] = context and dict.fromkeys(fields, context)
    buffers = [SequenceBuffer(*readers, rank=r, **options) for r in range(options["world_size"])]
    for _ in range(2):
        ranks = [list(buffer) for buffer in buffers]
        assert sorted(piece for batches in ranks for piece in sequences(batches)) == pieces
        assert not options["even_ranks"] or len({len(batches) for batches in ranks}) == 1
        for buffer, batches in zip(buffers, ranks, strict=True):
            assert not buffer.sized or len(buffer) == len(batches)
            assert options["even_ranks"] or all(batch["lengths"].any() for batch in batches)
            rows = sum(int(batch["lengths"].sum()) for batch in batches)
            places = len(batches) * options["batch_size"] * options["chunk_size"]
            assert buffer.padding_share == pytest.approx(1 - rows / places if places else 0)
            for name, cutting in fields.items():
                table = spliced(cutting, context) if context else torch.arange(sum(cutting))
                assert sequences(batches, name) == [table[p].tolist() for p in sequences(batches)]


def test_unshuffled_blocks_go_to_the_first_free_lane():
    first, second = SequenceBuffer(blocks([3, 1, 2, 1]), batch_size=2, chunk_size=2, shuffle=False)
    assert first["row"].tolist() == [[0, 3], [1, 4]]
    assert first["resets"].tolist() == [[True, True], [False, True]]
    assert second["row"].tolist() == [[2, 5], [6, 0]]
    assert (second["lengths"].tolist(), second["lengths"].dtype) == ([2, 1], torch.int64)


def test_a_gru_gives_what_it_gives_on_each_block():
    gru = GRU(3, 4, dtype=torch.float64, backend="reference")
    found = [
        block | {"x": torch.randn(len(block["row"]), 3).double()}
        for block in blocks([7, 2, 11, 5, 1])
    ]
    outputs, state = torch.zeros(26, 4, dtype=torch.float64), None
    for batch in SequenceBuffer(found, batch_size=2, chunk_size=3):
        output, state = gru(batch["x"], state, lengths=batch["lengths"], resets=batch["resets"])
        real = torch.arange(3)[:, None] < batch["lengths"]
        outputs[batch["row"][real]] = output[real]
    torch.testing.assert_close(outputs, torch.cat([gru(block["x"])[0] for block in found]))


def test_pieces_keep_long_recordings_from_leaving_lanes_empty():
    options = {"batch_size": 8, "chunk_size": 10}
    assert SequenceBuffer(blocks([1000, 600]), **options).padding_share == pytest.approx(0.8)
    assert SequenceBuffer(blocks([1000, 600]), max_block_rows=50, **options).padding_share == 0


def test_shuffled_lanes_end_together():
    sizes = torch.randint(10, 200, [500]).tolist()
    assert SequenceBuffer(blocks(sizes), batch_size=16, chunk_size=10).padding_share < 0.01


@pytest.mark.parametrize("sized", [True, False])
def test_reads_no_further_than_two_fills(sized):
    reader = Lazy(blocks([10] * 1000), sized)
    batches = iter(SequenceBuffer(reader, batch_size=4, chunk_size=5, read_ahead=4))
    for _ in range(4):
        next(batches)
    batches.close()
    assert 80 <= reader.read <= 2 * 80 + 4 * 10


def own_mask(rows):
    return torch.tensor(list(map(int, rows)))[:, None] % torch.tensor([2, 3])


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(1, 20), max_size=5),
    kind=kinds,
    own=st.sampled_from([None, torch.bool, torch.float32]),
    warm_up=st.integers(1, 7),
    stop=st.integers(1, 6),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 3),
            "chunk_size": st.integers(1, 5),
            "read_ahead": st.integers(1, 3),
            "shuffle": st.booleans(),
            "max_block_rows": st.none() | st.integers(8, 12),
        }
    ),
)
def test_the_warm_up_is_masked_after_every_reset(sizes, kind, own, warm_up, stop, options):
    found = blocks([*sizes, 9])
    if own:
        found = [b | {"mask": own_mask(b["row"]).to(own)} for b in found]
    buffer, first, resumed = (
        SequenceBuffer(KINDS[kind](found), warm_up=steps, **options)
        for steps in (warm_up, 0, warm_up)
    )
    batches = list(buffer)
    for rows, mask in zip(sequences(batches), sequences(batches, "mask"), strict=True):
        expected = torch.arange(len(rows)) >= warm_up
        if own:
            expected = own_mask(rows).to(own) * expected[:, None]
        assert mask == expected.tolist()
    assert batches[0]["mask"].dtype == buffer.empty_batch()["mask"].dtype == (own or torch.bool)
    assert not buffer.empty_batch()["mask"].any()
    if stop < len(batches):  # the order does not depend on the warm-up, so any position will do
        assert ("mask" in list(islice(first, stop))[-1]) == bool(own)
        resumed.load_state_dict(first.state_dict())
        assert [b["mask"].tolist() for b in resumed] == [b["mask"].tolist() for b in batches[stop:]]


def test_the_data_module_warms_up_in_validation_too():
    data = SequenceBufferDataModule(blocks([5]), blocks([3]), batch_size=1, chunk_size=4, warm_up=2)
    assert [b["mask"][:, 0].tolist() for b in data.val_dataloader()] == [[0, 0, 1, 0]]


@pytest.mark.parametrize(("longest", "cure"), [(None, "lower warm_up$"), (4, "max_block_rows$")])
def test_a_warm_up_that_leaves_nothing_is_refused(longest, cure):
    with pytest.raises(UserError, match=f"no step would count.*{cure}"):
        SequenceBuffer(
            blocks([5, 3]), batch_size=1, chunk_size=2, max_block_rows=longest, warm_up=5
        )
