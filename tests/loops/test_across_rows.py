"""A cycle that works across its batch runs as one row, which the threads of a team share."""

import pytest
import torch
import torch.nn.functional as F

from tests.loops.cases import compare, divided_as, leaf, never_taking_over
from torchnerv import explain
from torchnerv.compiler.passes import columns

ROWS, WIDTH = 6, 5
MIX, GRAPH = leaf(WIDTH, WIDTH), leaf(ROWS, ROWS)


def resampled(h):
    chances = h.sum(1).softmax(0).cumsum(0)
    return h[torch.searchsorted(chances, torch.linspace(0.1, 0.9, ROWS).double())]


def spread(h):
    return h / h.std(0) + h.var() + h.softmax(0) * h.logsumexp(0)


def sums(h):
    return h.sum(0) / 9 + h.mean() + h.amax(0) * h.min(0).values + h.norm(1) / h.norm()


def products(h):
    return GRAPH @ h + h @ (h.T @ h) / 9


@pytest.mark.parametrize("across", [spread, sums, resampled, products])
def test_work_across_rows(across):
    dtype = torch.float32 if across is spread else torch.float64

    def step(h, x):
        h = (across(h @ MIX.to(dtype)) / 4 + x).tanh()
        return h, h

    init, xs = leaf(ROWS, WIDTH, dtype=dtype), leaf(8, ROWS, WIDTH, dtype=dtype)
    with never_taking_over():
        compare(step, init, xs, [MIX, GRAPH])


def normed_cell(weight, gain):
    def step(state, x):
        h, count = state
        gates = F.batch_norm(h @ weight, None, None, gain, training=True)
        keep, new = gates.chunk(2, 1)
        h = torch.lerp(h, (new + x).tanh(), keep.sigmoid())
        return (h, count + 1), h

    return step


def plastic_cell(weight, gain):
    def step(state, x):
        h, trace = state
        new = F.layer_norm((h @ weight)[:, :48] + h @ trace + x, [48], gain[:48]).tanh()
        return (new, 0.9 * trace + h.T @ new.flip(1) / 99), new

    return step


@pytest.mark.parametrize(
    ("cell", "other", "crosses"), [(normed_cell, (), False), (plastic_cell, (48, 48), True)]
)
def test_threads_share_the_one_row(cell, other, crosses, monkeypatch):
    found, choose = [], columns._sharing
    monkeypatch.setattr(columns, "_WAIT", 0)
    monkeypatch.setattr(columns, "_sharing", lambda *args: found.append(choose(*args)) or found[-1])
    weight, gain = (leaf(48, 96) / 7).detach().requires_grad_(), leaf(96)
    init = leaf(9, 48), torch.zeros(other).double()
    for parts, loop_parts in ((1, 1), (2, 2), (4, 3)):
        with divided_as(1, parts, loop_parts, 5):
            compare(cell(weight, gain), init, leaf(12, 9, 48), [weight, gain])
    best, _ = max(found, key=lambda pair: pair[1])
    assert (best.width, best.crosses) == (48, crosses)


def test_the_kernel_is_no_longer_for_more_rows():
    step, init = normed_cell(leaf(48, 96), leaf(96)), torch.zeros(())
    texts = [explain(step, (leaf(n, 48), init), leaf(9, n, 48), backend="fused") for n in (4, 400)]
    assert texts[0].startswith("fused")
    assert texts[0].count("\n") == texts[1].count("\n")
