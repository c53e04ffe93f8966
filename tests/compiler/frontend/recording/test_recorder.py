"""The record shows each tensor as it was when an operation read it."""

import pytest

from tests.loops.cases import compare, leaf


@pytest.mark.parametrize("rows", [(), (2,)])
def test_a_tensor_whose_shape_is_changed_in_place(rows):
    weight = leaf(3, 3)

    def step(h, x):
        h = (h @ weight).unsqueeze_(-1).tanh()[..., 0] + x  # for a vector, `@` ends in `squeeze_`
        return h, h

    compare(step, leaf(*rows, 3), leaf(5, *rows, 3), [weight])
