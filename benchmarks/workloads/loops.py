"""Time loops as people write them in PyTorch, each at a size that is usual in its field.

The steps are ordinary on purpose: the compiler meets them as they are.
"""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten


class Loop(NamedTuple):
    step: Callable  # (carry, x) -> (carry, y)
    init: Any
    xs: Any
    trained: list  # the tensors whose gradients are wanted; none means no_grad
    options: Mapping = MappingProxyType({})  # scan's keywords
    random: bool = False  # compare in distribution, not by value


LOOPS: dict[str, Callable[..., Loop]] = {}


def loop(build):
    LOOPS[build.__name__] = build
    return build


def leaf(*shape, scale=1.0, shift=0.0):
    return (torch.randn(*shape) * scale + shift).requires_grad_()


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + 25 * ctx.saved_tensors[0].abs()) ** 2


@loop
def spiking(steps=100, batch=64, width=256):
    decay, xs = leaf(width, scale=0.02, shift=0.9), leaf(steps, batch, width)

    def step(v, current):
        v = decay.clamp(0, 1) * v + current
        spike = Spike.apply(v - 1)
        return v - spike.detach(), spike

    return Loop(step, torch.zeros(batch, width), xs, [decay, xs])


@loop
def policy_lstm(steps=128, batch=8, width=128):
    cell, xs = nn.LSTMCell(64, width), leaf(steps, batch, 64)
    done = torch.rand(steps, batch) < 0.03

    def step(state, x):
        keep = (~x["done"]).unsqueeze(1)
        h, c = cell(x["seen"], (state[0] * keep, state[1] * keep))
        return (h, c), h

    init = torch.zeros(batch, width), torch.zeros(batch, width)
    return Loop(step, init, {"seen": xs, "done": done}, [xs, *cell.parameters()])


@loop
def advantages(steps=2048, batch=8):
    def step(later, x):
        delta, done = x
        later = delta + 0.99 * 0.95 * (1 - done) * later
        return later, later

    done = (torch.rand(steps, batch) < 0.01).to(torch.get_default_dtype())
    return Loop(step, torch.zeros(batch), (torch.randn(steps, batch), done), [], {"reverse": True})


@loop
def slstm(steps=256, batch=8, heads=4, width=32):
    recurrent = leaf(heads, width, 4 * width, scale=width**-0.5)
    xs = leaf(steps, batch, heads, 4 * width)

    def step(state, x):
        h, c, n, m = state
        i, f, z, o = (x + torch.einsum("bhi,hio->bho", h, recurrent)).chunk(4, -1)
        top = torch.maximum(F.logsigmoid(f) + m, i)
        i, f = torch.exp(i - top), torch.exp(F.logsigmoid(f) + m - top)
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        return (h, c, n, top), h

    init = tuple(torch.zeros(batch, heads, width) for _ in range(4))
    return Loop(step, init, xs, [recurrent, xs])


@loop
def zoneout_lstm(steps=200, batch=16, width=128):
    cell, xs = nn.LSTMCell(width, width), leaf(steps, batch, width)

    def step(state, x):
        h, c = cell(x, (F.dropout(state[0], 0.2), state[1]))
        c = torch.where(torch.rand_like(c) < 0.1, state[1], c)
        return (h, c), h

    init = torch.zeros(batch, width), torch.zeros(batch, width)
    return Loop(step, init, xs, [xs, *cell.parameters()], random=True)


@loop
def world_model(steps=64, batch=16, width=128, groups=16, classes=16):
    latent = groups * classes
    enter = nn.Sequential(nn.Linear(latent + 6, width), nn.LayerNorm(width), nn.SiLU())
    cell = nn.GRUCell(width, width)
    posterior = nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, latent))
    seen = leaf(steps, batch, width)

    def step(state, x):
        h = cell(enter(torch.cat([state["z"].flatten(1), x[0]], -1)), state["h"])
        logits = posterior(torch.cat([h, x[1]], -1)).view(-1, groups, classes)
        z = torch.distributions.OneHotCategoricalStraightThrough(logits=logits).rsample()
        return {"h": h, "z": z}, (h, logits, z)

    init = {"h": torch.zeros(batch, width), "z": torch.zeros(batch, groups, classes)}
    weights = [p for module in (enter, cell, posterior) for p in module.parameters()]
    return Loop(step, init, (torch.randn(steps, batch, 6), seen), [seen, *weights], random=True)


@loop
def liquid(steps=48, batch=16, width=32):
    middle, slope = leaf(width, width, scale=0.2), leaf(width, width, shift=4)
    weight, reversal = leaf(width, width), leaf(width, width)
    xs = leaf(steps, batch, width)

    def step(v, x):
        for _ in range(6):
            open_ = F.softplus(weight) * torch.sigmoid(slope * (v.unsqueeze(-1) - middle))
            v = (3 * v + (open_ * reversal).sum(1) + x) / (3 + open_.sum(1))
        return v, v

    return Loop(step, torch.zeros(batch, width), xs, [middle, slope, weight, reversal, xs])


@loop
def kalman(steps=500, batch=32):
    move = (0.95 * torch.eye(4) + 0.02 * torch.randn(4, 4)).requires_grad_()
    look, noise = leaf(2, 4), leaf(6, scale=0.1, shift=-1)

    def step(state, seen):
        mean, cov = state[0] @ move.T, move @ state[1] @ move.T + torch.diag(noise[:4].exp())
        error = (seen - mean @ look.T).unsqueeze(-1)
        spread = look @ cov @ look.T + torch.diag(noise[4:].exp())
        gain = torch.linalg.solve(spread, look @ cov).mT
        score = torch.logdet(spread) + (error.mT @ torch.linalg.inv(spread) @ error).flatten()
        return (mean + (gain @ error).squeeze(-1), cov - gain @ look @ cov), score

    init = torch.zeros(batch, 4), torch.eye(4).expand(batch, 4, 4)
    return Loop(step, init, torch.randn(steps, batch, 2), [move, look, noise])


@loop
def crf(steps=100, batch=32, tags=17):
    transitions, xs = leaf(tags, tags), leaf(steps, batch, tags)

    def step(score, emitted):
        return torch.logsumexp(score.unsqueeze(2) + transitions, dim=1) + emitted, None

    return Loop(step, torch.zeros(batch, tags), xs, [transitions, xs])


@loop
def viterbi(steps=100, batch=32, tags=17):
    transitions = torch.randn(tags, tags)

    def step(score, emitted):
        best, came_from = (score.unsqueeze(2) + transitions).max(dim=1)
        return best + emitted, came_from

    return Loop(step, torch.zeros(batch, tags), torch.randn(steps, batch, tags), [])


@loop
def backtrace(steps=100, batch=32, tags=17):
    def step(tag, came_from):
        return came_from.gather(1, tag[:, None])[:, 0], tag

    init, xs = torch.randint(tags, (batch,)), torch.randint(tags, (steps, batch, tags))
    return Loop(step, init, xs, [], {"reverse": True})


@loop
def biquad(steps=8000, batch=4):
    b, a, xs = leaf(3, scale=0.3), torch.tensor([-1.2, 0.5], requires_grad=True), leaf(steps, batch)

    def step(state, x):
        y = b[0] * x + state[0]
        return (b[1] * x - a[0] * y + state[1], b[2] * x - a[1] * y), y

    return Loop(step, (torch.zeros(batch), torch.zeros(batch)), xs, [a, b, xs])


@loop
def buckets(steps=730, batch=100):
    capacity, shape, drain = (
        leaf(batch, scale=10, shift=200),
        leaf(batch, scale=0.2, shift=2),
        leaf(batch),
    )
    weather = torch.rand(steps, batch, 3) * torch.tensor([10.0, 30.0, 3.0]) - torch.tensor(
        [0.0, 10.0, 0.0]
    )

    def step(state, day):
        (snow, soil, ground), (rain, heat, thirst) = state, day.unbind(-1)
        snow = snow + rain * (heat < 0)
        melt = torch.minimum(snow, 3 * heat.clamp(min=0))
        water = rain * (heat >= 0) + melt
        runoff = water * ((soil / capacity) ** shape).clamp(max=1)
        soil = (soil + water - runoff - thirst * soil / capacity).clamp(min=1e-3)
        flow = drain.sigmoid() * (ground + runoff)
        return (snow - melt, soil, ground + runoff - flow), flow

    init = torch.zeros(batch), torch.full((batch,), 50.0), torch.zeros(batch)
    return Loop(step, init, weather, [capacity, shape, drain])


@loop
def selective_scan(steps=256, batch=4, width=128, modes=16):
    rates = leaf(width, modes, scale=0.3)
    xs = [leaf(steps, batch, size) for size in (width, width, modes, modes)]

    def step(h, x):
        u, delta, write, read = x
        delta = F.softplus(delta).unsqueeze(-1)
        h = torch.exp(-delta * rates.exp()) * h + delta * write.unsqueeze(1) * u.unsqueeze(-1)
        return h, torch.einsum("bdn,bn->bd", h, read)

    return Loop(step, torch.zeros(batch, width, modes), xs, [rates, *xs])


@loop
def delta_rule(steps=256, batch=4, heads=4, width=32):
    xs = [leaf(steps, batch, heads, size) for size in (width, width, width, 1)]

    def step(memory, x):
        query, key, value, rate = x[0], F.normalize(x[1], dim=-1), x[2], x[3].sigmoid()
        error = value - (memory @ key.unsqueeze(-1)).squeeze(-1)
        memory = memory + torch.einsum("bhv,bhk->bhvk", rate * error, key)
        return memory, torch.einsum("bhvk,bhk->bhv", memory, query)

    return Loop(step, torch.zeros(batch, heads, width, width), xs, xs)


@loop
def attention_decoder(steps=40, batch=16, source=50, width=64):
    cell, ask = nn.GRUCell(2 * width, width), nn.Linear(width, width)
    memory, xs = leaf(batch, source, width), leaf(steps, batch, width)
    padding = torch.arange(source) >= torch.randint(source // 2, source + 1, (batch, 1))

    def step(h, x):
        scores = torch.bmm(memory, ask(h).unsqueeze(2)).squeeze(2) / math.sqrt(width)
        weights = scores.masked_fill(padding, -math.inf).softmax(-1)
        h = cell(torch.cat([x, torch.bmm(weights.unsqueeze(1), memory).squeeze(1)], 1), h)
        return h, (h, weights)

    return Loop(
        step, torch.zeros(batch, width), xs, [memory, xs, *cell.parameters(), *ask.parameters()]
    )


@loop
def runge_kutta(steps=200, batch=20):
    field, start = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2)), leaf(batch, 2)

    def step(y, _, dt=0.02):
        a = field(y)
        b = field(y + dt / 2 * a)
        c = field(y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + field(y + dt * c))
        return y, y

    return Loop(step, start, None, [start, *field.parameters()], {"length": steps})


@loop
def greedy_text(steps=500, batch=1, width=128, tokens=100):
    embed, cell, score = nn.Embedding(tokens, 64), nn.GRUCell(64, width), nn.Linear(width, tokens)

    def step(state, _):
        h = cell(embed(state[0]), state[1])
        token = score(h).argmax(-1)
        return (token, h), token

    init = torch.zeros(batch, dtype=torch.long), torch.zeros(batch, width)
    return Loop(step, init, None, [], {"length": steps})


# The speed over the plain loop that is wanted on two cores.
TARGETS = {
    "spiking": 14,
    "policy_lstm": 10,
    "advantages": 80,
    "slstm": 15,
    "zoneout_lstm": 4,
    "world_model": 3,
    "liquid": 5,
    "kalman": 50,
    "crf": 5,
    "viterbi": 5,
    "backtrace": 4,
    "biquad": 1500,
    "buckets": 70,
    "selective_scan": 8,
    "delta_rule": 12,
    "attention_decoder": 6,
    "runge_kutta": 25,
    "greedy_text": 8,
}


def plain_scan(step, init, xs, *, length=None, reverse=False):
    """The loop that one would write, and the meaning of `scan`."""
    leaves, tree = tree_flatten(xs)
    items = (
        [None] * length
        if xs is None
        else [tree_unflatten(x, tree) for x in zip(*leaves, strict=True)]
    )
    carry, ys = init, []
    for x in reversed(items) if reverse else items:
        carry, y = step(carry, x)
        ys.append(y)
    ys = ys[::-1] if reverse else ys
    return carry, tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *ys)


def run(scan, case):
    """Every result, then every gradient."""
    with torch.set_grad_enabled(bool(case.trained)):
        results = scan(case.step, case.init, case.xs, **case.options)
    results = [t for t in tree_leaves(results) if t is not None]
    if not case.trained:
        return results
    scored = [t for t in results if t.requires_grad]
    # Any cotangent but a constant one would do. This one costs little.
    cotangents = [t.detach().cos() for t in scored]
    return [*results, *torch.autograd.grad(scored, case.trained, cotangents)]


def assert_agrees(results, case):
    """Fail unless these are the plain loop's results, as far as a long loop in float32 can tell."""
    for found, expected in zip(results, run(plain_scan, case), strict=True):
        assert found.shape == expected.shape
        gap, size = ((x.detach().double().norm()) for x in (found - expected, expected))
        assert gap.isfinite() if case.random else gap <= 0.02 * size.clamp(min=1)


def error(scan, build):
    """The largest relative error in float64, or for a random loop a mean's in standard errors."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    case = build(steps=12, batch=5)

    def sizes(how):
        return torch.stack([t.detach().square().mean() for t in run(how, case)])

    try:
        if not case.random:
            pairs = zip(run(scan, case), run(plain_scan, case), strict=True)
            gaps = [(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs]
            return float(torch.stack(gaps).detach().max())
        a, b = (torch.stack([sizes(how) for _ in range(100)]) for how in (scan, plain_scan))
        spread = ((a.var(0) + b.var(0)) / 100 + 1e-20).sqrt()
        return float(((a.mean(0) - b.mean(0)).abs() / spread).max())
    finally:
        torch.set_default_dtype(torch.float32)


GPU_ORDER = ["spiking", "slstm", "policy_lstm", "selective_scan", "crf", "advantages"]
GPU_ORDER += [name for name in LOOPS if name not in GPU_ORDER]
"""Each way of running a loop on a GPU comes early, in case the time runs out."""
