"""A loop whose trials have not paid is not tried at every call."""

import sys
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.autofuse.cases import always_paying, arguments, outcome
from tests.autofuse.test_forms import Solver, cell
from torchnerv import fuse, fusion_report
from torchnerv.autofuse.auto import rationing, worth
from torchnerv.autofuse.driver import Driver
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.loops.fusing.fused_step import FusedStep

RUN = FusedStep.run
pytestmark = pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")


def trials(call, calls=3):
    """How many trials each call makes, if a kernel pays from 12 steps."""
    counts, run = [], Trial.run

    def counted(*args):
        counts[-1] += 1
        run(*args)

    with patch.object(worth, "fewest_steps", lambda *_: 12), patch.object(Trial, "run", counted):
        for _ in range(calls):
            counts.append(0)
            call()
    return counts


def switching(x, w, period):
    h = x[0]
    for t, clock in enumerate(torch.arange(len(x)) % period):
        h = cell(h, x[t], w)
        if clock == 0:
            h = -h
    return h


@pytest.mark.parametrize(("period", "pays"), [(6, False), (30, True)])
def test_kernels_that_keep_stopping_short_are_given_up(period, pays):
    fused, given = fuse(switching), arguments(steps=60)
    first, *later = trials(lambda: fused(*given, period))
    assert first > 0
    assert later == [0, 0]
    assert fusion_report(fused).startswith("fused") == pays
    found, expected = (outcome(lambda *x, f=f: f(*x, period), given) for f in (fused, switching))
    torch.testing.assert_close(found[0], expected[0])


def halving(h, w):
    while h.abs().max() > 1:
        h = h * w
    return h


def test_a_loop_that_has_ended_early_is_tried_once_it_goes_on_for_longer():
    fused, half = fuse(halving), torch.full((3,), 0.5)
    assert trials(lambda: fused(torch.full((2, 3), 2.0**9), half))[1:] == [0, 0]
    assert trials(lambda: fused(torch.full((2, 3), 2.0**90), half), calls=1) != [0]


def through_numpy(h):
    return torch.from_numpy(h.detach().numpy())


def sampling(x, w):
    h = x[0]
    for frame in x:
        h = cell(h, frame, w) + torch.rand(3) * through_numpy(h)
    return h


def test_a_refused_loop_that_draws_is_tried_again_only_in_a_checkpoint():
    fused, given = fuse(sampling), arguments()
    assert trials(lambda: fused(*given))[1:] == [0, 0]
    assert 0 not in trials(lambda: checkpoint(fused, *given, use_reentrant=True))


@pytest.mark.parametrize(("slope", "later_trials"), [(torch.sin, 1), (through_numpy, 0)])
def test_a_module_that_is_built_at_each_call_is_remembered(slope, later_trials):
    x, _ = arguments()
    times, others = torch.arange(40.0), []

    @fuse
    def solve():
        result = Solver(slope, times)(x[0], times[1:])
        others.append(torch.nn.Module())  # so that the next solver has another address
        return result

    first, *later = trials(solve)
    assert max(later) <= later_trials
    assert first > 1


def is_converted(h):
    """It calls a function, and so has a converted form."""
    through_numpy(h)
    return sys._getframe().f_code is not is_converted.__code__


def long_at_the_end(x, w, t):
    h = x[0]
    for frame in x[: 2 if t < 19 else None]:
        h = cell(h, frame, w)


class Asking(torch.nn.Module):
    def forward(self, x, inside):
        found = []
        for t in range(20):
            found.append((is_converted(x[t]), inside(self, t)))
            if t == 19:
                break
        return *found[-1], is_converted(x)


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        (lambda model, t: None, (False, None, True)),
        (lambda model, t: long_at_the_end(*arguments(), t), (True, None, True)),
        (lambda model, t: t == 19 and type(model) is Asking, (True, True, True)),
    ],
)
def test_a_plain_loop_converts_only_callees_that_need_it(inside, expected):
    model, (x, _) = fuse(Asking()), arguments()
    found = [model(x, inside) for _ in range(3)]
    assert (found[0], found[2]) == ((True, *expected[1:]), expected)


def attending(x, memory):
    h = x[0]
    for frame in x:
        h = (frame + (h[:, None] * memory).sin().sum(1)).tanh()
    return h


def test_new_sizes_within_a_step_get_kernels_only_once_they_have_come_often():
    fused = fuse(attending)

    def is_fused(source, rows=2):
        x, memory = torch.randn(64, rows, 3), torch.randn(rows, source, 3) / 100
        torch.testing.assert_close(fused(x, memory), attending(x, memory))
        return fusion_report(fused).startswith("fused")

    with (
        patch.object(rationing, "FREE_SIZES", 2),
        patch.object(worth, "fewest_steps", lambda *_: 12),
    ):
        assert [is_fused(5), is_fused(7), is_fused(7, rows=4)] == [True] * 3
        assert not is_fused(11)
        assert "keep changing" in fusion_report(fused)
        assert is_fused(5)
        later = [is_fused(11) for _ in range(20)]
    assert later == sorted(later)
    assert 8 < later.count(False) < 20


def test_a_short_loop_that_has_not_paid_gets_no_driver():
    fused, given = fuse(attending), (torch.randn(10, 2, 3), torch.randn(2, 5, 3))
    trials(lambda: fused(*given), calls=1)
    with patch.object(Driver, "__init__", side_effect=AssertionError):
        torch.testing.assert_close(fused(*given), attending(*given))
    assert "pays only from" in fusion_report(fused)


def test_a_loop_that_ends_where_it_did_before_takes_fewer_launches():
    fused, slowly, counts = fuse(halving), torch.full((3,), 0.99), []
    for size in (1e3, 1e3, 2.0, 1e4):
        given = torch.full((2, 3), size), slowly
        with always_paying(), patch.object(FusedStep, "run", autospec=True) as run:
            run.side_effect = RUN
            torch.testing.assert_close(fused(*given), halving(*given))
        counts.append(run.call_count)
    assert counts[1] < counts[0]


def ending_otherwise(x, w):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, x[t], w) if t < len(x) - 1 else -h
    return h


def test_a_loop_that_was_too_short_but_for_its_last_step_is_tried_when_it_is_longer():
    fused = fuse(ending_otherwise)
    trials(lambda: fused(*arguments(steps=11)), calls=1)
    assert "pays only from" in fusion_report(fused)
    trials(lambda: fused(*arguments(steps=40)), calls=1)
    assert fusion_report(fused).startswith("fused")
