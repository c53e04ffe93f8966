"""`torch.onnx.export` of a user's own model around a `Network`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.nn.network.graphs import assert_same, random_call, random_network, results
from tests.ops.rnn.test_onnx import exported
from torchnerv.nn import GRU, Concat, Network, OneHot
from torchnerv.nn.network.call import Call

FREE = torch.export.Dim.DYNAMIC


class Own(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, **options):
        outputs, state = self.net(x, **options)
        return *outputs.values(), *state.values()


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 3), st.booleans(), st.booleans())
def test_the_exported_form_equals_the_reference(seed, steps, batch, lengths, resets):
    net = random_network(seed, future=True, mixing=not lengths)
    call = random_call(net, steps, batch, lengths, resets)
    net.backend = "reference"
    expected = results(net, call)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Call, "is_exported", True)
        assert_same(results(net, call), expected)


def test_without_a_cycle_any_length_will_do():
    layers = {"hot": OneHot(4), "join": Concat(), "gru": GRU(12, 3), "y": nn.ReLU(inplace=True)}
    connections = {"hot": "x", "join": ["hot@-3", "hot", "hot@+2"], "gru": "join", "y": "gru"}
    model = Own(Network({"x": None}, layers, connections, ["y", "gru@-1"], fill=0.5))
    run = exported(model, {"x": torch.randint(4, (7, 2))}, {"x": {0: FREE, 1: FREE}})
    for shape in ((1, 1), (2, 3), (30, 5)):
        torch.testing.assert_close(run(call := {"x": torch.randint(4, shape)}), model(**call))


@pytest.mark.parametrize("seed", [6, 7])
def test_cycles_lengths_and_resets_at_any_length(seed):
    net = random_network(seed, future=True, mixing=False).float()
    assert "cycle," in net.plan()

    def call_of(steps, batch):
        call = random_call(net, steps, batch, lengths=True, resets=True)
        return [
            x.detach().float() if x.is_floating_point() else x
            for x in (*map(call["inputs"].get, net.graph.inputs), call["lengths"], call["resets"])
        ]

    class Masked(Own):
        def forward(self, tensors):
            *inputs, lengths, resets = tensors
            return super().forward(
                dict(zip(net.graph.inputs, inputs, strict=True)), lengths=lengths, resets=resets
            )

    model, example = Masked(net).eval(), call_of(7, 3)
    axes = ([dict.fromkeys(range(min(x.dim(), 2)), FREE) for x in example],)
    program = torch.onnx.export(model, (example,), dynamic_shapes=axes, verbose=False)
    for shape in ((1, 1), (2, 4), (600, 2)):
        call = call_of(*shape)
        torch.testing.assert_close(tuple(program(call)), model(call), rtol=1e-4, atol=1e-4)
