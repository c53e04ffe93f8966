"""What is particular to the CPU kernels: threads, and the ways they share the work."""

import multiprocessing
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import threads
from tests.rnn_case import Case, assert_same, cases, reference_results, results
from torchnerv.compiler.backends.cpu import plan
from torchnerv.compiler.backends.cpu.plan import row_order
from torchnerv.compiler.backends.cpu.primitives import threads as pool
from torchnerv.nn import RNN

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
MASKED = Case(bidirectional=True, lengths=True, resets=True)


@DTYPES
@settings(max_examples=50)
@given(case=cases(), count=st.integers(1, 4))
def test_any_options(dtype, case, count):
    with threads(count):
        case.check("cpu", dtype)


@DTYPES
@settings(max_examples=30)
@given(case=cases(max_batch=6, max_size=300, steps=1, bidirectional=False, lengths=False))
def test_single_steps(dtype, case):
    case.check("auto", dtype)


@DTYPES
@pytest.mark.parametrize("options", [{}, {"reset_after": False}, {"kind": "LSTM"}], ids=str)
@pytest.mark.parametrize(
    ("case", "count", "split"),
    [
        (replace(MASKED, steps=70, batch=37, hidden=33), 2, "rows"),
        (replace(MASKED, steps=9, batch=530, hidden=20, lengths=False), 2, "rows"),
        (replace(MASKED, steps=300, batch=1, hidden=218, lengths=False), 2, "columns"),
        (replace(MASKED, steps=300, batch=1, hidden=144, lengths=False), 2, "columns"),
        (replace(MASKED, steps=80, batch=2, inputs=270, hidden=208), 3, "columns"),
        (replace(MASKED, steps=80, batch=3, inputs=900, hidden=208, tokens=True), 4, "columns"),
        (replace(MASKED, steps=30, batch=19, inputs=20, hidden=290), 12, "both"),
        (replace(MASKED, steps=30, batch=19, inputs=20, hidden=288), 12, "both"),
    ],
)
def test_each_way_to_share_the_work(monkeypatch, dtype, options, case, count, split):
    seen, divide = [], plan.divide
    monkeypatch.setattr(plan, "divide", lambda *args: (seen.append(d := divide(*args)), d)[1])
    with threads(count):
        replace(case, **options).check("cpu", dtype)
    assert (seen[0].groups > 1, seen[0].loop_parts > 1) == (split != "columns", split != "rows")
    assert seen[0].chunk < case.steps


def test_the_thread_count_may_change_before_the_backward_pass():
    gru, call = replace(MASKED, steps=70, batch=37, hidden=33).build("cpu")

    def run(**call):
        with threads(3):
            return gru(**call)

    with threads(1):
        assert_same(results(gru, call, run), reference_results(gru, call))


@pytest.mark.parametrize("vocabulary", [40, 300, 5000])
def test_few_and_many_ids(vocabulary):
    replace(MASKED, steps=40, batch=9, inputs=vocabulary, tokens=True, kind="LSTM").check("cpu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow on subnormals")
@pytest.mark.parametrize("steps", [16, 100])
def test_subnormals_are_flushed_in_the_kernel_alone(steps):
    rnn = RNN(1, 16, nonlinearity="relu", bias=False).requires_grad_(False)
    rnn.weight_hh_l0.copy_(torch.eye(16) / 2)
    x, first = torch.zeros(steps, 1, 1), torch.full((1, 1, 16), 2.0**-120)
    with torch.no_grad():
        assert rnn(x, first)[0][:8, 0, 0].tolist() == [2.0 ** -(121 + k) for k in range(6)] + [0, 0]
        assert rnn.double()(x.double(), first.double() * 2.0**-900)[0][10].all()
    assert (first / 2**10).all()


@pytest.mark.parametrize(
    ("lengths", "order"), [([99, 100, 100, 98, 99], [1, 4, 2, 3, 0]), ([9, 8, 1, 2], [0, 1, 3, 2])]
)
def test_groups_are_neighbours_unless_that_unbalances_them(lengths, order):
    assert row_order(lengths, 2) == order


SHARED_UNITS = Case(steps=30, batch=2, hidden=256)  # its threads meet at a barrier every step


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
