"""A carry that only slides is a ring, however the step spells it."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.compiler.backends.c.models import wavenet_of
from tests.compiler.backends.c.running import Case, Exports, compare
from torchnerv import export_c
from torchnerv.nn import Add, Network


def rolled(past, x):
    past = past.roll(-1, 2)
    past[..., -1:] = x
    return past, past[..., 0] - past[..., 7]


def written_in_place(past, x):
    y = past[..., 0] + past[..., 5]
    past[..., :-1] = past[..., 1:].clone()
    past[..., -1:] = x
    return past, y


def echo(past, x):
    y = x + 0.5 * past[..., :1]
    return torch.cat([past[..., 1:], y], 2), y


def transposed(past, x):
    window = torch.cat([past[0].T, x[0].T])
    return window[1:].T[None], window[0] - window[-1]


def stacked(past, x):
    windows = [torch.cat([own, x[0, k]]) for k, own in enumerate(past[0])]
    return torch.stack([own[1:] for own in windows])[None], windows[0][3] * windows[2][0]


def side_by_side(past, x):
    a, b = past.chunk(2, 2)
    return torch.cat([a[..., 1:], x, b[..., 1:], a[..., :1].tanh()], 2), a[..., 2] + b[..., 0]


def three_at_once(past, x):
    window = torch.cat([past, x, -x, 2 * x], 2)
    return window[..., 3:], window[..., :4] * window[..., -4:]


def strided(past, x):
    window = torch.cat([past, x], 2)
    return window[..., 1:], F.relu(window[..., :: past.shape[2] // 2]).flatten(1)


SPELLINGS = {
    step.__name__: step
    for step in (
        rolled,
        written_in_place,
        echo,
        transposed,
        stacked,
        side_by_side,
        three_at_once,
        strided,
    )
}
WEIGHT = torch.randn(4, 1, 3, 3)
READINGS = {
    "one channel": lambda line: line[:, 0, 0] + line[:, 1, 7],
    "some channels": lambda line: F.conv1d(line[:, :3], WEIGHT[:, 0], dilation=line.shape[2] // 2),
    "padded": lambda line: F.conv2d(
        line.mT[:, None], WEIGHT, padding=(0, 1), dilation=(line.shape[2] // 2, 1)
    ),
    "normalised": lambda line: F.layer_norm(line.mT, [5])[:, 9],
    "stacked again": lambda line: torch.stack([line, -line])[:, 0, :, 2:4],
}
SPELLINGS |= {
    name: lambda past, x, read=read: ((line := torch.cat([past, x], 2))[..., 1:], read(line))
    for name, read in READINGS.items()
}
SPELLINGS["newest first"] = lambda past, x: (torch.cat([x, past[..., :-1]], 2), past[..., -1])


def largest_loop(source):
    """Return the most turns of a loop, or bytes of a copy, in a frame."""
    process = source.partition("_frame(")[2]
    return max(map(int, re.findall(r"(?:; \w+ < |memcpy\(.*, )(\d+)", process)), default=0)


def test_each_spelling_goes_round_its_ring(tmp_path):
    cases = {
        name: Case(step, torch.randn(1, 5, 28), torch.randn(70, 1, 5, 1))
        for name, step in SPELLINGS.items()
    }
    exports = Exports(tmp_path, cases)
    assert not any(exports.check(name, "gcc, sanitized") for name in cases)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_frame_does_no_work_along_the_ring(name, tmp_path):
    past, x = torch.zeros(1, 5, 5000), torch.zeros(1, 5, 1)
    export_c(SPELLINGS[name], past, x, tmp_path / "a.c", check=False)
    assert largest_loop((tmp_path / "a.c").read_text()) < 100
    state = int(re.search(r"State: (\d+)", (tmp_path / "a.h").read_text())[1])
    assert past.nbytes <= state < 1.01 * past.nbytes


def test_the_check_of_loops_sees_a_carry_that_is_copied(tmp_path):
    export_c(
        lambda past, x: (past.flip(0) + x, None),
        torch.zeros(5000),
        torch.zeros(1),
        tmp_path / "a.c",
    )
    assert largest_loop((tmp_path / "a.c").read_text()) >= 5000


def test_dilated_convolutions(tmp_path):
    assert largest_loop(compare(tmp_path, wavenet_of([1, 512, 4096], 16))) < 200


def test_the_delayed_edges_of_a_network(tmp_path):
    layers, sources = (
        {"sum": Add(), "h": nn.Tanh()},
        {"sum": ["x@-3000", "h@-2000", "h@-3", "x"], "h": "sum"},
    )
    net = Network({"x": 4}, layers, sources, "h")

    def step(state, x):
        outputs, state = net(x[None], state)
        return state, outputs["h"]

    init = {name: torch.randn_like(x) for name, x in net.initial_state(1).items()}
    assert largest_loop(compare(tmp_path, Case(step, init, torch.randn(30, 1, 4)))) < 100


@settings(max_examples=12)
@given(data=st.data())
def test_any_window_of_any_ring(data, tmp_path_factory):
    sizes = data.draw(st.lists(st.integers(1, 9), max_size=2))
    axis, hop = data.draw(st.integers(0, len(sizes))), data.draw(st.integers(1, 5))
    length, is_newest_first = data.draw(st.integers(4 * hop, 40)), data.draw(st.booleans())
    start = data.draw(st.integers(0, length))
    count = data.draw(st.integers(1, length + hop - start))
    weights = torch.randn(*sizes[:axis], count, *sizes[axis:])

    def step(past, x):
        line = torch.cat([x, past] if is_newest_first else [past, x], axis)
        window = line.narrow(axis, start, count)
        after = line.narrow(axis, 0 if is_newest_first else hop, length)
        return after, (window, (window * weights).sum(axis), after.flip(axis))

    init, xs = (torch.randn(*sizes[:axis], n, *sizes[axis:]) for n in (length, hop))
    source = compare(tmp_path_factory.mktemp("ring"), Case(step, init, torch.randn(50, *xs.shape)))
    assert "head0" in source
