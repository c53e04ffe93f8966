"""Forms that libraries of neurons, cells and filters use. Each takes `x` and a weight."""

import typing
from dataclasses import dataclass, replace

import pytest
import torch

from tests.autofuse.cases import check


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


@pytest.mark.parametrize(
    "loop", [each_kept_in_a_list, kept_from_the_second_step_on, read_through_another_variable]
)
def test_state_that_is_changed_where_something_else_sees_it(loop):
    check(loop, "plain")
