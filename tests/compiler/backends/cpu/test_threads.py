"""The launch of a team without OpenMP, as on Windows."""

import threading
from array import array

import pytest

from torchnerv.compiler.backends.cpu.primitives import threads


@pytest.fixture(autouse=True)
def _without_openmp(monkeypatch):
    monkeypatch.setattr(threads, "_openmp", None)


def test_no_member_starts_unless_all_can(monkeypatch):
    """It would wait for the others at the kernel's first barrier, for ever."""
    start, started, calls = threading.Thread.start, [], []

    def start_two_at_most(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_two_at_most)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        threads.run(calls.append, array("q", [0]), 4)
    assert calls == []


def test_a_fault_in_any_member_is_raised():
    """On Windows, ctypes turns a bad access to memory into an exception in its thread."""

    def function(address):
        if threading.current_thread() is not threads_started[0]:
            raise OSError("access violation")

    threads_started, start = [], threading.Thread.start
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda t: (threads_started.append(t), start(t)))
        with pytest.raises(OSError, match="access violation"):
            threads.run(function, array("q", [0]), 2)
