"""`"auto"` relies on a kernel only once it has agreed with the plain loop."""

import warnings
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.backends.triton.conftest import compare, strategies_used
from tests.compiler.backends.triton.steps import KINDS, cell
from tests.loops.cases import Sloped, call_of, check, leaf, looped, plain
from torchnerv import explain, scan
from torchnerv.compiler.backends.registry import backend_for
from torchnerv.compiler.backends.triton import buffers, expressions
from torchnerv.compiler.frontend.lowering.operations import OPERATIONS
from torchnerv.compiler.frontend.lowering.site import elementwise
from torchnerv.compiler.ir import values
from torchnerv.compiler.runtime import self_check as checks
from torchnerv.errors import FusionWarning
from torchnerv.loops.auto import costs, history
from torchnerv.loops.fusing import dispatch
from torchnerv.nn import GRU, LSTM
from torchnerv.ops.rnn import dispatch as layers
from torchnerv.ops.rnn import kernels
from torchnerv.ops.rnn.lowered import LoweredMath

pytestmark = pytest.mark.usefixtures("device", "new_kernels")


@pytest.fixture(autouse=True)
def _auto_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(dispatch, "backend_for", lambda _, on: backend_for("triton", on))
    monkeypatch.setattr(history, "_is_passed_over", lambda *_: False)
    monkeypatch.setattr(costs, "fewest_steps", lambda *_: 1)


def call(kind="dot", dtype=torch.float64):
    step, width, weights = cell(kind, dtype)
    return step, leaf(2, width, dtype=dtype), leaf(5, 2, width, dtype=dtype), weights


def passes_run(*arguments, **options):
    """Compare a call that must give no warning, and count the passes that kernels have run."""
    with strategies_used() as used, warnings.catch_warnings(action="error"):
        compare(*arguments, backend="auto", **options)
    return len(used)


@pytest.mark.parametrize("kind", KINDS)
def test_a_kernel_is_checked_once(kind):
    arguments = call(kind, torch.float32)
    assert [passes_run(*arguments), passes_run(*arguments, lengths=[5, 0])] == [4, 2]


@pytest.mark.parametrize(
    ("formula", "wrong", "message"),
    [
        ("tanh", "library.tanh({0}) * 1.01", "other results"),
        ("tanh", "library.tanh({0}) + float('nan')", "other results"),
        ("sub", "{0} + {1}", "other gradients"),  # only the derivative of tanh subtracts
        ("tanh", "tl.nothing({0})", "cannot be compiled"),
    ],
)
def test_a_kernel_that_is_wrong_on_purpose(formula, wrong, message, monkeypatch):
    monkeypatch.setitem(expressions.FORMULAS, formula, wrong)
    arguments = call(dtype=torch.float32)
    with pytest.warns(FusionWarning, match=message) as caught:
        compare(*arguments, backend="auto")
    assert len(caught) == 1
    assert passes_run(*arguments) == 0
    with pytest.raises(Exception, match=r"not close|nothing"):  # by name, it is not checked
        compare(*arguments)


@pytest.mark.parametrize("nothing", [-1e4, -1e30, -torch.inf])
@pytest.mark.parametrize("wrong", [False, True])
def test_a_number_that_stands_for_log_0_hides_no_fault(nothing, wrong, monkeypatch):
    def step(scores, x):
        return torch.logaddexp(scores, scores.roll(1, 1)) + x, None

    scores, xs = torch.full((2, 30), nothing), torch.randn(6, 2, 30)
    scores[:, 0] = 0
    if wrong:
        monkeypatch.setitem(expressions.FORMULAS, "exp", "library.exp({0}) * 1.1")
        with pytest.warns(FusionWarning, match="other results"):
            scan(step, scores, xs)
    assert passes_run(step, scores, xs) == (0 if wrong else 2)


def test_a_kernel_that_ignores_the_lengths_fails_in_a_call_without_any(monkeypatch):
    given = buffers.arguments_of
    monkeypatch.setattr(buffers, "arguments_of", lambda *a: given(*a) | {"ragged": 0})
    with pytest.warns(FusionWarning, match="other results"):
        compare(*call(), backend="auto")


def test_a_backward_kernel_for_fewer_results_is_checked_when_it_is_first_needed(monkeypatch):
    step, init, xs, weights = arguments = call()
    passes_run(*arguments)
    monkeypatch.setitem(expressions.FORMULAS, "sub", "{0} + {1}")
    losses = [scan(step, init, xs, backend=own)[0].sum() for own in ("auto", "stepped")]
    with pytest.warns(FusionWarning, match="other gradients"):
        found = [torch.autograd.grad(loss, [xs, weights[-1]]) for loss in losses]
    torch.testing.assert_close(*found)


def test_a_network_with_a_wrong_kernel(monkeypatch):
    monkeypatch.setitem(expressions.FORMULAS, "tanh", "library.sin({0})")
    net = looped(plain, backend="auto")
    with pytest.warns(FusionWarning, match="other results"):
        check(net, call_of(net, lengths=True, resets=True))


def sine(x):
    return values.apply("sin", x)


def steep_tanh(x):
    return values.custom(values.apply("tanh", x), [x], lambda g, _: [g])


@pytest.mark.parametrize(("wrong", "message"), [(sine, "results"), (steep_tanh, "gradients")])
def test_a_lowering_that_is_wrong_on_purpose(wrong, message, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "tanh", elementwise(wrong))
    arguments = call()
    with pytest.warns(FusionWarning, match=f"other {message}") as caught:
        compare(*arguments, backend="auto", lengths=[5, 2], reverse=True)
    assert len(caught) == 1
    assert passes_run(*arguments, lengths=[5, 2]) == 0
    monkeypatch.setattr(costs, "fewest_steps", lambda *_: 1)
    assert "failed its self-check" in explain(*arguments[:3], lengths=[5, 2])
    assert explain(*arguments[:3], lengths=[5, 2], backend="triton").startswith("fused")


def test_a_wrong_lowering_that_gets_the_checked_kernel_of_another_step(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "tanh", elementwise(sine))
    init, xs = torch.zeros(2, 3), torch.randn(10, 2, 3)
    xs[:6] = 0  # at which the two agree
    assert passes_run(lambda h, x: ((h + x).sin(), h), init, xs) == 2
    with pytest.warns(FusionWarning, match="other results"):
        compare(lambda h, x: ((h + x).tanh(), h), init, xs, backend="auto")
    assert passes_run(lambda h, x: ((h + x).sin(), h), init, xs) == 1


def test_a_wrong_lowering_beside_random_draws(monkeypatch):
    def step(h, x):
        return F.dropout(h + x + torch.randn(2, 3), 0.2).tanh(), h

    monkeypatch.setitem(OPERATIONS, "tanh", elementwise(sine))
    with pytest.warns(FusionWarning, match="other results"):
        scan(step, leaf(2, 3), leaf(5, 2, 3))


def test_a_wrong_lowering_within_a_custom_gradient(monkeypatch):
    def step(h, x):
        return Sloped.apply(h + x, lambda: 2.0), h

    monkeypatch.setitem(OPERATIONS, "div", OPERATIONS["mul"])
    with pytest.warns(FusionWarning, match="other gradients"):
        compare(step, leaf(2, 3), leaf(5, 2, 3), backend="auto")


def test_a_network_with_a_wrong_lowering(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "tanh", elementwise(sine))
    net = looped(plain, backend="auto")
    with pytest.warns(FusionWarning, match="other results"):
        check(net, call_of(net, lengths=True, resets=True))


@pytest.mark.parametrize(
    ("kind", "wrong", "message"),
    [(GRU, sine, "results"), (LSTM, steep_tanh, "gradients"), (GRU, None, None)],
)
def test_a_layers_lowering(kind, wrong, message, monkeypatch):
    def results(backend):
        layer.backend = backend
        output = layer(x, lengths=[5, 2], resets=resets)[0]
        return output, torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])

    layer, x, resets = kind(3, 4).double(), leaf(5, 2, 3), torch.rand(5, 2) < 0.3
    expected = results("reference")
    monkeypatch.setattr(layers, "choose", lambda *_: ("triton", ""))
    monkeypatch.setattr(kernels, "_compiled", cache(kernels._compiled.__wrapped__))
    monkeypatch.setattr(LoweredMath, "tanh", wrong or LoweredMath.tanh)
    quiet = warnings.catch_warnings(action="error")
    with pytest.warns(FusionWarning, match=f"other {message}") if wrong else quiet:
        torch.testing.assert_close(results("auto"), expected)
    with strategies_used() as used:
        results("auto")
    assert len(used) == (0 if wrong else 2)
    assert layer.explain(x, resets=resets).startswith("reference" if wrong else "triton")


def test_spikes_that_half_precision_may_tip_are_no_fault(device):
    weight, bias = torch.tensor([[1, 0.003]]), torch.tensor([0.003])  # each alone is rounded off
    with torch.autocast(device.type, torch.bfloat16), strategies_used() as used:
        scan(lambda _, x: (None, F.linear(x, weight, bias) > 1), None, torch.ones(5, 3, 2))
    assert len(used) == 2


def test_autocast_without_gradients(device):
    layer, xs = torch.nn.Linear(3, 3), torch.randn(5, 2, 3)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), strategies_used() as used:
        found = [
            scan(lambda h, x: (h + layer(x).tanh(), h), xs[0], xs, backend=own)
            for own in ("auto", "stepped")
        ]
    assert len(used) == 2
    assert not found[0][1].requires_grad
    torch.testing.assert_close(*found, rtol=0, atol=0.05)


def test_the_check_leaves_generators_and_the_steps_state_alone(device):
    own, holder = torch.Generator(device), torch.nn.Module()

    def step(h, x):
        holder.total = holder.total + x
        return h * torch.rand_like(h) + torch.randn(h.shape, generator=own), holder.total

    def results(xs):
        torch.manual_seed(1), own.manual_seed(2)
        holder.total = torch.zeros_like(xs[0])
        with strategies_used() as used:
            found = scan(step, xs[0], xs)
        return len(used), (found, holder.total, torch.rand(3), torch.rand(3, generator=own))

    xs = torch.randn(8, 2, 3)
    (with_check, first), (without, second) = results(xs), results(xs)
    assert (with_check, without) == (2, 1)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_capture_uses_only_kernels_that_have_been_checked():
    arguments, capturing = call(), patch.object(checks, "capturing", return_value=True)
    with capturing:
        assert passes_run(*arguments) == 0
    assert passes_run(*arguments) == 4
    with capturing:
        assert passes_run(*arguments) == 2


def test_nan_in_the_data_is_no_fault_of_the_kernel():
    step, init, xs, weights = call()
    xs.data[1, 0, 0] = torch.nan
    assert passes_run(step, init, xs, weights) == 4


def test_explain_names_the_strategy_and_runs_no_kernel():
    with strategies_used() as used:
        texts = {kind: explain(*call(kind)[:3], backend="triton") for kind in KINDS}
    assert not used
    assert "one Triton kernel, each row in 2 parts, with 0 products" in texts["registers"]
    assert "one Triton kernel, with 1 product in the loop, 1 after it" in texts["dot"]
    assert "a CUDA graph of products and Triton kernels" in texts["graph"]
