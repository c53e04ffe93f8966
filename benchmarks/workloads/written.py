"""Sixteen models whose time loops are written as people publish them, for `torchnerv.fuse`.

Each builder returns a module or a function, and its arguments. The loops have the forms of
published code for tagging, hydrology, reinforcement learning, spiking, speech and forecasting.
"""

import copy
import math
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves


class Tagger(nn.Module):
    """Loops in private methods: neighbours by index, a running sum, and a list walked back."""

    def __init__(self, tags):
        super().__init__()
        self.moves = nn.Parameter(torch.randn(tags, tags) * 0.1)

    def forward(self, scores, tags, mask):
        return (self._partition(scores, mask) - self._gold(scores, tags, mask)).mean(), self._best(
            scores.detach()
        )

    def _gold(self, scores, tags, mask):
        rows = torch.arange(tags.shape[1])
        total = scores[0, rows, tags[0]].clone()
        for t in range(1, len(tags)):
            total += (self.moves[tags[t - 1], tags[t]] + scores[t, rows, tags[t]]) * mask[t]
        return total

    def _partition(self, scores, mask):
        alpha = scores[0]
        for score, real in zip(scores[1:], mask[1:]):
            alpha = torch.where(
                real[:, None], (alpha[:, :, None] + self.moves).logsumexp(1) + score, alpha
            )
        return alpha.logsumexp(1)

    @torch.no_grad()
    def _best(self, scores):
        best, pointers = scores[0], []
        for t in range(1, scores.size(0)):
            best, pointer = (best[:, :, None] + self.moves).max(1)
            best = best + scores[t]
            pointers.append(pointer)
        path = [best.argmax(1)]
        for pointer in reversed(pointers):
            path.append(pointer.gather(1, path[-1][:, None])[:, 0])
        return torch.stack(path[::-1])


def tagger(steps=100, batch=32):
    mask = torch.arange(steps)[:, None] < torch.randint(1, steps + 1, [batch])
    return Tagger(17), (
        torch.randn(steps, batch, 17, requires_grad=True),
        torch.randint(17, (steps, batch)),
        mask,
    )


class Catchment(nn.Module):
    """Inputs in a dict, outputs written into tensors that were made beforehand, a masked write."""

    def __init__(self):
        super().__init__()
        self.rates = nn.Linear(2, 3)

    def forward(self, weather):
        batch, days, _ = weather.shape
        rates = dict(zip(("melt", "soak", "drain"), self.rates(weather).sigmoid().unbind(-1)))
        stores = {name: weather.new_zeros(batch, days) for name in ("snow", "soil")}
        flow, snow, soil = (
            weather.new_zeros(batch, days, 1),
            weather.new_zeros(batch),
            weather.new_ones(batch),
        )
        for day in range(days):
            rain, cold = weather[:, day, 0].abs(), weather[:, day, 1] < 0
            melt = rates["melt"][:, day] * snow
            melt[cold] = 0
            snow = snow - melt + rain * cold
            soil = soil + (melt + rain * ~cold) * rates["soak"][:, day]
            flow[:, day, 0] = out = rates["drain"][:, day] * soil
            soil = soil - out
            stores["snow"][:, day], stores["soil"][:, day] = snow, soil
        return flow, stores


def catchment(steps=365, batch=128):
    return Catchment(), (torch.randn(batch, steps, 2),)


def returns_to_go(rewards, values, ends, last_value, discount=0.99, trace=0.95):
    """Backwards, with a special first step, the next step by index, and a number as first carry."""
    gains, running = torch.empty_like(rewards), 0
    for t in reversed(range(len(rewards))):
        following = last_value if t == len(rewards) - 1 else values[t + 1]
        alive = 1.0 - ends[t]
        running = rewards[t] + discount * alive * (following + trace * running) - values[t]
        gains[t] = running
    return gains + values


def advantages(steps=1024, batch=16):
    ends = (torch.rand(steps, batch) < 0.02).to(torch.get_default_dtype())
    return returns_to_go, (
        torch.randn(steps, batch),
        torch.randn(steps, batch),
        ends,
        torch.randn(batch),
    )


class Policy(nn.Module):
    """torch's own layer, one step at a time, with its state of [layers, B, width]."""

    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(64, 128)

    def forward(self, features, starts):
        state, seen = (features.new_zeros(1, features.size(1), 128),) * 2, []
        for feature, start in zip(features, starts):
            keep = (~start).view(1, -1, 1)
            output, state = self.memory(feature[None], (state[0] * keep, state[1] * keep))
            seen += [output]
        return torch.cat(seen), state


def policy(steps=128, batch=8):
    return Policy(), (torch.randn(steps, batch, 64), torch.rand(steps, batch) < 0.03)


class Stack(nn.Module):
    """A loop over layers inside the loop over time, with a list of states that start as None."""

    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(20, 64), nn.LSTMCell(64, 64)])
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        states, outputs = [None] * len(self.cells), []
        for frame in x.split(1, dim=1):
            below = frame.squeeze(1)
            for depth, cell in enumerate(self.cells):
                states[depth] = cell(below, states[depth])
                below = states[depth][0]
            outputs.append(self.head(below).unsqueeze(1))
        return torch.cat(outputs, dim=1)


def stack(steps=200, batch=16):
    return Stack(), (torch.randn(batch, steps, 20),)


class Resonator(nn.Module):
    """It reads its own earlier outputs, and a window of the input."""

    def __init__(self):
        super().__init__()
        self.b, self.a = (
            nn.Parameter(torch.tensor([0.2, 0.3, 0.2])),
            nn.Parameter(torch.tensor([-0.9, 0.4])),
        )

    def forward(self, x):
        ys = [torch.zeros_like(x[:, 0])] * 2
        for n in range(2, x.shape[-1]):
            ys.append(x[:, n - 2 : n + 1] @ self.b - self.a[0] * ys[-1] - self.a[1] * ys[n - 2])
        return torch.stack(ys, -1)


def resonator(steps=4000, batch=8):
    return Resonator(), (torch.randn(batch, steps),)


class Pendulum(nn.Module):
    """The index in arithmetic, a Python number as a clock, and a short loop within each step."""

    def __init__(self):
        super().__init__()
        self.force = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, y, steps, dt=0.01):
        path, clock = [y], 0.0
        for i in range(steps):
            for _ in range(2):
                y = y + dt / 2 * (self.force(y) + math.sin(i * dt) - clock * y)
            clock += dt
            path.append(y)
        return torch.stack(path)


def pendulum(steps=200, batch=32):
    return Pendulum(), (torch.randn(batch, 2), steps)


def unroll(advance, sequences, state):
    """Knows nothing of the model. Its results grow by `cat`, and the first step starts them."""
    history = None
    for t in range(sequences[0].shape[0]):
        state = advance(state, *[sequence[t] for sequence in sequences])
        if history is None:
            history = {key: value[None] for key, value in state.items()}
        else:
            for key in history:
                history[key] = torch.cat([history[key], state[key][None]])
    return history


class WorldModel(nn.Module):
    """The loop is in a helper, outside the module, and the state is a dict."""

    def __init__(self):
        super().__init__()
        self.cell, self.belief = nn.GRUCell(16 + 4, 96), nn.Linear(96 + 32, 16)

    def observe(self, state, action, seen):
        memory = self.cell(torch.cat([state["belief"], action], -1), state["memory"])
        return {"memory": memory, "belief": self.belief(torch.cat([memory, seen], -1)).tanh()}

    def forward(self, actions, seen):
        start = {
            "memory": seen.new_zeros(seen.size(1), 96),
            "belief": seen.new_zeros(seen.size(1), 16),
        }
        return unroll(self.observe, (actions, seen), start)


def world_model(steps=64, batch=16):
    return WorldModel(), (torch.randn(steps, batch, 4), torch.randn(steps, batch, 32))


class Forecaster(nn.Module):
    """A window that slides, and a loss over the batch that is summed in the loop."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, window, future):
        loss, record = 0.0, {"guess": [], "error": []}
        for hour, truth in enumerate(future.unbind(1)):
            guess = self.net(window)
            window = torch.cat([window[:, 1:], guess], 1)
            loss += 0.99**hour * F.mse_loss(guess[:, 0], truth)
            record["guess"].append(guess)
            record["error"].append((guess[:, 0] - truth).abs().mean())
        return loss / future.size(1), {key: torch.stack(values) for key, values in record.items()}


def forecaster(steps=168, batch=32):
    return Forecaster(), (torch.randn(batch, 24), torch.randn(batch, steps))


class Translator(nn.Module):
    """Teacher forcing by Python's generator, a wide output layer, and an assertion."""

    def __init__(self, words=500):
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(words, 64),
            nn.GRUCell(128, 64),
            nn.Linear(64, words),
        )

    def forward(self, memory, target):
        logits = memory.new_zeros(*target.shape, self.out.out_features)
        word, hidden = target[0], memory.mean(1)
        for t in range(1, target.shape[0]):
            focus = (memory @ hidden[:, :, None]).softmax(1)
            assert focus.shape[:2] == memory.shape[:2]
            hidden = self.cell(torch.cat([self.embed(word), (focus * memory).sum(1)], 1), hidden)
            logits[t] = scores = self.out(hidden)
            word = target[t] if random.random() < 0.5 else scores.argmax(1)
        return logits


def translator(steps=50, batch=16):
    return Translator(), (
        torch.randn(batch, 20, 64, requires_grad=True),
        torch.randint(500, (steps, batch)),
    )


class Writer(nn.Module):
    """It stops when every row has ended, which is long before its limit."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(40, 32),
            nn.GRUCell(32, 96),
            nn.Linear(96, 40),
        )

    @torch.no_grad()
    def forward(self, hidden, budget):
        words, ended = (
            [torch.zeros(len(hidden), dtype=torch.long)],
            torch.zeros(len(hidden), dtype=torch.bool),
        )
        while True:
            hidden = self.cell(self.embed(words[-1]), hidden)
            words.append(self.out(hidden).argmax(-1).masked_fill(ended, 0))
            budget = budget - 1 - words[-1] % 2
            ended |= budget <= 0
            if ended.all() or len(words) > 100_000:
                break
        return torch.stack(words, 1)


def writer(steps=300, batch=4):
    return Writer(), (torch.randn(batch, 96), torch.randint(steps, 2 * steps, [batch]))


class Speaker(nn.Module):
    """State in attributes, a `while` on a list's length, and a convolution over the alignment."""

    def __init__(self):
        super().__init__()
        self.cell, self.query, self.frame = (
            nn.LSTMCell(40 + 64, 128),
            nn.Linear(128, 32),
            nn.Linear(128 + 64, 40),
        )
        self.where, self.key, self.energy = (
            nn.Conv1d(2, 32, 15, padding=7),
            nn.Linear(64, 32),
            nn.Linear(32, 1),
        )

    def speak(self, frame):
        self.state = self.cell(torch.cat([frame, self.context], 1), self.state)
        place = self.where(torch.stack([self.focus, self.covered], 1)).transpose(1, 2)
        self.focus = self.energy((self.query(self.state[0])[:, None] + place + self.keys).tanh())[
            ..., 0
        ].softmax(1)
        self.covered += self.focus
        self.context = torch.bmm(self.focus[:, None], self.text)[:, 0]
        return self.frame(torch.cat([self.state[0], self.context], 1))

    def forward(self, text, frames):
        self.text, self.keys, self.state, self.context = (
            text,
            self.key(text),
            None,
            text.new_zeros(len(text), 64),
        )
        self.focus, self.covered = text.new_zeros(text.shape[:2]), text.new_zeros(text.shape[:2])
        spoken, alignments = [], []
        while len(spoken) < len(frames):
            spoken.append(self.speak(frames[len(spoken)]))
            alignments.append(self.focus)
        return torch.stack(spoken), torch.stack(alignments), self.covered


def speaker(steps=200, batch=8):
    return Speaker(), (torch.randn(batch, 50, 64), torch.randn(steps, batch, 40))


class Neuron(nn.Module):
    potential = 0.0

    def forward(self, current):
        self.potential = 0.9 * self.potential + current
        soft = torch.sigmoid(4 * (self.potential - 1))
        spike = soft + ((self.potential > 1).to(soft.dtype) - soft).detach()
        self.potential = self.potential - spike.detach()
        return spike


class SpikingEye(nn.Module):
    """Convolutions, pooling and batch norm between neurons. Only the neurons lie on a cycle."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.MaxPool2d(2), Neuron()),
            *(nn.Conv2d(8, 16, 3, padding=1), nn.AvgPool2d(2), Neuron()),
            *(nn.Flatten(), nn.Linear(16 * 4 * 4, 10), Neuron()),
        )

    def forward(self, events):
        for layer in self.net:
            if isinstance(layer, Neuron):
                layer.potential = 0.0
        count = sum(self.net(frame) for frame in events)
        return count / len(events), self.net[1].running_mean.clone()


def spiking_eye(steps=100, batch=8):
    return SpikingEye(), (torch.randn(steps, batch, 2, 16, 16),)


class Nowcaster(nn.Module):
    """A convolution on the cycle, in a loop over time within one over layers."""

    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList(
            [nn.Conv2d(1 + 8, 32, 3, padding=1), nn.Conv2d(8 + 8, 32, 3, padding=1)]
        )

    def forward(self, video):
        for gates in self.gates:
            h = c = video.new_zeros(len(video), 8, *video.shape[-2:])
            frames = []
            for t in range(video.size(1)):
                i, f, o, g = gates(torch.cat([video[:, t, ...], h], 1)).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
                frames.append(h)
            video = torch.stack(frames, 1)
        return video


def nowcaster(steps=40, batch=4):
    return Nowcaster(), (torch.randn(batch, steps, 1, 16, 16),)


class Beam(nn.Module):
    """`topk` on the cycle, and states that are reordered by it."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(60, 32),
            nn.GRUCell(32, 64),
            nn.Linear(64, 60),
        )

    @torch.no_grad()
    def forward(self, hidden, steps):
        batch, beams, _ = hidden.shape
        score, word, parents, words = (
            hidden.new_zeros(batch, beams),
            torch.zeros(batch, beams, dtype=torch.long),
            [],
            [],
        )
        for _ in range(steps):
            hidden = self.cell(self.embed(word).flatten(0, 1), hidden.flatten(0, 1)).view(
                batch, beams, -1
            )
            score, choice = (
                (score[..., None] + self.out(hidden).log_softmax(-1)).flatten(1).topk(beams)
            )
            parent, word = choice // 60, choice % 60
            hidden = hidden.gather(1, parent[..., None].expand_as(hidden))
            parents.append(parent), words.append(word)
        return score, torch.stack(parents), torch.stack(words)


def beam(steps=60, batch=4):
    return Beam(), (torch.randn(batch, 5, 64), steps)


class Historian(nn.Module):
    """None of these loops can be fused. They must stay right, and as fast."""

    def __init__(self):
        super().__init__()
        self.blocks, self.calls = nn.ModuleList(nn.Linear(16, 16) for _ in range(6)), 0

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x).tanh()
        past, named = x[:1], {}
        for t in range(1, len(x)):
            weights = (past * x[t]).sum(-1, keepdim=True).softmax(0)
            past = torch.cat([past, (weights * past).sum(0, keepdim=True) + x[t]])
        for t in range(len(x)):
            named[f"step {t:03}"] = past[t] * float(x[t].detach().max())
            self.calls += 1
        return named, torch.tensor([t, self.calls])


def historian(steps=60, batch=8):
    return Historian(), (torch.randn(steps, batch, 16),)


TARGETS = {
    tagger: 3,
    catchment: 14,
    advantages: 30,
    policy: 7,
    stack: 7,
    resonator: 60,
    pendulum: 8,
    world_model: 4,
    forecaster: 5,
    translator: 4,
    writer: 7,
    speaker: 5,
    spiking_eye: 3,
    nowcaster: 1.3,
    beam: 3,
    historian: 0.9,
}
"""For each builder, the speed over the original, forward and backward, on two cores."""

MODELS = {build.__name__: build for build in TARGETS}


def run(model, arguments, forward=None):
    """Every result, every gradient, and the next number of Python's generator.

    Args:
        forward: Is called in the model's place, with the model and its arguments.
    """
    random.seed(0)
    results = tree_leaves(forward(model, *arguments) if forward else model(*arguments))
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    trained = [x for x in (*weights, *arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    gradients = ()
    if scored := [x for x in results if x.requires_grad]:
        # Any cotangent but a constant one would do. This one costs little.
        cotangents = [x.detach().cos() for x in scored]
        gradients = torch.autograd.grad(scored, trained, cotangents)
    return [*results, *gradients, torch.tensor(random.random())]


def pair(build, change=lambda model: model, forward=None, **sizes):
    """A call of a changed copy of a model, and one of the original, each without arguments."""
    torch.manual_seed(0)
    model, arguments = build(**sizes)
    changed = change(copy.deepcopy(model))
    return partial(run, changed, arguments, forward), partial(run, model, arguments)


def error(build, steps=48, batch=5, **ways):
    """The largest relative difference within a `pair` in float64, over two calls."""
    torch.set_default_dtype(torch.float64)
    try:
        changed, original = pair(build, steps=steps, batch=batch, **ways)
        pairs = [both for _ in range(2) for both in zip(changed(), original(), strict=True)]
    finally:
        torch.set_default_dtype(torch.float32)
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return math.inf
    gaps = [(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs]
    return float(torch.stack(gaps).detach().max())
