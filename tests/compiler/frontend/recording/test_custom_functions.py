"""Custom `autograd.Function`s in a step keep their own backward passes."""

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from tests.loops.cases import Sloped, compare, leaf
from torchnerv import scan
from torchnerv.errors import BackendError

CALLS = []


class Masked(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        out = torch.zeros_like(x)
        out[x > 0] = 1.0
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.x.abs() > 1] = 0
        return gradient


class FromItsResult(Function):
    @staticmethod
    def forward(x):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 - ctx.saved_tensors[0] ** 2)


class Reversed(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Clipped(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


class Counted(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        CALLS.append(1)
        return gradient


class Normalised(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


class Affine(Function):
    @staticmethod
    def forward(ctx, x, scale, weight, gain):
        ctx.save_for_backward(x, weight, gain)
        return x @ weight * gain, x[:, :2] * scale

    @staticmethod
    def backward(ctx, first, second):
        x, weight, gain = ctx.saved_tensors
        for_x = (first * gain) @ weight.T + second.sum(1, keepdim=True)
        return for_x, None, 2 * (x.T @ first), (first * x).sum(0)


class PartlyFixed(Sloped):
    @staticmethod
    def backward(ctx, gradient):
        with torch.no_grad():
            slope = 1 / (1 + ctx.saved_tensors[0].abs())
        return gradient * slope * ctx.saved_tensors[0].cos(), None


class FromNothing(Reversed):
    @staticmethod
    def forward(ctx, x):
        return torch.zeros(x.shape, dtype=x.dtype)


class WithGradientsOn(Reversed):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            return x.tanh()


WEIGHT, GAIN = leaf(3, 3), leaf(3)


def affine(h, x):
    whole, part = Affine.apply(h, 0.3, WEIGHT, GAIN.sigmoid())
    return whole.tanh() + x * part[:, :1].sin()


FUNCTIONS = {
    "writes": lambda h, x: h * 0.5 + Masked.apply(h) * x,
    "its result": lambda h, x: FromItsResult.apply(h) + x,
    "in a row": lambda h, x: Sloped.apply(FromItsResult.apply(Reversed.apply(h)), lambda: 2.0) + x,
    "a view": lambda h, x: Reversed.apply(h.tanh() + x) + h.sin(),
    "not linear": lambda h, x: Clipped.apply(h).tanh() + x,
    "on a weight": lambda h, x: h.tanh() * Reversed.apply(GAIN) + x * FromItsResult.apply(GAIN),
    "partly fixed": lambda h, x: PartlyFixed.apply(h, None) + x,
    "with weights": affine,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("batch", [1, 3, 4])
@pytest.mark.parametrize("trained", [False, True])
def test_gradients(name, batch, trained):
    def step(h, x):
        return (h := FUNCTIONS[name](h, x)), h

    init, order = leaf(batch, 3).requires_grad_(trained), 1 if name == "writes" else 2
    for own in {1, order}:
        compare(step, init, leaf(6, batch, 3), [WEIGHT, GAIN], order=own)


def test_a_backward_pass_may_mix_rows():
    compare(lambda h, x: (Normalised.apply(h) + x, h), leaf(2, 3), leaf(6, 2, 3))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (Counted, "a list"),
        (FromNothing, "not made of"),
        (WithGradientsOn, "not made without"),
    ],
)
def test_backward_passes_that_cannot_be_fused(function, reason):
    CALLS.clear()
    with pytest.raises(BackendError, match=reason):
        scan(lambda h, x: (function.apply(h) + x, h), leaf(2, 3), leaf(6, 2, 3), backend="fused")
    assert not CALLS


@pytest.mark.parametrize(
    ("rule", "fuses"),
    [
        (lambda g, y: g * y.cumprod(1), True),
        (lambda g, y: g.gather(1, (y > 0).long()), True),
        (lambda g, y: y.gather(1, (g > 0).long()), False),
    ],
)
def test_a_backward_pass_that_assumes_something(rule, fuses):
    class Ruled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh())
            return y

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient, *ctx.saved_tensors)

    call = lambda h, x: (h := Ruled.apply(h + x), h), leaf(3, 4), leaf(6, 3, 4)
    if fuses:
        compare(*call)
    else:
        with pytest.raises(BackendError, match="must check its gradient's values"):
            compare(*call)
