"""What is particular to the CPU kernels: threads, and the ways they share the work."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gru_case import Case, assert_same, cases, results
from tests.helpers import threads
from torchnerv.ops.cpu import threads as pool
from torchnerv.ops.gru.cpu import schedule

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
MASKED = Case(bidirectional=True, lengths=True, resets=True)


@DTYPES
@settings(max_examples=150)
@given(case=cases(), count=st.integers(1, 4))
def test_any_options(dtype, case, count):
    with threads(count):
        case.check("cpu", dtype)


@DTYPES
@settings(max_examples=60)
@given(case=cases(max_batch=6, max_size=300, steps=1, bidirectional=False, lengths=False))
def test_single_steps(dtype, case):
    case.check("auto", dtype)


@DTYPES
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(
    ("case", "count", "split"),
    [
        (replace(MASKED, steps=70, batch=37, hidden=33), 2, "rows"),
        (replace(MASKED, steps=9, batch=530, hidden=20, lengths=False), 2, "rows"),
        (replace(MASKED, steps=300, batch=1, hidden=130, lengths=False), 2, "units"),
        (replace(MASKED, steps=40, batch=4, inputs=270, hidden=150), 3, "units"),
        (replace(MASKED, steps=40, batch=4, inputs=900, hidden=130, tokens=True), 4, "units"),
        (replace(MASKED, steps=30, batch=19, inputs=20, hidden=290), 12, "both"),
    ],
)
def test_each_way_to_share_the_work(dtype, reset_after, case, count, split):
    inputs = 0 if case.tokens else case.inputs
    plan = schedule.plan(case.steps, case.batch, inputs, case.hidden, dtype.itemsize, count)
    assert (plan.groups > 1, plan.parts > 1) == (split != "units", split != "rows")
    assert plan.chunk < case.steps
    with threads(count):
        replace(case, reset_after=reset_after).check("cpu", dtype)


@pytest.mark.parametrize(
    ("lengths", "order"), [([99, 100, 100, 98, 99], [1, 4, 2, 3, 0]), ([9, 8, 1, 2], [0, 1, 3, 2])]
)
def test_groups_are_neighbours_unless_that_unbalances_them(lengths, order):
    assert schedule.row_order(lengths, 2) == order


SHARED_UNITS = Case(steps=30, batch=2, hidden=160)  # its threads meet at a barrier every step


@pytest.mark.parametrize("count", [1, 3])
def test_follows_torchs_thread_count(monkeypatch, count):
    counts, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda *args: (counts.append(args[2]), run(*args)))
    with threads(count):
        SHARED_UNITS.check("cpu")
    assert set(counts) == {count}


def test_without_openmp(monkeypatch):
    monkeypatch.setattr(pool, "_openmp", None)
    with threads(3):
        SHARED_UNITS.check("cpu")


def test_two_threads_call_one_module():
    gru, call = SHARED_UNITS.build("cpu")
    calls = [call | {"input": torch.randn_like(call["input"])} for _ in range(12)]
    with threads(2), ThreadPoolExecutor(2) as executor:
        found = list(executor.map(lambda call: results(gru, call), calls))
    for call, actual in zip(calls, found, strict=True):
        assert_same(actual, results(gru, call))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_after_a_call_in_the_parent():
    gru, call = SHARED_UNITS.build("cpu")
    gru.requires_grad_(False)
    with threads(2):
        expected = gru(**call)
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: torch.testing.assert_close(gru(**call), expected), daemon=True
        )
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0
        torch.testing.assert_close(gru(**call), expected)
