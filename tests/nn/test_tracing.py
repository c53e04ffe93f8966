"""Binary and packed models under `torch.fx`, and under the TorchScript exporter to ONNX."""

import copy
import io
import pickle

import onnxruntime
import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace

from tests.nn.test_binary import residual_net
from tests.nn.test_conv import step, two_layers
from torchnerv.errors import UserError
from torchnerv.models import ConvNet, GoNet
from torchnerv.nn import Conv2d, ImageInput, PackedConv2d, binarize_model, pack_binary
from torchnerv.nn.binary import stored_bytes

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:Constant folding"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]

OPTIONS = pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_norm": True, "activation": nn.PReLU()},
        {"padding": "same", "bias": False},
        {"padding": "valid", "activation": nn.ReLU(inplace=True)},
        {"padding": (2, 1), "padding_mode": "circular", "stride": (2, 1)},
        {"padding": "same", "padding_mode": "reflect", "batch_norm": True},
        {"padding": 1, "padding_mode": "replicate"},
        {"padding": 1, "dilation": 2, "groups": 2},
        {"padding": "same", "dilation": 2, "groups": 6},
    ],
    ids=str,
)


def layer_with(options):
    layer = Conv2d(6, 12, (3, 2), binary=True, **options)
    layer(torch.randn(3, 6, 7, 8) + 1)  # moves the batch norm's statistics
    return layer.eval()


def through_onnx(model, example, batched=True):
    file, axes = io.BytesIO(), {"x": {0: "batch"}} if batched else None
    torch.onnx.export(model, (example,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@OPTIONS
@pytest.mark.parametrize("alone", [False, True])
def test_fx_gives_equal_values_and_gradients(options, alone):
    model = layer_with(options) if alone else nn.Sequential(layer_with(options))
    traced, packed = symbolic_trace(model), symbolic_trace(pack_binary(model))
    assert stored_bytes(packed) == stored_bytes(pack_binary(model))
    for x in (torch.randn(2, 6, 7, 8), torch.randn(6, 5, 9)):
        torch.testing.assert_close(step(model, x, traced), step(model, x), rtol=0, atol=0)
        for again in (packed, symbolic_trace(packed), pickle.loads(pickle.dumps(packed))):
            torch.testing.assert_close(again(x), model(x))


@OPTIONS
@pytest.mark.parametrize("prepare", [copy.deepcopy, pack_binary])
def test_the_torchscript_exporter(options, prepare):
    layer = layer_with(options)
    layer.dot = 0.1
    run, x = through_onnx(prepare(layer), torch.randn(2, 6, 7, 8)), torch.randn(3, 6, 7, 8)
    torch.testing.assert_close(run(x), layer(x))
    torch.testing.assert_close(through_onnx(prepare(layer), x[0], False)(x[1]), layer(x[1]))


def test_a_traced_model_keeps_its_penalty_and_its_modes_and_packs():
    model, x = two_layers(), torch.randn(2, 2, 4, 4).double()
    traced = symbolic_trace(copy.deepcopy(model).eval()).train()
    torch.testing.assert_close(found := step(traced, x), step(model, x), rtol=0, atol=0)
    assert found[1] > 0
    with pytest.raises(UserError, match="collect_penalties"):
        symbolic_trace(two_layers())(x).sum().backward()
    packed = pack_binary(traced)
    assert [type(layer) for layer in packed.children()] == [PackedConv2d] * 2
    torch.testing.assert_close(packed(x), model.eval()(x))


class Doubled(Conv2d):
    def forward(self, input):
        return 2 * super().forward(input)


def test_hooks_and_subclasses_apply_once_and_keep_their_penalty():
    hooked, x = Conv2d(2, 2, 1, binary=True, dot=0.1, batch_norm=True), torch.randn(2, 2, 3, 3)
    hooked.register_forward_hook(lambda layer, args, output: output + 1)
    for model in (nn.Sequential(hooked), nn.Sequential(Doubled(2, 2, 1, binary=True, dot=0.1))):
        traced = symbolic_trace(copy.deepcopy(model).eval())
        torch.testing.assert_close(traced(x), model.eval()(x))
        torch.testing.assert_close(found := step(traced.train(), x), step(model.train(), x))
        assert found[1] > 0
        with pytest.raises(UserError, match="collect_penalties"):
            traced(x).sum().backward()


def test_a_layer_that_is_itself_traced_cannot_be_trained_without_its_penalty():
    layer, x = Conv2d(2, 2, 1, dot=0.1).eval(), torch.randn(2, 2, 3, 3)
    traced = symbolic_trace(layer)
    torch.testing.assert_close(step(traced, x), step(layer, x))
    with pytest.raises(UserError, match=r"dot=0.1.*trace a model that contains the layer"):
        step(copy.deepcopy(traced).train(), x)


def conv_net():
    layers = Conv2d(3, 8, 3), Conv2d(8, 8, 3, batch_norm=True), nn.Flatten(), nn.LazyLinear(2)
    return ConvNet((3, 9, 9), layers, binary=True, dot=0.1, crop=8, pad=1, flip=True)


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (lambda: binarize_model(residual_net(8), dot=0.1), (1, 6, 6), torch.float32),
        (conv_net, (3, 9, 9), torch.uint8),
        (lambda: GoNet(4, 2, binary=True, dot=0.1), (19, 19), torch.uint8),
    ],
    ids=["residual", "ConvNet", "GoNet"],
)
def test_whole_models(make, shape, dtype):
    model, x = make(), torch.randint(256 if dtype == torch.uint8 else 3, (5, *shape)).to(dtype)
    results = []
    for each in (model, symbolic_trace(copy.deepcopy(model))):
        torch.manual_seed(0)
        output, penalty, gradients = step(each, x)
        results.append(
            (output, penalty, dict(zip(dict(each.named_parameters()), gradients, strict=True)))
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)
    expected = model.eval()(x)
    for each in (model, pack_binary(model)):
        torch.testing.assert_close(symbolic_trace(each)(x), expected)
        torch.testing.assert_close(through_onnx(each, x[:2])(x), expected)


def test_image_input_alone():
    layer, x = ImageInput(3, crop=4).eval(), torch.randint(256, (2, 3, 6, 7), dtype=torch.uint8)
    torch.testing.assert_close(symbolic_trace(layer)(x), layer(x))
