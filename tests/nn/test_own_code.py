"""Hooks and a `forward` of a layer's own, when it is made binary, packed, fused or exported."""

import types
from functools import partial

import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao.quantization import fuse_modules
from torch.testing import assert_close

from torchnerv.errors import UserError
from torchnerv.nn import Conv2d, PackedConv2d, binarize_model, pack_binary, packed_conv
from torchnerv.serialization import export_onnx, onnx_check


def binary(**options):
    return Conv2d(2, 3, 1, binary=True, **options)


def images():
    return torch.randn(2, 2, 3, 3)


def scaled(factor, layer, args, output):
    return factor * output


class Shift:
    def __call__(self, layer, args, kwargs):
        return (args[0] + 1,), kwargs


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = binary(batch_norm=True)
        self.conv.register_forward_pre_hook(Shift(), with_kwargs=True)
        self.conv.register_forward_hook(partial(scaled, 3))
        self.conv.register_forward_hook(self.tap)

    def tap(self, layer, args, output):
        self.tapped.append(output)

    def forward(self, x):
        self.tapped = []
        return self.conv(x) + self.tapped.pop()


def test_hooks_stay_on_a_packed_layer_and_in_its_export(tmp_path):
    model, x = Tapped().eval(), images()
    packed = pack_binary(model)
    assert type(packed.conv) is PackedConv2d
    assert_close(packed(x), model(x))
    export_onnx(model, x, file := tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(file).run(None, {"inputs": x.numpy()})
    assert_close(torch.from_numpy(found), model(x))


def clip(layer, args):
    layer.weight.data.clamp_(-0.1, 0.1)


def doubled(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)


class NormAndReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m[0].register_forward_pre_hook(clip), "hook clip uses its module"),
        (lambda m: m[0].register_forward_hook(lambda *all: all[0].bias), "hook .*lambda"),
        (lambda m: m[0].register_forward_hook(lambda m, _, y: [m for _ in y]), "hook .*lambda"),
        (lambda m: m[0].norm.register_forward_hook(partial(scaled, 2)), "its hook scaled"),
        (lambda m: doubled(m[0]), "a forward of its own"),
        (lambda m: doubled(m[0].norm), "a forward of its own"),
        (lambda m: setattr(m[0], "norm", NormAndReLU(3)), "a forward of its own"),
        (doubled, "the model has a forward of its own that calls the original"),
    ],
)
def test_what_a_packed_copy_cannot_keep_is_refused(change, cause, tmp_path):
    change(model := nn.Sequential(binary(batch_norm=True)))
    with pytest.raises(ValueError, match=cause):
        pack_binary(model)
    with pytest.raises(UserError, match=cause):
        export_onnx(model, images(), tmp_path / "m.onnx")


def test_own_code_that_a_copy_can_run_is_kept():
    class Called(Conv2d):
        def __call__(self, x):
            return -super().__call__(x)

    model = nn.Sequential(binary(batch_norm=True), nn.ReLU(), Called(3, 2, 1, binary=True))
    model[0].norm = nn.SyncBatchNorm(3)
    model[1].forward = lambda x: x.clamp(-0.5, 0.5)
    model.forward = types.MethodType(lambda self, x: 2 * nn.Sequential.forward(self, x), model)
    assert_close(pack_binary(model)(x := images()), model.eval()(x))


def test_the_exports_check_compares_with_the_model_that_was_given(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_conv, "folded", lambda layer, scale: (2 * scale, 0 * scale))
    with pytest.raises(UserError, match="the graph is not the model"):
        export_onnx(binary(), images(), tmp_path / "m.onnx")
    monkeypatch.setattr(onnx_check, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="cannot be checked: pip install onnxruntime"):
        onnx_check.check_graph(b"", None, [], {})


def test_binarizing_leaves_what_it_would_break_and_says_so(capsys):
    model, x = nn.Sequential(*(nn.Conv2d(2, 2, 1) for _ in range(3))), images()
    doubled(model[0])
    model[1].activation = nn.Tanh()
    model[1].register_forward_hook(lambda layer, args, output: layer.activation(output))
    model[2].forward = model[2].forward
    expected = model[:2](x)
    binarize_model(model, skip=[])
    assert "0 (it has its own forward), 1 (it has its own activation)" in capsys.readouterr().err
    assert_close(model[:2](x), expected)
    assert_close(model[2](x), PackedConv2d(model[2])(x))


def test_fusing_refuses_a_forward_of_its_own():
    doubled((model := nn.Sequential(Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval())[0])
    with pytest.raises(ValueError, match="a forward of its own cannot be fused"):
        fuse_modules(model, ["0", "1"])
