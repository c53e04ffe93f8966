"""What the original's backward pass does not read may be written to after the loop."""

import pytest

from tests.autofuse.cases import check


def adapts_its_threshold(x, w):
    h, threshold = 0, w.detach().clone()
    for frame in x:
        h = (h * w + frame - threshold).tanh()
    threshold.data += h.detach().mean(0)
    return h


def adds_to_its_context(x, w):
    h, context = 0, x.mean(0)
    for frame in x:
        h = (h * w + frame + context).tanh()
    context += h
    return context


@pytest.mark.parametrize("function", [adapts_its_threshold, adds_to_its_context])
def test_the_gradients_are_the_original_ones(function):
    check(function)
