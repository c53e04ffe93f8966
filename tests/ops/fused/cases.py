"""Cells made of a function, random cells, and their comparison with the reference backend."""

import random
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.network.graphs import assert_same, results, with_backend
from torchnerv.nn import Network
from torchnerv.ops.fused.cpu import run
from torchnerv.ops.fused.cpu.frames import Plan


class Cell(nn.Module):
    """`function(cell, x, h)` gives the next h. It may use `mix`, `gain` and the given members."""

    def __init__(self, function, width=3, **members):
        super().__init__()
        self.function, self.mix = function, nn.Linear(width, width)
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *rows):
        return self.function(self, *rows)


def looped(function, width=3, delay=-1, backend="fused", fill=0.0, **members):
    cell, sources = Cell(function, width, **members), {"h": ["x", f"h@{delay:+}"]}
    return Network({"x": width}, {"h": cell}, sources, "h", {"h": width}, fill, backend).double()


def plain(cell, x, h):
    """The tests that need no other cell share this one's kernels."""
    return (x * cell.gain + cell.mix(h)).tanh()


def call_of(net, steps=6, batch=3, lengths=False, resets=False):
    """With NaN in the padding, and a random state."""
    x = torch.randn(steps, batch, *net._inputs["x"].shape).to(net._like)
    call = {"lengths": torch.randint(steps + 1, [batch]) if lengths else None}
    if lengths:
        x[torch.arange(steps)[:, None] >= call["lengths"]] = torch.nan
    state = {k: torch.randn_like(v).requires_grad_() for k, v in net.initial_state(batch).items()}
    call["resets"] = torch.rand(steps, batch) < 0.2 if resets else None
    return call | {"inputs": {"x": x.requires_grad_()}, "state": state}


def check(net, call=None, ignoring=()):
    """The outputs, the state and every gradient. The loss leaves out the results to ignore."""
    call, backend = call or call_of(net), net.backend

    def partly(**call):
        return [{k: v.detach() if k in ignoring else v for k, v in d.items()} for d in net(**call)]

    found = results(net, call, partly)
    expected = results(with_backend(net, "reference"), call, partly)
    with_backend(net, backend)
    assert_same(found, expected)


def dealt_as(groups, parts, loop_parts, chunk):
    """Within it, small calls are dealt out to threads as large ones are."""

    def plan(steps, batch, *_):
        used = min(groups, batch)
        return Plan(used, parts, min(loop_parts, parts), -(-batch // used), min(chunk, steps))

    return patch.object(run, "plan", plan)


# Each keeps moderate values moderate, so that rounding errors do not grow along a sequence.
UNARY = [
    *(torch.tanh, torch.sigmoid, F.relu, F.elu, F.gelu, F.silu, F.softplus, F.leaky_relu),
    *(F.hardtanh, F.softsign, F.mish, F.logsigmoid, torch.sin, torch.abs, torch.neg, torch.erf),
    lambda a: (-a * a).exp(),
    lambda a: (1 + a * a).log(),
    lambda a: (1 + a.square()).rsqrt(),
    lambda a: 1 - 0.3 * a,
    lambda a: a.clamp(-0.4, 0.9),
    lambda a: a.detach() * 0.5 + a.tanh(),
    lambda a: a.clone().mul_(0.7).tanh_(),
    lambda a: a.softmax(1),
    lambda a: a.roll(1, 1),
    lambda a: a - a.mean(1, keepdim=True),
    lambda a: a.tanh().sum(1, keepdim=True) / a.shape[1],
    lambda a: a.amax(1, keepdim=True),
    lambda a: F.layer_norm(a, a.shape[1:], eps=0.1),
    lambda a: F.rms_norm(a, a.shape[1:], eps=0.1),
]
BINARY = [
    *(torch.add, torch.sub, torch.maximum, torch.minimum),
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > 0.123, a, b),
    lambda a, b: (a <= 0.321) * b,
    lambda a, b: torch.lerp(a, b, b.sigmoid()),
]
WIDTHS = [1, 2, 3, 7, 16, 19, 32, 50]


class RandomCell(nn.Module):
    """A random program. Each instruction reads earlier values and appends one."""

    def __init__(self, rng, widths, results, size):
        super().__init__()
        self.weights, self.program, self.results = nn.ParameterList(), [], []
        self._rng, self._widths = rng, list(widths)
        for _ in range(size):
            self._instruction(self._pick())
        for width, own in zip(results, range(1, len(widths)), strict=False):
            both = self._add(lambda _, *parts: torch.cat(parts, 1), self._pick(), self._pick(), own)
            last = self._linear(both, width) if rng.random() < 0.7 else self._as_wide(both, width)
            self.results.append(self._add(lambda _, a: a.tanh(), last))
        del self._rng

    def _pick(self):
        return len(self._widths) - 1 - int(self._rng.random() ** 2 * len(self._widths))

    def _add(self, function, *arguments):
        rows = (torch.ones(2, self._widths[k]) for k in arguments)
        self._widths.append(function(self.weights, *rows).shape[1])
        self.program.append((function, arguments))
        return len(self._widths) - 1

    def _weight(self, *shape, scale=0.5):
        self.weights.append(nn.Parameter(torch.randn(shape) * scale, self._rng.random() < 0.9))
        return len(self.weights) - 1

    def _linear(self, a, width):
        depth = self._widths[a]
        shapes = [k for k, w in enumerate(self.weights) if w.shape == (width, depth)]
        k = shapes[0] if shapes else self._weight(width, depth, scale=depth**-0.5)
        bias = self._weight(width)
        forms = [
            lambda w, a: F.linear(a, w[k], w[bias]),
            lambda w, a: a @ w[k].T,
            lambda w, a: (w[k].tanh() @ a.T).T,
        ]
        return self._add(self._rng.choice(forms), a)

    def _as_wide(self, a, width):
        if self._widths[a] < width:
            return self._linear(a, width)
        start = self._rng.randint(0, self._widths[a] - width)
        return self._add(lambda _, a: a[:, start : start + width], a)

    def _instruction(self, a):
        rng, width = self._rng, self._widths[a]
        kind = rng.choice(["unary", "binary"] * 3 + ["linear"] * 2 + ["weight", "cat", "slice"])
        unary, binary, b = rng.choice(UNARY), rng.choice(BINARY), self._pick()
        if kind == "unary":
            self._add(lambda _, a: unary(a), a)
        elif kind == "binary":
            b = b if self._widths[b] in (1, width) else self._as_wide(b, width)
            self._add(lambda _, a, b: binary(a, b), a, b)
        elif kind == "linear":
            self._linear(a, rng.choice(WIDTHS))
        elif kind == "weight":
            k = self._weight(*rng.choice([(), (1,), (width,), (1, width)]))
            self._add(lambda w, a: binary(a, w[k]), a)
        elif kind == "cat":
            self._add(lambda _, a, b: torch.cat([a, b], 1), a, b)
        else:
            self._as_wide(a, rng.randint(1, width))

    def forward(self, *rows):
        values = list(rows)
        for function, arguments in self.program:
            values.append(function(self.weights, *(values[k] for k in arguments)))
        return tuple(values[k] for k in self.results)


def random_cell(seed, size=10):
    """One to three states, which are read at delays of one sign."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width, *widths = rng.choices(WIDTHS, k=rng.randint(2, 4))
    sizes, sign = {f"cell.{k}": n for k, n in enumerate(widths)}, rng.choice([-1, -1, 1])
    read = [*sizes, *rng.choices(list(sizes), k=rng.randint(0, 1))]
    cell = RandomCell(rng, [width, *map(sizes.get, read)], widths, rng.randint(size // 2, size))
    sources = ["x", *(f"{port}@{sign * rng.choice([1, 1, 1, 2, 5]):+}" for port in read)]
    outputs, fill = rng.sample(list(sizes), rng.randint(1, len(sizes))), rng.choice([0, 0.5])
    return Network(
        {"x": width}, {"cell": cell}, {"cell": sources}, outputs, sizes, fill, "fused"
    ).double()
