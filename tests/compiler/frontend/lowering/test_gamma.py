"""`lgamma` and `digamma` in kernels, and the densities that are made of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as d

from tests.compiler.frontend.lowering.extremes import by_autograd, extremes, fused
from tests.loops.cases import compare, leaf, never_taking_over

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@both_dtypes
@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_values_and_gradients_over_the_whole_range(function, dtype):
    decades = 18 if dtype == torch.float32 else 150
    sizes = torch.logspace(-decades, decades, 1001, dtype=torch.float64)
    # Closer to a pole from the right, torch's own digamma loses digits in float64.
    near_poles = (-torch.arange(30)[:, None] + torch.tensor([-0.1, -1e-3, -1e-5, 0.01])).flatten()
    x = torch.cat([torch.linspace(-20, 40, 6001), sizes, -sizes[sizes < 1e5], near_poles]).to(dtype)
    x = x[(x > 0) | (x != x.round())][:, None]
    found, true = by_autograd(fused(function), [x], 1.0), by_autograd(function, [x.double()], 1.0)
    limit = 2e-6 if dtype == torch.float32 else 1e-13
    torch.testing.assert_close([y.double() for y in found], true, rtol=limit, atol=limit)


@both_dtypes
@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_poles_infinities_and_nan(function, dtype):
    x = torch.cat([extremes(dtype, few=True), -torch.arange(2, 9)])[:, None]
    found, expected = (by_autograd(own, [x], 1.0) for own in (fused(function), function))
    torch.testing.assert_close(found, expected, equal_nan=True)


@both_dtypes
def test_lgamma_is_exact_at_its_zeros_and_accurate_near_them(dtype):
    x = (torch.tensor([[1], [2]]) + torch.tensor([0, 1e-6, -1e-4, 0.01])).to(dtype).view(-1, 1)
    (found,), limit = fused(torch.lgamma)(x), 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, x.double().lgamma().to(dtype), rtol=limit, atol=0)


def test_second_derivatives():
    compare(lambda h, x: ((h + x).lgamma().tanh(), None), leaf(3, 4), leaf(4, 3, 4), order=2)


DENSITIES = {
    "Poisson": lambda a, b, n, p: d.Poisson(a).log_prob(n),
    "NegativeBinomial": lambda a, b, n, p: d.NegativeBinomial(a, logits=b - 1).log_prob(n),
    "StudentT": lambda a, b, n, p: d.StudentT(a + 2, b, a).log_prob(p),
    "Gamma": lambda a, b, n, p: d.Gamma(a, b).log_prob(p),
    "Beta": lambda a, b, n, p: d.Beta(a, b).log_prob(p),
    "Dirichlet": lambda a, b, n, p: d.Dirichlet(a).log_prob(p)[:, None],
    "divergence": lambda a, b, n, p: d.kl_divergence(d.Dirichlet(a), d.Dirichlet(b))[:, None],
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float64) for name in DENSITIES), ("NegativeBinomial", torch.float32)],
    ids=str,
)
def test_a_density_on_the_cycle(name, dtype):
    def step(h, x):
        score = DENSITIES[name](F.softplus(h) + 0.1, h.exp(), *x)
        return (h + score / 4).tanh(), score

    xs = torch.randint(20, (5, 3, 4)).to(dtype), torch.randn(5, 3, 4, dtype=dtype).softmax(2)
    with never_taking_over():
        compare(step, leaf(3, 4, dtype=dtype), xs)
