import copy
import json
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchnerv.nn import Conv2d, collect_penalties
from torchnerv.nn.functional import binarize
from torchnerv.ops.penalty import reference

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def step(model, x, run=None):
    with collect_penalties(model) as penalties:
        output = (run or model)(x)
    loss = output.square().mean() + penalties.total()
    return output, penalties.total(), torch.autograd.grad(loss, list(model.parameters()))


def two_layers():
    options = {"padding": 1, "binary": True, "dot": 0.5}
    first = Conv2d(2, 4, 3, batch_norm=True, activation=nn.LeakyReLU(0.1), **options)
    return nn.Sequential(first, Conv2d(4, 2, 3, groups=2, dot_exact=True, **options)).double()


@pytest.mark.real_data
@pytest.mark.parametrize("number", range(3))
def test_matches_darknets_own_routines(real_data, number):
    case = json.loads((real_data.parent / "vectors" / "darknet_conv.json").read_text())[number]
    given = {key: torch.tensor(value) for key, value in case.items() if isinstance(value, list)}
    filters, channels, size, _ = given["weight"].shape
    options = {key: case[key] for key in ("stride", "padding", "binary", "dot")}
    activation = nn.LeakyReLU(0.1) if case["activation"] == "leaky" else None
    layer = Conv2d(channels, filters, size, activation=activation, **options)
    layer.load_state_dict({key: given[key] for key in ("weight", "bias")})
    with collect_penalties(layer) as penalties:
        output = layer(x := given["input"].requires_grad_())
    found = {
        "output": output,
        "effective_weight": binarize(layer.weight) if layer.binary else layer.weight,
    }
    if layer.dot:
        (found["penalty_grad_output"],) = torch.autograd.grad(
            penalties.total(), output, retain_graph=True
        )
    ((output * given["grad_output"]).sum() + penalties.total()).backward()
    found |= {"grad_input": x.grad, "grad_weight": layer.weight.grad, "grad_bias": layer.bias.grad}
    torch.testing.assert_close(found, {key: given[key] for key in found}, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"padding": "same", "padding_mode": "reflect", "bias": False}]
)
def test_the_defaults_replace_torchs(options):
    torch.manual_seed(1)
    theirs = nn.Conv2d(2, 4, 3, **options)
    torch.manual_seed(1)
    ours = Conv2d(2, 4, 3, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert repr(ours) == repr(theirs)
    for x in (torch.randn(3, 2, 5, 5), torch.randn(2, 5, 5)):
        torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(ours))(x), theirs(x))


def test_binarize_passes_the_gradient_on_and_leaves_the_weights():
    layer = Conv2d(4, 1, 1, bias=False, binary=True)
    layer.weight.data = torch.tensor([0.5, -1.5, 0, 2]).view(1, 4, 1, 1)
    output = layer.eval()(torch.eye(4)[..., None, None])
    output.flatten().backward(torch.arange(4.0))
    assert output.flatten().tolist() == [1, -1, -1, 1]
    assert layer.weight.grad.flatten().tolist() == [0, 1, 2, 3]
    assert layer.weight.flatten().tolist() == [0.5, -1.5, 0, 2]


@DEVICES
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_order_with_groups_and_dilation(device, layout):
    options = {"binary": True, "dot": 0.3, "batch_norm": True, "activation": nn.ReLU(inplace=True)}
    layer = Conv2d(4, 6, 3, (1, 2), 2, 2, 2, device=device, dtype=torch.float64, **options)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "norm.weight", "norm.bias"]
    x = torch.randn(3, 4, 6, 7).to(layer.weight).contiguous(memory_format=layout)
    signs = torch.where(layer.weight > 0, 1, -1)
    weight = (signs * layer.weight.abs().mean((1, 2, 3), keepdim=True)).detach().requires_grad_()
    output = layer.norm(F.conv2d(x, weight, None, (1, 2), 2, 2, 2)).relu()
    penalty = 0.3 * reference.dot_penalty(output, False)
    gradients = torch.autograd.grad(
        output.square().mean() + penalty, [weight, *layer.norm.parameters()]
    )
    torch.testing.assert_close(
        step(layer.to(memory_format=layout), x), (output, penalty, gradients)
    )


@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_counts_each_application_once(inside):
    model, x = two_layers(), torch.randn(2, 2, 4, 4).double()
    _, penalty, expected = step(model, x, lambda x: model(model(x)))
    with warnings.catch_warnings(action="error"):
        with collect_penalties(model) as penalties:
            output = checkpoint(
                model, checkpoint(model, x, use_reentrant=False), use_reentrant=False
            )
            loss = output.square().mean() + penalties.total()
            if inside:
                loss.backward()
        if not inside:
            loss.backward()
    torch.testing.assert_close(
        (penalties.total(), [p.grad for p in model.parameters()]), (penalty, expected)
    )
    assert penalty > step(model, x)[1]
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        step(model, x.requires_grad_(), lambda x: checkpoint(model, x, use_reentrant=True))


def test_a_following_in_place_relu():
    layer, x = Conv2d(2, 3, 1, dot=1.0), torch.randn(2, 2, 3, 3)
    torch.testing.assert_close(
        step(layer, x, lambda x: layer(x).relu_()), step(layer, x, lambda x: layer(x).relu())
    )


def test_copies_made_while_collecting_collect_nothing():
    model, x = two_layers(), torch.randn(2, 2, 4, 4).double()
    with collect_penalties(model) as outer:
        expected = step(model, x)
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(step(clone, x), expected)
    assert outer.total() == expected[1]


def test_only_training_within_a_collector_has_a_penalty():
    layer, x = Conv2d(2, 3, 1, dot=1.0), torch.randn(2, 2, 3, 3)
    with collect_penalties(layer) as penalties:
        pass
    layer(x)
    assert penalties.total() == 0
    with torch.no_grad(), collect_penalties(layer.eval()) as penalties:
        layer(x)
    assert penalties.total() == collect_penalties(nn.ReLU()).total() == 0


@DEVICES
@pytest.mark.parametrize("whole", [False, True])
def test_compiles_as_one_graph(device, whole):
    model, x = two_layers().to(device), torch.randn(2, 2, 4, 4).double().to(device)

    def loss(x, run):
        with collect_penalties(model) as penalties:
            output = run(x)
        return output.square().mean() + penalties.total()

    torch.compiler.reset()
    compiled = torch.compile(loss if whole else model, fullgraph=True, backend="aot_eager")
    expected = step(model, x)[2]
    for i in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            found = compiled(x, model) if whole else loss(x, compiled)
        torch.testing.assert_close(torch.autograd.grad(found, list(model.parameters())), expected)


@DEVICES
def test_autocast_with_a_gradient_scaler(device):
    model, x = two_layers().float().to(device), torch.randn(4, 2, 6, 6, device=device)
    expected, scaler = step(model, x)[2], torch.amp.GradScaler(device, 2**10)
    with torch.autocast(device, torch.float16), collect_penalties(model) as penalties:
        output = model(x)
    assert (output.dtype, penalties.total().dtype) == (torch.float16, torch.float32)
    scaler.scale(output.float().square().mean() + penalties.total()).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert (parameter.grad - gradient).norm() < 0.02 * gradient.norm()


@pytest.mark.parametrize(
    "options", [{"dot": -1}, {"dot": "0.1"}, {"activation": "relu"}, {"binary": "no"}]
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=f"{min(options)} must be"):
        Conv2d(1, 1, 1, **options)
