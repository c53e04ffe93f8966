"""Kernels against plain loops: random steps and cells, borders, and threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.loops.cases import call_of, check, divided_as, looped, plain
from tests.loops.random_steps import fuzz_scan, random_cell
from tests.nn.network.graphs import random_call, random_network, results, running_sum, with_backend
from torchnerv.nn import Concat, Network, OneHot

shapes = st.tuples(st.integers(1, 12), st.integers(1, 20), st.booleans(), st.booleans())
divisions = st.tuples(*[st.integers(1, 3)] * 3, st.integers(1, 9))


def on_random_calls(net, make_call=call_of, examples=15):
    @settings(max_examples=examples)
    @given(shapes, divisions)
    def one(shape, division):
        with divided_as(*division):
            check(net, make_call(net, *shape))

    one()


@pytest.mark.parametrize("seed", range(20))
def test_random_steps_that_change_between_calls(seed):
    fuzz_scan(seed)


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5])
def test_random_cells(seed):
    on_random_calls(random_cell(seed))


@pytest.mark.parametrize("seed", [6, 7])
def test_random_graphs(seed):
    net = with_backend(random_network(seed, future=True, mixing=False), "fused")
    assert "fused, with" in net.plan()
    on_random_calls(net, random_call, 8)


@pytest.mark.parametrize("delay", [-1, 1])
def test_both_directions_with_fill(delay):
    on_random_calls(looped(plain, delay=delay, fill=0.5), examples=30)


@pytest.mark.parametrize("chunk", [1, 2, 6])
def test_known_values_in_any_chunks(chunk):
    net, state, found = running_sum(-2, "fused").double(), None, []
    x, resets = torch.arange(1.0, 7).double().view(6, 1, 1), (torch.arange(6) == 3)[:, None]
    for part, own in zip(x.split(chunk), resets.split(chunk), strict=True):
        outputs, state = net(part, state, resets=own)
        found += outputs["y"].flatten().tolist()
    assert found == [1, 2, 4, 4, 5, 10]


def test_wide_products_shared_between_threads():
    net = looped(plain, width=420)
    for division in [(1, 2, 2, 4), (1, 3, 2, 9), (2, 1, 1, 2)]:
        for batch in (1, 70):
            with divided_as(*division):
                check(net, call_of(net, 5, batch, lengths=True))


def test_tokens_are_looked_up_outside_the_kernel():
    layers = {"hot": OneHot(5), "join": Concat(), "mix": nn.Linear(9, 2), "h": nn.Tanh()}
    connections = {"hot": "ids", "join": ["x", "hot", "h@-1"], "mix": "join", "h": "mix"}
    net = Network({"x": 2, "ids": None}, layers, connections, "h", backend="fused").double()
    on_random_calls(net, random_call, 5)


def test_strided_inputs_and_weights():
    net = looped(plain)
    mix, call = net.layers["h"].mix, call_of(net, 4, 3)
    call["inputs"]["x"] = torch.randn(3, 3, 4).double().permute(2, 1, 0).requires_grad_()
    call["state"] = {
        "h@-1": torch.randn(1, 1, 6).double()[..., ::2].expand(1, 3, 3).requires_grad_()
    }
    for weight in (mix.weight.detach().T, torch.randn(6, 6).double()[::2, ::2]):
        mix.weight = nn.Parameter(weight)
        check(net, call)


def test_a_row_of_nan_stays_in_its_row():
    net, x = looped(plain), torch.randn(5, 3, 3).double()
    x[2, 1] = torch.nan
    spoilt = net(x)[0]["h"].isnan().all(2)
    assert spoilt.tolist() == [[False, t >= 2, False] for t in range(5)]


def test_without_gradients_and_twice_the_same():
    net = looped(plain)
    call = call_of(net, 300, 5, lengths=True, resets=True)
    with divided_as(2, 2, 2, 7):
        first, second = results(net, call), results(net, call)
        with torch.inference_mode():
            outputs, _ = net(**call)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(outputs["h"], first["h"])
