"""`"auto"` relies on a kernel only once it has agreed with the plain loop."""

import warnings
from unittest.mock import patch

import pytest
import torch

from tests.ops.scan.cases import call_of, check, leaf, looped, plain
from tests.ops.scan.triton.conftest import compare, strategies_used
from tests.ops.scan.triton.steps import KINDS, cell
from torchnerv import explain, scan
from torchnerv.errors import FusionWarning
from torchnerv.ops.scan import check as checks
from torchnerv.ops.scan import costs, dispatch, target
from torchnerv.ops.scan.backends.triton import buffers, expressions

pytestmark = pytest.mark.usefixtures("device", "new_kernels")


@pytest.fixture(autouse=True)
def _auto_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(dispatch, "target_of", lambda _, on: target.target_of("triton", on))
    monkeypatch.setattr(costs, "is_worth_recording", lambda *_: True)
    monkeypatch.setattr(costs, "is_worth_fusing", lambda *_: True)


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
