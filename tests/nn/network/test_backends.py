"""The passes against the definition, on random graphs, in float64."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.nn.network.graphs import assert_same, random_call, random_network, results, with_backend
from torchnerv.nn.network import passes

seeds = st.integers(0, 10**6)
shapes = st.tuples(st.integers(1, 9), st.integers(1, 4), st.booleans(), st.booleans())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=150)
@given(seeds, shapes, st.booleans())
def test_stepped_equals_the_reference(device, seed, shape, in_blocks):
    with patch.object(passes, "_MOST_MOVED", 0 if in_blocks else 999):  # as for long delays
        net = random_network(seed, future=True, mixing=True).to(device)
    call = random_call(net, *shape, device)
    before = {
        key: value.detach().clone() for key, value in (call["inputs"] | call["state"]).items()
    }
    expected = results(with_backend(net, "reference"), call)
    assert_same(results(with_backend(net, "stepped"), call), expected)
    torch.testing.assert_close(
        call["inputs"] | call["state"], before, equal_nan=True, rtol=0, atol=0
    )


@settings(max_examples=80)
@given(
    seeds,
    shapes,
    st.lists(st.integers(0, 9), max_size=4),
    st.sampled_from(["reference", "stepped"]),
)
def test_any_chunking_gives_one_long_call(seed, shape, cuts, backend):
    net = random_network(seed, future=False, mixing=False)
    call = random_call(net, *shape)

    def in_chunks(inputs, state, lengths, resets):
        chunks = []
        for start, stop in pairwise([0, *sorted(min(cut, shape[0]) for cut in cuts), shape[0]]):
            outputs, state = net(
                {name: x[start:stop] for name, x in inputs.items()},
                state,
                None if lengths is None else (lengths - start).clamp(0, stop - start),
                None if resets is None else resets[start:stop],
            )
            chunks.append(outputs)
        return {key: torch.cat([chunk[key] for chunk in chunks]) for key in outputs}, state

    expected = results(with_backend(net, "reference"), call)
    assert_same(results(with_backend(net, backend), call, in_chunks), expected)


@settings(max_examples=40)
@given(seeds, shapes)
def test_each_sequence_gives_what_it_gives_alone(seed, shape):
    net = random_network(seed, future=True, mixing=False)
    call = random_call(net, *shape[:2], lengths=True, resets=True) | {"state": None}
    outputs, _ = net(**call)
    for row, length in enumerate(call["lengths"].tolist()):
        starts = call["resets"][:length, row].nonzero()[:, 0].tolist()
        for start, stop in pairwise([0, *starts, length]):
            alone, _ = net({name: x[start:stop, row, None] for name, x in call["inputs"].items()})
            assert_same(
                {key: value[start:stop, row, None] for key, value in outputs.items()}, alone
            )
        assert not any(value[length:, row].any() for value in outputs.values())
