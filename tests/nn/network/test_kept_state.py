"""Layers that keep state in an attribute, against a plain loop over a copy of them."""

import copy
from collections import deque

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchnerv.errors import UserError
from torchnerv.nn import Add, Network


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.potential = 0

    def forward(self, x):
        self.potential = 0.9 * self.potential + x
        return self.potential


class InPlace(nn.Module):
    total = None

    def forward(self, x):
        self.total = torch.zeros_like(x) if self.total is None else self.total
        return self.total.add_(x)


class Difference(nn.Module):
    before = 0

    def forward(self, x):
        change, self.before = x - self.before, x
        return change


class DelayLine(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = deque([0] * 7)

    def forward(self, x):
        self.line.append(x)
        return x + self.line.popleft()


class Remembering(nn.Module):
    def forward(self, x):
        self.last = x
        return x


def neuron():
    return pytest.importorskip("snntorch").Leaky(0.9, init_hidden=True)


def alone(layer, **options):
    return Network({"x": 4}, {"a": layer}, {"a": "x"}, "a", **options)


def on_a_cycle(layer, delay=1, **options):
    connections = {"sum": ["x", f"a@-{delay}"], "a": "sum"}
    return Network({"x": 4}, {"sum": Add(), "a": layer}, connections, "a", **options)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("make", [Leaky, InPlace, Difference, DelayLine, neuron])
def test_off_a_cycle_it_gives_the_result_of_a_loop(make, backend):
    plain, x = make(), torch.rand(12, 3, 4, requires_grad=True)
    expected = torch.stack([plain(step).clone() for step in x])
    net = alone(make(), backend=backend).eval()
    found = torch.cat([net(chunk)[0]["a"] for chunk in x.split([9, 1, 2])])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("backend", ["auto", "stepped", "reference"])
@pytest.mark.parametrize("delay", [1, 3])
@pytest.mark.parametrize("make", [Leaky, InPlace])
def test_on_a_cycle_it_starts_untouched_and_sees_single_steps(make, delay, backend):
    plain, x, ys = make(), torch.rand(7, 3, 4), [0] * delay
    for step in x:
        ys.append(plain(step + ys[-delay]).clone())
    assert_close(on_a_cycle(make(), delay, backend=backend)(x)[0]["a"], torch.stack(ys[delay:]))


def test_it_is_found_beside_a_lazy_module():
    net, x = alone(nn.Sequential(nn.LazyLinear(5), Leaky())), torch.rand(6, 3, 4)
    plain = nn.Sequential(net.layers["a"][0], Leaky())
    assert_close(net(x)[0]["a"], torch.stack([plain(step) for step in x]))


def test_the_plan_names_it_but_not_a_layer_that_only_stores_its_input():
    assert "keeps state in its attribute potential" in alone(Leaky()).plan()
    assert "keeps state" not in alone(Remembering()).plan()


@pytest.mark.parametrize("build", [alone, on_a_cycle])
def test_what_cannot_reach_the_state_is_refused(build):
    net, x = build(Leaky(), backend="stepped"), torch.rand(5, 2, 4)
    resets = torch.zeros(5, 2, dtype=torch.bool)
    found = copy.deepcopy(net)(x, lengths=[4, 4], resets=resets)[0]["a"]
    assert_close(found[:4], copy.deepcopy(net)(x[:4])[0]["a"])
    with pytest.raises(UserError, match=r"'a' keeps state in its attribute potential.*`lengths`"):
        net(x, lengths=[5, 2])
    with pytest.raises(UserError, match=r"`resets`.*a\.1@-1"):
        net(x, resets=~resets)
    with pytest.raises(UserError, match="exported graph"):
        torch.export.export(net, (x,))


def test_a_reset_is_also_refused_in_a_stream():
    net, x, none = alone(Leaky()).eval(), torch.rand(1, 2, 4), torch.zeros(1, 2, dtype=torch.bool)
    _, state = net(x, net.initial_state(2), resets=none)
    with pytest.raises(UserError, match="`resets`"):
        net(x, state, resets=~none)


def test_two_layers_cannot_share_the_state():
    with pytest.raises(UserError, match="'a' and 'b' are one module"):
        Network({"x": 4}, {"a": Leaky(), "b": "a"}, {"a": "x", "b": "a"}, "b")


class Hidden(nn.Module):
    """Changes its state by a function, in a way that leaves no other mark on the module."""

    def __init__(self, write, start):
        super().__init__()
        self.write, self.total = write, start

    def forward(self, x):
        self.write(self.total, x)
        return x + self.total


@pytest.mark.parametrize(
    ("write", "start"),
    [
        (lambda total, x: total.data.add_(x.mean(0)), torch.zeros(4)),
        (lambda total, x: setattr(total, "data", 0.9 * total + x), torch.zeros(4)),
        (lambda total, x: total.add_(x.mean(0)), nn.Parameter(torch.zeros(4), False)),
    ],
)
def test_state_that_is_written_through_data_or_is_a_parameter(write, start):
    layer, xs = Hidden(write, start), torch.randn(6, 2, 4)
    plain = copy.deepcopy(layer)
    assert_close(alone(layer)({"x": xs})[0]["a"], torch.stack([plain(x) for x in xs]))
