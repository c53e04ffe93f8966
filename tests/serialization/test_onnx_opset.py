"""A graph is in the opset that was asked for, or is refused."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.serialization.graphs import operators, results
from tests.serialization.test_onnx import Function, Wrapped
from torchnerv.errors import UserError
from torchnerv.nn import Conv2d
from torchnerv.serialization import export_onnx


class Changed(nn.Module):
    """Has each operator whose form depends on the opset."""

    def __init__(self):
        super().__init__()
        self.conv = Conv2d(2, 5, 3, padding=(1, 2), padding_mode="circular", binary=True)
        self.batch_norm, self.layer_norm = nn.BatchNorm2d(5), nn.LayerNorm([5, 3])
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        y = F.interpolate(self.batch_norm(self.conv(x)), scale_factor=2.0)
        y = self.layer_norm(F.avg_pool2d(y, 2)[..., :3].transpose(1, 2))
        square = y.flatten(2) @ y.flatten(2).mT
        return (
            *y.chunk(2, 2),
            *x.chunk(2, 1),
            *(F.gelu(y), F.mish(y), F.hardswish(y)),
            *(y.mean((1, 3)), y.amax(-1, keepdim=True), y.min(), y.norm(dim=1), y.logsumexp(2)),
            *(square.triu(1), square.tril(), (square > 0).tril(-1)),
            (x * 9).long() & 12,
        )


@pytest.mark.parametrize(("opset", "format"), [(13, 7), (17, 8), (18, 8), (None, 9), (23, 11)])
def test_operators_that_have_changed(opset, format, tmp_path):
    model, file, x = Changed().eval(), tmp_path / "m.onnx", torch.randn(4, 2, 7, 4)
    export_onnx(model, x[:, :, :5], file, axes={0: "batch", 2: "height"}, opset=opset)
    stored = onnx.load(file)
    assert [(used.domain, used.version) for used in stored.opset_import] == [("", opset or 20)]
    assert stored.ir_version == format
    onnx.checker.check_model(stored, full_check=True)
    assert ("LayerNormalization" in operators(file)) == (opset != 13)
    assert (b"wrap" in file.read_bytes()) == (opset in (None, 23))
    torch.testing.assert_close(results(file, x), [*model(x)])


def test_a_loop_in_the_oldest_opset(tmp_path):
    model, file, x = Wrapped(), tmp_path / "m.onnx", torch.randn(6, 4, 3)
    export_onnx(model, x[:2], file, opset=13)
    assert "Scan" in operators(file)
    torch.testing.assert_close(results(file, x, torch.full((1, 4, 2), 0.5))[0], model(x)[0])


def sampled(x):
    return F.grid_sample(x, x[..., :2], align_corners=False)


@pytest.mark.parametrize(
    ("function", "opset", "message"),
    [
        (sampled, 15, "in opset 15: its operator GridSample needs opset 16"),
        (lambda x: x.int() & 5, 17, "BitwiseAnd needs opset 18"),
        (lambda x: x.scatter_add(1, (x > 0).long(), x), 13, "ScatterElements needs opset 16"),
        (lambda x: x.abs().byte() + x.abs().byte(), 13, "in opset 13: .*Add.*uint8"),
        *((abs, opset, "opset must be from 13 to 23") for opset in (12, 24, 17.0, "17", True)),
    ],
)
def test_an_opset_that_cannot_be_written(function, opset, message, tmp_path):
    x, file = torch.randn(2, 2, 3, 3), tmp_path / "m.onnx"
    with pytest.raises(UserError, match=message):
        export_onnx(Function(function), x, file, opset=opset, check=False)
    assert not file.exists()
