"""Forms that libraries of neurons, cells and filters use. Each takes `x` and a weight."""

import random
import typing
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from tests.autofuse.cases import STEPS, always_paying, check
from tests.autofuse.models import Leaky, frames, fused_in
from torchnerv import fuse, fusion_report


def test_type_hints_that_each_step_makes():
    typing.Annotated[int, (own for own in ())]  # which stays in the cache of all hints

    def loop(x, w):
        h = x[0]
        for frame in x:
            hint = typing.List[torch.Tensor], typing.Annotated[int, 1]  # noqa: UP006
            h = typing.cast(hint[0], h * w + frame).tanh()
        return h

    check(loop)


# State that a step changes, and then replaces by a copy


@dataclass
class Cell:
    v: torch.Tensor


def charged(state, x, w):
    state["v"] = state["v"] * w + x
    new = state.copy()
    new["v"] = new["v"].tanh()
    return new


def a_dict(x, w):
    first = state = {"v": x[0]}
    for frame in x:
        state = charged(state, frame, w)
    return first, state


def a_dict_whose_entries_are_recorded(x, w):
    state, recorded = {"v": x[0]}, {"v": []}
    for frame in x:
        state = charged(state, frame, w)
        for name in recorded:
            recorded[name].append(state[name].clone())
    return recorded


def an_object(x, w):
    state = Cell(x[0])
    for frame in x:
        state.v = state.v * w + frame
        state = replace(state, v=state.v.tanh())
    return state.v


def each_kept_in_a_list(x, w):
    state, states = {"v": x[0]}, []
    for frame in x:
        state = charged(state, frame, w)
        states.append(state)
    return states


def kept_from_the_second_step_on(x, w):
    state, states = {"v": x[0]}, []
    for t, frame in enumerate(x):
        state = charged(state, frame, w)
        if t:
            states.append(state)
    return states


def kept_by_the_first_step(x, w):
    state, first = {"v": x[0]}, []
    for frame in x:
        state = charged(state, frame, w)
        first = first or [state]
    return first, state


def read_through_another_variable(x, w):
    state = other = {"v": x[0]}
    total = x[0]
    for frame in x:
        state = charged(state, frame, w)
        total, other = total + other["v"], state
    return total, state


@pytest.mark.parametrize("loop", [a_dict, an_object, kept_by_the_first_step])
def test_state_that_is_changed_and_replaced(loop):
    check(loop)


def test_such_state_whose_entries_are_recorded():
    check(a_dict_whose_entries_are_recorded, "fused fused")


@pytest.mark.parametrize(
    "loop", [each_kept_in_a_list, kept_from_the_second_step_on, read_through_another_variable]
)
def test_state_that_is_changed_where_something_else_sees_it(loop):
    check(loop, "plain")


def cell(h, x, w):
    return (h * w + x).tanh()


# A window of the output that has the frame which the step is about to write


def test_a_window_that_is_read_before_the_write():
    def loop(x, w):
        x, w = x.detach(), w.detach() / 3
        y = x.new_zeros(len(x) + 2, *x.shape[1:])
        for n, frame in enumerate(x.clone()):
            frame -= y[n : n + 3].movedim(0, -1) @ w
            y[n + 2] = frame
        return y

    check(loop)


def test_a_window_that_is_read_after_the_write():
    def loop(x, w):
        y, total = x.new_zeros(len(x) + 2, *x.shape[1:]), x[0]
        for n, frame in enumerate(x):
            window = y[n : n + 3]
            y[n + 2] = frame + window.sum(0) / 3
            total = total + window.sum(0)
        return y, total

    check(loop, "plain")


# NumPy arrays as logs


def logged(x, w):
    h, states, sizes, kept = x[0], np.zeros(x.shape), np.zeros(len(x), np.float32), []
    for t, frame in enumerate(x):
        h = cell(h, frame, w)
        states[t, :] = h.detach().cpu().numpy()
        sizes[t] = (h > 0).sum().item()
        kept.append(h[0].detach().numpy().copy())
    assert {*map(type, kept)} == {np.ndarray}
    return h, *map(torch.from_numpy, (states.astype(kept[0].dtype), sizes, np.stack(kept)))


def logging_one_memory(x, w):
    h, kept = x[0].detach().clone(), []
    for frame in x.detach():
        h += frame
        kept.append(h.numpy())
    return torch.from_numpy(np.stack(kept))


def reading_the_log(x, w):
    h, log = x[0], np.zeros(len(x))
    for t, frame in enumerate(x):
        h = cell(h, frame, w) + log.sum()
        log[t] = 0.01
    return h


def reading_a_view_of_the_log(x, w):
    h, log = x[0], np.zeros(len(x))
    view = log[5:]
    for t, frame in enumerate(x):
        h = cell(h, frame, w) + view.sum()
        log[t] = 0.01
    return h


def reading_the_log_as_a_tensor(x, w):
    h, tensor = x[0], x.new_zeros(len(x))
    log = tensor.numpy()
    for t, frame in enumerate(x):
        h = cell(h, frame, w) + tensor.sum()
        log[t] = 0.01
    return h


def computing_in_numpy(x, w):
    h = x[0]
    for frame in x:
        h = cell(h, frame, w) + torch.from_numpy(np.sin(h.detach().numpy()))
    return h


def test_arrays_that_are_only_logs():
    check(logged)


@pytest.mark.parametrize(
    "loop",
    [
        logging_one_memory,
        reading_the_log,
        reading_a_view_of_the_log,
        reading_the_log_as_a_tensor,
        computing_in_numpy,
    ],
)
def test_arrays_that_are_more(loop):
    check(loop, "plain")


# Teacher forcing


def test_a_draw_beside_other_conditions():
    def loop(x, w):
        h = given = x[0]
        for t in range(len(x)):
            h = cell(h, given, w)
            given = x[t] if random.random() < 0.5 and t > 0 else h
            if random.random() < 0.3 or w is None:
                given = x[t]
        return h

    assert "18 of them" in check(loop)


@pytest.mark.parametrize(
    "coin",
    [
        lambda: torch.rand(1) < 0.25,
        lambda: torch.rand(1).item() < 0.25 and STEPS > 0,
        lambda: not float(torch.rand(())) > 0.25,
    ],
)
def test_a_coin_from_torch(coin):
    @fuse
    def loop(forced):
        word, words = forced[0], []
        for t in range(len(forced)):
            word = forced[t] if coin() else word + 1
            words.append(word.clone())
        return torch.stack(words)

    torch.manual_seed(0)
    with always_paying():
        words = loop(torch.zeros(2000, 2, dtype=torch.long))
    assert "1,998 of them" in fusion_report(loop)
    assert ((words[1:] == 0) | (words[1:] == words[:-1] + 1)).all()
    assert torch.equal(words[:, 0], words[:, 1])
    assert 0.22 < (words == 0).float().mean() < 0.28


def test_a_step_that_looks_at_all_attributes_of_its_fused_module():
    class Reflective(Leaky):
        def forward(self, x):
            h = super().forward(x)
            for frame in x:
                h = cell(h, frame, getattr(self, "le" + self.ending))
            return h

    model = fuse(Reflective())
    model.ending = "ak"
    for _ in range(2):
        model(frames()).sum().backward()
        assert fused_in(model) == ["forward", "forward"]
