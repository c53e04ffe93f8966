"""Random numbers in a fused step have the plain loop's distribution."""

import pytest
import torch
import torch.distributions as distributions
import torch.nn.functional as F

from tests.loops.cases import by_hand, leaf, never_taking_over
from torchnerv import scan
from torchnerv.compiler.frontend.lowering import draws

# Each takes positive numbers [B, 4] that are alike in all steps and rows.
DRAWS = {
    "rand": lambda p: torch.rand(p.shape) * p + torch.rand(4) + torch.rand(()),
    "rand_like": torch.rand_like,
    "randn": lambda p: torch.randn(len(p), 1) * p,
    "randn_like": torch.randn_like,
    "uniform": lambda p: torch.empty_like(p).uniform_(-2, 0.5),
    "normal": lambda p: torch.cat(
        [
            torch.normal(p, p),
            torch.normal(p, 2.0),
            torch.normal(1.0, 3.0, p.shape),
            p.clone().normal_(2),
            distributions.Normal(p, p).rsample(),
        ],
        1,
    ),
    "bernoulli": lambda p: torch.cat(
        [
            p.bernoulli(),
            F.dropout(p, 0.3),
            F.alpha_dropout(p, 0.2, True),
            p.clone().bernoulli_(p / 2),
            distributions.Bernoulli(p).sample(),
        ],
        1,
    ),
    "exponential": lambda p: torch.cat(
        [p.clone().exponential_(2), F.gumbel_softmax(p, hard=True)], 1
    ),
    "randint": lambda p: torch.randint(-3, 4, p.shape) + torch.randint(2, p.shape),
    "randint_like": lambda p: torch.randint_like(p, 5),
    "multinomial": lambda p: torch.cat(
        [F.one_hot(distributions.Categorical(p).sample(), 4), (p * (p > 0.2)).multinomial(3, True)],
        1,
    ),
}


def test_every_entry_is_tried():
    assert DRAWS.keys() == draws.ENTRIES.keys()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", DRAWS)
def test_the_distribution(name, dtype):
    xs = torch.tensor([0.1, 0.3, 0.5, 0.9], dtype=dtype).expand(150, 40, 4)

    def statistics(run):
        ys = run(lambda _, p: (None, DRAWS[name](p)), None, xs, backend="fused")[1].double()
        # The last three show numbers that are shared by steps, by rows or by features.
        terms = ys, ys**2, ys.abs().sqrt(), *(ys * ys.roll(1, axis) for axis in range(3))
        by_step = torch.stack(terms).mean(2)
        return by_step.mean(1), by_step.var(1) / len(xs)

    with never_taking_over():
        (found, a), (expected, b) = statistics(scan), statistics(by_hand)
    assert ((found - expected).abs() <= 6 * (a + b).sqrt() + 1e-6).all()


@pytest.mark.parametrize("own", [False, True])
def test_a_seed_repeats_it(own):
    generator = torch.Generator() if own else torch.default_generator

    def run():
        return scan(
            lambda h, _: (h + torch.randn(2, 3, generator=generator), h),
            torch.zeros(2, 3),
            length=9,
            backend="fused",
        )[1]

    before = torch.get_rng_state()
    found = [(generator.manual_seed(seed), run(), run())[1:] for seed in (1, 1)]
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert not torch.equal(*found[0])
    assert torch.equal(before, torch.get_rng_state()) == own


@pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": [9, 4, 0]}])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_backward_pass_sees_the_same_draws(options, create_graph):
    xs = leaf(9, 3, 20)
    _, ys = scan(lambda _, x: (None, F.dropout(x)), None, xs, backend="fused", **options)
    assert torch.equal(
        torch.autograd.grad(ys.sum(), xs, create_graph=create_graph)[0], 2.0 * (ys != 0).double()
    )


def test_a_test_of_a_random_number_keeps_its_odds():
    def step(_, x):
        assert (x + 1).sum()  # a test of a number, which has its place among the draws too
        noise = torch.rand_like(x)
        return None, noise if (noise < 0.8).all() else -noise

    ys = torch.stack([scan(step, None, torch.zeros(8, 1), backend="fused")[1] for _ in range(400)])
    assert torch.equal(ys < 0, ys.abs() >= 0.8)
    assert (ys < 0).float().mean().item() == pytest.approx(0.2, abs=0.025)


def test_bad_odds_raise_as_in_the_plain_loop():
    xs = torch.full((9, 2, 3), 0.5)
    xs[6, 1, 1] = -1
    for draw in (torch.bernoulli, lambda p: p.multinomial(1), lambda p: torch.normal(p, p)):
        with pytest.raises(RuntimeError):
            scan(lambda _, p, draw=draw: (None, draw(p)), None, xs, backend="fused")
