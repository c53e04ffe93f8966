"""A long kernel lets Python handle signals, and its results do not depend on that."""

import signal
import threading
import time
from array import array
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.helpers import threads
from tests.loops.cases import (
    Cell,
    as_step,
    divided_as,
    leaf,
    outcome,
    plain,
    vectors_across_rows,
)
from torchnerv import scan
from torchnerv.compiler.backends.cpu import pauses, plan
from torchnerv.compiler.backends.cpu.primitives import threads as pool
from torchnerv.nn import GRU


@contextmanager
def pausing(milliseconds, between=lambda: None):
    """Within it, kernels pause that often, and call `between` as they would a signal's handler."""
    launches, run = [], pool.run

    def launch(*arguments):
        launches.append(run(*arguments))
        between()

    with patch.object(pauses, "MILLISECONDS", milliseconds), patch.object(pool, "run", launch):
        yield launches


@pytest.mark.parametrize(
    ("division", "narrow"),
    [((1, 1, 1, 1), False), ((2, 2, 2, 3), False), ((1, 3, 2, 2), False), ((2, 1, 1, 2), True)],
)
@pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": torch.arange(20) % 12}])
def test_pauses_change_no_bit(division, narrow, options):
    cell = Cell(plain).double()
    call = scan, as_step(cell), leaf(20, 3), leaf(11, 20, 3), [*cell.parameters()]
    with vectors_across_rows(narrow), divided_as(*division):
        with pausing(10**6) as whole:
            expected = outcome(*call, backend="fused", **options)
        with pausing(0) as launches:
            found = outcome(*call, backend="fused", **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(whole) == 2
    assert len(launches) >= 2 * (10 // division[3])


@pytest.fixture(scope="module")
def gru():
    return GRU(256, 256, backend="cpu")


def test_a_handler_may_run_a_kernel_too(gru):
    x, other, busy = torch.randn(200, 4, 256), torch.randn(40, 4, 256), []

    def handler():
        if not busy:
            busy.append(True)
            gru(other)[0].sum().backward()
            busy.clear()

    def results():
        output = gru(x)[0]
        return output, torch.autograd.grad(output.sum(), [*gru.parameters()])

    expected = results()
    with pausing(0, torch.enable_grad()(handler)) as launches:
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert len(launches) > 20


@pytest.mark.parametrize(("count", "openmp"), [(1, True), (2, True), (2, False)])
@pytest.mark.parametrize("backward", [False, True])
def test_ctrl_c_stops_a_kernel(gru, backward, count, openmp, monkeypatch):
    """The signal comes during the first launch, and no second one may follow."""
    x, run, launches = torch.randn(300, 8, 256), pool.run, []
    monkeypatch.setattr(pool, "_openmp", pool._openmp if openmp else None)

    def launch(*arguments):
        launches.append(arguments[2])
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        run(*arguments)
        time.sleep(0.1)

    with threads(count):
        expected = gru(x)[0]
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with pausing(0), patch.object(pool, "run", launch), pytest.raises(KeyboardInterrupt):
                expected.sum().backward() if backward else gru(x)
        finally:
            signal.signal(signal.SIGALRM, before)
        assert launches == [count]
        assert torch.equal(gru(x)[0], expected)


def test_a_chunk_of_a_huge_layer_is_short():
    weights = 4 * 8192 * 8192
    cost = plan.Cost(weights, weights, weights, 4 * weights)
    division = plan.divide(1000, 1, cost, 1)
    assert (division.chunk, division.stretch) == (2, 1)


def test_a_team_does_not_outlive_an_interrupt_during_its_start(monkeypatch):
    start, finished = threading.Thread.start, []

    def interrupted(thread):
        start(thread)
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.02)  # in which the leader takes up the work
            raise KeyboardInterrupt

    def member(_):
        time.sleep(0.03)
        finished.append(True)

    monkeypatch.setattr(pool, "_openmp", None)
    with patch.object(threading.Thread, "start", interrupted), pytest.raises(KeyboardInterrupt):
        pool.run(member, array("q", [0]), 2)
    at_the_return = len(finished)
    time.sleep(0.1)
    assert len(finished) == at_the_return
