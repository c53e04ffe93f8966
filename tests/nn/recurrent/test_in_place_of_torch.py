"""What programs and libraries do with torch's layers, done with ours."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.ao.quantization import fuse_modules, quantize_dynamic
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torchnerv.nn
from tests.forks import forked_python
from torchnerv.nn import GRU, LSTM, Conv2d, GRUCell, Network, replace_rnns, restore_rnns

NAMES = pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])
WITH_THE_CELL = pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN", "GRUCell"])
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.before, self.layer = nn.Linear(3, 4), layer

    def forward(self, x):
        return self.layer(self.before(x))


class Packing(Model):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(self.before(x), lengths, enforce_sorted=False)
        output, state = self.layer(packed)
        return pad_packed_sequence(output)[0], state


def twins(name, model=Model, **options):
    """A model with our layer, the same with torch's, and an input."""
    options = options if "Cell" in name else {"num_layers": 2} | options
    ours, stock = (model(getattr(home, name)(4, 5, **options)) for home in (torchnerv.nn, nn))
    ours.load_state_dict(stock.state_dict())
    return ours, stock, torch.randn(2, 3) if "Cell" in name else torch.randn(6, 2, 3)


@NAMES
def test_replacing_keeps_the_objects(name):
    _, model, x = twins(name)
    layer, parameters, expected, seen = model.layer, list(model.parameters()), model(x), []
    layer.register_forward_hook(lambda *_: seen.append(1))
    assert replace_rnns(model) is model
    assert (model.layer, type(layer)) == (layer, getattr(torchnerv.nn, name))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_close(model(x), expected)
    assert seen
    assert not layer(torch.randn(6, 2, 4), lengths=[0, 0])[0].any()
    assert type(restore_rnns(model).layer) is getattr(nn, name)
    assert_close(model(x), expected)


class Initialised(nn.LSTM):
    def first(self):
        return "its own"

    extra_repr = first


class Doubling(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0]


def test_replacing_subclasses():
    model, x = nn.ModuleDict({"a": Initialised(4, 5), "b": Doubling(4, 5)}), torch.randn(6, 2, 4)
    expected = model.a(x)
    with pytest.warns(UserWarning, match=r"b \(Doubling\) is left as it is.*forward of its own"):
        replace_rnns(model)
    assert type(model.b) is Doubling
    for layer in (model.a, copy.deepcopy(model.a), pickle.loads(pickle.dumps(model.a))):
        assert (isinstance(layer, LSTM), isinstance(layer, Initialised)) == (True, True)
        assert layer.first() == layer.extra_repr() == "its own"
        assert_close(layer(x, lengths=[6, 6]), expected)
    assert type(restore_rnns(model.a)) is Initialised


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
        lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
    ],
    ids=["parametrized", "pruned"],
)
def test_replacing_layers_whose_weights_are_computed(change):
    layer, x = change(nn.LSTM(4, 5)), torch.randn(6, 2, 4)
    expected = layer(x)
    assert_close(replace_rnns(layer)(x, lengths=[6, 6]), expected)
    assert_close(restore_rnns(layer)(x), expected)


def test_a_parametrized_layer_is_copied_after_a_conversion():
    layer, x = parametrizations.weight_norm(GRU(4, 5), "weight_hh_l0").double(), torch.randn(3, 4)
    assert_close(copy.deepcopy(layer)(x.double()), layer(x.double()))


@WITH_THE_CELL
def test_pickles_and_copies(name):
    model, _, x = twins(name)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other(x), model(x))
        assert_close(restore_rnns(other)(x), model(x))


def test_restoring_leaves_our_own_options():
    with pytest.warns(UserWarning, match="torch's has no reset_after=False"):
        assert type(restore_rnns(GRU(4, 5, reset_after=False))) is GRU


@NAMES
def test_a_replaced_model_compiles_to_one_graph(name):
    _, model, x = twins(name)
    expected = model(x)
    torch.compiler.reset()
    assert_close(
        torch.compile(replace_rnns(model), fullgraph=True, backend="aot_eager")(x), expected
    )


@NAMES
def test_what_libraries_read(name):
    ours, stock, _ = twins(name, bidirectional=True)
    ours, stock = ours.layer, stock.layer
    assert isinstance(ours, nn.RNNBase)
    assert isinstance(GRUCell(1, 1), nn.GRUCell)
    assert (ours._all_weights, ours.mode) == (stock._all_weights, stock.mode)
    ours.weight_ih_l0 = stock.weight_ih_l0 = nn.Parameter(torch.ones_like(ours.weight_ih_l0))
    assert_close(ours.double()._flat_weights, stock.double()._flat_weights)
    x = torch.zeros(3, 2, 4).double()
    ours.check_forward_args(x, stock(x)[1], None)
    with pytest.raises(RuntimeError, match="input_size"):
        ours.check_input(x[..., :3], None)


@pytest.mark.parametrize("own", ["kaldi", None, nn.Identity()], ids=str)
@WITH_THE_CELL
def test_a_subclass_with_attributes_of_its_own(name, own):
    class Mine(getattr(torchnerv.nn, name)):
        def __init__(self):
            super().__init__(4, 5)
            self.backend = self._state = self._weights = self._names = own

    layer, stock, x = Mine(), getattr(nn, name)(4, 5), torch.randn(2, 4)
    layer.load_state_dict(stock.state_dict())
    assert layer.backend is own
    for grad in (True, False, False):
        with torch.set_grad_enabled(grad):
            assert_close(layer(x), stock(x))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["GRU", "LSTM", "GRUCell"])
def test_dynamic_quantisation_equals_torchs(name, dtype):
    ours, stock, x = twins(name)
    ours, stock = (quantize_dynamic(model, dtype=dtype) for model in (ours, stock))
    assert isinstance(ours.layer, type(stock.layer))
    assert list(ours.state_dict()) == list(stock.state_dict())
    for model in (ours, copy.deepcopy(ours), torch.jit.script(ours)):
        assert_close(model(x), stock(x), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("spec", "quantised"),
    [({nn.Linear}, False), ({nn.GRU}, True), ({GRU}, True), ({"layer"}, True)],
)
def test_quantisation_follows_its_selection(spec, quantised):
    assert isinstance(quantize_dynamic(twins("GRU")[0], spec).layer, GRU) != quantised


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_quantised_layer_takes_ids_lengths_and_resets(name):
    model = twins(name, bidirectional=True, batch_first=True)[0]
    layer = quantize_dynamic(model, dtype=torch.float16).layer
    ids, resets = torch.randint(4, (3, 7)), torch.rand(3, 7) < 0.3
    ids[1, 4:] = -100
    hx = model.layer(ids.abs() % 4)[1]
    for lengths in ([7, 4, 0], [0, 0, 0]):
        masks = {"lengths": lengths, "resets": resets}
        assert_close(layer(ids, hx, **masks), model.layer(ids, hx, **masks), atol=2e-3, rtol=0)
    assert_close(layer(ids[0]), model.layer(ids[0]), atol=2e-3, rtol=0)


def test_a_quantised_cell_takes_ids_and_resets():
    model, call = twins("GRUCell")[0], (torch.tensor([0, 3]), torch.ones(2, 5))
    cell, resets = quantize_dynamic(model, dtype=torch.float16).layer, torch.tensor([True, False])
    assert_close(cell(*call, resets=resets), model.layer(*call, resets=resets), atol=2e-3, rtol=0)


def test_a_quantised_network():
    net, x = Network({"x": 4}, {"y": LSTM(4, 5)}, {"y": "x"}, "y"), torch.randn(6, 2, 4)
    found = quantize_dynamic(net, dtype=torch.float16)(x, lengths=[6, 3])
    assert_close(found, net(x, lengths=[6, 3]), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "layer",
    [
        GRU(4, 5, reset_after=False),
        GRU(4, 5, bias_gates="z"),
        LSTM(4, 5, bias="input"),
        LSTM(4, 5, proj_size=2),
    ],
    ids=repr,
)
def test_an_option_that_torch_cannot_quantise_stays_float(layer):
    model, x, seen = Model(layer), torch.randn(6, 2, 3), []
    with (
        layer.register_forward_hook(lambda *_: seen.append(1)),
        pytest.warns(UserWarning, match="float32"),
    ):
        quantised = quantize_dynamic(model, {nn.GRU, nn.LSTM})
    assert_close(quantised(x), model(x))
    assert len(seen) == 1


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(("name", "gates"), [("GRU", 3), ("LSTM", 4), ("RNN", 1)])
def test_flops_are_counted(name, gates, steps):
    layer, x = getattr(torchnerv.nn, name)(4, 5), torch.randn(steps, 2, 4)
    with torch.no_grad():
        layer(x)
        with FlopCounterMode(display=False) as counter:
            layer(x)
    assert counter.get_total_flops() == (forward := 2 * steps * 2 * gates * 5 * (4 + 5))
    with FlopCounterMode(display=False) as counter:
        layer(x)[0].sum().backward()
    assert counter.get_total_flops() >= 2 * forward


@WITH_THE_CELL
def test_scripts_and_traces_run_where_only_torch_is_installed(name, tmp_path):
    ours, stock, x = twins(name)
    torch.jit.script(ours).save(tmp_path / "script.pt")
    torch.jit.trace(ours, x[:1]).save(tmp_path / "trace.pt")
    assert type(ours.layer) is getattr(torchnerv.nn, name)
    torch.save((x, stock(x)), tmp_path / "call.pt")
    code = (
        "import sys, torch; x, y = torch.load(sys.argv[1])\n"
        "for path in sys.argv[2:]: torch.testing.assert_close(torch.jit.load(path)(x), y)\n"
        "assert 'torchnerv' not in sys.modules"
    )
    files = (tmp_path / f"{file}.pt" for file in ("call", "script", "trace"))
    forked_python("-c", code, *files)


@NAMES
def test_scripting_packed_and_unbatched_calls(name):
    ours, stock, x = twins(name, Packing, bidirectional=True, bias=False)
    assert_close(torch.jit.script(ours)(x, torch.tensor([3, 6])), stock(x, torch.tensor([3, 6])))
    ours, stock, x = twins(name, batch_first=True)
    assert_close(torch.jit.script(ours)(x[0]), stock(x[0]))


def test_a_scripted_cell_alone():
    cell, x = GRUCell(4, 5), torch.randn(2, 4)
    assert_close(torch.jit.script(cell)(x), cell(x))


class Negating(GRU):
    def forward(self, x):
        return -x


def test_scripting_takes_a_subclasss_own_forward():
    model, x = Model(Negating(4, 5)), torch.randn(6, 2, 3)
    assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize(
    "options", [{"reset_after": False}, {"bias_gates": "z"}, {"bias": "input"}]
)
@pytest.mark.parametrize("kind", [GRU, GRUCell])
def test_scripting_refuses_our_own_options(kind, options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        torch.jit.script(Model(kind(4, 5, **options)))


@pytest.mark.parametrize("hooked", [False, True])
@WITH_THE_CELL
def test_symbolic_tracing(name, hooked):
    ours, _, x = twins(name)
    if hooked:
        ours.layer.register_forward_pre_hook(lambda _, arguments: (2 * arguments[0],))
    assert_close(torch.fx.symbolic_trace(ours)(x), ours(x))


@pytest.mark.filterwarnings("ignore")
@WITH_THE_CELL
def test_the_tracing_onnx_exporter(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    (ours, stock, x), file = twins(name), io.BytesIO()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
    torch.onnx.export(ours.eval(), (x[:1],), file, dynamo=False, **axes)
    found = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close([*map(torch.from_numpy, found)], torch.utils._pytree.tree_leaves(stock(x)))


@pytest.mark.parametrize("group", [["0", "1"], ["0", "1", "2"]])
def test_fusing_a_convolution(group):
    model, x = nn.Sequential(Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()), torch.randn(4, 2, 5, 5)
    model(x)
    fused = fuse_modules(model.eval(), group)
    assert isinstance(fused[1], nn.Identity)
    assert_close(fused(x), model(x))
    model[0].binary = True
    with pytest.raises(ValueError, match="with binary cannot be fused"):
        fuse_modules(model, group)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda model, _: torch.fx.symbolic_trace(model)]
)
@NAMES
def test_tracing_a_layer_with_hooks(name, trace):
    model, _, x = twins(name)
    nn.utils.weight_norm(model.layer, "weight_hh_l0")
    expected = model(x)
    assert_close(trace(model, x)(x), expected)


@pytest.mark.parametrize("name", ["GRU", "LSTM", "GRUCell"])
def test_symbolic_tracing_after_quantisation(name):
    model, _, x = twins(name)
    model = quantize_dynamic(model)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_restoring_leaves_a_networks_layers():
    net, x = Network({"x": 4}, {"y": LSTM(4, 5)}, {"y": "x"}, "y"), torch.randn(6, 2, 4)
    expected = net(x)
    with pytest.warns(UserWarning, match="a Network cannot run torch's"):
        assert_close(restore_rnns(net)(x), expected)


def test_a_quantised_cell_on_a_cycle():
    layers, edges = {"c": nn.LSTMCell(4, 5)}, {"c": ["x", "c.0@-1", "c.1@-1"]}
    net, x = Network({"x": 4}, layers, edges, "c.0", {"c.0": 5, "c.1": 5}), torch.randn(6, 2, 4)
    assert_close(quantize_dynamic(net, dtype=torch.float16)(x), net(x), atol=2e-3, rtol=0)


def test_a_bias_that_a_cell_gets_later():
    cells, x = [home.GRUCell(4, 5, bias=False) for home in (torchnerv.nn, nn)], torch.randn(2, 4)
    cells[0].load_state_dict(cells[1].state_dict())
    for name in ("bias_hh", "bias_ih"):
        for cell in cells:
            setattr(cell, name, nn.Parameter(torch.ones(15)))
        for grad in (False, True):
            with torch.set_grad_enabled(grad):
                assert_close(cells[0](x), cells[1](x))


def test_a_grus_mode_may_be_a_programs_own():
    layer, x = GRU(4, 5), torch.randn(6, 2, 4)
    expected, layer.mode = layer(x), "fast"
    assert_close(layer.double().float()(x), expected)


@pytest.mark.filterwarnings("ignore")
@WITH_THE_CELL
@pytest.mark.parametrize("with_state", [False, True])
def test_the_tracing_onnx_exporter_takes_a_bare_layer(name, with_state):
    onnxruntime, leaves = pytest.importorskip("onnxruntime"), torch.utils._pytree.tree_leaves
    layer, file = getattr(torchnerv.nn, name)(3, 4).eval(), io.BytesIO()
    x = torch.randn(2, 3) if name == "GRUCell" else torch.randn(5, 2, 3)
    with torch.no_grad():
        arguments = (x, layer(x) if name == "GRUCell" else layer(x)[1]) if with_state else (x,)
    torch.onnx.export(layer, arguments, file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), leaves(arguments), strict=True)}
    assert_close([*map(torch.from_numpy, session.run(None, feed))], leaves(layer(*arguments)))


@pytest.mark.parametrize(
    ("kind", "convert"), [(nn.GRU, replace_rnns), (GRU, restore_rnns), (GRU, quantize_dynamic)]
)
def test_a_forward_that_is_set_on_a_layer_is_kept(kind, convert):
    model, x = nn.Sequential(layer := kind(3, 4)).eval(), torch.randn(5, 2, 3)
    inner = layer.forward
    layer.forward = lambda x: inner(2 * x)
    expected = model(x)
    with pytest.warns(UserWarning, match="a forward of its own"):
        assert_close(convert(model)(x), expected)


def test_a_forward_that_a_wrapper_has_put_back_is_replaced():
    layer = nn.GRU(3, 4)
    layer.forward = layer.forward
    assert not replace_rnns(layer)(torch.randn(5, 2, 3), lengths=[0, 0])[0].any()


def test_a_subclass_that_computes_its_list_of_weights_is_left_alone():
    class Halved(nn.GRU):
        def _update_flat_weights(self):
            self._flat_weights = [0.5 * w for w in self.parameters()]

    layer, x = Halved(3, 4), torch.randn(5, 2, 3)
    expected = Halved(3, 4).requires_grad_(False)
    expected.load_state_dict(layer.state_dict())
    with pytest.warns(UserWarning, match="_update_flat_weights of its own"):
        assert_close(replace_rnns(layer)(x), expected(x))
