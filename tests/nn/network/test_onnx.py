"""`torch.onnx.export` of a user's own model around a `Network`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.nn.network.graphs import assert_same, elman, random_call, random_network, results
from tests.ops.gru.test_onnx import exported
from torchnerv.nn import GRU, Concat, Network, OneHot
from torchnerv.nn.network import module

FREE = torch.export.Dim.DYNAMIC


class Own(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, **options):
        outputs, state = self.net(x, **options)
        return *outputs.values(), *state.values()


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 3))
def test_the_exported_form_equals_the_reference(seed, steps, batch):
    net = random_network(seed, future=True, mixing=True)
    call = random_call(net, steps, batch, lengths=False, resets=False)
    net.backend = "reference"
    expected = results(net, call)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "exporting_onnx", lambda: True)
        assert_same(results(net, call), expected)


def test_without_a_cycle_any_length_will_do():
    layers = {"hot": OneHot(4), "join": Concat(), "gru": GRU(12, 3), "y": nn.ReLU(inplace=True)}
    connections = {"hot": "x", "join": ["hot@-3", "hot", "hot@+2"], "gru": "join", "y": "gru"}
    model = Own(Network({"x": None}, layers, connections, ["y", "gru@-1"], fill=0.5))
    run = exported(model, {"x": torch.randint(4, (7, 2))}, {"x": {0: FREE, 1: FREE}})
    for shape in ((1, 1), (2, 3), (30, 5)):
        torch.testing.assert_close(run(call := {"x": torch.randint(4, shape)}), model(**call))


@pytest.mark.parametrize("name", ["lengths", "resets"])
def test_masks_are_refused(name):
    mask = torch.tensor([3, 1]) if name == "lengths" else torch.ones(3, 2, dtype=torch.bool)
    with pytest.raises(torch.onnx.OnnxExporterError, match="has_no_lengths_or_resets"):
        exported(Own(elman()), {"x": torch.randn(3, 2, 3), name: mask})
