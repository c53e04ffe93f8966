"""Random networks and calls, a few known networks, and the comparison of two runs."""

import random

import torch
from torch import nn

from torchnerv.nn import GRU, Add, Concat, DuplicateLayer, GRUCell, Multiply, Network, OneHot, Split

WIDTH, VOCABULARY = 2, 5


def running_sum(delay, backend="stepped"):
    """y = x + y@delay"""
    return Network({"x": 1}, {"y": Add()}, {"y": ["x", f"y@{delay:+}"]}, ["y"], backend=backend)


def elman(inputs=3, hidden=4, delay=-1, middle=None, backend="stepped", **options):
    layers = {"join": Concat(), "mix": nn.Linear(inputs + hidden, hidden), "h": middle or nn.Tanh()}
    connections = {"join": ["x", f"h@{delay:+}"], "mix": "join", "h": "mix"}
    return Network({"x": inputs}, layers, connections, ["h"], backend=backend, **options)


class Centre(nn.Module):
    """Mixes rows without saying so."""

    def forward(self, x):
        return x - 0.5 * x.mean(0)


class Double(nn.Module):
    """Works in place without saying so."""

    def forward(self, x):
        return x.mul_(2).tanh_()


def random_network(seed, future, mixing):
    """Stretches of layers that read anything before them, and their own stretch with a delay."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers, connections = {"hot": OneHot(VOCABULARY), "embed": nn.Linear(VOCABULARY, WIDTH)}, {}
    connections |= {"hot": "ids", "embed": "hot"}
    earlier, sizes = ["x", "embed"], {}

    def delayed(name, signs):
        return f"{name}@{rng.choice(signs) * rng.choice([1, 1, 2, 2, 3, 6]):+}"

    def outer():
        name = rng.choice(earlier)
        return delayed(name, [-1, 1] if future else [-1]) if rng.random() < 0.4 else name

    for stretch in range(rng.randint(1, 3)):
        names = [f"s{stretch}n{i}" for i in range(rng.randint(1, 4))]
        looping, sign = rng.random() < 0.7, rng.choice([-1, 1] if future else [-1])
        for i, name in enumerate(names):

            def source(own=names, before=names[:i], looping=looping, sign=sign):
                draw = rng.random()
                if draw < 0.35 and looping:
                    return delayed(rng.choice(own), [sign])
                return rng.choice(before) if draw < 0.75 and before else outer()

            kinds = ["add", "multiply", "in place", "linear", "concat", "concat", "cell", "split"]
            kinds += ["mixing"] * mixing + ["gru", "nested"] * (not looping)
            kind, helper = rng.choice(kinds), f"{name}-in"
            if kind in ("add", "multiply"):
                layers[helper], connections[helper] = (
                    (Add if kind == "add" else Multiply)(),
                    [source(), source()],
                )
                layers[name], connections[name] = nn.Tanh(), helper
            elif kind == "concat":
                parts = [source() for _ in range(rng.randint(1, 3))]
                width = WIDTH * len(parts) + VOCABULARY * (hot := rng.random() < 0.4)
                parts[(at := rng.randint(0, len(parts))) : at] = ["hot"] * hot
                layers[helper], connections[helper] = Concat(), parts
                layers[name], connections[name] = (
                    nn.Linear(width, WIDTH, rng.random() < 0.7),
                    helper,
                )
            elif kind == "split":
                wide = f"{name}-wide"
                layers[wide], connections[wide] = nn.Linear(WIDTH, 2 * WIDTH), source()
                layers[helper], connections[helper] = (
                    rng.choice([Split(2), Split([WIDTH] * 2)]),
                    wide,
                )
                layers[f"{name}-copy"], connections[f"{name}-copy"] = (
                    DuplicateLayer(),
                    f"{helper}.0",
                )
                second = f"{helper}.1@{sign:+}" if rng.random() < 0.5 else f"{helper}.1"
                layers[name], connections[name] = (
                    Add(),
                    [f"{name}-copy.0", second, f"{name}-copy.1"],
                )
            elif kind == "cell":
                layers[name], connections[name] = (
                    GRUCell(WIDTH, WIDTH, backend="reference"),
                    [source(), source()],
                )
            elif kind == "gru":
                hot, first = rng.random() < 0.5, rng.random() < 0.5
                layers[name] = GRU(
                    VOCABULARY if hot else WIDTH, WIDTH, batch_first=first, backend="reference"
                )
                connections[name] = "hot" if hot else source()
            else:
                shared = [
                    k
                    for k, v in layers.items()
                    if type(v) is nn.Linear and v.weight.shape == (WIDTH, WIDTH)
                ]
                layers[name], connections[name] = (
                    rng.choice(
                        {
                            "linear": [nn.Linear(WIDTH, WIDTH), *shared],
                            "in place": [nn.ELU(inplace=True), Double()],
                            "mixing": [Centre()],
                            "nested": [elman(WIDTH, WIDTH, -2, fill=0.25)],
                        }[kind]
                    ),
                    source(),
                )
            sizes[name] = WIDTH
        earlier += names
    outputs = list(dict.fromkeys([earlier[-1], outer(), outer()]))
    shuffled = dict(rng.sample(list(layers.items()), len(layers)))
    inputs = {"x": WIDTH, "ids": None}
    return Network(
        inputs, shuffled, connections, outputs, sizes, fill=rng.choice([0, 0.5]), backend="stepped"
    ).double()


def random_call(net, steps, batch, lengths, resets, device="cpu"):
    """With NaN and impossible ids in the padding, and a random state."""
    x, ids = torch.randn(steps, batch, WIDTH).double(), torch.randint(VOCABULARY, (steps, batch))
    call = {"lengths": torch.randint(steps + 1, [batch]) if lengths else None}
    if lengths:
        padding = torch.arange(steps)[:, None] >= call["lengths"]
        x[padding], ids[padding] = torch.nan, -7
    call["resets"] = (torch.rand(steps, batch) < 0.25).to(device) if resets else None
    call["inputs"] = {"x": x.to(device).requires_grad_(), "ids": ids.to(device)}
    call["state"] = {
        k: torch.randn_like(v).requires_grad_() for k, v in net.initial_state(batch).items()
    }
    return call


def with_backend(net, backend):
    for module in net.modules():
        if isinstance(module, Network):
            module.backend = backend
    return net


def results(net, call, run=None):
    """The outputs, the state, and the gradients of everything for fixed random cotangents."""
    outputs, state = (net if run is None else run)(**call)
    found = outputs | {f"state {key}": state[key] for key in sorted(state)}
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (v * torch.randn(v.shape, generator=generator, device="cpu").to(v)).sum()
        for v in found.values()
    )
    leaves = {"x": call["inputs"]["x"]} | (call.get("state") or {}) | dict(net.named_parameters())
    leaves = {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return found | {f"gradient {key}": g for key, g in zip(leaves, gradients, strict=True)}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
