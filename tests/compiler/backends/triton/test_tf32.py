"""Products in TF32. The interpreter is made to cut their operands off, as the matrix units do."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.compiler.backends.triton.conftest import strategies_used
from torchnerv import scan
from torchnerv.compiler.backends.triton import expressions
from torchnerv.errors import FusionWarning
from torchnerv.nn import GRU
from torchnerv.ops.rnn import dispatch, kernels

pytestmark = pytest.mark.usefixtures("matrix_units")


@pytest.fixture
def matrix_units(device, monkeypatch):
    if device.type != "cpu":
        return
    from triton.runtime.interpreter import InterpreterBuilder

    def cut(x):
        bits = x.data.view(np.uint32) >> 13 << 13
        return dataclasses.replace(x, data=bits.view(np.float32))

    def dot(self, a, b, total, precision, *rest, exact=InterpreterBuilder.create_dot):
        a, b = map(cut, (a, b)) if precision.name == "TF32" else (a, b)
        return exact(self, a, b, total, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def test_an_orthogonal_recurrence_keeps_its_norm():
    """Cut off, it would lose 3% in these steps."""
    torch.backends.cuda.matmul.allow_tf32 = True
    rotation, h = torch.nn.init.orthogonal_(torch.empty(32, 32)), torch.randn(4, 32)
    with strategies_used() as used:
        last, _ = scan(lambda h, _: (h @ rotation, None), h, length=50, backend="triton")
    assert [own.kind for own in used] == ["dot"]
    assert (last.norm() / h.norm()).item() == pytest.approx(1, abs=2e-3)


def test_rounding_passes_nan_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    h = torch.full([2, 32], 2**31 - 1, dtype=torch.int32).view(torch.float32)  # a GPU's own NaN
    mix = torch.randn(32, 32)
    assert scan(lambda h, _: (h @ mix, None), h, length=2, backend="triton")[0].isnan().all()


def error_of(gru):
    x, h = torch.randn(3, 4, 2), torch.rand(1, 4, 32)
    with torch.no_grad():
        found, gru.backend = gru(x, h)[0], "reference"
        return (found - gru.double()(x.double(), h.double())[0]).abs().max().item()


@pytest.mark.parametrize("allowed", [False, True])
def test_a_layer_follows_the_switch_for_products(allowed):
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed, not allowed
    assert (error_of(GRU(2, 32, reset_after=False, backend="triton")) > 2e-6) == allowed


@pytest.mark.usefixtures("new_kernels")
def test_cudnns_switch_does_not_widen_the_check(monkeypatch):
    torch.backends.cudnn.allow_tf32 = True
    monkeypatch.setattr(dispatch, "choose", lambda own, _: (own.replace("auto", "triton"), ""))
    monkeypatch.setattr(kernels, "_compiled", kernels._compiled.__wrapped__)
    monkeypatch.setitem(expressions.FORMULAS, "tanh", "library.tanh({0}) * 1.02")
    with pytest.warns(FusionWarning, match="other results"):
        assert error_of(GRU(2, 32, reset_after=False)) < 2e-6
