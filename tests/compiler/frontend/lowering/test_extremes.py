"""Values and gradients against torch's, at zeros, ties, extremes, infinities and NaN."""

import platform

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.frontend.lowering.extremes import (
    ALONG_A_ROW,
    OF_ONE,
    OF_THREE,
    OF_TWO,
    arguments,
    by_autograd,
    by_lowered_form,
    extremes,
    fused,
)
from tests.loops.cases import compare, leaf
from torchnerv import scan

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
SUBTRACTING = {"gelu", "gelu approximate=tanh", *ALONG_A_ROW}
"""Their errors are relative to the terms that cancel in them, and not to what is left."""
ERRATIC = {"layer_norm", "group_norm", "logcumsumexp dim=1"}
"""On huge values, torch's own results depend on the width or have lost all digits."""
OVERFLOWING = {"rsqrt", "x ** 2", "addcdiv", "prod dim=1", "mse_loss reduction=none"}
"""torch's gradients of them overflow on the way in float64, where no wider result is at hand."""


def assert_agrees(name, found, function, xs, scale):
    """Where torch overflows, any result that is not finite will do, and so will the true one."""
    expected = by_autograd(function, xs, scale)
    precise = by_autograd(function, [x.double() for x in xs], scale)
    for ours, theirs, true in zip(found, expected, precise, strict=True):
        dtype, limit = xs[0].dtype, 2e-5 if xs[0].dtype == torch.float32 else 1e-11
        ours, theirs, true = (y.reshape(len(y), -1).to(dtype) for y in (ours, theirs, true))
        slack = 8 * torch.finfo(dtype).tiny
        if name in SUBTRACTING:
            slack = limit * (0.1 + theirs.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True))
        near = [
            y.isfinite() & ((ours - y).abs() <= slack + limit * y.abs()) for y in (theirs, true)
        ]
        if name in OVERFLOWING and dtype == torch.float64:
            near[0] |= ~theirs.isfinite() | (name == "addcdiv") & (theirs == 0)
        wrong = ~(near[0] | near[1] | ~(ours.isfinite() | theirs.isfinite())).all(1)
        assert not wrong.any(), [y[wrong][0] for y in (*xs, ours, theirs)]


@both_dtypes
@pytest.mark.parametrize("name", [*OF_ONE, *OF_TWO, *OF_THREE, *ALONG_A_ROW])
def test_a_formula(name, dtype):
    function, xs = arguments(name, dtype)
    rows = torch.cat(xs, 1)
    if name in ERRATIC:
        xs = [x[~(rows.isfinite() & (rows.abs() > 1e10)).any(1)] for x in xs]
    if name == "cumprod dim=1":  # the kernel leaves the others to the plain loop
        xs = [rows[(rows.double().cumprod(1).isfinite() & (rows.abs() < 1e10)).all(1)]]
    for scale, found in by_lowered_form(function, xs, scales=(1.0, 0.0)).items():
        assert_agrees(name, found, function, xs, scale)


@both_dtypes
def test_the_primitives_in_a_kernel(dtype):
    of_one = "abs sqrt exp expm1 log log1p tanh sigmoid erf sin cos atan floor ceil round trunc"

    def function(x, y):
        results = [getattr(torch, name)(x.detach()) for name in of_one.split()]
        pairs = torch.div, torch.pow, torch.fmod, torch.maximum, torch.minimum, torch.lt, torch.ne
        return *results, *(own(x.detach(), y.detach()) for own in pairs)

    xs = torch.cartesian_prod(*[extremes(dtype)] * 2)[..., None].unbind(1)
    found, expected = fused(function)(*xs), function(*xs)
    limits = {"rtol": 8 * torch.finfo(dtype).eps, "atol": torch.finfo(dtype).tiny}
    torch.testing.assert_close(found, expected, **limits, equal_nan=True)


@both_dtypes
def test_logcumsumexp_under_a_mask(dtype):
    mask = torch.zeros(7, dtype=dtype)
    mask[[2, 3, 6]] = -torch.inf

    def step(h, x):
        return (h := torch.logcumsumexp(0.5 * h + x + mask, 1)), h

    init, xs = leaf(3, 7, dtype=dtype), leaf(6, 3, 7, dtype=dtype)
    compare(step, init, xs)
    assert (
        torch.autograd.grad(scan(step, init, xs, backend="fused")[1].sum(), xs)[0].isfinite().all()
    )


def test_a_running_product_that_overflows_only_out_of_order():
    xs = leaf(4, 2, 3)
    xs.data[2, 0] = xs.new_tensor([0, 1e200, 1e200])
    assert compare(lambda _, x: (None, x.cumprod(1)), None, xs)[1][2, 0].tolist() == [0, 0, 0]


def test_equal_values_have_no_spread():
    def step(_, x):
        return None, (x.std(1), x.var(1), F.layer_norm(x, [37]))

    xs = (1000 * torch.randn(3, 5, 1)).expand(3, 5, 37)
    assert not any(y.any() for y in scan(step, None, xs, backend="fused")[1])


def test_a_formula_with_its_own_gradient_can_be_split_into_rows():
    gain = leaf(3, 4)

    def step(h, x):
        scale = gain * (torch.rand(3, 4, dtype=h.dtype) < 2)
        return h * F.silu(scale) + F.elu(scale, 0.5) + x, h

    compare(step, leaf(3, 4), leaf(5, 3, 4), [gain])


def test_second_derivatives():
    def step(h, x):
        ys = (x**-2, F.silu(x), F.mish(x), F.elu(x), h % x, x.tanh().asin(), x.logcumsumexp(1))
        return (h * x.std(1, keepdim=True) + x.var(1, keepdim=True)).tanh(), ys

    compare(step, leaf(3, 4), leaf(5, 3, 4), order=2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors saturate")
@both_dtypes
def test_casts_of_what_no_integer_holds(dtype):
    def function(x):
        return tuple(x.to(own) for own in (torch.int64, torch.int32, torch.int16, torch.uint8))

    x = extremes(dtype, few=True)[:, None]
    torch.testing.assert_close(fused(function)(x), function(x))


def test_searchsorted_takes_nan_for_the_largest():
    edges = torch.tensor([-torch.inf, 0, 0, 1, 2, 3, torch.nan])
    xs = torch.tensor([-torch.inf, -1, -0.0, 0, 0.5, 1, torch.nan]).expand(4, 2, 7).contiguous()
    compare(
        lambda _, x: (None, [torch.searchsorted(edges, x, right=own) for own in (False, True)]),
        None,
        xs,
    )
