"""The sixteen models of the benchmark, unchanged."""

from unittest.mock import patch

import pytest
import torch

from benchmarks.workloads import steps, written
from tests.autofuse.cases import always_paying
from torchnerv import fuse, fusion_report, scan
from torchnerv.compiler.backends.cpu.kernel import CpuKernel

SIZES = {"steps": 20, "batch": 3}
VERDICTS = {
    "tagger": "fused fused fused fused",
    "policy": "fused layer",
    "stack": "fused fused",
    "pendulum": "fused fused",
    "world_model": "fused fused",
    "spiking_eye": "plain fused",
    "nowcaster": "plain fused",
    "historian": "plain plain plain",
}
"""The first word of each line of a model's report, where that is more than one fused loop."""

ACROSS_ROWS = {"spiking_eye"}
"""These have a kernel for each batch size."""


@pytest.fixture(autouse=True)
def _paying():
    with always_paying():
        yield


@pytest.mark.parametrize("name", written.MODELS)
def test_float64(name):
    assert written.error(written.MODELS[name], change=fuse, **SIZES) < 1e-9


@pytest.mark.parametrize("name", written.MODELS)
def test_float32_at_sizes_that_share_their_kernels(name):
    def compare(**sizes):
        fused, original = written.pair(written.MODELS[name], fuse, **sizes)
        for _ in range(2):
            for found, expected in zip(fused(), original(), strict=True):
                scale = max(1.0, expected.detach().abs().max().item())
                torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale)
        lines = fusion_report(fused.args[0]).splitlines()
        assert [line.split()[0] for line in lines] == VERDICTS.get(name, "fused").split()

    compare(**SIZES)
    with patch.object(CpuKernel, "__init__", side_effect=AssertionError("compiled again")):
        compare(steps=27, batch=SIZES["batch"] if name in ACROSS_ROWS else 5)


@pytest.mark.parametrize("name", steps.PORTS)
def test_a_port_computes_what_its_model_does(name):
    def port(*arguments):
        return steps.PORTS[name](lambda *a, **k: scan(*a, **k, backend="stepped"), *arguments)

    assert written.error(written.MODELS[name], forward=port, steps=5, batch=2) < 1e-9


def test_second_derivatives_through_a_tensor_that_a_kernel_fills():
    def filled(x):
        out = x * 2
        for t in range(1, len(x), 2):
            out[t] = out[t - 2].tanh() * x[t]
        return out

    x = torch.randn(30, 2, dtype=torch.float64, requires_grad=True)
    fused, found = fuse(filled), []
    for function in (fused, filled):
        (first,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        found.append([first, *torch.autograd.grad(first.square().sum(), x)])
    torch.testing.assert_close(*found)
    assert fusion_report(fused).startswith("fused")
