"""Construction, its errors, and a `Network` among torch's other tools."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.nn.network.graphs import (
    assert_same,
    elman,
    random_call,
    random_network,
    results,
    running_sum,
    with_backend,
)
from torchnerv.errors import UserError
from torchnerv.nn import GRU, Add, Concat, DuplicateLayer, Multiply, Network, OneHot, Split

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Pools(nn.Module):
    def forward(self, x):
        return x.sum(0)


@pytest.mark.parametrize(
    ("layers", "connections", "options", "message"),
    [
        (
            {"a": Add(), "b": nn.Tanh()},
            {"a": ["x", "b"], "b": "a"},
            {},
            "loop (a -> b -> a|b -> a -> b) has no delay",
        ),
        ({"a": Add()}, {"a": ["a@-1", "a@+2"]}, {}, "'a' reads 'a@-1' and 'a' reads 'a@\\+2'"),
        (
            {"a": Add(), "mix": Add()},
            {"a": "mxi@-1", "mix": "x"},
            {},
            "layer 'a' reads 'mxi@-1'.*did you mean 'mix'",
        ),
        ({"a": Add()}, {"a": "x@1"}, {}, "reads 'x@1', but a source is like"),
        ({"a": Add()}, {}, {}, "layer 'a' needs a source"),
        ({"a": Add()}, {"a": "x", "aa": "x"}, {}, "connections has 'aa', which is no layer"),
        ({"a": Add()}, {"a": "x"}, {"outputs": ["b"]}, "outputs reads 'b'"),
        (
            {"a": nn.Linear(5, 2)},
            {"a": "x@-1"},
            {},
            r"layer 'a', Linear\(in_features=5.* cannot take 'x@-1' \(width 3\)",
        ),
        (
            {"a": Add(), "b": nn.Linear(3, 4)},
            {"a": ["x", "b@-1"], "b": "a"},
            {},
            r"'x' \(width 3\), 'b@-1' \(width 4\)",
        ),
        (
            {"a": nn.Tanh()},
            {"a": "a@-1"},
            {},
            r"width of 'a' cannot be inferred.*sizes=\{'a': 64\}",
        ),
        (
            {"a": Concat()},
            {"a": ["x", "a@-1"]},
            {"sizes": {"a": 4}},
            "'a' has width 7, but had width 4",
        ),
        (
            {"a": nn.Tanh()},
            {"a": "x"},
            {"sizes": {"a": 4}},
            "sizes gives 'a' width 4, but it has width 3",
        ),
        (
            {"a": Add(), "s": Split(3)},
            {"a": "s", "s": "x"},
            {},
            "reads 's', but 's' has 3 results, s.0 to s.2",
        ),
        ({"a": Add()}, {"a": "x.1"}, {}, "'x' has one result"),
        ({"a": Split(2)}, {"a": "x"}, {}, "3 features do not make 2 equal parts"),
        ({"a": nn.Embedding(4, 2)}, {"a": "ids@-1"}, {}, "reads 'ids@-1'.*delay their embedding"),
        ({"a": Pools()}, {"a": "x@-1"}, {"inputs": {"x": 2}}, "with a row for each row"),
        (
            {"a": nn.LSTM(3, 3)},
            {"a": "x"},
            {},
            "its LSTM rows that it takes for time.*torchnerv.nn.GRU",
        ),
        ({"a": nn.TransformerEncoderLayer(3, 1, 4)}, {"a": "x"}, {}, "its MultiheadAttention rows"),
        ({"a": nn.Sequential(GRU(3, 3))}, {"a": "x"}, {}, "its GRU rows"),
        (
            {"a": GRU(3, 3), "b": Add()},
            {"a": "b", "b": ["x", "a@-1"]},
            {},
            "'a' runs over whole.*use a cell",
        ),
        (
            {"a": "b", "b": "a"},
            {"a": "x", "b": "x"},
            {},
            "shares the weights of 'a', which is no module",
        ),
        ({"a": torch.tanh}, {"a": "x"}, {}, "must be a module"),
        ({"a": Add(), "x": Add()}, {}, {}, "'x' is both an input and a layer"),
        ({"a.b": Add()}, {}, {}, "cannot be a name"),
        ({"a": Add(), "train": Add()}, {"a": "x", "train": "x"}, {}, "every module has a .train"),
        ({"a": Add()}, {"a": "x"}, {"backend": "fast"}, "backend must be one of"),
    ],
)
def test_mistakes_show_at_construction(layers, connections, options, message):
    options = {"inputs": {"x": 3, "ids": None}, "outputs": "a"} | options
    with pytest.raises(UserError, match=message):
        Network(layers=layers, connections=connections, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"inputs": {"y": torch.zeros(4, 2, 3)}}, r"a dict of \['x'\], got \['y'\]"),
        ({"inputs": torch.zeros(4, 2, 5)}, r"'x' must be floats \[T, B, 3\], got .* \[4, 2, 5\]"),
        ({"inputs": torch.zeros(4, 3)}, r"must be floats \[T, B, 3\]"),
        ({"state": {"h@-1": torch.zeros(1, 1, 4)}}, "for batch size 1, and the input's is 2"),
        ({"state": {"h": torch.zeros(1, 2, 4)}}, r"state is a dict of \['h@-1'\], got \['h'\]"),
        ({"lengths": [5, 1]}, "length 5 is outside 0 to 4"),
        ({"resets": torch.zeros(2, 4)}, "time and batch are swapped"),
    ],
)
def test_mistakes_in_a_call(call, message):
    with pytest.raises(ValueError, match=message):
        elman()(**{"inputs": torch.zeros(4, 2, 3)} | call)


def test_forty_diamonds_in_shuffled_order():
    """There are 2⁴⁰ paths through them."""
    layers, connections = {}, {}
    for i in range(40):
        layers |= {f"l{i}": nn.Identity(), f"r{i}": nn.Identity(), f"x{i + 1}": Add()}
        connections |= {f"l{i}": f"x{i}", f"r{i}": f"x{i}", f"x{i + 1}": [f"l{i}", f"r{i}"]}
    shuffled = dict(random.Random(0).sample(list(layers.items()), 120))
    assert Network({"x0": 1}, shuffled, connections, "x40")(torch.ones(1, 1, 1))[0]["x40"] == 2**40


def test_widths_are_inferred_and_construction_changes_nothing():
    layers = {
        "update": Concat(),
        "mix": nn.LazyLinear(4),
        "h": nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()),
    }
    net = Network({"x": 3}, layers, {"update": ["x", "h@-1"], "mix": "update", "h": "mix"}, "h")
    assert (type(net.layers["mix"]), net.layers["mix"].in_features) == (nn.Linear, 7)
    before = torch.get_rng_state()
    Network({"x": 4}, {"h": layers["h"]}, {"h": "x"}, "h")
    assert torch.equal(torch.get_rng_state(), before)
    assert all(module.training for module in net.modules())
    assert not layers["h"][0].running_mean.any()


def test_shared_weights_are_stored_once():
    net = Network({"x": 2}, {"b": "a", "a": nn.Linear(2, 2)}, {"a": "x", "b": "a"}, "b")
    assert list(net.state_dict()) == ["layers.a.weight", "layers.a.bias"]
    clone, x = copy.deepcopy(net), torch.randn(3, 1, 2)
    assert clone.layers["b"] is clone.layers["a"] is not net.layers["a"]
    torch.testing.assert_close(clone(x)[0]["b"], net.layers["a"](net.layers["a"](x)))


@pytest.mark.parametrize("seed", range(3))
def test_state_dict_deepcopy_and_pickle_after_a_backward_pass(seed):
    net, other = (random_network(seed, future=True, mixing=True) for _ in range(2))
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.3)
    expected = results(net, call := random_call(net, 6, 3, True, True))
    other.load_state_dict(net.state_dict())
    for clone in (other, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_same(results(clone, call), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_layers_that_refer_to_their_network_can_be_copied_alone(clone):
    net = random_network(0, future=True, mixing=True)
    expected = results(net, call := random_call(net, 6, 3, True, True))
    name = next(iter(net.layers))
    vars(net.layers[name])["network"] = net
    assert_same(results(clone(net.layers)[name].network, call), expected)


def test_the_state_follows_to():
    for net in (elman(), running_sum(-1)):
        (state,) = net.to("meta", torch.float16).initial_state(2).values()
        assert (state.dtype, state.device.type) == (torch.float16, "meta")
    with torch.device("meta"):
        assert elman(delay=-2).initial_state(5)["h@-2"].shape == (2, 5, 4)


@DEVICES
@pytest.mark.parametrize("backend", ["reference", "stepped"])
@pytest.mark.parametrize("seed", range(6))
def test_autocast_over_two_chunks(device, backend, seed):
    net = with_backend(random_network(seed, future=True, mixing=False).float().to(device), backend)
    call = random_call(net, 5, 3, seed % 2, True, device)
    call["inputs"]["x"] = call["inputs"]["x"].float()

    def twice(inputs, state, **masks):
        return net(inputs, net(inputs, state, **masks)[1], **masks)

    def cast(**call):
        with torch.autocast(device, torch.bfloat16):
            return twice(**call)

    found, expected = results(net, call, cast), results(net, call, twice)
    for key, value in expected.items():
        assert (found[key] - value).norm() <= 0.05 * value.norm() + 0.05, key


def test_second_derivatives_transforms_and_repeated_backward():
    net = elman(2, 2).double()
    x, resets = (
        torch.randn(4, 2, 2, dtype=torch.float64, requires_grad=True),
        torch.rand(4, 2) < 0.3,
    )
    weight = net.layers["mix"].weight

    def run(x, weight):
        return torch.func.functional_call(
            net, {"layers.mix.weight": weight}, (x, None, [4, 3], resets)
        )[0]["h"]

    assert torch.autograd.gradcheck(run, (x, weight), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, (x, weight))
    expected = torch.autograd.grad(loss := run(x, weight).sum(), weight, retain_graph=True)
    torch.autograd.grad(loss, x, retain_graph=True)
    assert_same(torch.autograd.grad(loss, weight, create_graph=True), expected)
    assert_same(torch.func.grad(lambda w: run(x, w).sum())(weight), expected[0])
    assert_same(
        torch.autograd.grad(checkpoint(run, x, weight, use_reentrant=False).sum(), weight), expected
    )
    with torch.inference_mode():
        assert_same(run(x, weight).sum(), loss)


def test_duplicate_layer():
    x = torch.randn(3, 2, requires_grad=True)
    copies = DuplicateLayer(3)(x)
    assert [view.data_ptr() for view in copies] == [x.data_ptr()] * 3
    Add()(Multiply()(copies[0], copies[1]), copies[2]).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x + 1)


class Drops(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return self.norm(nn.functional.dropout(x, 0.5, self.training, inplace=True))


class ClampsLargeValues(nn.Module):
    def forward(self, x):
        return x.clamp_(max=2) if x.max() > 2 else x


def test_layers_that_are_in_place_only_in_training_or_only_later():
    x, drops, generator = torch.full((4, 2, 3), -3.0), Drops(), torch.get_rng_state()
    layers = {"a": drops, "b": nn.Sequential(nn.ReLU()), "c": ClampsLargeValues()}
    net = Network({"x": 3}, layers, dict.fromkeys(layers, "x"), list(layers))
    assert torch.equal(generator, torch.get_rng_state())
    assert (drops.training, drops.norm.num_batches_tracked) == (True, 0)
    net(x)
    layers["b"][0].inplace = True
    net(x)
    assert (x == -3).all()
    with pytest.raises(RuntimeError, match=r"self\.inplace = True"):
        net(-x)
    layers["c"].inplace = True
    net(x := -x)
    assert (x == 3).all()


def test_replacing_layers():
    inner = Network({"x": 2}, {"y": nn.Linear(2, 3)}, {"y": "x"}, "y")
    layers = {"inner": inner, "a": nn.Tanh(), "b": "a", "c": "b"}
    net = Network({"x": 2}, layers, dict.fromkeys(layers, "x"), "inner@-1")
    with pytest.raises(UserError, match="did you mean 'inner'"):
        net.layers["iner"] = inner
    inner.layers["y"], net.layers["b"] = nn.Linear(2, 5), nn.ReLU()
    assert net.layers["c"] is net.layers["b"] is not net.layers["a"]
    assert net(torch.ones(3, 1, 2))[0]["inner@-1"].shape == (3, 1, 5)
    with pytest.raises(UserError, match="it takes 1 source:"):
        Network({"x": 2}, {"g": GRU(2, 2)}, {"g": ["x", "x"]}, "g")


@pytest.mark.parametrize("backend", ["reference", "stepped"])
def test_delayed_edges_keep_the_weights_dtype_under_autocast(backend):
    layers = {"a": nn.Linear(2, 2), "h": nn.Linear(2, 2), "spy": nn.Identity(), "sum": Add()}
    connections = {"a": "x", "spy": "h@-1", "sum": ["a", "spy"], "h": "sum"}
    net = Network({"x": 2}, layers, connections, ["a", "a@-1", "a@+1"], backend=backend)
    seen = set()
    layers["spy"].register_forward_hook(lambda _, __, rows: seen.add(rows.dtype))
    with torch.autocast("cpu"):
        outputs, state = net(torch.ones(3, 1, 2))
    assert outputs.pop("a").dtype == torch.bfloat16
    assert seen | {value.dtype for value in (outputs | state).values()} == {torch.float32}


def test_size_limits():
    with pytest.raises(UserError, match="'x@-65537', over the limit"):
        Network({"x": 1}, {"y": Add()}, {"y": "x@-65537"}, "y")
    with pytest.raises(UserError, match="10,001 layers are over the limit"):
        Network({"x": 1}, {f"n{i}": "n0" for i in range(10_001)}, {}, "x")
    with pytest.raises(ValueError, match="over the limit"):
        OneHot(2**24 + 1)
