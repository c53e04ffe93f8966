"""A batch norm in training keeps each step's statistics, and updates its running ones in order."""

import copy

import pytest
import torch
from torch import nn

from tests.loops.cases import by_hand, leaf, never_taking_over, outcome
from torchnerv import explain, scan


class Normed(nn.Module):
    def __init__(self, norm, twice=False):
        super().__init__()
        self.norm, self.mix, self.twice = norm, nn.Linear(3, 3), twice
        for weight in norm.parameters():
            nn.init.normal_(weight)

    def forward(self, h, x):
        h = (self.norm(self.mix(h)) + (self.norm(x) if self.twice else x)).tanh()
        return h, h


def check(model, shape, backend="fused"):
    """Two calls come before the backward passes, which have saved the running statistics."""
    init, xs, found = leaf(*shape), leaf(20, *shape), []
    for run, own in ((scan, model.double()), (by_hand, copy.deepcopy(model))):

        def twice(step, init, xs, run=run):
            early = step(init, xs[0])[0]
            first = run(step, early, xs, backend=backend)
            explain(step, init, xs)
            return first, run(step, init, xs, backend=backend)

        found.append([outcome(twice, own, init, xs, own.parameters()), own.state_dict()])
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("norm", "shape", "twice"),
    [
        (nn.BatchNorm1d(3), (5, 3), False),
        (nn.BatchNorm1d(3, momentum=0.3, affine=False), (3, 3), True),
        (nn.InstanceNorm1d(2, affine=True, track_running_stats=True), (4, 2, 3), False),
    ],
)
def test_results_gradients_and_running_statistics(norm, shape, twice):
    with never_taking_over():
        check(Normed(norm, twice), shape)


@pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
def test_a_cumulative_average():
    check(Normed(nn.BatchNorm1d(3, momentum=None)), (5, 3), "auto")
