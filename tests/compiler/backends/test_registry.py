"""A new backend needs its own code and one entry in the table."""

import pytest
import torch

from tests.compiler.backends.interpreting import InterpretingBackend, InterpretingKernel
from tests.loops.cases import call_of, check, compare, leaf, looped, plain
from tests.loops.random_steps import fuzz_scan
from torchnerv import explain, scan
from torchnerv.compiler.backends import registry
from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError, FusionWarning


@pytest.fixture
def launches(monkeypatch):
    """Register the backend, and give for each of its launches whether it has run backward."""
    found, call = [], InterpretingKernel.__call__

    def noted(kernel, *arguments):
        found.append(kernel.schedule.backward)
        call(kernel, *arguments)

    monkeypatch.setattr(InterpretingKernel, "__call__", noted)
    monkeypatch.setitem(registry.BACKENDS, "interpreter", InterpretingBackend)
    return found


def cell():
    weight, bias, own = leaf(4, 4), leaf(4), leaf(3, 4)

    def step(h, x):
        return (h := (h @ weight + x * own * 0.3 + bias).tanh()), h.sum(1)

    return step, leaf(3, 4), leaf(40, 3, 4), [weight, bias, own]


@pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": [40, 0, 7]}])
def test_scan_runs_both_passes_through_it(options, launches):
    compare(*cell(), backend="interpreter", **options)
    assert launches == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_random_steps(seed, launches):
    fuzz_scan(seed, calls=2, backend="interpreter", most_steps=5)
    assert True in launches


def test_a_network_runs_through_it(launches):
    net = looped(plain, backend="interpreter")
    check(net, call_of(net, lengths=True, resets=True))
    assert launches == [False, True]


def test_explain_takes_its_words(launches):
    text = explain(*cell()[:3], backend="interpreter")
    assert text.startswith("fused: 40 steps of 3 rows in the interpreter,")


def test_a_dtype_that_it_lacks_is_refused(launches, monkeypatch):
    monkeypatch.setattr(InterpretingBackend, "dtypes", frozenset([torch.float32]))
    with pytest.raises(BackendError, match="float64"):
        scan(*cell()[:3], backend="interpreter")


def test_auto_takes_it_on_its_device_and_checks_it_if_it_says_so(launches, monkeypatch):
    monkeypatch.setattr(type(CPU), "device_type", None)
    monkeypatch.setattr(InterpretingBackend, "device_type", "cpu")
    monkeypatch.setattr(InterpretingBackend, "needs_self_check", True)
    compare(*cell(), backend="auto")
    assert launches == [False, True] * 2

    def idle(kernel, plan, tensors, *_):
        for place in kernel.schedule.loop.results:
            tensors.get(place, torch.empty(0)).zero_()

    monkeypatch.setattr(InterpretingKernel, "__call__", idle)
    with pytest.warns(FusionWarning, match="other results"):
        compare(lambda _, x: (None, x.sin().cos().exp()), None, leaf(200, 3), backend="auto")


def test_each_device_gets_its_backend_or_the_cause():
    cpu, meta = torch.device("cpu"), torch.device("meta")
    assert registry.backend_for("fused", cpu) is registry.backend_for("cpu", cpu) is CPU
    assert (registry.has_kernels(cpu), registry.has_kernels(meta)) == (True, False)
    for name, cause in [("fused", "no kernels for its device"), ("cpu", "cannot run on the CPU")]:
        with pytest.raises(Unsupported, match=f"{cause}, since a tensor is on meta"):
            registry.backend_for(name, meta)


def test_a_name_that_is_not_in_the_table():
    with pytest.raises(ValueError, match="one of auto, fused, stepped, cpu, triton, got"):
        scan(*cell()[:3], backend="interpreter")
