"""The CPU kernels against the float64 reference."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gru_case import Case, assert_same, cases, check_against_reference, results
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
@pytest.mark.parametrize("hidden", [1, 7, 257])
@pytest.mark.parametrize("batch", [1, 3, 17])
def test_awkward_sizes(dtype, hidden, batch):
    Case(batch=batch, hidden=hidden).check("cpu", dtype)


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


def test_strided_lengths():
    gru, call = MASKED.build("cpu")
    check_against_reference(gru, call | {"lengths": call["lengths"].repeat_interleave(2)[::2]})


@pytest.mark.parametrize(
    ("lengths", "order"), [([99, 100, 100, 98, 99], [1, 4, 2, 3, 0]), ([9, 8, 1, 2], [0, 1, 3, 2])]
)
def test_groups_are_neighbours_unless_that_unbalances_them(lengths, order):
    assert schedule.row_order(lengths, 2) == order


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    replace(MASKED, layers=2).check("cpu", dtype)


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: t[:, :1].expand_as(t),
        lambda t: t[..., :1].expand_as(t),
        lambda t: t.repeat_interleave(2, -1)[..., 1::2],
    ],
    ids=["batch-major", "feature-major", "one row", "one feature", "strided"],
)
def test_views(steps, view):
    gru, call = Case(steps=steps, resets=True).build("auto")
    gru.weight_hh_l0.data = gru.weight_hh_l0.data.t().contiguous().t()
    gru.bias_ih_l0.data = gru.bias_ih_l0.data.repeat_interleave(2)[::2]
    check_against_reference(gru, {name: view(value) for name, value in call.items()})


@pytest.mark.parametrize("used", [0, 1], ids=["output", "state"])
@pytest.mark.parametrize("wanted", ["input", "hx", "weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
def test_one_gradient_of_one_result(used, wanted):
    gradients = []
    for backend in ("cpu", "reference"):
        gru, call = MASKED.build(backend)
        leaf = (call | dict(gru.requires_grad_(False).named_parameters()))[wanted].requires_grad_()
        gru(**call)[used].sum().backward()
        gradients.append({wanted: leaf.grad})
    assert_same(*gradients)


def test_large_inputs_saturate_as_in_torch():
    gru, call = Case().build("cpu", torch.float32)
    call["input"] = 1e4 * call["input"].sign()
    stock = torch.nn.GRU(4, 7)
    stock.load_state_dict(gru.state_dict())
    assert_same(results(gru, call), results(stock, call), torch.float32)


@DTYPES
def test_a_nan_stays_in_its_row_and_ends_at_a_reset(dtype):
    gru, call = Case(steps=6, batch=5).build("cpu", dtype)
    call["input"][2, 1, 0] = torch.nan
    resets = torch.zeros(6, 5, dtype=torch.bool)
    resets[4] = True
    found = results(gru, call | {"resets": resets})
    expected = torch.zeros(6, 5, dtype=torch.bool)
    expected[2:4, 1] = True
    assert torch.equal(found["output"].isnan().all(-1), expected)
    assert found["output"][~expected].isfinite().all()
    assert found["gradient of input"][:, [0, 2, 3, 4]].isfinite().all()


def test_results_repeat_bit_for_bit():
    gru, call = replace(MASKED, steps=40, batch=37, hidden=64).build("cpu", torch.float32)
    torch.testing.assert_close(results(gru, call), results(gru, call), rtol=0, atol=0)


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
