import pytest
import torch

from tests.compiler.backends.cpu.kernels import compiled
from tests.loops.cases import compare, leaf, vectors_across_rows
from torchnerv.compiler.backends.cpu.primitives import functions
from torchnerv.compiler.backends.cpu.primitives.scalars import loop
from torchnerv.compiler.backends.cpu.primitives.vectors import maximum, minimum

FUNCTIONS = {
    name: getattr(functions, name) for name in ["exp", "expm1", "log", "log1p", "sigmoid", "erf"]
}
FUNCTIONS |= {"maximum": lambda x: maximum(x.of(1), x), "minimum": lambda x: minimum(x, x.of(1))}
TWINS = {"maximum": lambda x: x.clamp(min=1), "minimum": lambda x: x.clamp(max=1)}


def apply(name, x):
    def write(source, result):
        function = FUNCTIONS.get(name) or getattr(functions, name)
        for j in loop(0, source.shape[0], source.lanes):
            result.store_within(j, function(source.load_within(j)))

    compiled(write, x, y := torch.empty_like(x))(x, y)
    return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_errors_from_the_smallest_numbers_to_the_largest(dtype):
    info = torch.finfo(dtype)
    ends = torch.tensor([info.tiny * info.eps, info.max], dtype=torch.float64).log()
    sizes = torch.cat(
        [torch.linspace(*ends, 100_003, dtype=ends.dtype).exp(), torch.linspace(0, 800, 100_003)]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([1, -1, torch.inf, -torch.inf, torch.nan])]).to(
        dtype
    )
    for name in FUNCTIONS:
        expected = (TWINS.get(name) or getattr(torch, name))(x.double()).to(dtype)
        torch.testing.assert_close(
            apply(name, x), expected, rtol=4 * info.eps, atol=info.tiny, equal_nan=True
        )


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 4e-7), (torch.float64, 1e-15)])
def test_the_error_of_tanh(dtype, bound):
    x = torch.linspace(-60, 60, 2_000_003, dtype=dtype)
    assert (apply("tanh", x) - x.double().tanh()).abs().max() < bound


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tanh_saturates_exactly(dtype):
    x = torch.tensor([-torch.inf, -1e30, -60, 0, 60, 1e30, torch.inf, torch.nan], dtype=dtype)
    expected = torch.tensor([-1, -1, -1, 0, 1, 1, 1, torch.nan], dtype=dtype)
    torch.testing.assert_close(apply("tanh", x), expected, rtol=0, atol=0, equal_nan=True)


def test_powers_are_rounded_once():
    def write(bases, exponents, result):
        for j in loop(0, bases.shape[0], bases.lanes):
            own = functions.power(bases.load_within(j), exponents.load_within(j))
            result.store_within(j, own)

    ends = torch.tensor([0, 1e-45, 1e-39, 0.5, 1, 2, 3, 10, 3e38, torch.inf, torch.nan])
    x, y = torch.cartesian_prod(*[torch.cat([ends, -ends])] * 2).T
    exact = len(x)
    wide = torch.empty(50_000).uniform_(-100, 88).exp()
    x = torch.cat([x, wide, near_one := 1 + torch.randn(50_000) * 1e-4])
    y = torch.cat([y, torch.randn(100_000) * 40 / torch.cat([wide, near_one]).log()])
    compiled(write, x, y, found := torch.empty_like(x))(x, y, found)
    expected = (x.double() ** y.double()).float()
    torch.testing.assert_close(found[:exact], expected[:exact], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found, expected, rtol=1.2e-7, atol=2e-45, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_idle_lanes_of_a_quotient_stay_out_of_a_sum(dtype):
    """They hold 0 / 0."""
    xs = [(leaf(2, 2, n, dtype=dtype), leaf(2, 2, n, dtype=dtype).exp()) for n in (3, 11, 19)]
    with vectors_across_rows(False), torch.no_grad():
        compare(lambda _, x: (None, [((a / b).sum(1), a / b) for a, b in x]), None, xs)
