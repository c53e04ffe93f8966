"""A few frames without gradients, and the short way for a call that is like the one before."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from tests.helpers import threads
from tests.rnn_case import assert_same, cases, reference_results
from torchnerv.compiler.backends.cpu.primitives import threads as pool
from torchnerv.nn import GRU, LSTM, GRUCell
from torchnerv.nn.recurrent import layer as layers


def by_reference(layer, *arguments, **masks):
    backend, layer.backend = layer.backend, "reference"
    try:
        with torch.enable_grad():
            return layer(*arguments, **masks)
    finally:
        layer.backend = backend


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@settings(max_examples=30)
@given(case=cases(4, 4, 100, bidirectional=False, lengths=False))
def test_any_options(dtype, case):
    layer, call = case.build(dtype=dtype)
    expected = reference_results(layer, call)
    with torch.inference_mode():
        for _ in range(2):
            found = dict(zip(("output", "h_n"), layer(**call), strict=True))
            assert_same(found, {name: expected[name] for name in found}, dtype)


@pytest.mark.parametrize("kind", [GRU, LSTM])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_frames_equal_one_call_and_take_the_short_way(monkeypatch, kind, mode):
    layer, x = kind(5, 19, 2, batch_first=True), torch.randn(3, 12, 5)
    expected, state, outputs = by_reference(layer, x), None, []
    with mode():
        for t in range(12):
            output, state = layer(x[:, t : t + 1], state)
            outputs.append(output)
            monkeypatch.setattr(layers, "run_layer", None)
    assert_close((torch.cat(outputs, 1), state), expected)


def test_a_large_stack_uses_the_threads(monkeypatch):
    counts, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda *args: (counts.append(args[2]), run(*args)))
    layer, x = LSTM(300, 301, 2), torch.randn(1, 2, 300)
    with threads(3), torch.no_grad():
        for _ in range(3):
            assert_close(layer(x), by_reference(layer, x))
        with threads(2):
            layer(x)
    assert counts == [3, 3, 3, 2]


def set_data(layer, data):
    layer.weight_hh_l0.data = data


CHANGES = {
    "in place": lambda layer: layer.weight_hh_l0.mul_(2),
    "through data": lambda layer: layer.weight_hh_l0.data.mul_(2),
    "through numpy": lambda layer: layer.weight_hh_l0.detach().numpy().fill(0.1),
    "new data": lambda layer: set_data(layer, torch.randn(12, 4)),
    "other strides": lambda layer: set_data(layer, layer.weight_hh_l0.data.view(4, 12).t()),
    "new parameter": lambda layer: setattr(layer, "bias_hh_l1", nn.Parameter(torch.randn(12))),
    "assigned": lambda layer: layer.load_state_dict(GRU(4, 4, 2).state_dict(), assign=True),
    "pruned": lambda layer: prune.l1_unstructured(layer, "bias_hh_l1", 0.5),
    "parametrized": lambda layer: parametrizations.orthogonal(layer, "weight_hh_l0"),
    "reset_after": lambda layer: setattr(layer, "reset_after", False),
    "batch_first": lambda layer: setattr(layer, "batch_first", True),
    "dropout": lambda layer: setattr(layer, "dropout", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_next_frame_sees_a_change(change):
    layer, x, h = GRU(4, 4, 2), torch.randn(2, 2, 4), torch.randn(2, 2, 4)
    layer(x, h)
    before = layer(x, h)[1]
    CHANGES[change](layer)
    for _ in range(2):
        assert_close(after := layer(x, h), by_reference(layer, x, h))
    assert not torch.allclose(after[1], before)


@torch.no_grad()
def test_another_kind_of_call_after_the_short_way():
    layer, x, h = GRU(4, 4), torch.randn(1, 2, 4), torch.randn(1, 2, 4)
    negated = torch.complex(x, x).conj().imag
    for call in [
        (x[:, :1],),
        (x, h.flip(2).mT.contiguous().mT),
        (negated, h),
        (x[0],),
        (x.argmax(2), h),
    ]:
        layer(x, h)
        assert_close(layer(*call), by_reference(layer, *call))
    for wrong in [
        (x.double(), h),
        (x, h[:, :1]),
        (x, (h, h)),
        (x[..., :3], h),
        (x.argmax(2) + 4, h),
    ]:
        layer(x.argmax(2) if wrong[0].dim() == 2 else x, h)
        with pytest.raises((ValueError, TypeError, IndexError)):
            layer(*wrong)
    layer(x, h)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x), h)[0]).tangent.any()
    layer.weight_hh_l0.data = layer.weight_hh_l0.data[:6]
    with pytest.raises(ValueError, match="expected"):
        layer(x, h)


@torch.no_grad()
def test_the_cell():
    cell, x, resets = GRUCell(3, 5), torch.randn(4, 2, 3), torch.tensor([True, False])
    for rows, masks in ((x, {}), (x, {"resets": resets}), (x[:, 0], {})):
        h = None
        for frame in rows:
            expected = by_reference(cell, frame, h, **masks)
            assert_close(h := cell(frame, h, **masks), expected)


def test_threads_share_one_module():
    layer, xs = LSTM(64, 64, 2), torch.randn(400, 1, 1, 64)
    with ThreadPoolExecutor(4) as executor:
        found = list(executor.map(torch.no_grad()(lambda x: layer(x)[0]), xs))
    assert_close(torch.cat(found, 1), by_reference(layer, xs[:, 0].transpose(0, 1))[0])


@torch.no_grad()
def test_tracers_after_the_short_way():
    layer, x = LSTM(4, 8), torch.randn(1, 1, 4)
    state = layer(x)[1]
    expected = layer(x, state)
    assert_close(make_fx(layer)(0 * x, state)(x, state), expected)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layer(x, state)[0].shape == (1, 1, 8)
    model = type("Model", (nn.Sequential,), {"forward": lambda self, x, hx: self[0](x, hx)})(layer)
    assert_close(torch.fx.symbolic_trace(model)(x, state), expected)
