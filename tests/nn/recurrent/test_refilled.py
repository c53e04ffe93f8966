"""Arguments in NumPy's memory, which the caller refills before the backward pass."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from torchnerv import explain
from torchnerv.nn import GRU, LSTM, Concat, GRUCell, Network


def arrays(steps, ids=False):
    rng = np.random.default_rng(0)
    return {
        "x": rng.integers(4, size=(steps, 3)) if ids else rng.random((steps, 3, 4), np.float32),
        "h": rng.random((1, 3, 5), np.float32),
        "lengths": np.array([steps, 1, steps // 2]),
        "resets": np.arange(steps * 3).reshape(steps, 3) % 4 == 1,
    }


def assert_refilling_changes_nothing(module, run, given):
    gradients = []
    for refill in (False, True):
        results = run(*map(torch.from_numpy, given.values()))
        loss = sum(y.square().sum() for y in tree_leaves(results))
        for array in given.values() if refill else ():
            array[...] = ~array if array.dtype == bool else 1
        gradients.append(torch.autograd.grad(loss, list(module.parameters())))
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["auto", "stepped", "reference"])
@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize("masks", [False, True])
def test_a_layer(backend, ids, masks):
    gru = GRU(4, 5, backend=backend)

    def run(x, h, lengths, resets):
        return gru(x, h, lengths=lengths, resets=resets.numpy()) if masks else gru(x, h)

    assert_refilling_changes_nothing(gru, run, arrays(6, ids))


def test_a_cell():
    cell = GRUCell(4, 5)
    assert_refilling_changes_nothing(
        cell, lambda x, h, _, done: cell(x[0], h[0], done[0]), arrays(1)
    )


def test_a_step_that_calls_a_cell_is_still_fused():
    cell, (x, h, _, done) = GRUCell(4, 5), map(torch.from_numpy, arrays(6).values())
    found = explain(lambda h, xs: (h := cell(xs[0], h, xs[1]), h), h[0], (x, done), backend="fused")
    assert found.startswith("fused")


def test_a_compiled_layer():
    gru = GRU(4, 5)
    compiled = torch.compile(gru, fullgraph=True, backend="aot_eager_decomp_partition")

    def run(x, h, lengths, resets):
        return compiled(x.clone(), h.clone(), lengths=lengths, resets=resets)

    assert_refilling_changes_nothing(gru, run, arrays(6))


def test_a_mask_that_torch_refills():
    lstm, x, done = LSTM(4, 5, backend="reference"), torch.randn(1, 3, 4), torch.ones(1, 3).bool()
    state = torch.randn(1, 3, 5, requires_grad=True), torch.randn(1, 3, 5)
    output, _ = lstm(x, state, resets=done)
    done.zero_()
    assert not torch.autograd.grad(output.sum(), state[0])[0].any()


@pytest.mark.parametrize(("backend", "steps"), [("fused", 6), ("stepped", 6), ("auto", 1)])
@pytest.mark.parametrize("masks", [False, True])
def test_a_network(backend, steps, masks):
    layers = {"in": nn.Linear(4, 4), "join": Concat(), "mix": nn.Linear(9, 5), "h": nn.Tanh()}
    connections = {"in": "x", "join": ["in", "h@-1"], "mix": "join", "h": "mix", "out": "h@-1"}
    layers["out"] = nn.Linear(5, 2)
    net = Network({"x": 4}, layers, connections, ["h", "out"], backend=backend).eval()

    def run(x, h, lengths, resets):
        lengths = lengths if masks and steps > 1 else None
        return net(x, {"h@-1": h}, lengths, resets if masks else None)

    assert_refilling_changes_nothing(net, run, arrays(steps))
