"""A step that is called, changed and called again gives the plain loop's result both times."""

import copy
import enum
import random
import threading
import weakref
from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.loops.cases import (
    Cell,
    Sloped,
    as_step,
    by_hand,
    call_of,
    check,
    compare,
    leaf,
    looped,
)
from tests.nn.network.graphs import assert_same, results, with_backend
from torchnerv import scan
from torchnerv.nn import Concat, Network

RATE, LOCAL, GAIN = ContextVar("rate", default=0.7), threading.local(), torch.ones(3).double()
pytestmark = pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")


@dataclass
class Settings:
    rate: float = 0.7
    kind: enum.Enum = enum.Enum("Kind", "a").a
    path: Path = Path("a")


def with_factor(k):
    return lambda cell, x, h: (cell.mix(h) + k(cell, x, h) * x).tanh()


class Through:
    """One cell, which `run` and `check` reach through `scan` or through a `Network`."""

    def __init__(self, way):
        self.way = way

    def __call__(self, function, backend="fused", **members):
        self.net, self.backend = looped(function, backend=backend, **members), backend
        return self.net.layers["h"]

    def run(self, xs, plainly=False):
        if self.way == "scan":
            step, init = as_step(self.net.layers["h"]), xs.new_zeros(xs.shape[1:])
            return (by_hand if plainly else scan)(step, init, xs, backend=self.backend)[1]
        return with_backend(self.net, "reference" if plainly else self.backend)(xs)[0]["h"]

    def check(self, batch=3, trained=True, xs=None):
        xs = leaf(6, batch, 3).requires_grad_(trained) if xs is None else xs
        found = [[self.run(xs, plainly)] for plainly in (False, True)]
        leaves = [x for x in (xs, *self.net.parameters()) if x.requires_grad]
        for own in found if torch.is_grad_enabled() else ():
            own += torch.autograd.grad(own[0].sin().sum(), leaves, materialize_grads=True)
        assert_same(*found)


@pytest.fixture(params=["scan", "network"])
def through(request):
    return Through(request.param)


def test_children_that_change_places(through):
    members = {"act": nn.Tanh(), "other": nn.Sigmoid(), "chain": nn.Sequential(nn.ELU(), nn.Tanh())}
    cell = through(lambda c, x, h: c.chain(c.act(c.mix(h) + x)), **members)
    through.check()
    cell.act = cell.other
    through.check()
    cell.chain.append(cell.chain[0])
    through.check()


def test_context_and_thread_variables(through):
    LOCAL.rate = 0.5
    through(with_factor(lambda *_: RATE.get() * LOCAL.rate))
    through.check()
    token = RATE.set(0.2)
    through.check()
    LOCAL.rate = 2.0
    through.check()
    RATE.reset(token)


@pytest.mark.parametrize(
    "k",
    [
        lambda c, x, h: 0.7 if len(x) < 8 else 0.3,
        lambda c, x, h: 0.7 / min(len(x), 32),
        lambda c, x, h: h.sin() if len(x) > 64 else 0.3,
    ],
)
def test_the_number_of_rows(through, k):
    through(with_factor(k))
    for batch in (3, 9, 1, 40, 70):
        through.check(batch)


@pytest.mark.parametrize(
    "k",
    [
        lambda c, x, h: 0.7 if torch.is_grad_enabled() else 0.3,
        lambda c, x, h: 0.7 if x.requires_grad else 0.3,
        lambda c, x, h: 0.7 if h.requires_grad else 0.3,
        lambda c, x, h: h.sin().detach() if h.requires_grad else c.gain,
    ],
)
def test_the_mode_of_autograd(through, k):
    through(with_factor(k))
    through.check()
    through.check(trained=False)
    with torch.no_grad():
        through.check(trained=False)


def test_a_patched_class(through, monkeypatch):
    through(with_factor(lambda *_: 0.7))
    layers = {"join": Concat(), "mix": nn.Linear(6, 3), "h": nn.Tanh()}
    net = Network(
        {"x": 3}, layers, {"join": ["x", "h@-1"], "mix": "join", "h": "mix"}, "h"
    ).double()
    for _ in range(2):
        through.check()
        for backend in ("fused", "stepped"):
            check(with_backend(net, backend))
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: (x @ self.weight.T).sin())


def test_the_negative_bit(through):
    flipped = torch.randn(7, 3, 3, dtype=torch.complex128).conj().imag
    assert flipped.is_neg()
    through(with_factor(lambda c, x, h: c.own), own=flipped[0, 0, :1])
    through.check(xs=flipped[1:].requires_grad_())


def test_changes_before_a_backward_pass_that_builds_a_graph(through, monkeypatch):
    cell = through(with_factor(lambda c, x, h: c.settings.rate * GAIN), settings=Settings())
    xs = leaf(6, 2, 3)
    losses = [through.run(xs, plainly).sum() for plainly in (False, True)]
    cell.settings.rate = 0.1
    monkeypatch.setitem(globals(), "GAIN", 3 * GAIN)
    assert_same(*(torch.autograd.grad(loss, xs, create_graph=True) for loss in losses))


def test_a_tensor_that_is_written_to_before_the_backward_pass(through):
    outside = torch.ones(3).double()
    through(with_factor(lambda *_: outside))
    loss = through.run(leaf(6, 2, 3)).sum()
    outside += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_strides_of_a_weight(through):
    cell = through(with_factor(lambda c, x, h: c.mix.weight.reshape(-1)[1:4]))
    through.check()
    cell.mix.weight.data = cell.mix.weight.data.t()
    through.check()


@pytest.mark.parametrize("backend", ["fused", "auto"])
def test_another_threads_draws_and_appends_are_kept(through, backend):
    k = (
        (lambda c, x, h: c.settings.rate)
        if backend == "fused"
        else (lambda c, x, h: min(len(c.log), 1) + 0 * bool(random))
    )
    cell = through(with_factor(k), backend, settings=Settings(), log=[0])
    stop, count = threading.Event(), 1

    def draw():
        nonlocal count
        while not stop.wait(1e-4):
            cell.log.append(random.random())
            count += 1

    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(20):
            through.check(xs=leaf(40, 2, 3))
    finally:
        stop.set()
        thread.join()
    assert len(set(cell.log)) == count > 1


def test_functions_at_their_limits(through):
    through(lambda c, x, h: torch.lerp(x * 1e20, h.tanh() + 1, 1) + (x * 0 + 89).sinh() / 1e38)
    through.net.float()
    xs = torch.ones(3, 2, 3)
    found = through.run(xs)
    assert found.isfinite().all()
    torch.testing.assert_close(found, through.run(xs, plainly=True))


def counting(cell, x, h):
    cell.t += 1
    return x + h / cell.t


def logging(cell, x, h):
    cell.log.append(h)
    return (x + h).tanh()


def late(cell, x, h):
    cell.flags[0] = not cell.flags[0]
    return x + h * cell.flags[0]


def making_its_gain(cell, x, h):
    if not cell.log:
        cell.log.append(x.detach().sin())
    return (x + h * cell.log[0]).tanh()


@pytest.mark.parametrize(
    "function",
    [
        counting,
        logging,
        late,
        making_its_gain,
        lambda c, x, h: x + h if random.random() < 0.8 else x,
    ],
)
def test_side_effects_happen_as_in_the_plain_loop(through, function):
    cell, xs, found = through(function, "auto", t=0, log=[], flags=[True]), leaf(200, 2, 3), []
    for plainly in (False, True):
        random.seed(0)
        cell.t, cell.log, cell.flags = 0, [], [True]
        ys = through.run(xs, plainly)
        found.append([ys, torch.autograd.grad(ys.sum(), xs), cell.t, cell.log, random.random()])
    assert_same(*found)


@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "lengths": torch.tensor([6, 2, 0])}, {"dim": 1}]
)
def test_a_kernel_takes_over_from_first_steps_that_differ(options):
    cell = Cell(making_its_gain).double()

    def afresh(run):
        def wrapped(*args, **options):
            cell.log = [] if run is scan else cell.log
            return run(*args, **options)

        return wrapped

    sizes = (3, 6) if "dim" in options else (6, 3)
    compare(as_step(cell), leaf(3, 3), leaf(*sizes, 3), run=afresh(scan), **options)


def test_a_surrogate_gradients_slope(through):
    cell = through(lambda c, x, h: Sloped.apply(h, lambda: c.slope) + x, slope=1.0)
    for cell.slope in (1.0, 25.0, 3):
        through.check()


def test_a_copy_of_a_network_whose_step_has_changed():
    net = looped(with_factor(lambda c, x, h: c.settings.rate), settings=Settings())
    call, other = call_of(net), copy.deepcopy(net)
    expected = results(net, call)
    net.layers["h"].settings.rate = 0.1
    assert_same(results(other, call), expected)


class Noisy:
    mode = "counted"

    def __init__(self):
        self.count, self.order = 0, OrderedDict(a=0.5, b=0.25, c=1.0)

    def _counted(self):
        self.count += 1
        return 1 / self.count

    def by_name(self):
        return getattr(self, f"_{self.mode}")()

    def __pow__(self, _):
        self.count += 1
        return 1 / self.count

    def turned(self):
        self.order.move_to_end(key := min(enumerate(self.order))[1])
        return self.order[key]


def imported(_):
    from numpy.random import rand

    return rand()


@pytest.mark.parametrize(
    "k",
    [
        lambda own: own.by_name,
        lambda own: own.turned,
        lambda own: lambda: own**2,
        lambda own: partial(lambda held: held() ** 2, weakref.ref(own)),
        lambda own: partial(imported, own),
        lambda own: iter([1, 1, 1, *range(9)] * 20).__next__,
    ],
)
def test_state_that_is_reached_in_roundabout_ways(k):
    xs, found = leaf(200, 2, 3), []
    for run in (scan, by_hand):
        np.random.seed(0)
        factor = k(own := Noisy())
        found.append([run(lambda h, x, f=factor: ((h + f() * x).tanh(), h), xs[0], xs), own.count])
    assert_same(*found)
