"""What "auto" remembers saves records, and changes neither results nor random numbers."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.loops.cases import compare, leaf, nothing_prepared
from torchnerv import scan
from torchnerv.loops.auto import costs, history
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused_step import FusedStep

pytestmark = pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
LONG = 40
LENGTHS = [costs.SHORT, costs.SHORT + 1, LONG]


@pytest.fixture(autouse=True)
def _nothing_prepared(monkeypatch):
    monkeypatch.setattr(history, "_MEDIUM_WORK", LONG * history._STEP_WORK)
    with nothing_prepared():
        yield


def records():
    return patch.object(dispatch, "RecordedStep", wraps=dispatch.RecordedStep)


def launches():
    return patch.object(FusedStep, "run", autospec=True, side_effect=FusedStep.run)


def switched(**first):
    """Return a step, and its settings, which are not among the objects that it names."""
    settings = SimpleNamespace(**{"counts": False, "draws": False, "count": 0} | first)

    def step(h, x):
        if settings.counts:
            settings.count += 1
        h = F.dropout(h + x, training=settings.draws)
        for _ in range(4):
            h = (h + x).tanh()
        return h, h

    return step, settings


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("masks", [False, True])
def test_a_step_that_cannot_be_fused_is_recorded_once_at_the_most(steps, masks):
    (step, settings), xs = switched(counts=True), leaf(steps, 2, 3)
    options = {"resets": torch.rand(steps, 2) < 0.1} if masks else {}
    scan(step, xs[0], xs, **options)
    with records() as made:
        compare(step, xs[0], xs, backend="auto", **options)
    assert made.call_count == (steps == LONG)
    assert settings.count == 3 * steps


@pytest.mark.parametrize(("steps", "passed"), [(32, 63), (LONG, 0)])
def test_a_step_that_has_changed_is_tried_again(steps, passed):
    (step, settings), xs = switched(counts=True), leaf(steps, 2, 3)
    scan(step, xs[0], xs)
    settings.counts, fused = False, []
    for _ in range(passed + 3):
        with launches() as run:
            scan(step, xs[0], xs)
        fused.append(run.called)
    assert fused == [False] * passed + [True] * 3


def test_one_lambda_is_told_apart_by_the_cell_that_it_calls():
    plain, xs = switched()[0], leaf(32, 2, 3)
    for cell, fuses in [(lambda h, x: (print(end=""), plain(h, x))[1], False), (plain, True)]:
        with launches() as run:
            scan(lambda h, x: cell(h, x), xs[0], xs)  # noqa: B023
        assert run.called == fuses


def test_a_longer_call_is_fused_after_a_short_one_has_not_paid():
    step, xs = lambda h, x: (h + x, None), torch.ones(1000, 2, 3)
    for steps, fuses in [(5, False), (1000, True), (5, False), (100, True)]:
        with launches() as run:
            scan(step, xs[0], xs[:steps])
        assert run.called == fuses


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("drew", [False, True])
def test_a_seed_gives_the_same_numbers_whatever_the_step_did_before(steps, counted, drew):
    (step, settings), xs = switched(draws=True), leaf(steps, 2, 3)

    def seeded():
        torch.manual_seed(0)
        with launches() as run:
            return scan(step, xs[0], xs)[1], run.called

    with nothing_prepared():
        expected, is_fused = seeded()
    assert is_fused == (steps > costs.SHORT)
    settings.counts, settings.draws = counted, drew
    scan(step, xs[0], xs)
    settings.counts, settings.draws = False, True
    for _ in range(2):
        assert torch.equal(seeded()[0], expected)


@pytest.mark.parametrize("steps", [costs.SHORT + 1, 40])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("draws", [False, True])
def test_both_passes_of_a_checkpoint_take_the_same_way(steps, reentrant, draws):
    (step, settings), xs = switched(counts=True, draws=draws), leaf(steps, 2, 3)

    def gradient(run):
        torch.manual_seed(0)
        xs.grad = None
        run(lambda xs: scan(step, xs[0], xs)[1].square().sum(), xs).backward()
        return xs.grad

    gradient(lambda loss, xs: loss(xs))
    settings.counts = False
    found = gradient(lambda loss, xs: checkpoint(loss, xs, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradient(lambda loss, xs: loss(xs)))
