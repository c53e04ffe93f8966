"""torch's recurrent layers get kernels, and keep torch's meaning."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence

from torchnerv import fuse, fusion_report
from torchnerv._compat.tensors import pytree
from torchnerv.ops.rnn import dispatch

pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")


@pytest.fixture
def calls(monkeypatch):
    """The calls that have reached torchnerv's backends."""
    seen, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *args: seen.append(args) or run(*args))
    return seen


class Scaled(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


def results(layer, x):
    outputs = [y for y in pytree.tree_leaves(layer(x)) if y.is_floating_point()]
    loss = sum(y.sin().sum() for y in outputs)
    return outputs, torch.autograd.grad(loss, [*layer.parameters()])


@pytest.mark.parametrize(
    ("make", "form"),
    [
        (lambda: nn.GRU(3, 4, 2, batch_first=True, bidirectional=True), "batch"),
        (lambda: nn.GRU(3, 4, 2, dropout=1.0), "single"),
        (lambda: nn.LSTM(3, 4, proj_size=2), "packed"),
        (lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False), "batch"),
        (lambda: weight_norm(nn.GRU(3, 4), "weight_hh_l0"), "batch"),
        (lambda: Scaled(3, 4), "batch"),
    ],
)
def test_a_layer_gives_torchs_results(make, form, calls):
    layer, x = make().double(), torch.randn(6, 5, 3, dtype=torch.float64)
    packed = pack_padded_sequence(x, [2, 6, 1, 6, 3], enforce_sorted=False)
    x = {"batch": x, "single": x[0], "packed": packed}[form]
    expected, kind, text = results(layer, x), type(layer).__mro__[-4], repr(layer)
    torch.testing.assert_close(results(fuse(layer, "fused"), x), expected, rtol=1e-9, atol=1e-9)
    assert (len(calls), repr(layer)) == (1, text)
    assert isinstance(layer, kind)
    assert "has torchnerv's kernels" in fusion_report(layer)
    results(fuse(layer, "stepped"), x)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        [torch.ones(5, 2, 7)],
        [torch.ones(5, 2, dtype=torch.int64)],
        [torch.ones(5, 2, 3, dtype=torch.float64)],
        [torch.ones(5, 2, 3, 3)],
        [torch.ones(0, 2, 3)],
        [torch.ones(5, 2, 3), (torch.ones(1, 3, 4),) * 2],
        [torch.ones(5, 2, 3), (torch.ones(1, 4),) * 2],
        [torch.ones(5, 2, 3), torch.ones(1, 2, 4)],
        [torch.ones(5, 2, 3), None, [5, 5]],
        [None],
    ],
)
def test_bad_arguments_get_torchs_error(arguments):
    errors = []
    for layer in (nn.LSTM(3, 4), fuse(nn.LSTM(3, 4), "fused")):
        with pytest.raises(Exception, match=r".") as caught:
            layer(*arguments)
        errors.append((caught.type, caught.type is TypeError or str(caught.value)))
    assert errors[0] == errors[1]


def test_short_calls_and_autocast_are_torchs(calls):
    layer = fuse(nn.GRU(3, 4, batch_first=True))
    layer(torch.ones(9, 4, 3))
    fuse(layer, "fused")(torch.ones(9, 1, 3))
    with torch.autocast("cpu"):
        layer(torch.ones(9, 9, 3))
    assert calls == []


def test_inference():
    plain, x, hx = nn.LSTM(3, 4).eval(), torch.randn(4, 2, 3), (*torch.randn(2, 1, 2, 4),)
    layer = fuse(copy.deepcopy(plain))
    with torch.no_grad():
        torch.testing.assert_close([layer(x, hx), layer(-x, hx)], [plain(x, hx), plain(-x, hx)])


def test_copies_have_kernels(calls):
    model, x = fuse(nn.Sequential(nn.GRU(3, 4))), torch.randn(8, 5, 3)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(x), model(x))
        assert type(other[0]) == nn.GRU  # noqa: E721
    assert len(calls) == 4


def test_a_subclass_that_changes_torchs_forward_from_within_is_left(calls):
    class Reversed(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return hx.flip(1)

    layer, x = Reversed(3, 4), torch.randn(6, 5, 3)
    expected = layer(x)
    with pytest.warns(match="nothing in this Reversed"):
        torch.testing.assert_close(fuse(layer)(x), expected)
    assert "since it has a permute_hidden of its own" in fusion_report(layer)
    assert calls == []
