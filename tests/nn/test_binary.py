import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.loops.cases import by_hand
from torchnerv import scan
from torchnerv.nn import (
    Concat,
    Conv2d,
    Linear,
    Network,
    OneHot,
    PackedConv2d,
    binarize_model,
    collect_penalties,
    pack_binary,
)
from torchnerv.nn.binary import stored_bytes
from torchnerv.nn.functional import dot_penalty

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Block(nn.Sequential):
    def __init__(self, width):
        first, second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        super().__init__(first, nn.BatchNorm2d(width), nn.ReLU(), second, nn.BatchNorm2d(width))

    def forward(self, x):
        return (x + super().forward(x)).relu()


def residual_net(width=32):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 2)
    return nn.Sequential(nn.Conv2d(1, width, 3), Block(width), Block(width), *head)


def binary_names(model):
    return [name for name, m in model.named_modules() if getattr(m, "binary", False)]


def test_convert_fine_tune_pack_save_and_reload(tmp_path, capsys):
    import safetensors.torch

    labels = torch.arange(16) % 2
    images = torch.randn(16, 1, 4, 4) + labels.view(-1, 1, 1, 1) * torch.randn(4, 4)
    model = residual_net()
    optimizer, before = (
        torch.optim.Adam(model.parameters(), 0.003),
        copy.deepcopy(model.state_dict()),
    )
    assert binarize_model(model) is model
    assert binary_names(model) == ["1.0", "1.3", "2.0", "2.3"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert not torch.equal(model[1][0].weight, before["1.0.weight"])

    packed = pack_binary(model)
    assert (model.training, packed.training, type(packed[1][1])) == (True, False, nn.BatchNorm2d)
    assert capsys.readouterr().err.startswith(
        f"4 of 5 convolutions are binary: {stored_bytes(model):,} bytes in float, "
        f"{stored_bytes(packed):,} once packed"
    )
    safetensors.torch.save_model(packed, tmp_path / "net.safetensors")
    again = pack_binary(binarize_model(residual_net()))
    safetensors.torch.load_model(again, tmp_path / "net.safetensors")
    torch.testing.assert_close(again(images), model.eval()(images))
    assert torch.equal(again(images).argmax(1), labels)


@pytest.mark.parametrize(
    ("skip", "binary"),
    [
        ([], "0 1.0 1.3 2.0 2.3"),
        ("1", "0 2.0 2.3"),
        (["0", "*.3"], "1.0 2.0"),
        (lambda name, layer: layer.in_channels > 1, "0"),
    ],
)
def test_skip(skip, binary):
    assert binary_names(binarize_model(residual_net(2), skip)) == binary.split()


def test_what_is_not_converted_is_named(capsys):
    class Own(nn.Conv2d):
        pass

    model = nn.Sequential(nn.Conv2d(1, 1, 1), Own(1, 1, 1), Conv2d(1, 1, 1))
    assert binary_names(binarize_model(model, model[0])) == ["2"]
    assert capsys.readouterr().err.endswith("Left in float: 0, 1 (a Own)\n")
    with pytest.raises(ValueError, match="skip has 'conv1'"):
        binarize_model(model, ["conv1"])


def test_dot_sets_the_penalty_of_what_becomes_binary():
    model = binarize_model(nn.Sequential(*residual_net(2)[:2], Conv2d(2, 2, 1, dot=1.0)), dot=1e-3)
    assert (type(model[0]), model[1][0].dot, model[1][3].dot, model[2].dot) == (
        nn.Conv2d,
        *[1e-3] * 3,
    )
    with collect_penalties(model) as penalties:
        output = model(torch.randn(2, 1, 5, 5))
    torch.testing.assert_close(penalties.found[2], 1e-3 * dot_penalty(output))
    assert binarize_model(model)[2].dot == 1e-3
    assert binarize_model(model, dot=0)[2].dot == 0
    with pytest.raises(ValueError, match="dot must be"):
        binarize_model(model := residual_net(2), dot=-1)
    assert not binary_names(model)


def test_the_report_counts_the_other_layers(capsys):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    own_norm = Conv2d(2, 2, 1, batch_norm=True)
    binarize_model(nn.Sequential(residual_net(2), own_norm, normed, nn.Conv1d(1, 1, 1)))
    assert capsys.readouterr().err.splitlines()[1] == (
        "Other layers left in float: 4 BatchNorm2d (160 bytes), 2 Linear (56 bytes), "
        "1 Conv1d (8 bytes)"
    )


def test_sizes():
    import safetensors.torch

    small = pack_binary(Conv2d(64, 64, 3, binary=True, batch_norm=True))
    sizes = {name: value.nbytes for name, value in small.state_dict().items()}
    assert sizes == {"bits": 4608, "scale": 256, "bias": 256}
    layer = Conv2d(256, 256, 3, binary=True)
    packed, files = pack_binary(layer), (io.BytesIO(), io.BytesIO())
    torch.save(layer.state_dict(), files[0])
    torch.save(packed.state_dict(), files[1])
    assert stored_bytes(layer) >= 30 * stored_bytes(packed)
    assert files[0].tell() >= 30 * files[1].tell()
    assert layer.weight.nbytes >= 30 * len(safetensors.torch.save(packed.state_dict()))


@DEVICES
@pytest.mark.parametrize("filters", [4, 128])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_norm": True, "activation": nn.PReLU()},
        {"padding": "same", "bias": False},
        {"padding": (2, 1), "padding_mode": "circular", "stride": (2, 1)},
        {"padding": 1, "dilation": 2, "groups": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_packing_keeps_the_outputs(device, filters, options):
    layer = Conv2d(14, filters, (3, 2), binary=True, **options).to(device, torch.float64)
    x = torch.randn(3, 14, 7, 8, dtype=torch.float64, device=device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    layer(x + 1)
    packed = pack_binary(layer)
    for input in (x, x.contiguous(memory_format=torch.channels_last), x[0]):
        expected = layer.eval()(input)
        torch.testing.assert_close(packed(input), expected, rtol=1e-10, atol=1e-10)
        assert packed(input).is_contiguous() == expected.is_contiguous()
    for parameter in layer.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(packed(input), expected)
    with pytest.raises(ValueError, match=r"must be \[B, 14, H, W\]"):
        packed(x[:, :13])


def test_a_packed_model_shares_compiles_and_follows_autocast():
    shared = Conv2d(64, 64, 3, padding=1, binary=True)
    packed = pack_binary(nn.Sequential(shared, shared, Conv2d(64, 4, 1, binary=True)))
    assert packed[0] is packed[1]
    assert isinstance(packed[2], PackedConv2d)
    torch.compiler.reset()
    compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        expected = packed(x := torch.randn(batch, 64, 5, 5))
        torch.testing.assert_close(compiled(x), expected)
    with torch.autocast("cpu"):
        torch.testing.assert_close(packed(x), expected.bfloat16(), atol=0.02, rtol=0.02)


def test_what_cannot_be_packed_rightly_is_refused():
    with pytest.raises(ValueError, match="a hook computes the weight"):
        pack_binary(nn.utils.spectral_norm(Conv2d(1, 2, 1, binary=True)))
    (layer := Conv2d(1, 2, 1, binary=True)).norm = nn.GroupNorm(1, 2)
    with pytest.raises(ValueError, match="not GroupNorm"):
        pack_binary(layer)


ALL_KINDS = {"inputs": True, "kinds": (nn.Conv2d, nn.Conv1d, nn.Linear)}


def mixed():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 1), nn.Flatten(2), nn.Conv1d(4, 4, 1), nn.Flatten(), nn.Linear(16, 2))
    )


def assert_reported_sizes(model, text):
    packed = stored_bytes(pack_binary(model))
    assert f": {stored_bytes(model):,} bytes in float, {packed:,} once packed" in text


@pytest.mark.parametrize(
    ("options", "binary", "signs", "start"),
    [
        ({"skip": []}, "0", "", "1 of 1 convolutions are binary:"),
        (ALL_KINDS, "2 4", "2 4", "2 of 3 layers are binary, 2 with binary inputs:"),
        (ALL_KINDS | {"skip": []}, "0 2 4", "2 4", "3 of 3 layers are binary, 2 with"),
        (ALL_KINDS | {"skip": "4"}, "0 2", "2", "2 of 3 layers are binary, 1 with"),
        ({"kinds": Linear, "inputs": True, "skip": []}, "4", "4", "1 of 1 layers"),
        ({"kinds": [nn.Conv1d, nn.Linear]}, "4", "", "1 of 2 layers are binary:"),
    ],
)
def test_kinds_and_inputs(options, binary, signs, start, capsys):
    model, x = binarize_model(mixed(), **options), torch.randn(3, 1, 2, 2)
    assert binary_names(model) == binary.split()
    assert [n for n, m in model.named_modules() if getattr(m, "binary_input", 0)] == signs.split()
    text = capsys.readouterr().err
    assert text.startswith(start)
    assert_reported_sizes(model, text)
    torch.testing.assert_close(pack_binary(model)(x), model(x))


def test_bad_kinds_change_nothing():
    for kinds in ([nn.Linear, nn.Conv3d], "Linear", []):
        with pytest.raises(ValueError, match="kinds must be some of"):
            binarize_model(model := mixed(), [], kinds=kinds)
        assert not binary_names(model)
    with pytest.raises(ValueError, match="dot is a penalty of Conv2d"):
        binarize_model(mixed(), kinds=nn.Linear, dot=0.1)


def test_a_model_that_is_one_layer(capsys):
    assert type(layer := binarize_model(nn.Linear(4, 2), **ALL_KINDS)) is nn.Linear
    assert capsys.readouterr().err.endswith("Left in float: the model\n")
    assert (binarize_model(layer, [], **ALL_KINDS).binary, layer.binary_input) == (True, False)


def test_a_layer_whose_weight_is_read_from_outside_stays_in_float(capsys):
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.called = nn.ModuleDict({"read": nn.Linear(4, 4)}), nn.Linear(4, 4)
            nn.init.normal_(self.called.weight)

        def project(self, x):
            return torch.stack([F.linear(row, self.inner.read.weight) for row in x])

        @torch.no_grad()
        def forward(self, x):
            return self.called(self.project(x))

    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = binarize_model(nn.Sequential(encoder, Projection()), [], **ALL_KINDS).eval()
    assert binary_names(model) == ["1.called"]
    text = capsys.readouterr().err
    assert "0.self_attn.out_proj (its " in text
    assert "0.linear2 (its TransformerEncoderLayer reads its weight)" in text
    assert "1.inner.read (its Projection reads its weight)" in text
    torch.testing.assert_close(pack_binary(model)(x := torch.randn(2, 3, 4)), model(x))


def test_tied_lazy_and_parametrized_layers(capsys):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(nn.Embedding(9, 4), normed, nn.LazyLinear(4), nn.Linear(4, 9))
    model[3].weight = model[0].weight
    assert binary_names(binarize_model(model, [], **ALL_KINDS)) == ["3"]
    assert "1 (a ParametrizedLinear), 2 (a LazyLinear)" in capsys.readouterr().err
    model(ids := torch.arange(9))
    assert binary_names(binarize_model(model, [], **ALL_KINDS)) == ["2", "3"]
    assert_reported_sizes(model, capsys.readouterr().err)
    assert model[3].weight is model[0].weight
    torch.testing.assert_close(pack_binary(model)(ids), model(ids))


@pytest.mark.parametrize("backend", ["reference", "stepped", "fused"])
def test_a_network_that_has_run_follows_its_layers_into_binary(backend):
    layers = {"join": Concat(), "mix": nn.Linear(7, 4), "h": nn.Tanh()}
    sources = {"join": ["x", "h@-1"], "mix": "join", "h": "mix"}
    net = Network({"x": 3}, layers, sources, "h", {"h": 4}, backend=backend).double()
    net(x := torch.randn(5, 2, 3).double())
    binarize_model(net, [], kinds=nn.Linear)
    for signs in (False, True):
        layers["mix"].binary_input, steps = signs, [torch.zeros(2, 4).double()]
        for row in x:
            steps.append(layers["mix"](torch.cat([row, steps[-1]], 1)).tanh())
        results = net(x)[0]["h"], torch.stack(steps[1:])
        gradients = [torch.autograd.grad(y.sum(), list(net.parameters())) for y in results]
        torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]))
        torch.testing.assert_close(pack_binary(net)(x)[0]["h"], results[1])


def test_a_stream_and_a_scan_that_have_run_follow_too():
    layer, ids = nn.Linear(4, 4), torch.tensor([[0, 3]])
    net = Network({"x": None}, {"hot": OneHot(4), "y": layer}, {"hot": "x", "y": "hot"}, "y").eval()
    start, xs = torch.zeros(2, 4), torch.randn(3, 2, 4)

    def step(h, x):
        return (h := layer(h + x)), h

    for _ in range(2):
        torch.testing.assert_close(net(ids, {})[0]["y"], layer(F.one_hot(ids).float()))
        torch.testing.assert_close(scan(step, start, xs, backend="fused"), by_hand(step, start, xs))
        binarize_model(net, [], kinds=nn.Linear, inputs=True)


@pytest.mark.parametrize("steps", [1, 5])
def test_a_network_follows_any_change_of_a_layers_class(steps):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, ids = nn.Linear(4, 4), torch.randint(4, [steps, 2])
    net = Network({"x": None}, {"hot": OneHot(4), "y": layer}, {"hot": "x", "y": "hot"}, "y").eval()
    before = net(ids, {})[0]["y"]
    layer.__class__ = Doubled
    torch.testing.assert_close(net(ids, {})[0]["y"], 2 * before)


@pytest.mark.parametrize("option", ["binary", "binary_input"])
@pytest.mark.parametrize("place", ["self_attn.out_proj", "linear1"])
def test_a_layer_that_may_never_be_called_is_not_packed(place, option):
    model = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model.set_submodule(place, Linear(4, 4))
    pack_binary(model)
    model.set_submodule(place, Linear(4, 4, **{option: True}))
    with pytest.raises(ValueError, match=f"the Linear '{place}' is binary, but its .* reads its"):
        pack_binary(model)
