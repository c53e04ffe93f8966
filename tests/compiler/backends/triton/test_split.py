"""Steps that are split, and loops that end early, with Triton's kernels for their cycles."""

import copy
import warnings

import pytest
import torch

from tests.compiler.backends.triton.conftest import compare, strategies_used
from tests.loops.cases import by_hand, in_chunks_of, leaf, never_taking_over, outcome
from tests.loops.fusing.test_split import B, Spiking, W, between, leaky, parts, spectrum
from tests.loops.fusing.test_until import is_over, timed
from torchnerv import scan
from torchnerv.compiler.backends.registry import backend_for
from torchnerv.errors import BackendError, FusionWarning
from torchnerv.loops.auto import costs
from torchnerv.loops.fusing import dispatch

pytestmark = pytest.mark.usefixtures("device", "float64")


@pytest.fixture
def auto_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(dispatch, "backend_for", lambda _, on: backend_for("triton", on))
    monkeypatch.setattr(costs, "fewest_steps", lambda *_: 1)


@pytest.mark.usefixtures("auto_as_on_a_gpu")
def test_images_are_left_to_torch_and_the_neurons_pass_their_self_check():
    ours, init, xs = Spiking(), torch.zeros(B, 8), leaf(6, B, 1, 4, 4)
    theirs = copy.deepcopy(ours)
    assert parts(ours, init, xs, backend="triton") == ["torch", "3"]
    with never_taking_over(), strategies_used() as used, warnings.catch_warnings(action="error"):
        found = outcome(scan, ours, init, xs, ours.parameters())
    assert used
    expected = outcome(by_hand, theirs, init, xs, theirs.parameters())
    torch.testing.assert_close([found, ours.state_dict()], [expected, theirs.state_dict()])


def test_chunks_and_masks():
    masks = {"lengths": [5, 0, 3], "resets": torch.rand(5, B) < 0.3}
    with never_taking_over(), in_chunks_of(3):
        compare(between(after=spectrum), leaf(B, W), leaf(5, B, W), **masks)


@pytest.mark.usefixtures("auto_as_on_a_gpu")
def test_a_cycle_that_sorts_is_stepped_alone():
    def step(state, x):
        ordered = (state[0] + x).sort(1).values
        return (ordered, leaky(state[1], ordered)), None

    arguments = step, (leaf(B, W), leaf(B, W)), leaf(5, B, W)
    with pytest.warns(FusionWarning, match="steps a cycle by itself"), strategies_used() as used:
        compare(*arguments, backend="auto")
    assert used
    with pytest.raises(BackendError, match="lack"):
        compare(*arguments)


def test_until():
    init = leaf(B, W), torch.tensor([4.0, 9, 9])
    with strategies_used() as used:
        assert len(compare(timed, init, leaf(7, B, W), until=is_over)[1]) == 4
    assert used
