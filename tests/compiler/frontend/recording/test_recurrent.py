"""torch's recurrent layers and ours, called within a step."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map

import torchnerv.nn
from tests.loops.cases import by_hand, compare, leaf, never_taking_over, outcome
from torchnerv import explain, scan
from torchnerv.compiler.frontend.recording.recurrent import MOST_STEPS, run_layer

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = [
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "batch_first": True, "bias": False, "bidirectional": True}),
    ("LSTM", {"num_layers": 2, "proj_size": 2}),
    ("LSTM", {"proj_size": 2, "bias": False}),
    ("GRU", {"num_layers": 3, "batch_first": True}),
    ("RNN", {"nonlinearity": "relu", "bias": False}),
    ("RNN", {"num_layers": 2, "bidirectional": True}),
]


def stepping(layer, *batch):
    """Return a step that calls a layer for one frame, its first state, and its inputs."""
    time = int(layer.batch_first and bool(batch))
    xs = leaf(5, *batch, layer.input_size, dtype=layer.weight_hh_l0.dtype)

    def step(state, x):
        y, state = layer(x.unsqueeze(time), state)
        return state, y.squeeze(time)

    return step, tree_map(lambda x: x.detach().requires_grad_(), step(None, xs[0])[0]), xs


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
def test_the_cells_give_what_the_layer_does(kind, options, dropout):
    layer = getattr(nn, kind)(3, 4, **options).double()
    first = stepping(layer, 3)[1]
    function = getattr(torch, layer.mode.lower())
    flags = layer.bias, layer.num_layers, dropout, True, layer.bidirectional, layer.batch_first
    args, found = (leaf(3, 3, 3), first, [*layer.parameters()], *flags), []
    for run in (function, lambda *args: run_layer(function, args, {})):
        torch.manual_seed(0)
        found.append(run(*args))
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("package", "number", "batch", "dtype"),
    [
        (nn, 0, [3], "float32"),
        (nn, 0, [], "float32"),
        (nn, 1, [4], "float32"),
        (nn, 2, [2], "float64"),
        (nn, 5, [1], "float64"),
        (torchnerv.nn, 2, [3], "float32"),
        (torchnerv.nn, 4, [3], "float64"),
        (torchnerv.nn, 5, [], "float64"),
    ],
    ids=lambda own: getattr(own, "__name__", str(own)),
)
def test_a_layer_called_for_one_step(package, number, batch, dtype):
    kind, options = LAYERS[number]
    layer = getattr(package, kind)(3, 4, **options, dtype=getattr(torch, dtype))
    step, init, xs = stepping(layer, *batch)
    with never_taking_over():
        compare(step, init, xs, layer.parameters())
    assert f"of {max(batch, default=1)} row" in explain(step, init, xs, backend="fused")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("package", [nn, torchnerv.nn], ids=lambda own: own.__name__)
def test_without_gradients(package, mode):
    step, init, xs = stepping(package.LSTM(3, 4), 3)
    with mode(), never_taking_over():
        compare(step, init, xs)


@pytest.mark.parametrize("package", [nn, torchnerv.nn], ids=lambda own: own.__name__)
def test_dropout_acts_between_the_layers_in_training(package):
    layer = package.LSTM(3, 4, 2, dropout=1.0)
    step, init, xs = stepping(layer, 3)
    compare(step, init, xs, layer.parameters())
    layer.dropout = 0.5
    first, second = (scan(step, init, xs, backend="fused")[0][0] for _ in range(2))
    assert first[0].equal(second[0])
    assert not first[1].equal(second[1])
    layer.eval()
    compare(step, init, xs, layer.parameters())


@pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_long_or_packed_call_stays_whole(is_packed):
    layer = nn.LSTM(3, 4)

    def step(h, x):
        x = x + h[:, :3]
        h = layer(pack_padded_sequence(x, [3, 2]) if is_packed else x)[1][0][0]
        return h, h

    call = step, torch.zeros(2, 4), torch.randn(5, 3 if is_packed else MOST_STEPS + 1, 2, 3)
    found = (outcome(run, *call, layer.parameters()) for run in (scan, by_hand))
    torch.testing.assert_close(*found)
