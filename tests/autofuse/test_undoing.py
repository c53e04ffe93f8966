"""A trial that is cut short leaves nothing behind."""

import functools
import io
import signal
import threading
import time
from contextlib import redirect_stdout

import pytest
import torch

from tests.autofuse.cases import always_paying, arguments, check
from torchnerv import fuse
from torchnerv.autofuse.trial.state import State


class Section:
    def __init__(self):
        self.ends = []

    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        self.ends.append(kind is None)


def cleans_up(x, w):
    h, section, counts = 0, Section(), {"steps": 0}
    for frame in x:
        try:
            with section:
                h = (h * w + frame).tanh()
                time.time()
        finally:
            counts["steps"] += 1
    return h, section.ends, counts


def catches_everything(x, w):
    h, file = 0, io.StringIO()
    for frame in x:
        h = (h * w + frame).tanh()
        for _ in range(2):
            try:  # noqa: SIM105
                file.write(".")
            except BaseException:
                pass
    return h, file.getvalue()


def prints_at_the_end(x, w):
    h = 0
    with redirect_stdout(io.StringIO()) as file:
        for frame in x:
            try:
                h = (h * w + frame).tanh()
                print("step")
            finally:
                print("end")
    return h, file.getvalue()


def switches_gradients(x, w):
    h = 0
    for frame in x:
        h = (h * w + frame).tanh()
        torch.set_grad_enabled(False)
        time.time()
        torch.set_grad_enabled(True)
    return h


def locks(x, w):
    h, lock = 0, threading.Lock()
    for frame in x:
        if lock.acquire(blocking=False):
            h = (h * w + frame).tanh()
            time.time()
            lock.release()
    return h


@pytest.mark.parametrize(
    ("function", "verdicts"),
    [
        (cleans_up, "plain"),
        (catches_everything, "plain plain"),
        (prints_at_the_end, "plain"),
        (switches_gradients, "plain"),
        (locks, "plain"),
    ],
)
def test_what_runs_after_a_refusal_has_no_effect(function, verdicts):
    check(function, verdicts, [torch.float64])


def test_a_cache_keeps_no_stand_in():
    def cached(x, w):
        h, rate = 0, functools.cache(lambda times: 1 / (1 + times[0]))
        for t, frame in enumerate(x):
            h = h * w + frame * rate((0.5 * t,))
        return h

    check(cached, "plain", [torch.float64])


def test_a_trial_gives_up_on_long_work_in_python():
    def counts(x, w):
        total = 0
        for _ in range(10):
            for k in range(20_000):
                total += k
        return total * w

    assert "most of its work in Python" in check(counts, "plain plain", [torch.float64])


def test_ctrl_c_waits_until_the_trial_is_undone(monkeypatch):
    class Counter:
        def run(self, x):
            self.steps, self.sums = 0, [x[0]]
            for frame in x:
                self.steps += 1
                self.sums.append(self.sums[-1] + frame)

    def interrupted(state):
        if state.originals():
            signal.raise_signal(signal.SIGINT)
        read_afters(state)

    read_afters, counter = State.read_afters, Counter()
    monkeypatch.setattr(State, "read_afters", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with always_paying(), pytest.raises(KeyboardInterrupt):
            fuse(counter.run)(arguments()[0])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert (type(counter.steps), type(counter.sums)) == (int, list)
    assert (counter.steps, len(counter.sums)) == (1, 2)


def writes_to_a_cached_tensor(x, w):
    counter, h = functools.cache(lambda start: x.new_full((), start)), x[0]
    counter(7)
    for t in range(len(x)):
        if t > 0:
            h = (h * w + counter(1).add_(1).cos()).tanh()
    return h, counter(1)


def test_a_trial_puts_nothing_into_a_cache():
    check(writes_to_a_cached_tensor)
