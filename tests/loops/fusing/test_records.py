"""A call records no more steps than it needs, and holds none while its kernel runs."""

import weakref
from unittest.mock import patch

import pytest
import torch

from tests.loops.cases import Sloped, compare, leaf, nothing_prepared
from torchnerv import scan
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused_step import FusedStep


@pytest.mark.parametrize("applies", [False, True])
def test_no_grad_needs_a_second_record_only_beside_a_function(applies):
    def step(h, x):
        with torch.no_grad():
            scale = h.sigmoid()
        return (Sloped.apply(h, lambda: 2.0) if applies else h) * scale + x, None

    with patch.object(dispatch, "RecordedStep", wraps=dispatch.RecordedStep) as records:
        compare(step, torch.ones(2, 3).double(), leaf(5, 2, 3))
    assert records.call_count == 1 + applies


@pytest.mark.parametrize("trained", [False, True])
def test_the_records_results_are_freed_before_the_kernel_runs(trained):
    made, alive, record, run = [], [], dispatch.RecordedStep, FusedStep.run

    def recording(*arguments):
        own = record(*arguments)
        made.extend(weakref.ref(event.result) for event in own.events)
        return own

    def running(*arguments):
        alive.extend(own() is not None for own in made)
        return run(*arguments)

    xs = leaf(3, 4096, 3).requires_grad_(trained)
    with (
        nothing_prepared(),
        patch.object(dispatch, "RecordedStep", recording),
        patch.object(FusedStep, "run", running),
    ):
        scan(lambda h, x: (h := (h + x).tanh(), h), xs[0], xs, backend="fused")
    assert set(alive) == {False}
