"""Layers that keep state in an attribute, against a plain loop over a copy of them."""

import copy
from collections import deque
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchnerv.errors import UserError
from torchnerv.nn import Add, Network


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.potential = 0

    def forward(self, x):
        self.potential = 0.9 * self.potential + x
        return self.potential


class InPlace(nn.Module):
    total = None

    def forward(self, x):
        self.total = torch.zeros_like(x) if self.total is None else self.total
        return self.total.add_(x)


class Difference(nn.Module):
    before = 0

    def forward(self, x):
        change, self.before = x - self.before, x
        return change


class DelayLine(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = deque([0] * 7)

    def forward(self, x):
        self.line.append(x)
        return x + self.line.popleft()


class Remembering(nn.Module):
    def forward(self, x):
        self.last = x
        return x


def neuron():
    return pytest.importorskip("snntorch").Leaky(0.9, init_hidden=True)


def alone(layer, **options):
    return Network({"x": 4}, {"a": layer}, {"a": "x"}, "a", **options)


def on_a_cycle(layer, delay=1, **options):
    connections = {"sum": ["x", f"a@-{delay}"], "a": "sum"}
    return Network({"x": 4}, {"sum": Add(), "a": layer}, connections, "a", **options)


@pytest.mark.parametrize("backend", ["auto", "fused", "reference"])
@pytest.mark.parametrize("make", [Leaky, InPlace, Difference, DelayLine, neuron])
def test_off_a_cycle_it_gives_the_result_of_a_loop(make, backend):
    plain, x = make(), torch.rand(12, 3, 4, requires_grad=True)
    expected = torch.stack([plain(step).clone() for step in x])
    net = alone(make(), backend=backend).eval()
    found = torch.cat([net(chunk)[0]["a"] for chunk in x.split([9, 1, 2])])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("backend", ["auto", "stepped", "reference"])
@pytest.mark.parametrize("delay", [1, 3])
@pytest.mark.parametrize("make", [Leaky, InPlace])
def test_on_a_cycle_it_starts_untouched_and_sees_single_steps(make, delay, backend):
    plain, x, ys = make(), torch.rand(7, 3, 4), [0] * delay
    for step in x:
        ys.append(plain(step + ys[-delay]).clone())
    assert_close(on_a_cycle(make(), delay, backend=backend)(x)[0]["a"], torch.stack(ys[delay:]))


def test_it_is_found_beside_a_lazy_module():
    net, x = alone(nn.Sequential(nn.LazyLinear(5), Leaky())), torch.rand(6, 3, 4)
    plain = nn.Sequential(net.layers["a"][0], Leaky())
    assert_close(net(x)[0]["a"], torch.stack([plain(step) for step in x]))


def test_the_plan_names_it_but_not_a_layer_that_only_stores_its_input():
    assert "keeps state in its attribute potential" in alone(Leaky()).plan()
    assert "keeps state" not in alone(Remembering()).plan()


class Resting(nn.Module):
    """Its state starts from a number other than zero."""

    potential = -2.0

    def forward(self, x):
        self.potential = 0.9 * self.potential + x
        return self.potential


class MadeNonzero(nn.Module):
    def forward(self, x):
        self.potential = 0.9 * getattr(self, "potential", torch.ones_like(x)) + x
        return self.potential


class OnlyInTraining(Leaky):
    def forward(self, x):
        return super().forward(x) if self.training else x


class Switched(Leaky):
    is_on = False

    def forward(self, x):
        return super().forward(x) if self.is_on else x


class Triggered(Leaky):
    """It keeps nothing until it has met a large value."""

    def forward(self, x):
        return super().forward(x) if torch.is_tensor(self.potential) or (x > 5).any() else x


class Late(nn.Module):
    calls, before = 0, 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 100:
            x = self.before = x + 0.5 * self.before
        return x


class InGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        next(sums := self._sums())
        self.sums = sums

    @staticmethod
    def _sums():
        total = 0
        while True:
            total = total + (yield total)

    def forward(self, x):
        return self.sums.send(x)


def resting_neuron():
    return pytest.importorskip("spikingjelly.activation_based.neuron").LIFNode(1.1, v_reset=-0.5)


def by_sequences(make, x, lengths, resets, feedback, fill):
    """Each sequence of each row goes through a new layer."""
    found = torch.zeros_like(x)
    for row, length in enumerate(lengths):
        for t in range(length):
            if not t or resets[t, row]:
                layer, y = make(), fill
            y = layer(x[t, row, None] + (y if feedback else 0))
            found[t, row] = y[0]
    return found


def switched_on():
    layer = Switched()
    layer.is_on = True
    return layer


@pytest.mark.parametrize(
    ("build", "backend"), [(alone, "auto"), (on_a_cycle, "stepped"), (alone, "reference")]
)
@pytest.mark.parametrize(
    "make", [Leaky, Resting, Difference, OnlyInTraining, neuron, resting_neuron]
)
def test_lengths_and_resets_reach_the_state_over_chunks(make, build, backend):
    net, state, chunks = build(make(), backend=backend, fill=0.25), None, []
    x, lengths = torch.rand(30, 4, 4, requires_grad=True), torch.tensor([30, 12, 0, 24])
    resets = torch.rand(30, 4) < 0.15
    for start, stop in pairwise([0, 1, 21, 22, 30]):
        own = (lengths - start).clamp(0, stop - start)
        outputs, state = net(x[start:stop], state, own, resets[start:stop])
        chunks.append(outputs["a"])
    found = torch.cat(chunks)
    expected = by_sequences(make, x, lengths, resets, build is on_a_cycle, 0.25)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("build", [alone, on_a_cycle])
@pytest.mark.parametrize("make", [OnlyInTraining, Triggered, Late, InGenerator, MadeNonzero])
def test_state_that_is_hard_to_find(make, build, backend):
    x, plain, ys = torch.rand(110, 2, 4) / 200, make(), [0]
    x[7] = 6
    for step in x[: 12 if make is InGenerator else None]:
        ys.append(plain(step + (ys[-1] if build is on_a_cycle else 0)))
    net = build(make(), backend=backend)
    found = net(x[: len(ys) - 1])[0]["a"]
    assert_close(found, torch.stack(ys[1:]))


@pytest.mark.parametrize("build", [alone, on_a_cycle])
def test_state_that_is_switched_on_later(build):
    net, x, lengths = build(Switched()), torch.rand(20, 3, 4), [20, 9, 14]
    resets = torch.rand(20, 3) < 0.2
    net(x)
    net.layers["a"].is_on = True
    expected = by_sequences(switched_on, x, lengths, resets, build is on_a_cycle, 0)
    assert_close(net(x, None, lengths, resets)[0]["a"], expected)


class Bottleneck(nn.Module):
    """Stores a loss and fills a cache, neither of which is state."""

    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = torch.full([4], 2.0)
        self.mean = x * self.scale
        self.loss = self.mean.square().mean()
        return self.mean


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        if not self.training:
            return x - self.mean
        self.calls += 1
        self.mean.lerp_(x.detach().mean(0), 0.1)
        return x - x.mean(0)


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    "make",
    [
        Bottleneck,
        OwnNorm,
        lambda: Wrapped(nn.BatchNorm1d(4)),
        lambda: Wrapped(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    ],
)
def test_what_is_no_state_leaves_a_layer_all_real_frames_at_once(make):
    net, x, lengths = alone(make()), torch.rand(6, 3, 4), torch.tensor([6, 2, 4])
    plain, real = copy.deepcopy(net.layers["a"]), torch.arange(6)[:, None] < lengths
    for _ in range(2):
        assert_close(net(x, lengths=lengths)[0]["a"][real], plain(x[real]))
    assert_close(net.layers["a"].state_dict(), plain.state_dict())
    assert_close(getattr(net.layers["a"], "loss", 0), getattr(plain, "loss", 0))


@pytest.mark.parametrize("make", [OwnNorm, lambda: Wrapped(nn.BatchNorm1d(4))])
def test_running_statistics_on_a_cycle_take_masks_and_only_real_rows(make):
    nets = [on_a_cycle(make(), backend=backend) for backend in ("auto", "reference")]
    x, resets = torch.rand(20, 4, 4), torch.rand(20, 4) < 0.2
    found = [(net(x, None, [20, 7, 20, 13], resets), net.state_dict()) for net in nets]
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("build", [alone, on_a_cycle])
@pytest.mark.parametrize("make", [InPlace, DelayLine, InGenerator, MadeNonzero])
def test_masks_that_cannot_reach_the_state_are_refused(build, make):
    x, resets = torch.rand(5, 2, 4), torch.zeros(5, 2, dtype=torch.bool)
    found = build(make())(x, lengths=[4, 4], resets=resets)[0]["a"]
    assert_close(found[:4], build(make())(x[:4])[0]["a"])
    with pytest.raises(UserError, match=r"'a' keeps state in .*`lengths`"):
        build(make())(x, lengths=[5, 2])
    with pytest.raises(UserError, match=r"`resets`.*a\.1@-1"):
        build(make())(x, resets=~resets)


@torch.inference_mode()
def test_it_is_found_in_inference_mode():
    x = torch.rand(5, 2, 4)
    assert_close(alone(InPlace())(x)[0]["a"], x.cumsum(0))


def test_an_export_is_refused():
    with pytest.raises(UserError, match="exported graph"):
        torch.export.export(alone(Leaky()), (torch.rand(5, 2, 4),))


def test_a_reset_in_a_stream():
    net, x, none = alone(Leaky()).eval(), torch.rand(1, 2, 4), torch.zeros(1, 2, dtype=torch.bool)
    _, state = net(x, net.initial_state(2), resets=none)
    found = net(x, state, resets=torch.tensor([[True, False]]))[0]["a"]
    assert_close(found, x * torch.tensor([[1], [1.9]]))


def test_a_layer_that_cannot_be_tried_says_its_width_in_sizes():
    class Narrow(InGenerator):
        def forward(self, x):
            return super().forward(x)[:, :2]

    x = torch.rand(5, 2, 4)
    assert_close(alone(Narrow(), sizes={"a": 2})(x)[0]["a"], x.cumsum(0)[..., :2])
    with pytest.raises(UserError, match="gives width 2: say that in `sizes`"):
        alone(Narrow())(x)


def test_two_layers_cannot_share_the_state():
    with pytest.raises(UserError, match="'a' and 'b' are one module"):
        Network({"x": 4}, {"a": Leaky(), "b": "a"}, {"a": "x", "b": "a"}, "b")


class Hidden(nn.Module):
    """Changes its state by a function, in a way that leaves no other mark on the module."""

    def __init__(self, write, start):
        super().__init__()
        self.write, self.total = write, start

    def forward(self, x):
        self.write(self.total, x)
        return x + self.total


@pytest.mark.parametrize(
    ("write", "start"),
    [
        (lambda total, x: total.data.add_(x.mean(0)), torch.zeros(4)),
        (lambda total, x: setattr(total, "data", 0.9 * total + x), torch.zeros(4)),
        (lambda total, x: total.add_(x.mean(0)), nn.Parameter(torch.zeros(4), False)),
    ],
)
def test_state_that_is_written_through_data_or_is_a_parameter(write, start):
    layer, xs = Hidden(write, start), torch.randn(6, 2, 4)
    plain = copy.deepcopy(layer)
    assert_close(alone(layer)({"x": xs})[0]["a"], torch.stack([plain(x) for x in xs]))
