"""Sorting and `topk` against torch's, bit for bit, also at ties, NaN and infinities."""

import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import inf, nan

from tests.loops.cases import by_hand, compare, leaf, never_taking_over
from torchnerv import explain, scan
from torchnerv.compiler.backends.cpu.memory_map import sort_row_bytes
from torchnerv.compiler.backends.cpu.primitives import machine_code
from torchnerv.compiler.backends.cpu.sorting import find_order, method_for
from torchnerv.compiler.frontend.lowering import sorting
from torchnerv.compiler.ir.order import Order, Ties

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="torch breaks ties in another way")


def by_routine(keys, count, ties):
    """Call the kernels' routine directly, which serves every size without compiling again."""
    find_order.link(keys.dtype)
    function = machine_code.native_function(find_order._key(keys.dtype), None)
    row = sort_row_bytes(len(keys), keys.dtype)
    memory = torch.randint(-9, 9, (3, row // keys.itemsize), dtype=keys.dtype)
    memory[0, : len(keys)] = keys
    method = method_for(ties, count, len(keys))
    sizes = [3, len(keys), row, keys.itemsize, count, method]
    words = torch.tensor([memory.data_ptr(), *sizes])
    function(words.data_ptr())
    return memory[1, :count].long()


SHAPES = {
    "random": lambda n, levels: torch.randint(levels, [n]),
    "rising": lambda n, levels: torch.arange(n) * levels // n,
    "falling": lambda n, levels: -(torch.arange(n) * levels // n),
    # Its pivots are so poor that a heap takes over.
    "organ pipe": lambda n, _: torch.arange(n).minimum(n - 1 - torch.arange(n)),
}


@on_linux
@settings(max_examples=250, deadline=None, derandomize=True)
@example(size=1000, share=1, levels=1, shape="organ pipe", ties=Ties.SORT, dtype=torch.int32)
@example(size=3000, share=0.5, levels=1, shape="organ pipe", ties=Ties.TOPK, dtype=torch.int64)
@given(
    size=st.integers(2, 70) | st.integers(70, 3000),
    share=st.floats(0, 1) | st.floats(0, 1 / 50),
    levels=st.sampled_from([1, 2, 7, 300, 10**9]),
    shape=st.sampled_from(list(SHAPES)),
    ties=st.sampled_from(Ties),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_the_routine_orders_as_torch_does(size, share, levels, shape, ties, dtype):
    torch.manual_seed(size)
    keys = SHAPES[shape](size, levels).to(dtype)
    keys[keys == 1] = torch.iinfo(dtype).max  # which is what the padding holds
    if ties is Ties.SORT:
        ties = sorting._ties_in_torch(ties)
    count = max(1, round(share * size)) if ties.is_topk else size
    assert by_routine(keys, count, ties).equal(Order(0, False, ties).positions(keys, count))


def awkward(*shape, dtype):
    """Return values of which many are equal, with the extremes of their dtype."""
    if not dtype.is_floating_point:
        x = torch.randint(-3, 4, shape) * (2**40 + 1)
        return x > 0 if dtype == torch.bool else x.to(dtype)
    tiny = torch.finfo(dtype).tiny / 8
    special = torch.tensor([0, -0.0, 1, -1, tiny, -tiny, inf, -inf, nan, -nan], dtype=dtype)
    x, rates = torch.randn(shape, dtype=dtype), torch.rand(*shape[:2], *[1] * (len(shape) - 2))
    return x.where(torch.rand(shape) > rates**3, special[torch.randint(10, shape)])


def every_order(x):
    return [
        *(x.sort(dim=d, descending=down, stable=d == 1) for d in (1, 2) for down in (False, True)),
        x.topk(3, 1, largest=False),
        x.topk(20, sorted=False),
        x.flatten(1).topk(2),
        x.cummax(2),
        x.cummin(1),
        x.median(2),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8], ids=str)
def test_values_and_indices_are_exactly_torchs(dtype):
    xs = awkward(20, 3, 5, 37, dtype=dtype)
    found, expected = (
        run(lambda _, x: (None, [*map(tuple, every_order(x))]), None, xs, backend="fused")
        for run in (scan, by_hand)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_booleans_and_an_axis_of_one():
    def step(_, x):
        return None, (*x.sort(stable=True), *x[:, :1].int().topk(1), *x[:, :1].int().cummax(1))

    compare(step, None, awkward(4, 3, 19, dtype=torch.bool))


@on_linux
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gradients_go_to_the_same_one_of_equal_values(dtype):
    def step(h, x):
        z = (h + x).relu() + (x - x.detach())
        best, at = z.topk(14)
        kept = torch.zeros_like(z).scatter(1, at, best)
        return 0.5 * kept + z.sort(descending=True).values / 4, (z.cummin(1)[0], z.median(1)[0])

    with never_taking_over():
        compare(step, leaf(3, 21, dtype=dtype), leaf(6, 3, 21, dtype=dtype), lengths=[6, 2, 5])


def test_second_derivatives():
    def step(h, x):
        z = (h + x).tanh()
        return z.sort().values * z.cummax(1).values, z.topk(2).values.square()

    compare(step, leaf(3, 5), leaf(4, 3, 5), order=2)


@on_linux
@pytest.mark.parametrize("words", [7, 150])
def test_a_beam_that_starts_from_equal_scores_chooses_as_the_plain_loop_does(words):
    moves = torch.randint(-3, 0, (words, words)).double()

    def step(carry, _):
        score, choice = (carry[0][..., None] + moves[carry[1]]).flatten(1).topk(4)
        return (score, choice % words), choice // words

    score = torch.tensor([[0, 0, 0, 0], [0, -inf, -inf, -inf], [-inf] * 4]).double()
    with never_taking_over():
        compare(step, (score, torch.zeros(3, 4, dtype=torch.long)), length=9)


def test_the_plain_loop_breaks_the_ties_that_a_kernel_cannot():
    def step(h, x):
        fourth, at = (x + h[:, :1].tanh()).kthvalue(4, keepdim=True)
        return fourth + x.topk(3).values, (at, *x.sort(), *x.nanmedian(1))

    xs = leaf(9, 2, 30)
    with patch.object(sorting, "_ties_in_torch", return_value=None):
        with never_taking_over():
            compare(step, leaf(2, 3), xs)
        xs.data[4], xs.data[7, 0] = xs.data[4].sign(), nan
        compare(step, leaf(2, 3), xs)


def test_a_loop_without_a_batch():
    def step(h, x):
        z = (h + x).round() + (x - x.detach())
        return z.msort() / 2 + z.median(), (*z.sum().sort(), z.topk(2).indices)

    compare(step, leaf(6), leaf(5, 6))


def test_a_random_permutation_for_each_row():
    def step(h, _):
        return (h := h.gather(1, torch.rand(h.shape).argsort(1))), h

    _, ys = scan(step, torch.arange(9).repeat(4, 1), length=20, backend="fused")
    assert (ys.sort().values == torch.arange(9)).all()
    assert len(ys.flatten(0, 1).unique(dim=0)) > 75


def test_the_lowered_form_does_not_grow_with_the_size():
    def lines(size):
        init, xs = torch.zeros(2, size), torch.zeros(3, 2, size)
        text = explain(lambda h, x: ((h + x).sort().values, None), init, xs, backend="fused")
        assert "argsort(" in text
        return text.count("\n")

    assert lines(20) == lines(20_000)
