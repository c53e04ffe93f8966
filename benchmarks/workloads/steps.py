"""The models of `written`, ported to `scan` by hand. Each step keeps the original's operations.

A port takes `scan`, the model and the model's arguments, and returns what the model does.
"""

import random
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from .written import Neuron

PORTS: dict[str, Callable] = {}
"""By the name of the model's builder."""


def port(function):
    PORTS[function.__name__] = function
    return function


@port
def tagger(scan, model, scores, tags, mask):
    moves, rows = model.moves, torch.arange(tags.shape[1])

    def partition(alpha, x):
        score, real = x
        summed = (alpha[:, :, None] + moves).logsumexp(1) + score
        return torch.where(real[:, None], summed, alpha), None

    def gold(total, x):
        score, before, tag, real = x
        return total + (moves[before, tag] + score[rows, tag]) * real, None

    def best(best, score):
        best, pointer = (best[:, :, None] + moves).max(1)
        return best + score, pointer

    def back(tag, pointer):
        return (tag := pointer.gather(1, tag[:, None])[:, 0]), tag

    alpha, _ = scan(partition, scores[0], (scores[1:], mask[1:]))
    total, _ = scan(gold, scores[0, rows, tags[0]], (scores[1:], tags[:-1], tags[1:], mask[1:]))
    with torch.no_grad():
        last, pointers = scan(best, scores[0], scores[1:])
        _, path = scan(back, last := last.argmax(1), pointers, reverse=True)
    return (alpha.logsumexp(1) - total).mean(), torch.cat([path, last[None]])


@port
def catchment(scan, model, weather):
    def step(stores, x):
        (snow, soil), (weather, (melt, soak, drain)) = stores, x
        rain, cold = weather[:, 0].abs(), weather[:, 1] < 0
        melt = melt * snow
        melt[cold] = 0
        snow = snow - melt + rain * cold
        soil = soil + (melt + rain * ~cold) * soak
        out = drain * soil
        soil = soil - out
        return (snow, soil), (out, snow, soil)

    start = weather.new_zeros(len(weather)), weather.new_ones(len(weather))
    rates = model.rates(weather).sigmoid().unbind(-1)
    _, (flow, snow, soil) = scan(step, start, (weather, rates), dim=1)
    return flow[..., None], snow, soil


@port
def advantages(scan, _, rewards, values, ends, last_value, discount=0.99, trace=0.95):
    def step(running, x):
        reward, value, following, end = x
        running = reward + discount * (1.0 - end) * (following + trace * running) - value
        return running, running

    xs = rewards, values, torch.cat([values[1:], last_value[None]]), ends
    return scan(step, torch.zeros_like(last_value), xs, reverse=True)[1] + values


@port
def policy(scan, model, features, starts):
    def step(state, x):
        feature, start = x
        keep = (~start).view(1, -1, 1)
        output, state = model.memory(feature[None], (state[0] * keep, state[1] * keep))
        return state, output

    state, seen = scan(
        step, (features.new_zeros(1, features.size(1), 128),) * 2, (features, starts)
    )
    return seen.flatten(0, 1), state


@port
def stack(scan, model, x):
    def step(states, below):
        states = list(states)
        for depth, cell in enumerate(model.cells):
            states[depth] = cell(below, states[depth])
            below = states[depth][0]
        return states, model.head(below)

    return scan(step, [(x.new_zeros(len(x), 64),) * 2] * 2, x, dim=1)[1]


@port
def resonator(scan, model, x):
    def step(past, window):
        y = window @ model.b - model.a[0] * past[0] - model.a[1] * past[1]
        return (y, past[0]), y

    _, ys = scan(step, (x.new_zeros(len(x)),) * 2, x.unfold(1, 3, 1), dim=1)
    return F.pad(ys, (2, 0))


@port
def pendulum(scan, model, start, steps, dt=0.01):
    def step(y, x):
        push, clock = x
        for _ in range(2):
            y = y + dt / 2 * (model.force(y) + push - clock * y)
        return y, y

    clocks = torch.arange(steps, dtype=start.dtype) * dt
    return torch.cat([start[None], scan(step, start, (clocks.sin(), clocks))[1]])


@port
def world_model(scan, model, actions, seen):
    def step(state, x):
        return (state := model.observe(state, *x)), state

    start = {"memory": seen.new_zeros(seen.size(1), 96), "belief": seen.new_zeros(seen.size(1), 16)}
    return scan(step, start, (actions, seen))[1]


@port
def forecaster(scan, model, window, future):
    def step(carry, x):
        (window, loss), (truth, discount) = carry, x
        guess = model.net(window)
        window = torch.cat([window[:, 1:], guess], 1)
        loss = loss + discount * F.mse_loss(guess[:, 0], truth)
        return (window, loss), (guess, (guess[:, 0] - truth).abs().mean())

    discounts = 0.99 ** torch.arange(future.size(1), dtype=future.dtype)
    (_, loss), ys = scan(step, (window, future.new_zeros(())), (future.T, discounts))
    return loss / future.size(1), *ys


@port
def translator(scan, model, memory, target):
    def step(carry, x):
        (word, hidden), (truth, is_forced) = carry, x
        focus = (memory @ hidden[:, :, None]).softmax(1)
        hidden = model.cell(torch.cat([model.embed(word), (focus * memory).sum(1)], 1), hidden)
        scores = model.out(hidden)
        return (torch.where(is_forced, truth, scores.argmax(1)), hidden), scores

    forced = torch.tensor([random.random() < 0.5 for _ in target[1:]])
    _, logits = scan(step, (target[0], memory.mean(1)), (target[1:], forced))
    return F.pad(logits, (0, 0, 0, 0, 1, 0))


@port
@torch.no_grad()
def writer(scan, model, hidden, budget):
    def step(carry, _):
        hidden, word, budget, ended = carry
        hidden = model.cell(model.embed(word), hidden)
        word = model.out(hidden).argmax(-1).masked_fill(ended, 0)
        budget = budget - 1 - word % 2
        return (hidden, word, budget, ended | (budget <= 0)), word

    first = torch.zeros_like(budget)
    start, until = (hidden, first, budget, first.bool()), lambda carry: carry[-1].all()
    return F.pad(scan(step, start, length=100_000, dim=1, until=until)[1], (1, 0))


@port
def speaker(scan, model, text, frames):
    keys = model.key(text)

    def step(carry, frame):
        state, context, focus, covered = carry
        state = model.cell(torch.cat([frame, context], 1), state)
        place = model.where(torch.stack([focus, covered], 1)).transpose(1, 2)
        focus = model.energy((model.query(state[0])[:, None] + place + keys).tanh())
        focus = focus[..., 0].softmax(1)
        context = torch.bmm(focus[:, None], text)[:, 0]
        spoken = model.frame(torch.cat([state[0], context], 1))
        return (state, context, focus, covered + focus), (spoken, focus)

    state, focus = text.new_zeros(len(text), 128), text.new_zeros(text.shape[:2])
    carry, ys = scan(step, ((state, state), text.new_zeros(len(text), 64), focus, focus), frames)
    return *ys, carry[-1]


@port
def spiking_eye(scan, model, events):
    for layer in model.net:
        if isinstance(layer, Neuron):
            layer.potential = 0.0
    none = events.new_zeros(events.size(1), 10)
    count, _ = scan(lambda count, frame: (count + model.net(frame), None), none, events)
    return count / len(events), model.net[1].running_mean.clone()


@port
def nowcaster(scan, model, video):
    def step(gates, state, frame):
        i, f, o, g = gates(torch.cat([frame, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    for gates in model.gates:
        start = (video.new_zeros(len(video), 8, *video.shape[-2:]),) * 2
        _, video = scan(partial(step, gates), start, video, dim=1)
    return video


@port
@torch.no_grad()
def beam(scan, model, hidden, steps):
    batch, beams, _ = hidden.shape

    def step(carry, _):
        hidden, score, word = carry
        hidden = model.cell(model.embed(word).flatten(0, 1), hidden.flatten(0, 1))
        hidden = hidden.view(batch, beams, -1)
        scores = score[..., None] + model.out(hidden).log_softmax(-1)
        score, choice = scores.flatten(1).topk(beams)
        parent, word = choice // 60, choice % 60
        hidden = hidden.gather(1, parent[..., None].expand_as(hidden))
        return (hidden, score, word), (parent, word)

    score = hidden.new_zeros(batch, beams)
    (_, score, _), ys = scan(step, (hidden, score, score.long()), length=steps)
    return score, *ys
