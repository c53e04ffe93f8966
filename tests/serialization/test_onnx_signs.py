"""Binary activations in ONNX, and a check that allows for a flipped sign but not for a fault."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.serialization.graphs import operators, results
from tests.serialization.test_onnx import Function
from torchnerv import fuse, scan
from torchnerv.errors import UserError
from torchnerv.nn import Conv1d, Conv2d, Linear
from torchnerv.nn.functional import binarize_input
from torchnerv.ops.binary import reference
from torchnerv.serialization import export_onnx
from torchnerv.utils.operators import exporting_onnx

BINARY = {"binary": True, "binary_input": True, "bias": False}
MARK = 3.0


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    ("build", "shape", "opset"),
    [
        (lambda: Conv2d(64, 128, 3, padding=1, **BINARY), (64, 5, 5), None),
        (lambda: Conv1d(256, 128, 2, padding="same", **BINARY), (256, 9), 13),
        (lambda: Linear(512, 256, **BINARY), (20, 512), 17),
    ],
    ids=["Conv2d", "Conv1d", "Linear"],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_weights_are_bits_and_zeros_are_exact(build, shape, opset, file):
    model, x = build(), torch.randn(4, *shape).relu()
    export_onnx(model, x, file, opset=opset)
    stored = {tensor.name: len(tensor.raw_data) for tensor in onnx.load(file).graph.initializer}
    assert stored["model.bits"] == model.weight.numel() // 8
    assert file.stat().st_size < model.weight.nbytes / 12
    (found,), expected = results(file, x), model(x)
    assert (expected == 0).sum() > 100
    assert torch.equal(found == 0, expected == 0)
    torch.testing.assert_close(found, expected)
    assert torch.equal(*results(file, torch.zeros_like(x)), *results(file, -torch.ones_like(x)))


def test_a_packed_linear_layer_is_a_product_of_matrices(file):
    last = Linear(8, 3, binary=True, batch_norm=True, activation=nn.PReLU(3))
    model, x = nn.Sequential(Linear(40, 8, **BINARY), last).eval(), torch.randn(5, 40)
    export_onnx(model, x, file)
    names = operators(file)
    assert (names.count("Gemm") + names.count("MatMul"), names.count("Conv")) == (2, 0)
    torch.testing.assert_close(results(file, x), [model(x)])


def flip(x, where=None):
    """Put some values just below 0, and in the graph just above. By default each row's first."""
    if where is None:
        where = torch.arange(x.shape[1:].numel()).view(x.shape[1:]) == 0
    return torch.where(where, 1e-8 if exporting_onnx() else -1e-8, x)


def deep(flips=True, mode="zeros", depth=6):
    layers = [Conv2d(32, 32, 3, padding=1, padding_mode=mode, **BINARY) for _ in range(depth)]
    for layer in layers[::3] if flips else ():
        layers.insert(layers.index(layer), Function(flip))
    return nn.Sequential(*layers)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = Linear(32, 32, **BINARY), Linear(32, 8, **BINARY)

    def forward(self, x, state=None):
        def step(h, frame):
            return (h := self.cell(flip(h + frame, frame == MARK))), h

        state, ys = scan(step, x.new_zeros(x.shape[1:]) if state is None else state, x)
        return self.out(ys), state


@pytest.mark.parametrize(("mode", "opset"), [("zeros", 20), ("reflect", 20), ("circular", 13)])
def test_a_flipped_sign_is_allowed_for(mode, opset, file):
    model, x = deep(mode=mode), torch.randn(3, 32, 12, 12)
    export_onnx(model, x, file, opset=opset)
    (found,), expected = results(file, x), model(x)
    assert ((found - expected).abs() > 0.01).float().mean() > 0.1  # no tolerance would do


@pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
def test_a_flipped_sign_is_allowed_for_in_a_loop_with_a_state(file):
    model, x = Recurrent(), torch.randn(300, 3, 32)
    x[0, 0, 0] = x[200, 1, 5] = MARK
    export_onnx(model, x, file)
    assert "Scan" in operators(file)
    assert not torch.allclose(results(file, x, torch.zeros(3, 32))[0], model(x)[0], atol=0.1)


class Unrolled(nn.Module):
    def forward(self, x):
        h = torch.zeros_like(x[0])
        for frame in x:
            h = binarize_input(flip(h + frame, frame == MARK)) + h / 2
        return h


def test_a_flipped_sign_is_allowed_for_in_a_fused_loop(file):
    model, x = fuse(Unrolled(), backend="fused"), torch.full((12, 2, 4), 0.1)
    x[8, 0, 0] = MARK
    export_onnx(model, x, file, axes={})
    assert (results(file, x)[0] - model(x)).abs().max() == pytest.approx(2 / 2**3)


def positive_at_zero(x):
    return torch.where(x >= 0, 1.0, -1.0)


def padded_with_minus_one(input, weight, scale, bias, window):
    sums = F.conv2d(F.pad(reference.signs_of(input), [1] * 4, value=-1), weight).round()
    return sums * scale[:, None, None]


def scaled_weights(input, weight, scale, bias, window):
    weight = weight * scale[:, None, None, None]
    return F.conv2d(reference.signs_of(input), weight, None, *window[1:])


@pytest.mark.parametrize(
    ("build", "name", "fault", "message"),
    [
        (deep, "signs_of", positive_at_zero, "outputs is off"),
        (lambda: deep(flips=False, depth=1), "signs_of", positive_at_zero, "outputs is off"),
        (deep, "convolve_signs", padded_with_minus_one, "outputs is off"),
        (deep, "convolve_signs", scaled_weights, "signs are flipped"),
    ],
    ids=["at zero", "at a zero that the example lacks", "padding", "lost ties"],
)
def test_a_fault_is_refused(build, name, fault, message, file, monkeypatch):
    monkeypatch.setattr(reference, name, fault)  # which the trained layers do not use
    with pytest.raises(UserError, match=f"the graph is not the model.*{message}"):
        export_onnx(build(), torch.randn(3, 32, 12, 12), file)


def test_a_fault_in_a_loop_is_refused(file, monkeypatch):
    monkeypatch.setattr(reference, "signs_of", lambda x: torch.where(x - 0.05 > 0, 1.0, -1.0))
    with pytest.raises(UserError, match="the graph is not the model"):
        export_onnx(Recurrent(), torch.randn(20, 3, 32), file)
