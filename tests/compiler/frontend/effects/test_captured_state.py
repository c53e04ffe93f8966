"""Tensors that a step keeps in attributes are carried, as those of spiking neurons are."""

import copy
from collections import deque
from types import SimpleNamespace

import pytest
import snntorch
import torch
from spikingjelly.activation_based import neuron
from torch import nn

from tests.loops.cases import by_hand, leaf, never_taking_over, tensors
from tests.nn.network.graphs import assert_same
from torchnerv import explain, scan


class Neuron(nn.Module):
    def __init__(self, function, state=None):
        super().__init__()
        self.function, self.state, self.mix = function, state, nn.Linear(3, 3)
        self.register_buffer("start", torch.ones(2, 3))
        self.register_buffer("v", self.start)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def in_a_buffer(own, x):
    own.v = (own.mix(own.v) + x * own.start).tanh()
    return own.v


def made_at_first(own, x):
    h, c = own.state or (torch.zeros_like(x), x)
    own.state = own.mix(c).tanh(), c * 0.5 + h + x
    return h


def in_containers(own, x):
    own.state["line"].append(own.state["line"][0].sin() + x)
    own.state["last"] = own.state["same"] = own.mix(own.state["line"][1])
    return own.state["last"]


def keeping_its_first(own, x):
    own.v = (own.v + x + (0 if own.state is None else own.state)).tanh()
    own.state = own.v if own.state is None else own.state
    return own.v


def with_a_test(own, x):
    own.v = (own.v + x).tanh() if (x < 40).all() else own.mix(own.v)
    return own.v


def in_place(own, x):
    own.v += x
    own.v[:, 0] *= 0.5
    with torch.no_grad():
        own.count.add_(1)
    return own.mix(own.v.clone().sin()) / own.count.clone()


def counting_in_place(own, x):
    return x / own.count.add_(1).clone()


def in_a_part(own, x):
    own.v[:, :2] = own.v[:, 1:] * 0.5 + x[:, :2]
    return own.v * 2


def written_and_replaced(own, x):
    own.v += x
    spike = own.v.sigmoid()
    own.v = own.v - spike
    return spike


def in_a_new_object(own, x):
    own.state = own.state or SimpleNamespace(line=[x] * 2, first=x)
    own.state.line.append(x)
    return own.state.line.pop(0) * own.state.first


def check(model, held=lambda model: (model.v, model.state, model.count), xs=None, **options):
    """Run two calls, and compare the outputs, the state that they leave and all gradients."""
    xs, found = leaf(12, 2, 3) if xs is None else xs, []
    for run, own in ((scan, model.double()), (by_hand, copy.deepcopy(model))):
        ys = [
            run(lambda _, x, own=own: (None, own(x)), None, xs, backend="fused", **options)
            for _ in range(2)
        ]
        results = tensors([ys, held(own)])
        loss = sum(x.sin().sum() for x in results)
        found.append(
            [results, torch.autograd.grad(loss, [xs, *own.parameters()], materialize_grads=True)]
        )
    assert_same(*found)


@pytest.mark.parametrize("options", [{}, {"reverse": True}])
@pytest.mark.parametrize(
    "function",
    [
        in_a_buffer,
        made_at_first,
        in_containers,
        keeping_its_first,
        in_place,
        in_a_part,
        written_and_replaced,
        in_a_new_object,
    ],
)
def test_state(function, options):
    line = deque([torch.zeros(2, 3).double()] * 2, maxlen=2)
    with never_taking_over():
        check(Neuron(function, {"line": line} if function is in_containers else None), **options)


def test_the_plain_loop_takes_the_state_over():
    xs = leaf(12, 2, 3)
    xs.data[7] = 50
    check(Neuron(with_a_test), xs=xs)


def test_a_variable_of_the_closure():
    def results(run):
        def step(_, x):
            nonlocal total
            total = total.tanh() + x
            return None, None

        total = xs[0]
        run(step, None, xs, backend="fused")
        return total, torch.autograd.grad(total.sum(), xs)

    xs = leaf(9, 2, 3)
    assert_same(results(scan), results(by_hand))


def test_state_that_is_written_in_place_and_also_returned_is_refused():
    model, xs = Neuron(lambda own, x: own.v.add_(x)).double(), leaf(90, 2, 3)
    assert "in another place" in explain(lambda _, x: (None, model(x)), None, xs)
    model.function = in_place
    assert explain(lambda _, x: (None, model(x)), None, xs).startswith("fused")
    assert (model.v.requires_grad, model.v.sum(), model.count) == (False, 6, 0)


def test_explain_leaves_it_and_a_count_goes_on_through_the_padding():
    model = Neuron(in_a_buffer)
    arguments = lambda _, x: (None, model(x)), None, torch.randn(90, 2, 3)
    assert explain(*arguments).startswith("fused: 1 plain step, then 89 steps")
    assert model.v is model.start
    model.function = counting_in_place
    before = int(model.count)
    with never_taking_over():
        scan(*arguments, lengths=[80, 3], backend="fused")
    assert model.count == before + 90


@pytest.mark.parametrize(
    "options", [{}, {"learn_beta": True, "learn_threshold": True, "reset_mechanism": "zero"}]
)
def test_snntorchs_leaky(options):
    model = nn.Sequential(nn.Linear(3, 5), snntorch.Leaky(0.9, init_hidden=True, **options))
    with never_taking_over():
        check(model, lambda own: own[1].mem)


def test_snntorchs_leaky_with_its_state_in_the_carry():
    def results(run):
        lif = snntorch.Leaky(0.9)
        last, spikes = run(lambda mem, x: lif(x, mem)[::-1], xs[0].detach(), xs, backend="fused")
        return last, spikes, lif.mem, torch.autograd.grad((last + spikes).sum(), xs)

    xs = leaf(12, 2, 3)
    with never_taking_over():
        assert_same(results(scan), results(by_hand))


@pytest.mark.parametrize("kind", [neuron.LIFNode, neuron.ParametricLIFNode])
@pytest.mark.parametrize("options", [{}, {"v_reset": None, "detach_reset": True}])
def test_spikingjellys_nodes(kind, options):
    with never_taking_over():
        check(
            nn.Sequential(nn.Linear(3, 5), kind(**options)),
            lambda own: own[1].v,
            4 * leaf(12, 2, 3),
        )
