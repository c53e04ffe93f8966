import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchnerv.models import Spotter
from torchnerv.models.spotter import LATENCY, find_words


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.sampled_from([8000, 22050, 48000]), st.integers(1, 8))
def test_chunks_go_on_from_the_state_and_a_reset_starts_anew(rate, cut):
    model = Spotter(rate, ["a", "b"], hidden_size=8).double()
    samples = torch.randn(9, 2, model.hop, dtype=torch.float64) / 10
    whole, (first, state) = model(samples)[0], model(samples[:cut])
    torch.testing.assert_close(torch.cat([first, model(samples[cut:], state)[0]]), whole)
    torch.testing.assert_close(whole.sum(2), torch.ones_like(whole[..., 0]))
    resets = torch.zeros(9, 2, dtype=torch.bool)
    resets[cut, 1] = True
    found = model(samples, resets=resets)[0]
    torch.testing.assert_close(found[:, 0], whole[:, 0])
    torch.testing.assert_close(found[cut:, 1], model(samples[cut:])[0][:, 1])


def test_the_rule_parts_repeats_and_passes_over_dips_and_doubts():
    none, begun, a, dip = [1, 0, 0, 0], [0, 1, 0, 0], [0, 0.1, 0.9, 0], [0.3, 0.3, 0.4, 0]
    doubt, b = [0, 0.2, 0.4, 0.4], [0, 0, 0, 1]
    rows = [none, begun, a, dip, a, begun, a, none, begun, doubt, none, begun, b, none]
    found = [(s + LATENCY, e + LATENCY, *rest) for s, e, *rest in find_words(rows, 0.5)]
    assert found == [(1, 5, 2, 0.9), (5, 7, 2, 0.9), (11, 13, 3, 1)]


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"must be \[T, B, 160\], got \[8000\]"):
        Spotter(8000, ["a"], 8)(torch.zeros(8000))
    with pytest.raises(ValueError, match="threshold must be above 0 and under 1"):
        Spotter(8000, ["a"], threshold=50)


def test_words_are_found_in_arrays_and_tensors_as_in_lists():
    rows = torch.eye(4)[[0, 1, 1, 3, 3, 0]]
    found = [[*find_words(own, 0.5)] for own in (rows.tolist(), rows.numpy(), rows)]
    assert found == [[(1 - LATENCY, 5 - LATENCY, 3, 1.0)]] * 3
