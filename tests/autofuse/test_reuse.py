"""A later run reuses a loop's proof if nothing that the step depends on has changed, else not."""

import random
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from tests.autofuse.cases import STEPS, WIDTH, always_paying, arguments, outcome
from torchnerv import fuse
from torchnerv.autofuse.trial.trial import Trial

GAIN, MODULE = 0.5, sys.modules[__name__]


@contextmanager
def counting_trials():
    counter, run = SimpleNamespace(call_count=0), Trial.run

    def counted(*args):  # a mock would keep the trial, and so the loop's objects
        counter.call_count += 1
        run(*args)

    with patch.object(Trial, "run", counted), always_paying():
        yield counter


def agree(fused, function, given=None):
    """Compare a call on fresh values with the original's, and return how many trials it makes."""
    given = given or [torch.randn_like(x).requires_grad_() for x in arguments()]
    with counting_trials() as run:
        found, facts = outcome(fused, given)
    expected, expected_facts = outcome(function, given)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
    assert facts == expected_facts
    return run.call_count


def reusing(function):
    """Return the fused function, once a call of it has made no trial."""
    fused = fuse(function)
    assert agree(fused, function) > 0
    assert agree(fused, function) == 0
    return fused


class Sloped(torch.autograd.Function):
    slope = 2.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return Sloped.slope * gradient


def scaled(h, by=0.5, *, shift=0.0):
    return h * by + shift


@dataclass(slots=True)
class Settings:
    rate: float = 0.5


class Cell(nn.Module):
    """Its step reads something of each kind."""

    leak = 0.5

    def __init__(self):
        super().__init__()
        self.layer, self.mixers = nn.Linear(WIDTH, WIDTH).double(), nn.Sequential(nn.Tanh())
        self.options, self.factors, self.settings = {"gain": 0.5}, [0.5, 0.25], Settings()
        self.table, self.space, self.zero = np.array([0.5, 1.0]), SimpleNamespace(gain=0.5), 0.0
        self.register_buffer("switch", torch.tensor(0.5))

    @property
    def half(self):
        return 0.5

    def squashed(self, h):
        return h.tanh()

    def forward(self, h, x):
        h = scaled(self.mixers(self.layer(h))) * GAIN + self.leak * Sloped.apply(x)
        h = h * self.options["gain"] * self.factors[-1] * self.settings.rate * self.space.gain
        h = h * float(self.table[0]) * self.half * self.switch.item() * getattr(self, "extra", 1.5)
        h = h + torch.full_like(h, self.zero).reciprocal().clamp(-1, 1)
        return self.squashed(h * abs(-0.5) if self.training else h)


@contextmanager
def hooked(register):
    with register(lambda module, args, y: y * 0.25 if type(module) is nn.Linear else y):
        yield


@contextmanager
def with_code(function, code):
    before, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = before


def other_squashing(self, h):
    return h.sin()


CHANGES = {
    "a global": lambda cell: patch.object(MODULE, "GAIN", 0.75),
    "a global that hides a builtin": lambda cell: patch.object(MODULE, "abs", float, create=True),
    "a function": lambda cell: patch.object(MODULE, "scaled", torch.sin),
    "its defaults": lambda cell: patch.object(scaled, "__defaults__", (0.75,)),
    "its keywords": lambda cell: patch.dict(scaled.__kwdefaults__, shift=1.0),
    "an attribute of the class": lambda cell: patch.object(Cell, "leak", 0.75),
    "one that hides it": lambda cell: patch.object(cell, "leak", 0.75),
    "one that was absent": lambda cell: patch.object(cell, "extra", 0.75, create=True),
    "the sign of a zero": lambda cell: patch.object(cell, "zero", -0.0),
    "a method": lambda cell: patch.object(Cell, "squashed", other_squashing),
    "its code": lambda cell: with_code(Cell.squashed, other_squashing.__code__),
    "a method of one object": lambda cell: patch.object(cell, "squashed", torch.sin),
    "a property": lambda cell: patch.object(Cell, "half", property(lambda _: 0.75)),
    "a dict": lambda cell: patch.dict(cell.options, gain=0.75),
    "a list": lambda cell: cell.factors.append(0.75),
    "a slot": lambda cell: patch.object(cell.settings, "rate", 0.75),
    "a namespace": lambda cell: patch.object(cell.space, "gain", 0.75),
    "an array": lambda cell: cell.table.fill(0.75),
    "a value that Python reads": lambda cell: cell.switch.data.fill_(0.75),
    "the training flag": lambda cell: cell.eval(),
    "one more layer": lambda cell: cell.mixers.append(nn.Sigmoid()),
    "a bias": lambda cell: cell.layer.register_parameter("bias", None),
    "a weight's values": lambda cell: cell.layer.weight.data.mul_(2),
    "a weight": lambda cell: setattr(cell.layer, "weight", nn.Parameter(cell.layer.weight * 2)),
    "a hook": lambda cell: hooked(cell.layer.register_forward_hook),
    "a global hook": lambda cell: hooked(register_module_forward_hook),
    "a method of torch's": lambda cell: patch.object(nn.Tanh, "forward", other_squashing),
    "a function of torch's": lambda cell: patch.object(F, "linear", lambda x, w, b: x @ w),
    "a custom gradient": lambda cell: patch.object(Sloped, "slope", 3.0),
    "the gradient mode": lambda cell: torch.no_grad(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_followed(change):
    cell = Cell()

    def loop(x, w):
        h = x[0] * w
        for frame in x:
            h = cell(h, frame)
        return h

    fused = reusing(loop)
    context = CHANGES[change](cell)
    with context if hasattr(context, "__enter__") else nullcontext():
        for _ in range(2):
            agree(fused, loop)
    agree(fused, loop)


def shifted(source, target, w):
    for t in range(1, len(target)):
        target[t] = (source[t - 1] * w).tanh()
    return target


def test_arguments_that_come_to_share_memory():
    def called(function, source, target):
        memory = torch.linspace(-1, 1, (2 * STEPS + 1) * WIDTH).view(-1, WIDTH)
        return function(memory[source:][:STEPS], memory[target:][:STEPS], torch.ones(WIDTH))

    fused = fuse(shifted)
    for starts in [(0, STEPS), (0, STEPS), (0, 0), (0, 0), (0, 1), (1, 0), (0, STEPS)]:
        with always_paying():
            torch.testing.assert_close(called(fused, *starts), called(shifted, *starts))


def test_lists_that_come_to_be_one():
    def collect(x, evens, odds):
        for frame in x:
            evens.append(frame * 2)
            odds.append(frame * 2 + 1)
        return evens, odds

    fused, x = fuse(collect), arguments()[0]
    for lists in (lambda: ([], []), lambda: ([], []), lambda: ([],) * 2):
        with always_paying():
            torch.testing.assert_close(fused(x, *lists()), collect(x, *lists()))


@pytest.mark.parametrize(
    "read",
    [
        lambda sizes: sizes.tolist()[0],
        lambda sizes: len(sizes.nonzero()),
        lambda sizes: len(sizes[sizes > 0]),
        lambda _: 2 + torch.is_anomaly_enabled(),
    ],
    ids=["tolist", "nonzero", "a mask", "a setting"],
)
def test_what_python_reads_in_a_way_that_no_guard_follows(read):
    sizes = torch.tensor([2, 1, 0])

    def loop(x, w):
        h = x[0]
        for frame in x:
            h = (h * w / read(sizes) + frame).tanh()
        return h

    fused = fuse(loop)
    agree(fused, loop)
    sizes += 1
    with torch.autograd.set_detect_anomaly(True):
        assert agree(fused, loop) > 0


def test_pythons_draws_are_made_anew():
    def forced(x, odds):
        h = x[0]
        for frame in x:
            h = frame if random.random() < odds else h.argmax(1, True).expand_as(h).to(h.dtype)
            if random.random() < 0.02:
                h = h + 1
        return h, random.random()

    fused, x = fuse(forced), arguments()[0].detach()
    for seed in range(30):
        with always_paying():
            results = [(random.seed(seed), f(x, 0.5))[1] for f in (fused, forced)]
        torch.testing.assert_close(*results)


def test_a_seed_gives_the_same_draws_by_a_trial_and_by_a_kept_proof():
    def noisy(x):
        h = x[0]
        for t in reversed(range(len(x))):
            h = (h + x[t] * torch.rand_like(h)).tanh()
        return h

    fused, x = fuse(noisy), arguments(steps=60)[0]
    with counting_trials() as run:
        first, trials = (torch.manual_seed(0), fused(x))[1], run.call_count
        assert torch.equal((torch.manual_seed(0), fused(x))[1], first)
    assert run.call_count == trials


def batch_first(x, w):
    x = x.transpose(0, 1).contiguous()
    out, h = torch.zeros_like(x), x[:, 0]
    for t in range(2, x.size(1)):
        h = (h * w + x[:, t - 2 : t + 1].sum(1) * 0.99**t + out[:, t - 2]).tanh()
        out[:, t] = h
    return out


def zipped(x, w):
    return torch.stack([(a + b) * w for a, b in zip(x[1:], x.unbind(), strict=False)])


def with_a_warm_up(x, w):
    h = x[0] * w
    for t in range(len(x)):
        h = (h + x[t]).tanh() if t < 22 else h * 0.5 + x[t]
    return h


def by_its_length(x, w):
    h = x[0] * w
    for t in range(len(x)):
        h = (h * w + x[t] / len(x)).tanh()
    return h


def from_the_end(x, w):
    h = x[0] * w
    for t in range(len(x)):
        h = (h * w + x[-1 - t] + x[t]).tanh()
    return h


def backwards(x, w):
    h = x[0] * w
    for t in reversed(range(len(x))):
        h = (h * w + x[t]).tanh()
    return h


def with_the_whole(x, w):
    h = x[0] * w
    for t in range(len(x)):
        h = (h * w + x[t] - x[-1]).tanh()
    return h


@pytest.mark.parametrize(
    ("loop", "is_for_any_length"),
    [(own, True) for own in (batch_first, zipped, with_a_warm_up)]
    + [(own, False) for own in (by_its_length, from_the_end, backwards, with_the_whole)],
)
def test_other_lengths(loop, is_for_any_length):
    fused, lengths = fuse(loop), [40, 12, 57]
    counts = [agree(fused, loop, arguments(steps=steps)) for steps in lengths * 2]
    assert [*map(bool, counts)] == [True, *[not is_for_any_length] * 2, False, False, False]


def test_a_sequence_that_comes_to_be_too_short():
    def loop(x, steps, log):
        h = x[0]
        for t in range(steps):
            h = (h + x[t]).tanh()
            log.append(h)

    fused, x, logs = fuse(loop), arguments(steps=40)[0], ([], [])
    with always_paying():
        fused(x, 30, [])
        for function, log in zip((fused, loop), logs, strict=True):
            with pytest.raises(IndexError):
                function(x[:20], 30, log)
    torch.testing.assert_close(*logs)


def test_frames_whose_strides_come_to_change_what_reshape_does():
    def loop(x):
        out = x.clone()
        for t in range(out.size(1)):
            out[:, t].reshape(-1).add_(1)  # which reaches `out` only if time is its outermost axis
        return out

    fused, x = fuse(loop), arguments()[0].detach().transpose(0, 1)
    for given in (x, x, x.contiguous(), x):
        with always_paying():
            torch.testing.assert_close(fused(given), loop(given))


def counting(counter, x, w):
    h = x[0]
    for frame in x:
        counter.calls += 1
        h = (h * w + frame + counter.calls / 100).tanh()
        if counter.limit and counter.calls > counter.limit:
            h = -h
    return h, counter.calls


@pytest.mark.parametrize(("start", "limit"), [(0, None), (0.0, None), (0, 70), (0.0, 70)])
def test_an_attribute_that_counts_on_from_call_to_call(start, limit):
    ours, theirs = (SimpleNamespace(calls=start, limit=limit) for _ in range(2))
    fused = partial(fuse(counting), ours)
    trials = [agree(fused, partial(counting, theirs)) for _ in range(6)]
    assert limit or trials[2:] == [0] * 4


def test_a_method_of_tensors_that_is_replaced_later():
    def loop(x, w):
        h = x[0]
        for frame in x:
            h = (h * w + frame).tanh()
        return h

    fused = reusing(loop)
    with patch.object(torch.Tensor, "tanh", torch.Tensor.sin):
        assert agree(fused, loop)
