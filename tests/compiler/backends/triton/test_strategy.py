"""Which way a loop runs depends on its products and on the chip."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.backends.triton.conftest import compare, strategies_used
from tests.compiler.backends.triton.steps import cell
from tests.compiler.passes.loops import named, times
from tests.loops.cases import leaf
from torchnerv import explain
from torchnerv.compiler.backends.triton import kernel
from torchnerv.compiler.backends.triton.chip import H100, Chip
from torchnerv.compiler.backends.triton.code import Code, Usage
from torchnerv.compiler.backends.triton.replay import rounded_up
from torchnerv.compiler.backends.triton.strategy import strategies
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.schedule import schedule

SMALL = Chip(64 * 1024, 65_536)


def elman(width, dtype):
    h, weight = named("carry", 0, (1, width), dtype), named("weight", 0, (width, width), dtype)
    return schedule(Loop({h: apply("tanh", times(h, weight))}, {}))


@pytest.mark.parametrize(
    ("width", "dtype", "chip", "kinds"),
    [
        (4, torch.float32, H100, ["registers", "graph"]),
        (64, torch.float32, H100, ["dot", "registers", "graph"]),
        (128, torch.float32, H100, ["registers", "graph"]),
        (128, torch.float32, H100._replace(tf32=True), ["dot", "registers", "graph"]),
        (128, torch.float32, SMALL._replace(tf32=True), ["graph"]),
        (256, torch.bfloat16, H100, ["dot", "registers", "graph"]),
        (256, torch.bfloat16, H100._replace(registers=16_384), ["registers", "graph"]),
        (512, torch.bfloat16, H100, ["graph"]),
    ],
)
def test_the_weights_must_fit(width, dtype, chip, kinds):
    assert [strategy.kind for strategy in strategies(elman(width, dtype), chip)] == kinds


def ptxas_error():
    return pytest.importorskip("triton.runtime.errors").PTXASError("too much local memory")


@pytest.mark.parametrize(
    ("reports", "kind"),
    [
        ([Usage(10**5, 255, 512)], "dot"),
        ([Usage(10**6, 99, 0), Usage(0, 99, 0)], "registers"),
        ([RuntimeError("PassManager::run failed"), Usage(0, 255, 520)], "graph"),
        ([ptxas_error, Usage(0, 99, 0)], "registers"),
    ],
)
def test_machine_code_that_does_not_fit_gives_way(reports, kind, monkeypatch):
    monkeypatch.setattr(kernel, "is_interpreted", lambda: False)
    monkeypatch.setattr(
        Code, "usage", Mock(side_effect=[r() if callable(r) else r for r in reports])
    )
    own = kernel.TritonKernel(elman(64, torch.float32), H100, None)
    assert own.stages.strategy.kind == kind


@pytest.mark.usefixtures("device", "new_kernels")
@pytest.mark.parametrize(
    ("failures", "way"),
    [
        ([False, False], "in one Triton kernel, with"),
        ([True] * 4, "in a CUDA graph of products and Triton kernels, with"),
        ([False, True, True], "in one Triton kernel (backward in a CUDA graph"),
    ],
)
def test_explain_names_the_form_that_runs(failures, way, monkeypatch):
    reports = [ptxas_error() if fails else Usage(0, 99, 0) for fails in failures]
    monkeypatch.setattr(kernel, "is_interpreted", lambda: False)
    monkeypatch.setattr(Code, "usage", Mock(side_effect=reports))
    step, width, weights = cell("dot")
    arguments = step, leaf(2, width), leaf(3, 2, width)
    assert way in explain(*arguments, backend="triton")
    with strategies_used() as used:
        compare(*arguments, weights)
    assert [own.kind == "graph" for own in used] == [failures[0], failures[-1]]


@given(st.integers(1, 10**6))
def test_a_graph_is_at_most_an_eighth_longer_than_its_call(steps):
    assert steps <= rounded_up(steps) == rounded_up(rounded_up(steps)) <= steps * 1.125


def test_few_graphs_serve_all_lengths():
    assert len({*map(rounded_up, range(129, 1025))}) == 24
