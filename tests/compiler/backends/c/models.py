"""Steps as users would export them, at sizes that fill no vector evenly."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.compiler.backends.c.running import Case
from torchnerv.nn import (
    GRU,
    LSTM,
    Add,
    Concat,
    Conv1d,
    Conv2d,
    Linear,
    Network,
    OneHot,
    pack_binary,
)

MODELS = {}
FRAMES = 40


def model(build):
    MODELS[build.__name__] = build
    return build


def frame_by_frame(layer, head=lambda y: y):
    def step(state, x):
        y, state = layer(x[None], state)
        return state, head(y[0])

    return step


def stateless(function, xs):
    return Case(lambda _, x: (None, function(x)), None, xs)


def with_statistics(net, batch):
    """Let each batch norm fit its input, or every sign after it might be the same."""
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
            nn.init.normal_(norm.weight)
    net(batch)
    return net.eval()


@model
def amplifier():
    step = frame_by_frame(nn.LSTM(1, 20), nn.Linear(20, 1))
    return Case(step, (torch.zeros(1, 1, 20), torch.ones(1, 1, 20)), torch.randn(FRAMES, 1, 1))


@model
def projected_lstm():
    init = torch.randn(2, 1, 5), torch.randn(2, 1, 9)
    return Case(frame_by_frame(LSTM(3, 9, 2, proj_size=5)), init, torch.randn(FRAMES, 1, 3))


@model
def language_model():
    step = frame_by_frame(
        GRU(11, 35, reset_after=False), nn.Sequential(nn.Linear(35, 11), nn.LogSoftmax(1))
    )
    return Case(step, torch.zeros(1, 1, 35), torch.randint(11, (FRAMES, 1)))


@model
def wide():
    return stateless(nn.Sequential(nn.Linear(45, 203), nn.Linear(203, 97)), torch.randn(3, 1, 45))


@model
def in_float64():
    step = frame_by_frame(nn.GRU(3, 6).double())
    return Case(step, torch.zeros(1, 1, 6).double(), torch.randn(FRAMES, 1, 3).double())


@model
def network():
    layers = {"hot": OneHot(5), "join": Concat(), "mix": nn.Linear(29, 6), "h": nn.Tanh()}
    sources = {
        "hot": "ids",
        "join": ["hot", "x", "x@-9", "h@-1", "h@-12"],
        "mix": "join",
        "h": "mix",
    }
    net = Network(
        {"x": 6, "ids": None}, layers | {"y": Add()}, sources | {"y": ["h", "x@-2"]}, "y", fill=0.5
    )

    def step(state, x):
        outputs, state = net({name: own[None] for name, own in x.items()}, state)
        return state, outputs["y"][0]

    xs = {"x": torch.randn(FRAMES, 1, 6), "ids": torch.randint(5, (FRAMES, 1))}
    return Case(step, net.initial_state(1), xs)


def wavenet_of(dilations, channels=6):
    first = nn.Conv1d(1, channels, 1)
    layers = [nn.Conv1d(channels, 2 * channels, 3, dilation=d) for d in dilations]

    def step(pasts, x):
        x, after = first(x), []
        for layer, past in zip(layers, pasts, strict=True):
            window = torch.cat([past, x], 2)
            after.append(window[..., 1:])
            a, b = layer(window).chunk(2, 1)
            x = x + a.tanh() * b.sigmoid()
        return after, x.sum(1)

    pasts = [torch.randn(1, channels, 2 * d) for d in dilations]
    return Case(step, pasts, torch.randn(FRAMES, 1, 1, 1))


@model
def wavenet():
    return wavenet_of([1, 2, 8])


@model
def spotter():
    window, bands, cell = torch.hann_window(50), torch.rand(33, 10), nn.GRUCell(10, 8)

    def step(carry, samples):
        past = torch.cat([carry[0][:, 10:], samples], 1)
        power = torch.fft.rfft(past * window, 64).abs().square()
        h = cell((power @ bands + 1e-3).log(), carry[1])
        return (past, h), (h.softmax(1), h.argmax(1))

    return Case(step, (torch.zeros(1, 50), torch.zeros(1, 8)), torch.randn(FRAMES, 1, 10))


@model
def classifier():
    net = nn.Sequential(
        Conv2d(3, 10, 3, padding=1, batch_norm=True, activation=nn.ReLU()),
        nn.MaxPool2d(2),
        nn.Conv2d(10, 10, 3, stride=2, groups=2, padding=1, padding_mode="reflect"),
        nn.Conv2d(10, 10, 2, groups=10),
        nn.GELU(),
        nn.Flatten(),
        nn.LayerNorm(40),
        nn.Linear(40, 3),
    )
    images = torch.randint(256, (4, 1, 3, 10, 11), dtype=torch.uint8)
    with_statistics(net, images[:, 0] / 255)
    return stateless(lambda x: net(x / 255), images)


@model
def binary_images():
    both = {"binary": True, "binary_input": True}
    net = nn.Sequential(
        Conv2d(2, 32, 3, binary=True, batch_norm=True),
        Conv2d(32, 60, 3, padding=1, bias=False, **both),
        Conv2d(60, 9, 3, stride=2, batch_norm=True, **both),
        Conv2d(9, 18, 2, padding=1, **both),
        nn.Flatten(),
        Linear(162, 21, **both),
        Linear(21, 2, binary=True),
    )
    images = torch.randn(4, 1, 2, 8, 7)
    return stateless(pack_binary(with_statistics(net, images[:, 0])), images)


@model
def binary_stream():
    layer = pack_binary(Conv1d(5, 17, 3, dilation=4, binary=True, binary_input=True))

    def step(past, x):
        window = torch.cat([past, x], 2)
        return window[..., 1:], layer(window)

    return Case(step, torch.zeros(1, 5, 8), torch.randn(FRAMES, 1, 5, 1))


@model
def spiking():
    layer = nn.Linear(4, 19)

    def step(carry, x):
        v = 0.5 * carry["v"] + layer(x["current"]) * x["on"]
        spikes = v > 0.4
        count = carry["count"] + spikes.sum(1)
        return {"v": v.masked_fill(spikes, 0), "count": count}, {
            "spikes": spikes,
            "count": count % 7,
        }

    xs = {"current": torch.randn(FRAMES, 1, 4), "on": torch.rand(FRAMES, 1, 1) < 0.8}
    return Case(step, {"v": torch.zeros(1, 19), "count": torch.zeros(1, dtype=torch.long)}, xs)


@model
def oscillator():
    return Case(
        lambda phase, _: ((phase + 0.125) % 6, phase.sin()), torch.arange(5.0), None, FRAMES
    )


@model
def ranking():
    def function(x):
        return *x.sort(), *x.topk(5), *x.sort(stable=True, descending=True), x.median(1).values

    return stateless(function, F.relu(torch.randn(4, 1, 70)).round(decimals=1))


@model
def chorus():
    def step(line, x):
        sound, delay = x
        return torch.cat([sound, line[:, :-1]], 1), sound + line.gather(1, delay)

    return Case(
        step, torch.zeros(1, 17), (torch.randn(FRAMES, 1, 1), torch.randint(17, (FRAMES, 1, 1)))
    )
