"""What cannot be fused is named, is stepped by "auto", and raises under "fused"."""

import itertools
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tests.loops.cases import Cell, as_step, call_of, check, leaf, looped, plain
from torchnerv import explain, scan
from torchnerv.errors import BackendError
from torchnerv.nn import Network

OUTSIDE, TICKS = torch.zeros(()), itertools.count()

LOG, NUMPY = {"h": []}, np.random.default_rng(0)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


def counting(cell, x, h):
    cell.calls = getattr(cell, "calls", 0) + 1
    return x + h


def in_another_thread(cell, x, h):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.add, x, h).result()


def assert_refused(net, reason):
    net.backend = "auto"
    assert "1 step at a time" in net.plan()
    assert reason in net.plan()
    assert reason in net.source()
    call = call_of(net)
    assert net(**call)[0]["h"].shape == (6, 3, 3)
    net.backend = "fused"
    with pytest.raises(BackendError, match="cannot run the cycle through 'h'") as raised:
        net(**call)
    assert reason in str(raised.value)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda c, x, h: x + torch.poisson(h.abs()), "layer 'h' uses an operation"),
        (lambda c, x, h: x + h * h.sum().item(), "data-dependent control flow"),
        (lambda c, x, h: x + h * len(h.tolist()), "values from Python (tolist)"),
        (lambda c, x, h: (x + h).i0(), "no fused form (i0)"),
        (lambda c, x, h: x + h + 0 * OUTSIDE.data.add_(1), "changes a tensor outside it (add_)"),
        (lambda c, x, h: x + h + c.norm.running_mean.data.add_(1), "changes its running_mean"),
        (lambda c, x, h: x + h * Clipped.apply(c.gain), "changes a weight's gradient"),
        (lambda c, x, h: x + h * c.gain.data.clamp_(0, 9), "changes its gain (clamp_)"),
        (lambda c, x, h: x + h if random.random() < 0.999 else h, "random numbers in Python"),
        (lambda c, x, h: x + h if NUMPY.random() < 0.999 else h, "random numbers in Python"),
        (lambda c, x, h: LOG["h"].append(h) or x + h, "that it holds (a list)"),
        (lambda c, x, h: (h.requires_grad and h.retain_grad()) or x + h, "puts a hook on a tensor"),
        (counting, "an attribute or an object that it holds (calls)"),
        (lambda c, x, h: x + h * next(TICKS), "may advance an iterator"),
        (lambda c, x, h: x + h * time.perf_counter(), "changes unseen"),
        (in_another_thread, "changes unseen"),
        (lambda c, x, h: x + h * torch.tensor([h[0, 0], h[0, 1], 1]), "values from Python"),
        (lambda c, x, h: x + h * float(h.detach().numpy()[0, 0]), "values from Python (numpy)"),
        (lambda c, x, h: (x + h).detach_(), "place in autograd (detach_)"),
        (lambda c, x, h: (y := x + h).data.mul_(2) + y, "behind autograd's back (mul_)"),
        (lambda c, x, h: x + h + 0 * torch.empty(3).isnan(), "filled by code outside torch"),
        (lambda c, x, h: x + h * OUTSIDE.numpy().item(), "values from Python (numpy)"),
        (lambda c, x, h: x + torch.complex(h, x).abs(), "computes with complex numbers"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_steps(function, reason):
    net = looped(function, norm=nn.BatchNorm1d(3))
    assert_refused(net, reason)
    arguments, reason = (
        (as_step(net.layers["h"]), leaf(3, 3), leaf(6, 3, 3)),
        reason.replace("layer 'h'", "the step"),
    )
    assert explain(*arguments).startswith("stepped: ")
    assert reason in explain(*arguments)
    with pytest.raises(BackendError, match=re.escape(reason)):
        scan(*arguments, backend="fused")


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_that_comes_later(kind):
    net = looped(plain)
    assert "fused, with" in net.plan()
    handle = getattr(net.layers["h"].mix, f"register_{kind}")(lambda *_: None)
    assert_refused(net, "has a hook")
    handle.remove()
    assert "fused, with" in net.plan()


def test_a_refused_step_is_left_as_it_was():
    net = looped(
        lambda c, x, h: torch.poisson(c.norm(x + h).abs()), backend="auto", norm=nn.BatchNorm1d(3)
    )
    before = {key: value.clone() for key, value in net.state_dict().items()}, torch.get_rng_state()
    assert "not fused" in net.plan()
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)


def test_trying_leaves_no_mark_outside():
    generator = torch.Generator()
    for function in (
        lambda c, x, h: x + h.i0() + OUTSIDE.add_(1),
        lambda c, x, h: x + h.i0() * torch.rand(3, generator=generator),
        lambda c, x, h: LOG["h"].append(h) or x + h * random.random() * NUMPY.random(),
    ):
        net = looped(function)

        def marks():
            states = generator.get_state().tolist(), random.getstate(), NUMPY.bit_generator.state
            return OUTSIDE.item(), len(LOG["h"]), states

        before = marks()
        assert "not fused" in net.plan()
        assert "stepped" in explain(as_step(net.layers["h"]), leaf(2, 3), leaf(9, 2, 3))
        assert marks() == before


def test_a_hook_on_a_weight_sees_only_the_real_gradient():
    net, seen = looped(plain, backend="auto"), []
    net.layers["h"].gain.register_hook(seen.append)
    net(**call_of(net))[0]["h"].sum().backward()
    assert len(seen) == 1


def test_dtypes_devices_and_modes():
    assert_refused(looped(plain).bfloat16(), "not in torch.bfloat16")
    with torch.autocast("cpu"):
        assert_refused(looped(plain).float(), "autocast")
    assert "a tensor is on meta" in looped(plain).to("meta").plan()
    net, x = looped(plain), torch.randn(5, 2, 3).double()
    with pytest.raises(BackendError, match=r"torch\.func"):
        torch.func.grad(lambda x: net(x)[0]["h"].sum())(x)


def test_a_step_of_too_many_operations():
    def long(cell, x, h):
        for _ in range(4001):
            h = h + x
        return h

    assert "over 4,000" in looped(long).plan()


def test_one_cycle_is_fused_beside_one_that_is_not():
    layers = {
        "a": Cell(plain),
        "h": Cell(lambda c, x, h: (x + h).tanh().i0()),
    }
    net = Network(
        {"x": 3}, layers, {"a": ["x", "a@-1"], "h": ["a", "h@-1"]}, "h", {"a": 3, "h": 3}
    ).double()
    assert [line for line in net.plan().splitlines() if line.startswith("cycle")] == [
        "cycle, forwards, fused, with 1 product in the loop:",
        "cycle, forwards, 1 step at a time:",
    ]
    check(net)
