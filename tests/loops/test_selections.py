"""`y[mask] = f(x[mask])` fuses, and whatever depends on the number of selected entries does not."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.loops.cases import compare, leaf, never_taking_over
from torchnerv import explain, scan

MODULES = nn.ModuleList([nn.Linear(3, 3), nn.GRUCell(3, 3), nn.LayerNorm(3), nn.Embedding(4, 3)])
LINEAR, CELL, NORM, TABLE = MODULES.double()
GAIN = leaf()
WEIGHTS = [GAIN, *MODULES.parameters()]


def logarithm(y, x, on):
    y[on] = LINEAR(x[on].log() * GAIN + LINEAR.bias / x[on].sqrt()).tanh()


def cell(y, x, on):
    y[on] = CELL(x[on], y[on])
    y[~on] *= GAIN.sigmoid()


def table(y, x, on):
    ids = (x[:, 0] * 3).floor().long()
    y[on] += NORM(TABLE(ids[on]) + TABLE.weight[ids[on]]).softmax(-1)


def elements(y, x, on):
    y[x > 0.5] = (x[x > 0.5] - 0.5) ** GAIN.exp() - y[x > 0.5]
    y[:, 1][on] = x[on].square().sum(1).log()


def reshaped(y, x, on):
    pairs = torch.stack([x[on], y[on]], 1)
    y.index_put_([on], LINEAR(pairs)[:, 0].view(-1, 3) / pairs.size(1) / x[on][..., :1], True)


def step_of(write):
    def step(h, frame):
        write(y := h * 0.9, *frame)
        return y, y

    return step


def arguments(first, batch=4):
    """The rows that are left out hold what no function can take, and so many are on at first."""
    on = torch.rand(7, batch) < 0.5
    on[0] = torch.arange(batch) < first
    xs = torch.rand(7, batch, 3).double().where(on[..., None], torch.tensor([-9, 0, torch.nan]))
    return leaf(batch, 3), (xs.requires_grad_(), on)


@pytest.mark.parametrize("write", [logarithm, cell, table, elements, reshaped])
def test_one_kernel_serves_every_count(write):
    kernels = set()
    for first in (0, 1, 3, 4):
        kernels.add(explain(step_of(write), *arguments(first), backend="fused"))
        with never_taking_over():
            compare(step_of(write), *arguments(first), WEIGHTS)
    assert len(kernels) == 1


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(0, 9), st.booleans())
def test_any_batch(batch, first, reverse):
    compare(step_of(logarithm), *arguments(first, batch), WEIGHTS, reverse=reverse)


def test_under_activation_checkpointing():
    def run(*args, **options):
        return checkpoint(scan, *args, use_reentrant=False, **options)

    compare(step_of(logarithm), *arguments(1), WEIGHTS, run=run)


@pytest.mark.parametrize("first", [0, 1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda s: s * len(s),
        lambda s: s * s.shape[0],
        lambda s: s * s.size(-2),
        lambda s: s - s.mean(0),
        lambda s: s * s.sum(),
        lambda s: s.cumsum(0),
        lambda s: s.flip(0),
        lambda s: s[:3],
        lambda s: s[:, 0][..., :3, None] * s,
        lambda s: s.view(1, 3 * s.numel() // 3).softmax(1).view(-1, 3),
        lambda s: s @ s.t() @ s,
        lambda s: s * torch.ones(3).expand_as(s).sum(0),
        lambda s: F.dropout(s),
        lambda s: F.embedding((s[:, 0] > 0).long(), TABLE.weight, scale_grad_by_freq=True),
    ],
)
def test_other_uses_are_refused(function, first):
    def write(y, x, on):
        y[on] = function(y[on])

    text = explain(step_of(write), *arguments(first), backend="fused")
    assert text.startswith("refused")
    assert "a mask selects" in text


def with_a_literal_size(y, x, on):
    y[on] = y[on].view(1, -1).softmax(1).view(-1, 3)


def under_another_mask(y, x, on):
    y[on.flip(0)] = y[on]


def under_a_changed_mask(y, x, on):
    chosen = y[on := on.clone()]
    y[on.copy_(on.flip(0))] = chosen


@pytest.mark.parametrize("write", [with_a_literal_size, under_another_mask, under_a_changed_mask])
def test_what_fits_by_chance_is_refused(write):
    init, (xs, on) = arguments(1)
    assert "a mask selects" in explain(step_of(write), init, (xs, on[:1].expand(7, 4)))


def test_a_selection_is_no_result():
    on = torch.tensor([True, False, True, False])
    assert "a mask selects" in explain(lambda h, x: (h + x, h[on]), leaf(4), leaf(9, 4))
