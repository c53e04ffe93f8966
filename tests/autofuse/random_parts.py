"""The parts of random programs. Each is code for before a loop, for its body, and for after it.

A program has the index `t`, the length `n`, and the arguments of `comparing.arguments_for`. A name
that ends in `_` is the part's own. Each of these capitals is drawn anew wherever it stands:

    V  a tensor of [B, 3] that the step has      X  an input of this step, of the same shape
    F  arithmetic on such tensors                Z  such a tensor, from before the loop
    N  a Python number                           C  a condition
    K  the number of some step                   Y  a new name, which later parts may read as V

The statements S of a `TANGLE` move tensors among a few places P, with values E that read an R,
indices I, and first values O.
"""

PRELUDE = """
import collections, contextlib, dataclasses, functools, itertools, math, random, types
import numpy as np
import torch
from torch import nn
from tests.autofuse.comparing import variables

RATE, CALLS, LAST, LOG = 0.5, 0, None, []
Pair = collections.namedtuple("Pair", "h c")

@dataclasses.dataclass
class State:
    h: torch.Tensor
    age: int = 0

class Slotted:
    __slots__ = ("h", "count")

class Leaky(nn.Module):
    v = 0.0
    def forward(self, x):
        self.v = 0.5 * self.v + x
        return self.v.tanh()

class Meter:
    def __init__(self):
        self.total, self.count, self.seen = 0.0, 0, []
    def add(self, x):
        self.total = self.total + x
        self.count += 1
        self.seen.append(x)
    @property
    def mean(self):
        return self.total / max(self.count, 1)

class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.spare = nn.Parameter(torch.rand(3)), nn.Parameter(torch.rand(3))
        self.mix, self.leaky, self.rate = nn.Linear(3, 3), Leaky(), 0.5
        self.register_buffer("level", torch.zeros(3))

def remember(x):
    global CALLS, LAST
    CALLS, LAST = CALLS + 1, x
    return x

def smoother(h):
    def smooth(x):
        nonlocal h
        h = 0.5 * h + x
        return h
    return smooth

def checked(t, limit):
    if t == limit:
        raise ValueError(f"step {t}")
"""

# What stands before the loop, its head, and what starts each step.
HEADS = [
    *[("", "for t in range(n)", "")] * 6,
    *[("", "for t in range(2, len(x))", "")] * 3,
    ("", "for t in range(1, n, 2)", ""),
    ("", "for t in reversed(range(n))", ""),
    ("", "for t in range(n - 1, 0, -1)", ""),
    ("", "for t in list(range(n))[::-1]", ""),
    ("", "for t in np.arange(n)", ""),
    ("", "for t, Y in enumerate(x)", ""),
    ("", "for t, Y in enumerate(x[1:], 1)", ""),
    ("", "for t, Y in enumerate(xb.unbind(1))", ""),
    ("", "for t, Y in enumerate(reversed(x))", ""),
    ("", "for t, Y in reversed(list(enumerate(x)))", ""),
    ("", "for t, (Y, keep) in enumerate(zip(x, mask))", ""),
    ("", "for Y, t, other in zip(x, itertools.count(), more)", ""),
    ("", "for t, Y, other in zip(range(n), more, x, strict=K > 14)", ""),
    ("", "for t, frame in enumerate(xb.split(1, 1))", "Y = frame[:, 0]"),
    ("", "for t, frame in enumerate(more[:n].split(2))", "Y = frame.sum(0)"),
    ("frames = [u * 2 for u in x]", "for t, Y in enumerate(frames)", ""),
    ("frames = iter(x)", "for t, Y in enumerate(frames)", ""),
    ("frames = zip(range(n), more)", "for t, Y in frames", ""),
    ("frames = (remember(u) for u in x)", "for t, Y in enumerate(frames)", ""),
    ("t = -1", "for Y in x", "t += 1"),
    ("t = -1", "while t < n - 1", "t += 1"),
    ("t = n", "while t", "t -= 1"),
    ("t = -1", "while True", "t += 1\nif t >= n: break"),
    ("done = []", "while len(done) < n", "t = len(done); done.append(X)"),
    ("left = list(range(n))", "while left", "t = left.pop()"),
]

CHOICES = {
    "X": [
        *["x[t]", "xb[:, t]"] * 4,
        *("x[t - 1]", "xb[:, t - 1]", "more[t + 2]", "x[t % 3]", "x[t // 2]", "x[-t]", "x[-t - 1]"),
        *("x[n - 1 - t]", "xb[:, t - 2 : t + 1].sum(1)", "more[t : t + 3].mean(0)", "x[t, ...]"),
        *("xb[..., t, :]", "xb[:, t : t + 1][:, 0]", "x.select(0, t)", "x[t][:, :]", "x[0]"),
        *("x[max(t - 2, 0)]", "x[min(t, 5)]", "x[t, :, :1].expand(-1, 3)", "more[words[t], 0]"),
        "xb[:, [t - 1, t]].mean(1)",
    ],
    "F": [
        *["(V + X).tanh()", "0.5 * V + X", "(V * self.gain + X).sin()"] * 2,
        *("self.mix(V).tanh()", "V.sin() * N", "(V + N).tanh()", "V.detach() * 0.5 + X"),
        *("torch.where(mask[t], V, X)", "V.tanh() * self.rate + RATE", "(V - V).tanh()"),
    ],
    "Z": ["z", "z", "z * 2", "z.clone()", "torch.zeros_like(z)", "x[0]", "z.detach().clone()"],
    "N": [
        *("t", "0.99**t", "math.sin(t)", "(t / n)", "(t % 3)", "(-1) ** t", "min(t, 4)", "(t > 3)"),
        *("(1 / (t + 1))", "float(t)", "int(t / 3)", "abs(t - 5)", "random.random()", "RATE"),
        *("round(t / 4)", "[0.5, 1, 2][t % 3]", "(t // 2 * 0.1)", "math.exp(-t)", "t % 4 == 1"),
        *("V.mean().item()", "float(V[0, 0].detach())", "int(words[t, 0])", "mask[t].any().item()"),
    ],
    "C": [
        *["t == K", "t > K", "t < K"] * 2,
        *("t % 5 == 4", "t % 2", "t == n - 1", "t == 0", "not t", "t in (3, K)", "2 < t <= K"),
        *("t > 2 and t % 7 == 0", "random.random() < 0.1", "random.random() < 0.5", "t >= n - 3"),
        *("V.sum() > 3", "V[0, 0] > 0", "(V.abs() < 0.05).any()", "t > K and V.mean() > 0"),
        *("mask[t].all()", "words[t, 0] == 1", "self.training", "V.isnan().any()"),
        *("N > 0.5", "t % 3 == 0", "t // 2 % 2", "V.abs().max().item() < 0.3"),
    ],
    "S": [
        *["P = E"] * 6,
        *["ys.append(E)", "P += E", "out[I] = E"] * 2,
        *("P, P = E, E", "P = P = E", "P.mul_(0.5)", "zs.append((E, E))", "zs.append(E)"),
        *("if C: P = E", "P = E if C else E", "s = {'h': E}", "pair = (E, pair[0])", "local = E"),
    ],
    "P": ["a", "a", "b", "b", "self.h", "s['h']", "out[I]"],
    "E": [
        *["(R + X).tanh()", "0.5 * R + X", "R"] * 3,
        *("R", "(R * self.gain + R).sin()", "R.clone()", "R.detach()", "R[:]", "R.contiguous()"),
        *("R.t().contiguous().t()", "R.view(-1, 3)", "R.to(z.dtype)", "more[t]"),
    ],
    "R": ["P"] * 7 + ["ys[-1]", "ys[-2]", "pair[1]", "out[I]", "frames[I]"],
    "I": ["t", "t", "t + 1", "t + 1", "t + 2", "t - 1"],
    "O": ["z.clone()", "z.clone()", "z.detach().clone()", "z.detach().clone()", "first", "out[1]"],
}

TANGLE = """
out, first = more.clone(), z.detach().clone()
a, b, self.h, s, pair, ys, zs = O, O, O, {'h': O}, (O, O), [O, O], []
frames = list(map((out if K < 5 else more * 1).__getitem__, range(n + 4)))
"""

CARRIES = [
    *[("h_ = Z", "Y = h_ = (h_ * self.gain + X).tanh()", "")] * 4,
    ("h_ = Z", "Y = h_; h_ = 0.5 * h_ + F", ""),
    ("h_ = 0", "Y = h_ = 0.5 * h_ + F", ""),
    ("h_ = None", "Y = h_ = X if h_ is None else (h_ + X).tanh()", ""),
    ("h_, c_ = Z, Z", "h_, c_ = (c_ + X).tanh(), h_; Y = h_", ""),
    ("s_ = (Z, Z)", "s_ = ((s_[1] + X).tanh(), s_[0] * 0.5); Y = s_[0]", ""),
    ("s_ = [Z] * 2", "s_[0] = (s_[1] + X).tanh(); Y = s_[1] = s_[0] * 0.5", ""),
    ("s_ = {'h': Z}", "Y = s_['h'] = (s_['h'] + X).tanh()", ""),
    ("s_ = {'h': Z}; first_ = s_", "s_ = {'h': (s_['h'] + X).tanh()}; Y = s_['h']", ""),
    ("s_ = Pair(Z, Z)", "s_ = s_._replace(h=(s_.h + s_.c + X).tanh()); Y = s_.h", ""),
    ("s_ = State(Z)", "s_ = State((s_.h + X).tanh(), s_.age + 1); Y = s_.h", ""),
    ("s_ = State(Z)", "Y = s_.h = (s_.h + X).tanh(); s_.age += 1", ""),
    ("s_ = types.SimpleNamespace(h=Z)", "Y = s_.h = (s_.h + X).tanh()", ""),
    ("self.h_ = Z", "Y = self.h_ = (self.h_ + X).tanh()", ""),
    ("self.leaky.v = 0.0", "Y = self.leaky(X)", ""),
    ("smooth_ = smoother(Z)", "Y = smooth_(X)", ""),
    ("h_ = z.clone()", "h_ += X; Y = h_ * 0.3", ""),
    ("h_ = z.clone()", "h_.mul_(0.5).add_(X); Y = h_.tanh()", ""),
    ("h_ = Z", "for _ in range(2): h_ = (h_ + X).tanh()\nY = h_", ""),
    ("f_ = x.clone()", "f_[t] += f_[t - 1].tanh(); Y = f_[t].clone()", ""),
    ("f_ = torch.zeros_like(more)", "Y = f_[t + 1] = 0.5 * f_[t] + X", ""),
    ("f_ = torch.zeros_like(xb)", "Y = f_[:, t] = 0.5 * f_[:, t - 2] + X", ""),
    ("f_ = more.clone()", "Y = f_[t] = 0.5 * f_[t + 1] + f_[t]", ""),
    ("ys_ = [Z]", "ys_.append((ys_[-1] + X).tanh()); Y = ys_[-1]", "r_ = torch.stack(ys_)"),
    ("ys_ = [Z] * 2", "Y = 0.5 * ys_[-1] - 0.3 * ys_[-2] + X; ys_.append(Y)", ""),
    ("ys_ = [Z] * 3", "Y = 0.5 * ys_[t - 2] + X; ys_.append(Y)", "r_ = torch.cat(ys_, 1)"),
    ("ys_ = [Z] * (n + 1)", "Y = ys_[t + 1] = (ys_[t] + X).tanh()", ""),
    (
        "w_ = torch.cat([Z, Z], 1)",
        "Y = (w_[:, :3] + X).tanh(); w_ = torch.cat([w_[:, 3:], Y], 1)",
        "",
    ),
]

COMMON = [
    *[("", "Y = F", "")] * 3,
    *[("ys_ = []", "ys_.append(V)", "r_ = torch.stack(ys_)")] * 3,
    ("ys_ = []", "ys_.append(F)", ""),
    ("ys_ = []", "ys_ += [V[None]]", "r_ = torch.cat(ys_)"),
    ("ys_ = []", "ys_.insert(0, V)", "r_ = torch.stack(ys_, 1)"),
    ("ys_ = []", "ys_.extend([V, F])", "r_ = torch.stack(ys_[::-1], dim=-1)"),
    ("ys_ = []", "ys_.append(V); ys_.append(F)", "r_ = sum(ys_)"),
    ("ys_ = []", "ys_ = ys_ + [V]", "r_ = ys_[K:]"),
    ("ys_ = ()", "ys_ += (V,)", ""),
    ("ys_ = []", "ys_.append((t, V, N))", "r_ = list(zip(*ys_))"),
    ("ys_ = []", "ys_.append({'y': V, 'none': None, 'name': 'y'})", ""),
    ("ys_ = []", "ys_.append(State(V, t))", ""),
    ("ys_ = []", "ys_.append(N)", ""),
    ("ys_ = [None] * n", "ys_[t] = V", ""),
    ("self.ys_ = []", "self.ys_.append(V)", ""),
    ("d_ = {'a': [], 'b': []}", "d_['a'].append(V); d_['b'].append(F.sum())", ""),
    ("d_ = collections.defaultdict(list)", "d_['a'].append(V)", ""),
    ("d_ = {}", "d_.setdefault('a', []).append(V)", "r_ = {k: torch.stack(d_[k]) for k in d_}"),
    *[("out_ = torch.zeros_like(x)", "out_[t] = V", "")] * 2,
    ("out_ = torch.zeros_like(xb)", "out_[:, t] = F", ""),
    ("out_ = torch.ones_like(xb)", "out_[:, t, 0] = V[:, 1]", ""),
    ("out_ = torch.ones_like(xb)", "out_[:, t, 0] = V[:, 1]; out_[:, t, 1:] = V[:, :1]", ""),
    ("out_ = torch.ones_like(xb)", "out_[:, t : t + 1] = V[:, None]", ""),
    ("out_ = x.clone()", "out_[-t] = V", ""),
    ("out_ = x.clone()", "out_[t] += V", ""),
    ("out_ = x.clone()", "out_[t][:, 0] = V[:, 1]", ""),
    ("out_ = x.clone()", "out_[t] = N", ""),
    ("out_ = torch.zeros(x.shape, dtype=torch.long)", "out_[t] = V * 2.7 + 0.01", ""),
    ("out_ = torch.zeros(x.shape, dtype=torch.float32)", "out_[t] = V > 0.1", ""),
    ("out_ = None", "if out_ is None: out_ = V.new_zeros(x.shape)\nout_[t] = V", ""),
    ("out_ = x.clone()", "if t == 0: out_ = torch.zeros_like(x)\nout_[t] = V", ""),
    ("all_ = z[None]", "all_ = torch.cat([all_, V[None]])", ""),
    ("all_ = z[:, :0]", "all_ = torch.cat((all_, V), dim=1)", ""),
    ("", "Y = V * 2; Y[mask[t, :, 0]] = 0", ""),
    ("", "Y = V.clone(); Y[:, 0] = V[:, 1]", ""),
    ("total_ = 0.0", "total_ += N * V.square().mean()", ""),
    ("total_ = 0", "total_ = total_ + V", "r_ = total_ / n"),
    ("clock_ = 0.0", "clock_ += 0.1; Y = V * math.cos(clock_)", ""),
    ("decay_ = 1", "Y = V * decay_; decay_ *= 0.9", ""),
    ("self.count_ = 0", "self.count_ += 1", ""),
    ("meter_ = Meter()", "meter_.add(V); Y = meter_.mean", ""),
    ("", "with torch.no_grad(): Y = F", ""),
    ("", "Y = F if C else V", ""),
    ("", "assert V.shape == z.shape and t < n", ""),
]
