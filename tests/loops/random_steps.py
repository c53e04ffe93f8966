"""Random steps, alone and as the cell of a `Network`."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.loops.cases import Sloped, compare, divided_as, vectors_across_rows
from torchnerv.nn import Network

SETTINGS = {"rate": 0.5, "slope": 2.0, "activation": torch.tanh}


def overwritten(a):
    b = torch.zeros(a.shape, dtype=a.dtype)
    b[:, -1:] = a[:, :1].tanh()
    b[:, :-1].add_(a[:, 1:], alpha=0.5)
    return b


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
    lambda a: a * SETTINGS["rate"],
    lambda a: Sloped.apply(a, lambda: SETTINGS["slope"]),
    lambda a: SETTINGS["activation"](a),
    lambda a: (a[:, :, None] * a[:, None].sin()).mean(1),
    lambda a: (a[:, :, None] - a[:, None, :2]).logsumexp(2).tanh(),
    lambda a: torch.stack([a, a.flip(1)]).tanh().sum(0) / 2,
    lambda a: a.max(1, keepdim=True).values,
    lambda a: torch.bmm(a[:, None].tanh(), a[:, :, None].sin()).flatten(1) / a.shape[1],
    lambda a: a.t().tanh().t(),
    lambda a: a.reshape(-1).sin().view(len(a), -1),
    lambda a: a.cumsum(1).tanh(),
    lambda a: a.gather(1, (a.detach().abs() * 9.1).long() % a.shape[1]),
    lambda a: a.scatter_add(1, (a.detach().abs() * 9.1).long() % a.shape[1], a.sin()).tanh(),
    lambda a: torch.distributions.Normal(a, 1 + a.abs()).log_prob(a.sin()).tanh(),
    overwritten,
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


def changed(rng, cell):
    """Change something that a step reads, as a program may between two calls."""
    kind = rng.choice(["rate", "slope", "activation", "instruction", "weight", "frozen", "strides"])
    k = rng.randrange(len(cell.weights)) if cell.weights else None
    if kind == "activation":
        SETTINGS[kind] = rng.choice([torch.tanh, torch.sigmoid, F.elu])
    elif kind == "instruction" or k is None:
        function, arguments = cell.program[k := rng.randrange(len(cell.program))]
        cell.program[k] = lambda *rows: function(*rows).sin(), arguments
    elif kind == "weight":
        cell.weights[k] = nn.Parameter(cell.weights[k] * 0.9)
    elif kind == "frozen":
        cell.weights[k].requires_grad_(not cell.weights[k].requires_grad)
    elif kind == "strides":
        cell.weights[k].data = cell.weights[k].data.t().contiguous().t()
    else:
        SETTINGS[kind] = rng.random()


def fuzz_scan(seed, size=10, calls=4, backend="fused", most_steps=12):
    """Compare a random step with the loop by hand, in random calls with changes between them."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width, *widths = rng.choices(WIDTHS, k=rng.randint(2, 4))
    cell = RandomCell(rng, [width, *widths], widths, rng.randint(size // 2, size))
    dtype, kept = torch.float32 if seed % 5 == 4 else torch.float64, rng.randint(0, len(widths))
    cell.to(dtype)

    def step(carry, x):
        after = cell(x, *carry)
        return after, after[:kept]

    def drawn(*shape):
        return torch.randn(shape, dtype=dtype).requires_grad_(rng.random() < 0.8)

    for _ in range(calls):
        steps, batch = rng.randint(1, most_steps), rng.choice([1, 2, 3, 7, 16, 19])
        dim = rng.randint(0, 1)
        sizes, options = (batch, steps) if dim else (steps, batch), {"reverse": rng.random() < 0.4}
        if rng.random() < 0.5:
            options["lengths"] = torch.randint(steps + 1, [batch])
        if rng.random() < 0.4:
            options |= {"resets": torch.rand(sizes) < 0.2, "reset_to": tuple(map(drawn, widths))}
        init = tuple(drawn(batch, own) for own in widths)
        with (
            vectors_across_rows(seed % 3 == 1 and backend == "fused"),
            divided_as(*(rng.randint(1, 3) for _ in range(3)), chunk=rng.randint(1, 9)),
        ):
            xs = drawn(*sizes, width)
            compare(step, init, xs, cell.parameters(), backend, dim=dim, **options)
        changed(rng, cell)
