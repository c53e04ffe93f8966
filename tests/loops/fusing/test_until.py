"""Loops that end early, and tests in Python whose answers change."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.loops.cases import compare, in_chunks_of, leaf
from torchnerv import explain, scan

B, W = 3, 4


class Counted:
    """Counts the steps that run in Python, which the watch of a step does not see."""

    def __init__(self, monkeypatch):
        from torchnerv.loops.reference import PlainLoop

        self.fused, extend = 0, PlainLoop.extend

        def counting(loop, steps, *arguments, **options):
            self.fused += steps
            extend(loop, steps, *arguments, **options)

        monkeypatch.setattr(PlainLoop, "extend", counting)


def timed(state, x):
    """After its time is up it gives NaN, which no gradient may meet."""
    h, left = state
    h = (0.5 * h + x * (left - 0.5).sqrt()[:, None]).tanh()
    return (h, left - 1), h


def timed_and_split(state, x):
    return timed(state, torch.fft.fft(x).real)


def is_over(state):
    return (state[1] < 0.5).any()


@pytest.mark.parametrize("step", [timed, timed_and_split])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 150), st.integers(1, 150), st.booleans(), st.booleans(), st.integers(0, 1))
def test_ends_with_the_step_after_which_it_is_true(step, dtype, steps, end, reverse, resets, dim):
    init = leaf(B, W, dtype=dtype), torch.tensor([end, 200, 300], dtype=dtype)
    xs = leaf(steps, B, W, dtype=dtype).movedim(0, dim)
    options = {"dim": dim, "reverse": reverse, "until": is_over}
    if resets:
        mask = (torch.rand(steps, B) < 0.1) & torch.tensor([False, True, True])
        options |= {"resets": mask.movedim(0, dim), "reset_to": (xs.new_zeros(()), init[1])}
    with in_chunks_of(16):
        for backend in ("fused", "stepped"):
            _, ys = compare(step, init, xs, backend=backend, **options)
            assert ys.shape[dim] == min(steps, end)


@pytest.mark.parametrize("backend", ["auto", "stepped"])
def test_the_limit_costs_nothing(backend, monkeypatch):
    counted, x = Counted(monkeypatch), torch.ones(B, W, dtype=torch.float64)
    init = 2 * x, torch.full((B,), 500.0, dtype=torch.float64)
    _, ys = scan(lambda s, _: timed(s, x), init, length=10**12, until=is_over, backend=backend)
    assert len(ys) == 500
    assert counted.fused == (499 if backend == "auto" else 0)


@pytest.mark.parametrize("is_split", [False, True])
def test_random_steps_end_as_often_as_in_the_plain_loop(is_split):
    def step(_, __):
        draw = torch.rand(2)
        draw = torch.fft.ifft(torch.fft.fft(draw)).real if is_split else draw
        return draw, draw

    runs = [
        scan(step, torch.ones(2), length=999, until=lambda x: x[0] < 0.1, backend="fused")[1][:, 0]
        for _ in range(300)
    ]
    assert all(run[-1] < 0.1 and (run[:-1] >= 0.1).all() for run in runs)
    assert sum(map(len, runs)) / len(runs) == pytest.approx(10, abs=2)


def test_may_be_any_python():
    step, xs = lambda total, x: (total + x, x), torch.ones(50)
    for until in (lambda total: total.item() > 6.5, lambda t: bool(t > 3) and bool(t > 6.5)):
        assert len(scan(step, torch.zeros(()), xs, until=until, backend="stepped")[1]) == 7
    assert len(scan(step, torch.zeros(()), xs, until=until, backend="fused")[1]) == 7
    for limit in (0.5, 1.5, 40.5):  # on a carry that starts as a number
        assert len(scan(step, 0.0, xs, until=lambda t, n=limit: t > n)[1]) == limit + 0.5


def test_sees_state_in_attributes():
    neuron = nn.Module()

    def step(_, x):
        neuron.v = neuron.v + x
        return None, neuron.v

    for resets in (None, torch.arange(60)[:, None].expand(60, 2) == 10):
        neuron.v, until = torch.zeros(2), lambda _: (neuron.v > 39.5).all()
        _, ys = scan(step, None, torch.ones(60, 2), resets=resets, until=until, backend="fused")
        assert len(ys) == (40 if resets is None else 50)
        assert neuron.v.tolist() == [40, 40]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"until": True}, "until must be callable"),
        ({"until": lambda h: h > 0}, r"until must return one boolean, got bool\[3, 4\]"),
        ({"until": lambda h: h.sum()}, r"until must return one boolean, got float64\[\]"),
        ({"until": lambda h: None}, "until must return one boolean, got None"),
        ({"until": is_over, "lengths": [1, 2, 3]}, "until .* cannot be combined with lengths"),
    ],
)
def test_bad_arguments_are_named(options, message):
    for run in (scan, explain):
        with pytest.raises((TypeError, ValueError), match=message):
            run(lambda h, x: (h + x, h), leaf(B, W), leaf(30, B, W), **options)


def skipping(h, x):
    if x.isnan().any():
        return 0.9 * h, h
    return (0.5 * h + x).tanh(), h


@pytest.mark.parametrize("lengths", [None, [200, 150, 199]])
@pytest.mark.parametrize("gaps", [[10], [0, 1, 2, 100], [*range(50, 120)], [20, 60, 100, 140]])
def test_the_kernel_takes_over_again_after_another_answer(gaps, lengths, monkeypatch):
    xs = torch.randn(200, B, W, dtype=torch.float64)
    xs[gaps, 0] = torch.nan
    arguments = skipping, leaf(B, W), xs.requires_grad_()
    text, counted = explain(*arguments, lengths=lengths, backend="fused"), Counted(monkeypatch)
    compare(*arguments, lengths=lengths)
    assert counted.fused >= 190
    assert text.startswith(f"fused: {200 - counted.fused} plain step")
    assert f", and {counted.fused} steps" in text


def test_answers_that_keep_changing_are_left_to_the_plain_loop(monkeypatch):
    from torchnerv.loops.fusing import dispatch

    xs, records, record = torch.randn(2000, B, W, dtype=torch.float64), [], dispatch.record_steps
    xs[torch.rand(2000) < 0.4] = torch.nan
    monkeypatch.setattr(dispatch, "record_steps", lambda *a: records.append(1) or record(*a))
    compare(skipping, leaf(B, W), xs)
    assert len(records) < 10


def test_explain_counts_the_steps_up_to_the_end():
    init = leaf(B, W), torch.full((B,), 70.0, dtype=torch.float64)
    text = explain(timed, init, leaf(200, B, W), until=is_over)
    assert text.startswith("fused: 1 plain step, and 69 steps of 3 rows")
