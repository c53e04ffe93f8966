"""A kernel is never stale, and is not made anew without cause."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.loops.cases import Sloped, call_of, check, looped, plain
from tests.nn.network.graphs import assert_same, results, with_backend
from torchnerv.loops.fusing import plans

RATE, SETTINGS, TABLE = 0.5, SimpleNamespace(rate=0.5), {"rate": 0.5}
SCALES = [torch.tensor(0.5)]


def leaky(rate_of):
    """Whatever the rate, it has the same kernels."""
    return lambda cell, x, h: plain(cell, x, h) * rate_of(cell)


@pytest.fixture
def traces():
    with patch.object(plans, "lower", wraps=plans.lower) as build:
        yield build


@pytest.mark.parametrize(
    ("rate_of", "change"),
    [
        (lambda cell: cell.rate, lambda cell, set: set.setattr(cell, "rate", 0.25)),
        (lambda cell: 0.5 if cell.training else 0.25, lambda cell, set: cell.eval()),
        (lambda cell: RATE, lambda cell, set: set.setitem(globals(), "RATE", 0.25)),
        (lambda cell: TABLE["rate"], lambda cell, set: set.setitem(TABLE, "rate", 0.25)),
        (lambda cell: SETTINGS.rate, lambda cell, set: set.setattr(SETTINGS, "rate", 0.25)),
        (lambda cell: SCALES[0], lambda cell, set: SCALES.insert(0, SCALES[0] / 2)),
        (lambda cell: SCALES[0], lambda cell, set: SCALES[0].mul_(0.5)),
        (
            lambda cell: getattr(type(cell), "shared_rate", 0.5),
            lambda cell, set: set.setattr(type(cell), "shared_rate", 0.25, raising=False),
        ),
        (
            lambda cell: 0.5,
            lambda cell, set: set.setattr(cell, "function", leaky(lambda cell: 0.25)),
        ),
    ],
)
def test_a_changed_setting(rate_of, change, monkeypatch):
    net = looped(leaky(rate_of), rate=0.5)
    call = call_of(net)
    before = net(**call)[0]["h"]
    change(net.layers["h"], monkeypatch)
    torch.testing.assert_close(net(**call)[0]["h"][0], before[0] / 2)
    check(net, call)


@pytest.mark.parametrize("slope", [lambda: RATE, lambda: SETTINGS.rate])
def test_a_setting_that_only_the_backward_pass_reads(slope, monkeypatch):
    net = looped(lambda cell, x, h: Sloped.apply(plain(cell, x, h), slope))
    check(net)
    monkeypatch.setitem(globals(), "RATE", 0.25)
    monkeypatch.setattr(SETTINGS, "rate", 0.25)
    check(net)


def test_a_module_with_two_names_keeps_its_parameters():
    net = looped(lambda cell, x, h: (x * cell.gain + cell.again(h)).tanh(), again=nn.Identity())
    net.layers["h"].again = net.layers["h"].mix
    before, call = [*map(id, net.parameters())], call_of(net)
    check(net, call)
    torch.autograd.grad(net(**call)[0]["h"].sum(), list(net.parameters()), create_graph=True)
    assert [*map(id, net.parameters())] == before


def test_first_calls_from_several_threads():
    net, x = looped(plain), torch.randn(6, 2, 3).double()
    before = [*map(id, net.parameters())]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: net(x)[0]["h"], range(4)))
    assert [*map(id, net.parameters())] == before
    assert_same(found, [with_backend(net, "reference")(x)[0]["h"]] * 4)


def test_dropout_follows_the_mode():
    net = looped(lambda c, x, h: F.dropout(plain(c, x, h), training=c.training), backend="auto")
    x = torch.randn(20, 4, 3).double()
    for training in (False, True, False):
        assert "not fused" not in net.train(training).plan()
        assert (net(x)[0]["h"] == 0).any() == training


def test_replaced_modules_and_weights():
    net = looped(plain)
    check(net)
    cell = net.layers["h"]
    cell.mix = nn.Linear(3, 3).double()
    check(net)
    cell.gain.data = torch.randn(3).double()
    net.load_state_dict({k: 2 * v for k, v in net.state_dict().items()}, assign=True)
    check(net)
    cell.mix = nn.Sequential(cell.mix, nn.BatchNorm1d(3).double())
    check(net)


def test_a_frozen_weight_that_thaws():
    net = looped(plain)
    net.layers["h"].gain.requires_grad_(False)
    with torch.no_grad():
        net(**call_of(net))
    net.requires_grad_()
    check(net)


def test_another_dtype():
    net, x = looped(plain), torch.randn(9, 2, 3)
    exact = net(x.double())[0]["h"]
    torch.testing.assert_close(net.float()(x)[0]["h"], exact.float())


def test_training_and_annealing_lower_nothing_again(traces):
    net = looped(leaky(lambda cell: cell.rate), rate=0.5)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for k in range(1, 7):
        net.layers["h"].rate = 0.9**k
        net.train(k % 2 == 0)(torch.randn(3 * k, 13, 3).double())[0]["h"].sum().backward()
        optimizer.step()
    assert traces.call_count == 1
    check(net)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_its_own_weights(clone):
    net = looped(plain)
    call = call_of(net)
    expected, other = results(net, call), clone(net)
    nn.init.zeros_(net.layers["h"].gain)
    assert_same(results(other, call), expected)
