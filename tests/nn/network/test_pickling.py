"""A copy of a network goes on as the original does, and no layer is called to make it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.stored.own import Leaky
from torchnerv.nn import Add, Network

CLONES = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))], ids=["copy", "pickle"]
)


def around(layer):
    connections = {"sum": ["x", "h@-1"], "h": "sum"}
    return Network({"x": 4}, {"sum": Add(), "h": layer}, connections, "h", {"h": 4}, 0, "stepped")


class Counter:
    calls = 0

    def __call__(self, *_):
        self.calls += 1


class Owner:
    """Refers to a network without making it a submodule."""

    def __init__(self, net):
        self.net = net


@CLONES
def test_a_layer_that_keeps_state_goes_on(clone):
    net, x = around(Leaky()), torch.rand(5, 2, 4)
    net(x)
    other = clone(net)
    assert_close(other(x), net(x))
    assert "keeps state in its attribute potential" in other.plan()
    assert_close(other(x, lengths=[5, 2]), net(x, lengths=[5, 2]))


@CLONES
def test_hooks_see_only_real_calls(clone):
    net = around(nn.Linear(4, 4))
    net.layers["h"].register_forward_hook(counter := Counter())
    other, counter = clone((net, counter))
    other(torch.rand(5, 2, 4))
    assert counter.calls == 5


@CLONES
def test_a_layer_that_was_replaced_since_the_last_call_is_tried(clone):
    net = Network({"x": 4}, {"h": nn.Linear(4, 4)}, {"h": "x"}, "h@-1")
    net.layers["h"] = nn.Linear(4, 3)
    assert clone(net).state_shapes(2) == {"h@-1": (1, 2, 3)}


@CLONES
def test_a_network_that_is_reached_through_its_own_layer(clone):
    net, x = around(nn.Linear(4, 4)), torch.rand(5, 2, 4)
    net.layers["h"].owner = Owner(net)
    assert_close(clone(net.layers["h"]).owner.net(x), net(x))


def test_a_loaded_network_compiles_to_one_graph_before_it_has_run():
    net, x = around(nn.Linear(4, 4)), torch.rand(2, 2, 4)
    loaded = pickle.loads(pickle.dumps(net))
    assert_close(torch.compile(loaded, fullgraph=True, backend="eager")(x), net(x))
