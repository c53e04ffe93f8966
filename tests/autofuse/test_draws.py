"""Steps that draw from torch's generator, in loops that end by chance and under checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.autofuse.cases import arguments
from tests.autofuse.comparing import fusing_everything
from torchnerv import fuse, fusion_report
from torchnerv.compiler.runtime.torch_parts import Draws

ODDS = 0.3


def stopping(h):
    drawn = []
    for _ in range(100):
        h = h * 0.5 + (u := torch.randn(h.shape))
        drawn.append(u[0, 0] * 1)
        if u[0, 0] > 0.5244:  # which has those odds
            break
    return torch.stack(drawn)


def test_a_loop_ends_with_the_odds_of_the_original():
    fused, lengths, kernels = fuse(stopping), [], 0
    with fusing_everything():
        for _ in range(300):
            drawn = fused(torch.zeros(2, 8))
            assert (drawn[:-1] <= 0.5244).all()
            assert drawn[-1] > 0.5244
            lengths.append(len(drawn))
            kernels += fusion_report(fused).startswith("fused")
    assert kernels > 50
    for step in (2, 3):  # of which a trial and a kernel have each seen the first
        reached = sum(length >= step for length in lengths)
        share, deviation = lengths.count(step) / reached, (ODDS * (1 - ODDS) / reached) ** 0.5
        assert abs(share - ODDS) < 3.5 * deviation


def stopping_in_another_part(h):
    drawn = []
    for _ in range(100):
        h = (h * 0.5 + (u := torch.rand(2, 4))).tanh()
        drawn.append(u[0, 0] * 1)
        if (u + 0 * torch.fft.irfft(torch.fft.rfft(h)))[0, 0] < 0.1:
            break
    return torch.stack(drawn)


def test_a_split_step_ends_by_the_draws_that_it_keeps():
    fused, kernels = fuse(stopping_in_another_part), 0
    with fusing_everything():
        for _ in range(12):
            drawn = fused(torch.zeros(2, 4))
            assert (drawn[:-1] >= 0.1).all()
            assert drawn[-1] < 0.1
            kernels += fusion_report(fused).startswith("fused")
    assert kernels > 3


def test_draws_stay_the_same_when_a_longer_run_follows():
    draws, first, later, again = Draws(), torch.rand(3), torch.rand(4), torch.rand(6)
    draws.repeat(None, None, [first])
    draws.first = 2
    draws.repeat(None, None, [later])
    draws.first = 0
    draws.repeat(None, None, [again])
    assert again.tolist() == [*first[:2].tolist(), *later.tolist()]
    assert later[0] == first[2]


def dropping(x, w):
    h = x[0]
    for t in range(len(x)):
        h = F.dropout(h * w + x[t], 0.3).tanh()
    return h


def dropping_until(x, w):
    h = x[0]
    for t in range(len(x)):
        h = F.dropout(h * w + x[t], 0.3).tanh()
        if torch.rand(()) < 0.03:
            break
    return h


@pytest.mark.parametrize("function", [dropping, dropping_until])
@pytest.mark.parametrize("reentrant", [False, True])
def test_both_passes_of_a_checkpoint_draw_the_same(function, reentrant):
    def score(fused, seed, shift=0.0):
        torch.manual_seed(seed)
        x, w = arguments()
        h = checkpoint(fused, x, w + shift, use_reentrant=reentrant)
        h.sum().backward()
        return h.sum().item(), w.grad.sum().item()

    fused, reports = fuse(function), []
    with fusing_everything():
        for seed in range(4):
            _, slope = score(fused, seed)
            reports.append(fusion_report(fused))
            (above, _), (below, _) = (score(fused, seed, shift) for shift in (1e-6, -1e-6))
            assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-7)
    assert any(report.startswith("fused") for report in reports)
