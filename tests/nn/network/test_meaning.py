"""Known values and the borders, in the backends that run any layer."""

import copy

import pytest
import torch
from torch import nn

from tests.nn.network.graphs import Double, assert_same, elman, results, running_sum
from torchnerv.nn import GRU, Add, Concat, Network, OneHot

pytestmark = pytest.mark.parametrize("backend", ["reference", "stepped"])


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach().clone())
        return x


@pytest.mark.parametrize("chunk", [1, 2, 3, 6])
@pytest.mark.parametrize(
    ("reset", "expected"), [(None, [1, 2, 4, 6, 9, 12]), (3, [1, 2, 4, 4, 5, 10])]
)
def test_a_past_edge_in_any_chunks(backend, chunk, reset, expected):
    net, state, found = running_sum(-2, backend=backend), None, []
    resets = (torch.arange(6) == (reset or -1))[:, None]
    for x, marks in zip(column(1, 2, 3, 4, 5, 6).split(chunk), resets.split(chunk), strict=True):
        outputs, state = net({"x": x}, state, resets=marks if reset else None)
        found += outputs["y"].flatten().tolist()
    assert found == expected


def test_a_future_edge_ends_with_its_row(backend):
    outputs, state = running_sum(1, backend=backend)(column(1, 2, 3, 4), lengths=[3])
    assert (outputs["y"].flatten().tolist(), state) == ([6, 5, 3, 0], {})


def test_fill_and_an_edge_that_leads_only_to_an_output(backend):
    net = Network({"x": 1}, {}, {}, ["x@-3", "x@+1"], fill=-1, backend=backend)
    assert {key: value.tolist() for key, value in net.initial_state(1).items()} == {
        "x@-3": [[[-1]]] * 3
    }
    first, state = net(x := column(1, 2))
    x.zero_()  # the caller uses its buffer again
    second, state = net(column(3, 4, 5, 6), state, resets=torch.tensor([[0], [0], [0], [1]]))
    assert torch.cat([first["x@-3"], second["x@-3"]]).flatten().tolist() == [-1, -1, -1, 1, 2, -1]
    assert torch.cat([first["x@+1"], second["x@+1"]]).flatten().tolist() == [2, -1, 4, 5, -1, -1]
    assert state["x@-3"].flatten().tolist() == [-1, -1, 6]


def test_a_shorter_chunk_gets_no_gradient_left_from_a_longer(backend):
    used = elman(delay=-2, backend=backend).double()
    fresh, long = copy.deepcopy(used), torch.randn(9, 2, 3).double()
    outputs, state = used(long)
    outputs["h"].sum().backward()
    call = {
        "inputs": {"x": long[:3].requires_grad_()},
        "state": {k: v.detach().requires_grad_() for k, v in state.items()},
    }
    assert_same(results(used, call), results(fresh, call))


@pytest.mark.parametrize(("delay", "reverse"), [(-1, False), (1, True)])
def test_an_elman_graph_equals_torchs_rnn(backend, delay, reverse):
    net, rnn, x = elman(delay=delay, backend=backend), nn.RNN(3, 4), torch.randn(7, 2, 3)
    weights = {
        "weight": torch.cat([rnn.weight_ih_l0, rnn.weight_hh_l0], 1),
        "bias": rnn.bias_ih_l0 + rnn.bias_hh_l0,
    }
    net.load_state_dict({f"layers.mix.{key}": value for key, value in weights.items()})
    expected = rnn(x.flip(0))[0].flip(0) if reverse else rnn(x)[0]
    torch.testing.assert_close(net(x)[0]["h"], expected)


def test_torchs_lstm_cell_on_a_cycle_equals_its_lstm(backend):
    lstm, cell, x = nn.LSTM(3, 4), nn.LSTMCell(3, 4), torch.randn(7, 2, 3)
    cell.load_state_dict(
        {key.removesuffix("_l0"): value for key, value in lstm.state_dict().items()}
    )
    net = Network({"x": 3}, {"c": cell}, {"c": ["x", "c.0@-1", "c.1@-1"]}, "c.0", backend=backend)
    outputs, state = net(x)
    torch.testing.assert_close((outputs["c.0"], (state["c@-1"], state["c.1@-1"])), lstm(x))


def test_a_gru_gets_lengths_resets_and_its_state(backend):
    gru = GRU(5, 4, num_layers=2, bidirectional=True)
    net = Network(
        {"ids": None},
        {"hot": OneHot(5), "gru": gru},
        {"hot": "ids", "gru": "hot"},
        "gru",
        backend=backend,
    )
    ids, hx = torch.randint(5, (6, 3)), torch.randn(4, 3, 4)
    masks = {"lengths": [5, 0, 2], "resets": torch.rand(6, 3) < 0.3}
    outputs, state = net(ids, {"gru": hx}, **masks)
    torch.testing.assert_close((outputs["gru"], state["gru"]), gru(ids, hx, **masks))
    with pytest.raises(IndexError, match="token id 5"):
        net(ids + 1)


def test_layers_see_real_frames_only_and_all_at_once_outside_a_cycle(backend):
    layers = {"before": Spy(), "sum": Add(), "inside": Spy(), "between": Spy(), "again": Add()}
    connections = {"before": "x", "sum": ["before", "inside@-1"], "inside": "sum"}
    connections |= {"between": "inside", "again": ["between", "again@+2"]}
    net = Network({"x": 1}, layers, connections, "again", backend=backend)
    spies = [layers[name].seen for name in ("before", "inside", "between")]
    for seen in spies:
        seen.clear()
    x = torch.arange(18.0).view(6, 3, 1)
    net(x, lengths=[2, 4, 0])
    assert [[len(rows) for rows in seen] for seen in spies] == [[6], [2, 2, 1, 1], [6]]
    assert sorted(spies[0][0].flatten().tolist()) == [0, 1, 3, 4, 7, 10]


def test_batch_norm_on_a_cycle_sees_one_step_at_a_time(backend):
    net = elman(delay=-3, middle=nn.BatchNorm1d(4), backend=backend)
    assert net.layers["h"].num_batches_tracked == 0
    outputs, _ = net(torch.randn(6, 5, 3))
    assert net.layers["h"].num_batches_tracked == 6
    torch.testing.assert_close(outputs["h"].mean(1), torch.zeros(6, 4))


@pytest.mark.parametrize(
    "layer", [nn.ReLU(inplace=True), nn.Sequential(nn.Dropout(1.0, True)), Double()]
)
def test_a_layer_that_works_in_place_changes_nothing_else(backend, layer):
    layers, connections = {"a": layer, "b": Concat()}, {"a": "x", "b": ["a", "x", "x@-1"]}
    outputs, state = Network({"x": 1}, layers, connections, "b", backend=backend)(
        x := column(-1, -2)
    )
    assert outputs["b"][:, 0, 1:].tolist() == [[-1, 0], [-2, -1]]
    assert (x.flatten().tolist(), state["x@-1"].item()) == ([-1, -2], -2)


@pytest.mark.parametrize(
    ("steps", "batch", "lengths"), [(0, 2, None), (3, 0, None), (3, 2, [0, 0])]
)
def test_no_real_step_leaves_the_state_and_still_reaches_every_parameter(
    backend, steps, batch, lengths
):
    net, before = elman(backend=backend), {"h@-1": torch.randn(1, batch, 4)}
    outputs, state = net(torch.full((steps, batch, 3), torch.nan), before, lengths)
    torch.testing.assert_close((outputs["h"], state), (torch.zeros(steps, batch, 4), before))
    outputs["h"].sum().backward()
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in net.parameters())


def test_one_step_reaches_a_layer_that_feeds_only_the_next(backend):
    layers, connections = (
        {"y": Add(), "back": nn.Linear(1, 1)},
        {"y": ["x", "back@-1"], "back": "y"},
    )
    net = Network({"x": 1}, layers, connections, "y", backend=backend)
    net(column(1))[0]["y"].sum().backward()
    assert net.layers["back"].weight.grad == 0


def test_rows_of_any_shape(backend):
    layers = {"sum": Add(), "conv": nn.Conv1d(2, 2, 3, padding=1)}
    net = Network(
        {"x": [2, 5]}, layers, {"sum": ["x", "conv@-1"], "conv": "sum"}, "conv", backend=backend
    )
    x, conv = torch.randn(2, 3, 2, 5), layers["conv"]
    torch.testing.assert_close(
        net(x)[0]["conv"], torch.stack([conv(x[0]), conv(x[1] + conv(x[0]))])
    )
