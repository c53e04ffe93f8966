import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchnerv.data import Moments


@given(st.lists(st.integers(0, 500), max_size=8), st.sampled_from([0, 1e6]))
def test_equals_two_passes_in_float64_also_far_from_zero(cuts, offset):
    rows = (offset + np.random.default_rng(0).normal(size=(500, 3))).astype(np.float32)
    rows[:, 2], moments = offset + 0.1, Moments(3)
    for block in np.split(rows, sorted(cuts)):
        moments.add(block)
    np.testing.assert_allclose(moments.mean, rows.astype("d").mean(0), rtol=1e-12)
    np.testing.assert_allclose(moments.std, [*rows.astype("d").std(0)[:2], 1], rtol=1e-9)
