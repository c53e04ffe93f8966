"""The entries that a kernel puts into lists share memory as those of the original loop do."""

import random
from collections import defaultdict
from unittest.mock import patch

import pytest
import torch

from tests.autofuse.cases import check
from tests.autofuse.test_forms import cell
from torchnerv.autofuse import pending


def views_of_the_state(x, w):
    h, log = x[0], {"h": [], "first": [], "detached": [], "before": []}
    for frame in x:
        log["before"].append(h.t())
        h = h * 0.5 + frame
        log["h"].append(h)
        log["first"].append(h[1][None])
        log["detached"].append(h.detach())
    log["h"][5].mul_(3)
    log["before"][9].add_(1)
    return log


def views_of_a_transposed_result(x, w):
    h, hs, flat = x[0], [], []
    for frame in x:
        h = h * 0.5 + frame
        hs.append(turned := h.t() * 2)
        flat.append(turned.t().view(-1))
    flat[7].zero_()
    return hs, flat


def views_of_the_input(x, w):
    h, x, seen = x[0], x * 1, []
    for t in range(len(x)):
        h = h * 0.5 + x[t]
        seen.append(x[t, 1:].unsqueeze(0))
    x.mul_(2)
    return h, torch.cat(seen)


def views_of_the_output(x, w):
    h, out, rows = x[0], torch.zeros_like(x), []
    for t in range(len(x)):
        out[t] = h = h * 0.5 + x[t]
        rows.append(out[t, 0])
    rows[4].zero_()
    return out, rows


def a_tuple_that_is_detached_at_times(x, w):
    state, total = (x[0], x[1]), 0
    for t in range(len(x)):
        state = cell(state[0], x[t], w), cell(state[1], state[0], w)
        total = total + state[1]
        if t % 4 == 3:
            state = tuple(own.detach() for own in state)
    return total


@pytest.mark.parametrize(
    "function",
    [views_of_the_state, views_of_a_transposed_result, views_of_the_input, views_of_the_output],
)
def test_a_view_in_a_list_follows_a_later_write(function):
    check(function)


def test_a_generator_that_is_used_up_at_once_shares_no_variable():
    check(a_tuple_that_is_detached_at_times)


def asks_for_the_layout_of_its_entries(x, w):
    h, frames = x[0], [*x]
    frames[10] = frames[10].t().contiguous().t()
    for frame in frames:
        h = cell(h, frame if frame.is_contiguous() else -frame, w)
    return h


def test_an_entry_with_other_strides_is_another_kind_of_input():
    check(asks_for_the_layout_of_its_entries)


def a_dict_of_lists(x, w):
    h, log = x[0], defaultdict(list)
    for frame in x:
        h = cell(h, frame, w)
        for name, value in {"h": h, "first": h[0], "detached": h.detach()}.items():
            log[name].append(value)
    return {name: torch.stack(values, 1) for name, values in log.items()}, torch.cat(log["h"])


def a_list_for_each_layer(x, w):
    h, layers = x[0], [[] for _ in range(2)]
    for frame in x:
        for depth in range(2):
            layers[depth].append(h := cell(h, frame, w))
    return torch.stack(layers[0]), torch.stack(layers[1])


def a_dict_whose_list_is_shared(x, w):
    h, hs = x[0], []
    log = {"h": hs}
    for frame in x:
        log["h"].append(h := cell(h, frame, w))
    return hs, torch.stack(log["h"])


@pytest.mark.parametrize(
    ("function", "verdicts", "is_taken_apart"),
    [
        (a_dict_of_lists, "fused fused", False),
        (a_list_for_each_layer, "fused fused", False),
        (a_dict_whose_list_is_shared, "fused", True),
    ],
)
def test_a_log_that_is_only_stacked_stays_whole(function, verdicts, is_taken_apart):
    guard = pending.guard_against_unused_nans  # which sees each tensor that is taken apart
    with patch.object(pending, guard.__name__, wraps=guard) as taking_apart:
        check(function, verdicts, [torch.float64])
    assert taking_apart.called == is_taken_apart


def asks_a_number_for_a_method(x, w):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, x[t] if hasattr(t * 0.5, "__index__") else -x[t], w)
    return h


def reads_all_of_a_frames_tensor(x, w):
    h, x = x[0], x * 1
    for t in range(len(x)):
        h = cell(h, x[t]._base.mean(0) + x[t], w)
    return h


def test_a_stand_in_shows_nothing_that_the_real_object_would_not():
    check(asks_a_number_for_a_method)
    check(reads_all_of_a_frames_tensor, "plain")


def stack(entries):
    entries[6].zero_()
    return entries[6]


def a_stack_of_its_own(x, w):
    h, hs, firsts = x[0].detach(), [], []
    for frame in x.detach():
        hs.append(h := h * 0.5 + frame)
        firsts.append(h[0])
    return stack(hs), torch.stack(firsts)


def a_stack_of_its_own_for_a_log(x, w):
    h, log = x[0].detach(), {"a": [], "b": []}
    for frame in x.detach():
        log["a"].append(h := h * 0.5 + frame)
        log["b"].append(h)
    return stack(log["a"]), torch.stack(log["b"])


@pytest.mark.parametrize("function", [a_stack_of_its_own, a_stack_of_its_own_for_a_log])
def test_a_function_is_not_taken_for_torchs_by_its_name(function):
    check(function, dtypes=[torch.float64])


def asks_for_the_layout_of_a_choice(x, w):
    ys = []
    for frame in x:
        square = frame[:, :2].clone()
        chosen = square.t() if random.random() < 0.5 else square
        ys.append(chosen * chosen.is_contiguous())
    return torch.stack(ys)


def test_a_choice_has_the_layout_of_the_side_that_is_taken():
    check(asks_for_the_layout_of_a_choice, "plain", [torch.float64])


def keeps_each_view_of_one_tensor(x, w):
    h, view, views = x[0], x[1].detach(), []
    for frame in x:
        views.append(view)
        h, view = cell(h, frame * view, w), view.detach()
    return h, views


def test_views_of_the_same_memory_stay_distinct_objects():
    check(keeps_each_view_of_one_tensor, "plain")
