"""Losses on a cycle, with each reduction and their options."""

import pytest
import torch
import torch.nn.functional as F

from tests.loops.cases import compare, leaf, never_taking_over
from torchnerv import scan

WEIGHT = torch.tensor([0.5, 2, 1, 0.25], dtype=torch.float64)


def classes(x):
    return (x.detach().abs() * 7).long()[..., 0] % 4


def every_loss(y, x, **how):
    """Return the losses of scores `[..., 4]`, with targets made of `x`."""
    return [
        F.mse_loss(y, x, **how),
        F.mse_loss(y, x, reduction="sum" if y.dim() == 1 else "none"),
        F.l1_loss(y, x, **how),
        F.smooth_l1_loss(y, x, **how),
        F.huber_loss(y, x, delta=0.7, **how),
        F.kl_div(y.log_softmax(-1), x.softmax(-1), **how),
        F.binary_cross_entropy(y.sigmoid(), x.sigmoid(), WEIGHT, **how),
        F.binary_cross_entropy_with_logits(y, x.sigmoid(), pos_weight=WEIGHT, **how),
        F.cross_entropy(y, classes(x), **how),
        F.cross_entropy(y, classes(x), WEIGHT, ignore_index=1, **how),
    ]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(("reduction", "shape"), [("none", (3, 4)), ("mean", (4,))], ids=str)
def test_losses_on_the_cycle(reduction, shape):
    def step(h, x):
        losses = every_loss(h, x, reduction=reduction)
        each = (own.reshape(*shape[:-1], -1).nan_to_num() for own in losses)
        return (h + sum(each) / 9).sin(), losses

    with never_taking_over():
        compare(step, leaf(*shape), leaf(8, *shape))


def test_binary_cross_entropy_is_bounded_at_certainty():
    xs = torch.tensor([0, 1e-30, 1e-13, 0.5, 1], dtype=torch.float64).expand(3, 2, 5)
    target = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, 5)
    compare(
        lambda _, p: (None, F.binary_cross_entropy(p, target, reduction="none")),
        None,
        xs.clone().requires_grad_(),
    )


@pytest.mark.parametrize(
    ("loss", "wrong", "error"),
    [
        (lambda h, x: F.binary_cross_entropy(h.sigmoid(), x, reduction="none"), 1.5, "between 0"),
        (lambda h, x: F.nll_loss(h, x[:, 0].long(), reduction="none")[:, None], 4, "out of bounds"),
    ],
)
def test_a_target_out_of_range_raises_torchs_error(loss, wrong, error):
    xs = torch.rand(9, 3, 4)
    xs[6, 1] = wrong
    with pytest.raises((RuntimeError, IndexError), match=error):
        scan(lambda h, x: (h + loss(h, x), None), xs[0], xs, backend="fused")
