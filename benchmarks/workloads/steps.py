"""Models whose steps hold more than a recurrence: convolutions, batch norm, a loss, `topk`.

Each model's `forward` is its loop as people write it, and its `scanned` is a port to `scan`.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

MODELS: dict[str, Callable[..., tuple[nn.Module, tuple]]] = {}
"""Each builder returns a model and its arguments."""


def model(build):
    MODELS[build.__name__] = build
    return build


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

    def rest(self):
        for layer in self.net:
            if isinstance(layer, Neuron):
                layer.potential = 0.0

    def forward(self, events):
        self.rest()
        count = sum(self.net(frame) for frame in events)
        return count / len(events), self.net[1].running_mean.clone()

    def scanned(self, scan, events):
        self.rest()
        none = events.new_zeros(events.size(1), 10)
        count, _ = scan(lambda count, frame: (count + self.net(frame), None), none, events)
        return count / len(events), self.net[1].running_mean.clone()


@model
def spiking_eye(steps=100, batch=8):
    return SpikingEye(), (torch.randn(steps, batch, 2, 16, 16),)


class Nowcaster(nn.Module):
    """Two layers of ConvLSTM, which has a convolution on its cycle."""

    def __init__(self, channels=8):
        super().__init__()
        self.channels = channels
        self.gates = nn.ModuleList(
            nn.Conv2d(below + channels, 4 * channels, 3, padding=1) for below in (1, channels)
        )

    @staticmethod
    def step(gates, state, frame):
        i, f, o, g = gates(torch.cat([frame, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    def start(self, video):
        return (video.new_zeros(len(video), self.channels, *video.shape[-2:]),) * 2

    def forward(self, video):
        for gates in self.gates:
            state, frames = self.start(video), []
            for t in range(video.size(1)):
                state, h = self.step(gates, state, video[:, t, ...])
                frames.append(h)
            video = torch.stack(frames, 1)
        return video

    def scanned(self, scan, video):
        for gates in self.gates:
            _, video = scan(partial(self.step, gates), self.start(video), video, dim=1)
        return video


@model
def nowcaster(steps=40, batch=4, channels=8, pixels=16):
    return Nowcaster(channels), (torch.randn(batch, steps, 1, pixels, pixels),)


class Speaker(nn.Module):
    """A decoder whose attention has a convolution over the last alignment."""

    def __init__(self):
        super().__init__()
        self.cell, self.frame = nn.LSTMCell(40 + 64, 128), nn.Linear(128 + 64, 40)
        self.query, self.key, self.energy = nn.Linear(128, 32), nn.Linear(64, 32), nn.Linear(32, 1)
        self.where = nn.Conv1d(2, 32, 15, padding=7)

    def step(self, text, keys, carry, frame):
        state, context, focus, covered = carry
        state = self.cell(torch.cat([frame, context], 1), state)
        place = self.where(torch.stack([focus, covered], 1)).transpose(1, 2)
        focus = self.energy((self.query(state[0])[:, None] + place + keys).tanh())
        focus = focus[..., 0].softmax(1)
        context = torch.bmm(focus[:, None], text)[:, 0]
        spoken = self.frame(torch.cat([state[0], context], 1))
        return (state, context, focus, covered + focus), (spoken, focus)

    def start(self, text):
        state, focus = text.new_zeros(len(text), 128), text.new_zeros(text.shape[:2])
        return (state, state), text.new_zeros(len(text), 64), focus, focus

    def forward(self, text, frames):
        carry, keys, spoken, alignments = self.start(text), self.key(text), [], []
        for frame in frames:
            carry, (sound, focus) = self.step(text, keys, carry, frame)
            spoken.append(sound)
            alignments.append(focus)
        return torch.stack(spoken), torch.stack(alignments), carry[-1]

    def scanned(self, scan, text, frames):
        carry, ys = scan(partial(self.step, text, self.key(text)), self.start(text), frames)
        return *ys, carry[-1]


@model
def speaker(steps=200, batch=8):
    return Speaker(), (torch.randn(batch, 50, 64), torch.randn(steps, batch, 40))


class Forecaster(nn.Module):
    """A window that slides, and a loss over the batch that is summed in the loop."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 1))

    def step(self, carry, x):
        (window, loss), (truth, discount) = carry, x
        guess = self.net(window)
        window = torch.cat([window[:, 1:], guess], 1)
        loss = loss + discount * F.mse_loss(guess[:, 0], truth)
        return (window, loss), (guess, (guess[:, 0] - truth).abs().mean())

    def forward(self, window, future):
        carry, guesses, errors = (window, 0.0), [], []
        for hour, truth in enumerate(future.unbind(1)):
            carry, (guess, error) = self.step(carry, (truth, 0.99**hour))
            guesses.append(guess)
            errors.append(error)
        return carry[1] / future.size(1), torch.stack(guesses), torch.stack(errors)

    def scanned(self, scan, window, future):
        discounts = 0.99 ** torch.arange(future.size(1), dtype=future.dtype)
        (_, loss), ys = scan(self.step, (window, future.new_zeros(())), (future.T, discounts))
        return loss / future.size(1), *ys


@model
def forecaster(steps=168, batch=32):
    return Forecaster(), (torch.randn(batch, 24), torch.randn(batch, steps))


class Writer(nn.Module):
    """It stops when every row has ended, which is long before its limit."""

    limit = 100_000

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(40, 32),
            nn.GRUCell(32, 96),
            nn.Linear(96, 40),
        )

    def step(self, carry, _):
        hidden, word, budget, ended = carry
        hidden = self.cell(self.embed(word), hidden)
        word = self.out(hidden).argmax(-1).masked_fill(ended, 0)
        budget = budget - 1 - word % 2
        return (hidden, word, budget, ended | (budget <= 0)), word

    def start(self, hidden, budget):
        return hidden, torch.zeros_like(budget), budget, torch.zeros_like(budget, dtype=torch.bool)

    @torch.no_grad()
    def forward(self, hidden, budget):
        carry, words = self.start(hidden, budget), []
        while True:
            carry, word = self.step(carry, None)
            words.append(word)
            if carry[-1].all() or len(words) == self.limit:
                return torch.stack(words, 1)

    @torch.no_grad()
    def scanned(self, scan, hidden, budget):
        start, until = self.start(hidden, budget), lambda carry: carry[-1].all()
        return scan(self.step, start, length=self.limit, dim=1, until=until)[1]


@model
def writer(steps=300, batch=4):
    return Writer(), (torch.randn(batch, 96), torch.randint(steps, 2 * steps, [batch]))


class Beam(nn.Module):
    """`topk` on the cycle, and states that are reordered by it."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(60, 32),
            nn.GRUCell(32, 64),
            nn.Linear(64, 60),
        )

    def step(self, carry, _):
        hidden, score, word = carry
        batch, beams, _ = hidden.shape
        hidden = self.cell(self.embed(word).flatten(0, 1), hidden.flatten(0, 1))
        hidden = hidden.view(batch, beams, -1)
        score, choice = (score[..., None] + self.out(hidden).log_softmax(-1)).flatten(1).topk(beams)
        parent, word = choice // 60, choice % 60
        hidden = hidden.gather(1, parent[..., None].expand_as(hidden))
        return (hidden, score, word), (parent, word)

    def start(self, hidden):
        score = hidden.new_zeros(hidden.shape[:2])
        return hidden, score, score.long()

    @torch.no_grad()
    def forward(self, hidden, steps):
        carry, parents, words = self.start(hidden), [], []
        for _ in range(steps):
            carry, (parent, word) = self.step(carry, None)
            parents.append(parent)
            words.append(word)
        return carry[1], torch.stack(parents), torch.stack(words)

    @torch.no_grad()
    def scanned(self, scan, hidden, steps):
        carry, ys = scan(self.step, self.start(hidden), length=steps)
        return carry[1], *ys


@model
def beam(steps=60, batch=4):
    return Beam(), (torch.randn(batch, 5, 64), steps)


TARGETS = {
    "spiking_eye": 3,
    "nowcaster": 1.3,
    "speaker": 5,
    "forecaster": 5,
    "writer": 7,
    "beam": 3,
}
"""The speed over the original loop, forward and backward, on two cores."""


def run(module, arguments, scan=None):
    """Every result, then every gradient: of the port if `scan` is given, else of the original."""
    results = tree_leaves(module.scanned(scan, *arguments) if scan else module(*arguments))
    if not (scored := [t for t in results if t.requires_grad]):
        return results
    # Any cotangent but a constant one would do. This one costs little.
    cotangents = [t.detach().cos() for t in scored]
    return [*results, *torch.autograd.grad(scored, list(module.parameters()), cotangents)]


def pair(scan, build, **sizes):
    """A call of the port and one of the original, each with a copy of the model for itself."""
    torch.manual_seed(0)
    module, arguments = build(**sizes)
    return partial(run, copy.deepcopy(module), arguments, scan), partial(run, module, arguments)


def error(scan, build, steps=48, batch=5):
    """The largest relative error in float64, over two calls."""
    torch.set_default_dtype(torch.float64)
    try:
        ported, original = pair(scan, build, steps=steps, batch=batch)
        pairs = [both for _ in range(2) for both in zip(ported(), original(), strict=True)]
    finally:
        torch.set_default_dtype(torch.float32)
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return float("inf")
    gaps = [(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs]
    return float(torch.stack(gaps).detach().max())
