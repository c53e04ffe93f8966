"""Binary inputs, and the three kinds of layer that take them, in training and packed."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.ao.quantization import fuse_modules
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchnerv
from tests.loops.cases import compare, leaf
from tests.nn.test_tracing import through_onnx
from torchnerv.nn import Conv1d, Conv2d, Linear, PackedLayer, pack_binary
from torchnerv.nn.functional import binarize_input
from torchnerv.serialization.describe import describe
from torchnerv.serialization.specs import build

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

BOTH = {"binary": True, "binary_input": True}
SHAPES = {Linear: (3, 6), Conv1d: (3, 6, 7), Conv2d: (3, 6, 5, 7)}
KINDS = pytest.mark.parametrize("kind", SHAPES)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
exactly = partial(assert_close, rtol=0, atol=0)


def make(kind, **options):
    sizes = (6, 4) if kind.__name__ == "Linear" else (6, 4, 3, 1, 1)
    return kind(*sizes, **options)


def with_gradients(run, x, parameters):
    output = run(x := x.detach().requires_grad_())
    cotangent = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    return output, torch.autograd.grad(output, [x, *parameters], cotangent)


def by_definition(layer, x):
    """torch's own layer, on signs and weights whose gradients are written out."""
    weight = layer.weight
    if layer.binary_input:
        x = torch.where(x > 0, 1, -1) + (x - x.detach()) * (x.abs() <= 1)
    if layer.binary:
        scale = weight.abs().mean(list(range(1, weight.dim())), keepdim=True)
        weight = (torch.where(weight > 0, 1, -1) * scale).detach() + (weight - weight.detach())
    if isinstance(layer, Linear):
        return F.linear(x, weight, layer.bias)
    return layer._conv_forward(x, weight, layer.bias)


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    kind, dtype = (
        draw(st.sampled_from([*SHAPES])),
        draw(st.sampled_from([torch.float, torch.double])),
    )
    options = {name: draw(st.booleans()) for name in ("binary", "binary_input", "bias")}
    if kind is Linear:
        shape = *draw(st.lists(st.integers(1, 3), max_size=3)), 6
    else:
        sizes = st.tuples(*[st.integers(1, 2)] * (len(SHAPES[kind]) - 2))
        padding = draw(sizes | st.sampled_from(["same", "valid"]))
        options |= {
            "kernel_size": tuple(size + 1 for size in draw(sizes)),
            "stride": 1 if padding == "same" else draw(sizes),
            "padding": padding,
            "dilation": draw(sizes),
            "groups": draw(st.integers(1, 2)),
            "padding_mode": draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
        }
        shape = SHAPES[kind][draw(st.booleans()) :]
    x = (torch.randn(shape, dtype=dtype) * 4).round() / 4  # with zeros, and the gradient's bounds
    return kind(6, 4, dtype=dtype, **options), x


@given(cases())
@settings(max_examples=150, deadline=None, derandomize=True)
def test_values_and_gradients_are_the_definitions_and_packing_keeps_them(case):
    layer, x = case
    expected = with_gradients(partial(by_definition, layer), x, layer.parameters())
    assert_close(with_gradients(layer, x, layer.parameters()), expected)
    packed = pack_binary(layer)
    assert isinstance(packed, PackedLayer) == layer.binary
    assert_close(packed(x), expected[0])
    assert_close(with_gradients(packed, x, [])[1][0], expected[1][0])


@KINDS
def test_the_defaults_replace_torchs(kind):
    torch.manual_seed(1)
    theirs = make(getattr(nn, kind.__name__))
    torch.manual_seed(1)
    ours, x = make(kind), torch.randn(SHAPES[kind])
    exactly((ours.state_dict(), ours(x)), (theirs.state_dict(), theirs(x)))
    assert repr(ours) == repr(theirs)
    exactly(fuse_modules(nn.Sequential(ours, nn.ReLU()), ["0", "1"])(x), theirs(x).relu())
    ours.binary_input = True
    with pytest.raises(ValueError, match=f"a {kind.__name__} with binary_input cannot be fused"):
        fuse_modules(nn.Sequential(ours, nn.ReLU()), ["0", "1"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_signs_and_their_gradient_at_special_values(dtype):
    beyond = 1 + torch.finfo(dtype).eps
    values = [-torch.inf, -beyond, -1, -0.0, 0, 1e-30, 1, beyond, torch.inf, torch.nan]
    x = torch.tensor(values, dtype=dtype).repeat(7).requires_grad_()
    signs, slopes = [-1] * 5 + [1] * 4 + [-1], [0, 0, 1, 1, 1, 1, 1, 0, 0, 0]
    expected = torch.tensor([signs * 7, slopes * 7], dtype=dtype).unbind()
    exactly((y := binarize_input(x), *torch.autograd.grad(y.sum(), x)), expected)
    exactly(torch.func.jvp(binarize_input, (x,), (torch.ones_like(x),)), expected)
    layer = Linear(70, 2, dtype=dtype, **BOTH)
    assert_close(pack_binary(layer)(x.detach()), layer(expected[0]))


def test_bad_input_and_options_are_refused():
    with pytest.raises(TypeError, match=r"must be of floats, got torch\.uint8"):
        Linear(2, 2, **BOTH)(torch.ones(2, dtype=torch.uint8))
    with pytest.raises(TypeError, match="binary_input must be true or false"):
        Conv1d(1, 1, 1, binary_input="no")
    with pytest.raises(ValueError, match="has float weights"):
        torchnerv.nn.PackedLinear(Linear(2, 2, binary_input=True))
    for kind, shape in ((Linear, r"\[\.\.\., 6\]"), (Conv1d, r"\[B, 6, L\]")):
        for x in (torch.ones(()), torch.ones(2, 5, 5), torch.ones(2, 2, 6, 5)):
            with pytest.raises(ValueError, match=f"the input must be {shape}"):
                pack_binary(make(kind, **BOTH))(x)


@KINDS
@DEVICES
@pytest.mark.parametrize("onednn", [True, False])
def test_a_tie_is_exactly_zero(kind, device, onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)  # without, Winograd's method runs
    layer = make(kind, bias=False, device=device, **BOTH)
    x = torch.randn(32, *SHAPES[kind][1:], device=device)
    ties = by_definition(copy.deepcopy(layer).double(), x.double()).abs() < 1e-9
    assert ties.any()
    exactly(layer(x) == 0, ties)
    exactly(pack_binary(layer)(x), layer(x))


@KINDS
def test_a_filter_of_zeros_gives_its_bias_and_can_learn(kind):
    layer, x = make(kind, **BOTH), torch.randn(SHAPES[kind])
    layer.weight.data[1] = 0
    found = with_gradients(layer, x, layer.parameters())
    assert_close(found, with_gradients(partial(by_definition, layer), x, layer.parameters()))
    assert found[1][1][1].any()
    assert_close(pack_binary(layer)(x), found[0])


@KINDS
def test_batch_norm_and_activation_are_packed_and_described(kind):
    layer = make(kind, batch_norm=True, activation=nn.PReLU(4), **BOTH)
    nn.init.normal_(layer.norm.weight)
    x, parts = torch.randn(SHAPES[kind]), copy.deepcopy(nn.Sequential(layer.norm, layer.activation))
    assert_close(layer(x), parts(by_definition(layer, x)), atol=1e-4, rtol=1e-4)
    inputs = [x, x[0], x[:0], *([torch.randn(2, 5, 6)] if kind is Linear else [])]
    for input in inputs:
        assert_close(pack_binary(layer)(input), layer.eval()(input))
    (again := build(describe(layer))).load_state_dict(layer.state_dict())
    exactly(again.eval()(x), layer(x))


@KINDS
def test_a_packed_state_dict_fits_only_a_layer_with_the_same_input(kind):
    signs, floats = (pack_binary(make(kind, binary=True, binary_input=on)) for on in (True, False))
    for source, target in ((signs, floats), (floats, signs)):
        with pytest.raises(RuntimeError, match="takes_signs"):
            target.load_state_dict(source.state_dict())


@KINDS
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Constant folding")
def test_graphs_and_copies_agree_with_the_layer(kind):
    options = {} if kind is Linear else {"kernel_size": 2, "padding": "same"}
    layer, x = kind(6, 4, batch_norm=True, **options, **BOTH), torch.randn(SHAPES[kind])
    layer(x)
    torch.compiler.reset()
    for model in (layer.eval(), pack_binary(layer)):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        expected = with_gradients(model, x, trained)
        for run in (
            symbolic_trace(model),
            symbolic_trace(nn.Sequential(model)),
            torch.compile(model, fullgraph=True, backend="aot_eager"),
            torch.export.export(model, (x,)).module(),
            torch.vmap(model),
        ):
            if trained:
                assert_close(with_gradients(run, x, trained), expected)
            assert_close(run(x), expected[0])
        assert_close(pickle.loads(pickle.dumps(model))(x), expected[0])
        assert_close(through_onnx(model, x[:2])(x), expected[0])


@KINDS
def test_gradients_for_each_sample(kind):
    layer, x = make(kind, **BOTH), torch.randn(SHAPES[kind])

    def loss(weight, x):
        return torch.func.functional_call(layer, {"weight": weight}, x).square().sum()

    expected = [torch.autograd.grad(loss(layer.weight, row), layer.weight)[0] for row in x]
    assert_close(
        torch.vmap(torch.func.grad(loss), (None, 0))(layer.weight, x), torch.stack(expected)
    )


@KINDS
@DEVICES
def test_autocast(kind, device):
    layer, x = make(kind, device=device, **BOTH), torch.randn(SHAPES[kind], device=device)
    output, gradients = with_gradients(layer, x, layer.parameters())
    with torch.autocast(device, torch.bfloat16):
        found, packed = with_gradients(layer, x, layer.parameters()), pack_binary(layer)(x)
    assert_close((found[0], packed), (output.bfloat16(),) * 2)
    for ours, exact in zip(found[1], gradients, strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@KINDS
@pytest.mark.parametrize("binary", [False, True])
def test_a_recurrence_through_it_is_fused(kind, binary):
    layer = kind(*(6, 6, 3, 1, 1)[: 2 if kind is Linear else 5], binary=binary, binary_input=True)
    layer.double()

    def step(h, x):
        return (h := 0.5 * h + layer(h + x)), h

    compare(step, leaf(*SHAPES[kind]), leaf(4, *SHAPES[kind]), list(layer.parameters()))


@pytest.mark.parametrize("kind", [Conv1d, Conv2d])
@pytest.mark.parametrize("binary_input", [False, True])
@pytest.mark.parametrize(("channels", "filters"), [(1, 4), (32, 4), (32, 128)])
def test_packing_keeps_an_output_contiguous(kind, binary_input, channels, filters):
    layer = kind(channels, filters, 3, binary=True, binary_input=binary_input)
    x, packed = torch.randn(2, channels, *SHAPES[kind][2:]), pack_binary(layer)
    for input in (x[..., 1:], x.mT.contiguous().mT):
        assert layer(input).is_contiguous()
        assert packed(input).is_contiguous()
        assert_close(packed(input), layer(input))


def test_a_graph_passes_the_gradient_though_its_example_needed_none():
    x = torch.tensor([-2.0, -1.0, 0.5])
    graph = make_fx(binarize_input)(x)
    assert torch.autograd.grad(graph(x.requires_grad_()).sum(), x)[0].tolist() == [0, 1, 1]


def test_a_packed_tie_is_zero_though_the_convolution_is_inexact(monkeypatch):
    layer = Conv2d(2, 8, 3, bias=False, **BOTH)  # too few channels for the kernel
    x, convolve = torch.randn(4, 2, 32, 32), F.conv2d
    assert not (expected := layer(x)).all()
    monkeypatch.setattr(F, "conv2d", lambda *args: convolve(*args) + 1e-5)
    assert torch.equal(pack_binary(layer)(x).sign(), expected.sign())
