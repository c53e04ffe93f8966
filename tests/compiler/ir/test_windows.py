"""Sliding windows and their transpose, against sums that are written out."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.passes.loops import named
from torchnerv.compiler.ir.interpreter import evaluate
from torchnerv.compiler.ir.type_rules import value_fault
from torchnerv.compiler.ir.values import ancestors
from torchnerv.compiler.ir.windows import Sliding, overlap_add, padded, windows


def applied(function, x):
    given = named("input", shape=tuple(x.shape[1:]))
    evaluate([result := function(given)], known := {given: x}, len(x))
    assert not any(map(value_fault, ancestors([result])))
    return known[result].expand(len(x), *result.shape)


@given(*[st.integers(1, 4)] * 4, st.integers(0, 2))
def test_windows_and_their_transpose(taps, count, dilation, stride, unused):
    sliding = Sliding(1, dilation, stride)
    size = sliding.span(taps, count) + unused
    places = torch.arange(taps)[:, None] * dilation + torch.arange(count) * stride
    x, g = torch.randn(2, 3, size, 2).double(), torch.randn(2, 3, taps, count, 2).double()
    assert torch.equal(applied(lambda x: windows(x, sliding, taps, count), x), x[:, :, places])
    torch.testing.assert_close(
        applied(lambda g: overlap_add(g, sliding, size), g),
        torch.zeros_like(x).index_add(2, places.flatten(), g.flatten(2, 3)),
    )


@pytest.mark.parametrize(
    ("before", "size", "expected"),
    [(1, 5, [9, 0, 1, 2, 9]), (-1, 1, [1]), (-2, 3, [2, 9, 9]), (-5, 2, [9, 9]), (4, 2, [9, 9])],
)
def test_padding_also_cuts(before, size, expected):
    x = torch.arange(3).double()[None]
    assert applied(lambda x: padded(x, 0, before, size, 9), x).tolist() == [expected]


def test_windows_that_pass_the_end_are_a_fault():
    assert "reaches outside" in value_fault(windows(named("input"), Sliding(1, 2, 1), 2, 3))
