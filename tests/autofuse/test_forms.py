"""The ways in which people write a time loop. Each takes `x` of `[T, B, width]` and a weight."""

import itertools
import math
import random
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.autofuse.cases import always_paying, arguments, check
from torchnerv import fuse
from torchnerv.autofuse.trial import elements

FORMS = {}


def form(function=None, verdicts="fused"):
    if function is None:
        return lambda function: form(function, verdicts)
    FORMS[function.__name__] = function, verdicts
    return function


def cell(h, x, w):
    return (h * w + x).tanh()


# What a loop goes over


@form
def over_a_range_backwards_in_strides(x, w):
    h = x[0]
    for t in range(len(x) - 1, -1, -2):
        h = cell(h, x[t], w)
    return h, t


@form
def over_a_tensor(x, w):
    h = x[0]
    for frame in x:
        h = cell(h, frame, w)
    return h, frame


@form
def over_enumerated_pieces(x, w):
    h = x[0]
    for t, frame in enumerate(reversed(x.transpose(0, 1).split(1, dim=1)), 3):  # noqa: B007
        h = cell(h, frame[:, 0], w)
    return h, t, frame


@form
def over_chunks_of_which_the_last_is_shorter(x, w):
    h = x[0]
    for chunk in torch.cat([x, x[:1]]).split(2):
        h = cell(h, chunk.sum(0), w)
    return h, chunk


@form
def over_a_list_of_dicts(x, w):
    h, steps = x[0], [*map(lambda frame: {"x": frame, "name": "a"}, x)]  # noqa: C417
    for step in steps:
        h = cell(h, step["x"], w)
    return h, step


@form
def over_an_iterator_that_goes_on_afterwards(x, w):
    h, pairs = x[0], zip(range(100), x.unbind(), strict=False)
    times = iter(range(50))
    for (_, frame), _ in zip(pairs, times, strict=False):
        h = cell(h, frame, w)
    return h, next(times)


@form
def over_numbers_in_an_array(x, w):
    h = x[0]
    for time in np.linspace(0, 1, 20):
        h = cell(h, time, w)
    return h, time


@form
def over_an_endless_count(x, w):
    h = x[0]
    for t in itertools.count(2):
        if t == len(x):
            return h, t
        h = cell(h, x[t], w)
    raise AssertionError


@form
def while_a_counter_is_low(x, w):
    h, t = x[0], 0
    while t < len(x):
        h = cell(h, x[t], w)
        t += 1
    return h, t


@form
def a_comprehension_with_a_walrus(x, w):
    h = x[0]
    return torch.stack([h := cell(h, frame, w) for frame in x]), h


@form
def a_sum_of_a_generator(x, w):
    return sum((cell(x[t - 1], x[t], w) for t in range(1, len(x))), 0.5)


# Numbers


@form
def the_index_in_arithmetic(x, w):
    h, clock, times = x[0], 0.0, []
    for t in range(len(x)):
        h = cell(h, 0.9**t * math.sin(clock) + max(t / 7, 1.0) + float(np.cos(t)), w)
        clock += 0.1 * t
        times.append(clock)
    return h, clock, times


@form
def the_index_in_new_tensors(x, w):
    h = x[0]
    for t in range(len(x)):
        times = torch.tensor([t, 1.0, t / 2], dtype=x.dtype) + torch.full((2, 1), t / 4)
        h = cell(h, times.to(x.dtype) / 20, w).lerp(h, t / 40)
    return h


@form
def indices_that_are_no_range(x, w):
    h, order = x[0], [3, 1, 4, 1, 5] * 4
    for t in range(len(x)):
        h = cell(h, x[t % 3] + x[order[t]] + x[-1 - t] + x.select(0, t // 2), w)
    return h


@form
def the_index_into_the_carry(x, w):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, h[:, t % 3][:, None], w)
    return h


@form
def draws_of_pythons_and_numpys(x, w):
    h = x[0]
    for _ in x:
        h = cell(h, random.gauss(0, 1) + np.random.rand() * random.random(), w)
    return h


# Conditions


@form
def one_step_that_differs(x, w):
    h, kept = x[0], None
    for t in range(len(x)):
        if t == 11:
            kept = h
            continue
        h = cell(h, x[t], w)
    else:
        h = -h
    return h, kept


@form
def teacher_forcing_by_statements(x, w):
    h = given = x[0]
    for t in range(len(x)):
        h = cell(h, given, w)
        if random.random() < 0.5:  # noqa: SIM108
            given = x[t]
        else:
            given = h.detach()
    return h, given


@form
def truncated_gradients(x, w):
    h, hs = x[0], []
    for t in range(len(x)):
        if t % 4 == 0:
            h = h.detach()
        h = cell(h, x[t], w)
        hs.append(h)
    return torch.stack(hs)


@form
def a_break_by_a_tensor_before_the_work(x, w):
    h, count = x[0], torch.zeros(())
    for frame in x:
        if count > 13:
            break
        before, h, count = h, cell(h, frame, w), count + 1
    return h, before, frame


@form
def an_exception_that_is_caught(x, w):
    h = x[0]
    try:
        for t in range(100):
            before = h * 2
            h = cell(h, x[t], w)
    except IndexError as error:
        return h, before, t, str(error)


# State


@dataclass(frozen=True)
class Belief:
    mean: torch.Tensor
    time: int
    name: str = "belief"


Pair = namedtuple("Pair", "new old")


@form
def a_new_dataclass_at_each_step(x, w):
    belief, beliefs = Belief(x[0], 0), []
    for frame in x:
        belief = Belief(cell(belief.mean, frame, w), belief.time + 1)
        beliefs.append(belief)
    return belief, beliefs


@form
def states_that_are_kept_before_each_step(x, w):
    pair, before, after = Pair(x[0], None), [], []
    for frame in x:
        before.append(pair.new)
        pair = Pair(cell(pair.new, frame, w), pair.new)
        after.append(pair.new)
    return pair, before, after


@form
def attributes_and_a_counter(x, w):
    state = SimpleNamespace(h=x[0], calls=0, last=None, scale=0.5)
    for frame in x:
        state.h = cell(state.h, frame * state.scale, w)
        state.calls += 1
        state.last = torch.distributions.Normal(state.h, 1.0, validate_args=False)
    return state.h, state.calls, state.last.loc


@form
def a_variable_of_a_closure(x, w):
    h = x[0]

    def advance(frame):
        nonlocal h
        h = cell(h, frame, w)

    for frame in x:
        advance(frame)
    return h


@form
def a_queue_of_the_last_states(x, w):
    queue = deque([x[0], x[1], x[2]], maxlen=3)
    for frame in x:
        queue.append(cell(queue[0], frame, w))
    return [*queue]


@form
def a_sum_in_place_that_a_list_collects(x, w):
    total, totals = x[0] * 1, []
    alias = total
    for frame in x:
        total += frame * w
        totals.append(total)
    return alias, totals


# Outputs


@form
def an_output_that_is_its_state(x, w):
    f = x * 1
    for t in range(len(x) - 3, -1, -1):
        f[t] += (f[t + 1].clone() * w).tanh() - 0.5 * f[t + 2]
    return f


@form
def an_output_that_is_its_state_with_a_cast_at_the_write(x, w):
    f = (8 * x.detach()).long()
    for t in range(1, len(x)):
        f[t] += (f[t - 1] * w.detach().tanh()).to(f.dtype)
        f[t, 0] = f[t, 0] + x[t, 1].detach() * 3
    return f


@form
def an_entry_that_one_step_predicts_and_the_next_corrects(x, w):
    f = torch.zeros_like(x)
    for t in range(len(x) - 1):
        f[t] = cell(f[t].clone(), x[t], w)
        f[t + 1] = f[t].clone() * w
    return f


@form
def frames_that_overlap_and_add_backwards(x, w):
    f, h = x * 1, x[0]
    for t in range(len(x) - 3, 3, -1):
        h = cell(h, f[t + 2] + f[t - 4], w)
        f[t] += h
        f[t - 3, 0] -= h[1] ** 2
    return f


@form(verdicts="plain")
def a_view_of_an_entry_that_a_later_step_writes_to(x, w):
    f = torch.zeros_like(x)
    h = f[1]
    for t in range(1, len(x) - 1):
        f[t] += x[t]
        f[t + 1] = h * 0.5
        h = f[t + 1]
    return f


@form
def a_tensor_that_grows_and_is_read_at_several_lags(x, w):
    past = x.transpose(0, 1).repeat(1, 4, 1)
    for frame in x:
        guess = torch.cat([past, frame[:, None]], 1)
        new = cell(guess[:, -3:].sum(1), guess[:, -75] + past[:, -9:-7].mean(1), w)
        past = torch.cat([past, new[:, None], frame[:, None]], dim=1)
    return past


@form
def a_season_that_is_too_long_to_carry(x, w):
    x = x.repeat(9, 1, 1)
    seasons, levels = [*x[:70]], x * 1
    for t in range(66, len(x)):
        levels[t] = cell(levels[t - 1] + levels[t - 66], seasons[t - 66], w)
        seasons.append(x[t] - levels[t] * 0.5)
    return levels, torch.stack(seasons)


@form
def indices_in_lists(x, w):
    h, out, x = x[0, :, None], torch.zeros_like(x).transpose(0, 1), x.transpose(0, 1)
    for t in range(x.shape[1]):
        (frame := x[:, [t]]).mul_(2)  # which is a copy
        pair = x[[0, 1], [t - 1, t]] + torch.select(x, dim=1, index=t)
        h = cell(h, frame + pair[:, None] + h[..., [t % 3, 0, t // 9]], w)
        out[:, [t]] = h
    return out, x


@form
def tensors_that_grow_by_hstack_and_vstack(x, w):
    wide, tall = x[0], x[0]
    for frame in x:
        wide = torch.hstack([wide, cell(wide[:, -3:], frame, w)])
        tall = torch.vstack((tall, wide[0, -3:]))
    return wide, tall


@form
def a_list_whose_stack_takes_its_name(x, w):
    h, hs, kept = x[0], [], []
    for frame in x:
        h = cell(h, frame, w)
        hs.append(h)
        kept.append(2 * h)
    hs = torch.stack(hs)
    if len(x) < 5:
        kept = torch.stack(kept)
    return {"hs": hs}, kept


class Solver(torch.nn.Module):
    def __init__(self, slope, times):
        super().__init__()
        self.slope, self.times, self.calls = slope, times, 0

    def forward(self, y, wanted):
        path, j = y.new_zeros(len(wanted), *y.shape), 0
        for before, now in zip(self.times[:-1], self.times[1:], strict=True):
            y, self.calls = y + (now - before) * self.slope(y), self.calls + 1
            while j < len(wanted) and now >= wanted[j]:
                path[j] = y
                j += 1
        return path, j, self.calls


@form(verdicts="fused fused")
def a_solver_whose_counter_advances_by_a_test_of_tensors(x, w):
    times = torch.arange(2 * len(x), dtype=x.dtype) / 8
    return Solver(lambda y: cell(y, x[1], w), times)(x[0], torch.cat([times[1:15], times[-2:]]))


@form
def an_output_made_at_the_first_step(x, w):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, x[t], w)
        if t == 0:
            out = h.new_zeros(len(h), len(x), 2, h.shape[1], dtype=torch.float32)
        out[:, t, 1] = h
    return out


@form
def a_variable_that_is_a_view_of_the_output(x, w):
    out, h = torch.zeros_like(x), x[0]
    for t in range(len(x)):
        out[t] = 0.5 * h + x[t] * w
        h = out[t]
    return out, h


@form
def a_window_of_the_output(x, w):
    y = torch.zeros_like(x)
    for t in range(3, len(x)):
        y[t : t + 1] = 0.2 * y[t - 3 : t].sum(0) + x[t - 2 : t + 1].mean(0) * w
    return y


@form
def outputs_in_chunks(x, w):
    y, h = torch.empty_like(x), x[:2]
    for start in range(0, len(x), 2):
        y[start : min(start + 2, len(x))] = h = cell(h, x[start : start + 2], w)
    return y


@form
def a_list_that_is_filled_in_place(x, w):
    hs = [x[0]] + [None] * len(x)
    for t in range(len(x)):
        hs[t + 1] = cell(hs[t], x[t], w)
    return hs


@form
def a_list_that_grows_at_its_front(x, w):
    hs = [x[0]]
    for frame in x:
        hs.insert(0, cell(hs[0], frame, w))
    return hs


@form
def a_tuple_that_grows(x, w):
    hs = start = (x[0],)
    for frame in x:
        hs += (cell(hs[-1], frame, w),)
    return hs, start


@form
def a_list_that_is_stacked_in_parts(x, w):
    hs = [x[0]]
    for frame in x:
        hs.append(cell(hs[-1], frame, w))
    return torch.stack(hs[1:], -1), torch.cat(hs[::-1], dim=1), torch.cat(hs[5:-7]), hs[-1], hs[9]


@form
def a_tensor_that_grows_and_is_read_at_its_end(x, w):
    hs = x[0][:, None]
    while hs.size(1) < len(x):
        hs = torch.cat([hs, cell(hs[:, -1:], x[hs.shape[1]][:, None], w)], dim=1)
    return hs


@form
def a_list_of_the_inputs(x, w):
    h, seen, x = x[0], [], x * 1
    for t in range(len(x)):
        h = h * 0.5 + x[t]
        seen.append(x[t])
    x.mul_(2)
    return h, torch.stack(seen)


# What must stay plain


@form(verdicts="plain")
def a_list_whose_length_is_read_unseen(x, w):
    hs = [x[0]]
    for frame in x:
        hs.append(cell(hs[-1], frame / hs.__len__(), w))
    return hs


@form(verdicts="plain")
def a_sum_of_all_that_is_filled(x, w):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = cell(out.sum(0), x[t], w)
    return out


@form(verdicts="plain")
def two_buffers_that_are_swapped(x, w):
    a, b = x[0] * 1, x[1] * 1
    first = a
    for frame in x:
        a += frame * w
        a, b = b, a
    return a, b, first


@form(verdicts="plain")
def lambdas_that_capture_the_index(x, w):
    h, readers = x[0], []
    for t in range(len(x)):
        h = cell(h, x[t], w)
        readers.append(lambda t=t: t)
    return h, readers[7]()


@form(verdicts="plain")
def an_iterator_that_the_body_advances(x, w):
    h, frames = x[0], iter(x.unbind())
    for frame in frames:
        h = cell(h, frame * next(frames), w)
    return h


@form(verdicts="plain")
def an_identity_that_only_one_step_has(x, w):
    start = h = before = x[0]
    for frame in x:
        before, h = h, cell(h, frame * (2 if before is start else 1), w)
    return h


@pytest.mark.parametrize("name", FORMS)
def test_a_loop_means_what_it_says(name):
    check(*FORMS[name])


def test_a_list_whose_stack_takes_its_name_stays_whole():
    with always_paying(), patch.object(elements, "entries_of", wraps=elements.entries_of) as made:
        fuse(a_list_whose_stack_takes_its_name)(*arguments())
    assert made.call_count == 1  # for the other list


def test_work_that_a_choice_drops_cannot_spoil_the_gradient():
    def skips_gaps(x, w):
        is_observed = [t * t % 7 < 3 for t in range(len(x))]
        h, x = x[0], x.where(torch.tensor(is_observed)[:, None, None], torch.nan)
        for t in range(len(x)):
            updated = cell(h, x[t], w)
            h = updated if is_observed[t] else x[0]
        return h

    def drops_an_infinite_slope(x, w):
        h = x[0]
        for t in range(len(x)):
            root = (w * w * (t * t % 7)).sqrt()
            h = cell(h, x[t] + (root if t * t % 7 else w), w)
        return h

    for function in (skips_gaps, drops_an_infinite_slope):
        check(function, None)


def test_the_report_counts_the_steps_of_a_while_loop():
    assert " 20 steps, " in check(while_a_counter_is_low)

    def leaves_by_return(x, w):
        h, t = x[0], 0
        while True:
            h, t = cell(h, x[t], w), t + 1
            if t == len(x):
                return h

    assert " 20 steps, " in check(leaves_by_return)
