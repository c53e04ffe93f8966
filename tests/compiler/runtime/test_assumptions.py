"""A kernel assumes the answers of a step's tests, and hands over where one changes."""

import pytest
import torch
from torch import distributions, nn

from tests.loops.cases import call_of, check, compare, leaf, looped, never_taking_over, plain
from torchnerv import explain, scan

LIMIT = torch.tensor(40.0)
TESTS = {
    "all": lambda x: (x < 40).all(),
    "any": lambda x: (x[:, 0] < 40).any(),
    "none": lambda x: (x > 40).any(),
    "sum": lambda x: x.mean() * 2 < LIMIT,
    "max": lambda x: x.abs().max() < 40 and LIMIT > 0,
}


@pytest.mark.parametrize("name", TESTS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("time", [0, 1, 2, 5, 9])
def test_the_plain_loop_takes_over(name, reverse, time):
    gain, xs = leaf(3), leaf(10, 4, 3).detach()

    def step(h, x):
        return (h := (h * gain + x).tanh() if TESTS[name](x) else h.sin() * gain), h

    with never_taking_over():
        compare(step, leaf(4, 3), xs.clone().requires_grad_(), [gain], reverse=reverse)
    xs[time] = 50
    compare(step, leaf(4, 3), xs.requires_grad_(), [gain], reverse=reverse)


@pytest.mark.parametrize(
    "test",
    [
        lambda x: (x > 40).sum(),
        lambda x: (x[0, :1] - 40).relu(),
        lambda x: not torch.equal(x, x.clamp(max=40)),
        lambda x: not x.allclose(x.clamp(max=40), atol=1),
    ],
)
def test_a_test_of_numbers_is_assumed_too(test):
    def step(h, x):
        return (h := h.sin() if test(x) else (h + x).tanh()), h

    with never_taking_over():
        compare(step, leaf(4, 3), xs := leaf(10, 4, 3))
    compare(step, leaf(4, 3), xs.detach().index_fill(0, torch.tensor(5), 50).requires_grad_())


def test_what_the_kernel_computes_after_a_failure_reaches_no_gradient():
    gain, xs = leaf(3), leaf(9, 3, 2).detach()
    xs[1, 2] = torch.nan

    def step(h, x):
        return (h if x.isnan().any() else (h * gain[:2] + x).tanh()), h

    carry, _ = compare(step, leaf(9, 2), xs, [gain], dim=1)
    xs = xs.transpose(0, 1).repeat(3, 1, 1).roll(2, 0)
    assert compare(step, carry.detach(), xs, [gain])[0].isfinite().all()
    compare(step, carry.detach(), xs, [gain], lengths=[9] * 8 + [2])


def test_a_test_that_spots_the_first_step():
    def step(n, x):
        return (x.exp() if torch.all(n == 0) else n.sqrt() + x.exp()), n

    arguments = step, torch.zeros(2, 3).double(), leaf(30, 2, 3)
    with never_taking_over():
        compare(*arguments)
    assert explain(*arguments, backend="fused").startswith("fused: 1 plain step, then 29 steps")


def test_distributions_validate_their_arguments(monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # Dynamo turns it off

    def step(total, x):
        normal = distributions.MultivariateNormal(
            x[0], torch.eye(3).double() * x[1][:, :1, None].exp()
        )
        score = distributions.Normal(x[0], x[1]).log_prob(x[0].sin()).sum(1)
        return total + score + normal.log_prob(x[1]), None

    means, scales = leaf(9, 2, 3), torch.rand(9, 2, 3).double() + 0.5
    with never_taking_over():
        compare(step, leaf(2), (means, scales))
    scales[7, 1, 2] = -1
    with pytest.raises(ValueError, match="Expected parameter scale"):
        scan(step, leaf(2), (means, scales), backend="fused")


@pytest.mark.parametrize("bad", [-9, 5, 2**40])
def test_an_index_out_of_range_raises(bad):
    table, ids = nn.Embedding(5, 3), torch.zeros(9, 2, dtype=torch.long)
    ids[6, 1] = bad
    for look_up in (table, lambda at: table.weight[at], lambda at: nn.functional.one_hot(at, 5)):
        with pytest.raises((IndexError, RuntimeError)):
            scan(lambda _, at, f=look_up: (None, f(at)), None, ids, backend="fused")
    with never_taking_over():
        scan(lambda _, at: (None, table(at)), None, ids, lengths=[9, 6], backend="fused")


def test_a_singular_matrix_does_what_it_does_in_the_plain_loop():
    xs = leaf(9, 2, 3, 3).detach()
    xs[5, 1] = torch.tensor([[1, 2, 3], [2, 4, 6], [0, 1, 1]])
    compare(lambda _, a: (None, (a.det(), a.slogdet()[1], torch.linalg.inv_ex(a).info)), None, xs)
    for rtol in (None, 0.3):
        compare(lambda _, a, rtol=rtol: (None, torch.linalg.pinv(a, rtol=rtol)), None, xs)
    for function in (
        torch.inverse,
        lambda a: torch.linalg.cholesky(a @ a.mT - (a[:, :1, :1] == 1) * 9),
    ):
        with pytest.raises(torch.linalg.LinAlgError):
            scan(lambda _, a, f=function: (None, f(a)), None, xs, backend="fused")


def test_the_largest_matrices():
    xs = leaf(3, 2, 16, 16)
    with never_taking_over():
        compare(lambda _, a: (None, torch.linalg.solve(a + 9 * torch.eye(16), a[..., 0])), None, xs)
    assert "larger than 16" in explain(lambda a, _: (a.inverse(), None), leaf(2, 17, 17), length=9)


@pytest.mark.parametrize("lengths", [False, True])
def test_in_a_network(lengths):
    net = looped(lambda c, x, h: h.sin() if (x > 40).any() else plain(c, x, h))
    call = call_of(net, 9, 3, resets=True) | {
        "lengths": torch.tensor([9, 7, 8]) if lengths else None
    }
    call["inputs"]["x"].data[5] = 50
    check(net, call)


def test_the_step_that_takes_over_has_the_kernels_dropout_mask():
    def step(count, x):
        y, kept = torch.ops.aten.native_dropout(x, 0.5, True)  # which `F.dropout` is on a GPU
        return count + 1, (y, kept) if (count < 3).all() else (-y, kept)

    def run(start):
        torch.manual_seed(0)
        return scan(step, torch.full([2], start), xs, backend="fused")[1]

    xs = leaf(6, 2, 50)
    (_, untested), (ys, kept) = run(-9.0), run(0.0)
    assert torch.equal(kept[:4], untested[:4])
    torch.testing.assert_close(ys[3], -2 * xs[3] * kept[3])
    torch.testing.assert_close(torch.autograd.grad(ys[3].sum(), xs)[0][3], -2.0 * kept[3].double())
