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

HAZARDS = [
    # Leaving a step or the loop.
    *[("", "if C: break", "")] * 3,
    *[("", "if C: continue", "")] * 3,
    ("", "if C: return variables()", ""),
    ("", "if C: raise KeyError(t)", ""),
    ("", "checked(t, K)", ""),
    ("", "assert t != K, f'at {t}'", ""),
    ("", "Y = V * (1 / (t - K))", ""),
    ("", "Y = V * math.sqrt(K + 5 - t)", ""),
    ("", "Y = x[t + K // 4]", ""),
    ("", "Y = x[words[t] + t, 0]", ""),
    ("out_ = torch.zeros_like(x[:K])", "out_[t] = V", ""),
    ("errors_ = 0", "try: checked(t, K)\nexcept ValueError: errors_ += 1", ""),
    ("", "try: Y = x[t + 3]\nexcept IndexError: Y = V", ""),
    ("count_ = 0", "try: Y = V * (1 / (t - K))\nfinally: count_ += 1", ""),
    ("", "with contextlib.suppress(ValueError): checked(t, K); late_ = F", ""),
    # What only some steps do.
    ("", "if C: some_ = F", ""),
    ("", "if C: self.some_, at_ = V, t", ""),
    ("ys_ = []", "if C: ys_.append(V)", ""),
    ("out_ = torch.zeros_like(x)", "if C: out_[t] = V", ""),
    ("h_ = Z", "h_ = (h_ + X).tanh()\nif C: h_ = h_.detach()\nY = h_", ""),
    ("h_ = Z", "if C: h_ = torch.zeros_like(z)\nY = h_ = (h_ + X).tanh()", ""),
    ("", "Y = V * self.spare if C else V", ""),
    ("", "if C: self.rate = 0.25", ""),
    ("", "if C: print('step', t)", ""),
    ("", "gone_ = F\nif C: del gone_", ""),
    ("best_, at_ = -9.0, None", "if (s_ := V.sum()) > best_: best_, at_ = s_, t", ""),
    ("on_ = False", "on_ = not on_; Y = V if on_ else F", ""),
    ("name_ = 'a'", "Y = V if name_ != 'aaaaaa' else F; name_ += 'a'", ""),
    ("a_, b_, c_ = 1, 1, 2", "a_, b_, c_ = b_, c_, a_; Y = V * a_", ""),
    ("fs_ = [torch.sin, torch.sin, torch.cos]", "Y = fs_[0](V); fs_ = fs_[1:] + fs_[:1]", ""),
    ("", "Y = V\nfor _ in range(t // 6): Y = Y.sin()", ""),
    # Aliases, and writes in place.
    ("total_, ys_ = z.clone(), []", "total_ += V; ys_.append(total_)", "r_ = torch.stack(ys_)"),
    ("total_ = z.clone(); same_ = total_", "total_ += V; Y = same_ * 0.1", ""),
    ("total_ = z.clone(); part_ = total_[:, :1]", "total_ += V; Y = V * part_.tanh()", ""),
    ("s_ = [z.clone()] * 2", "s_[0] += V; Y = s_[1].tanh()", ""),
    ("a_, b_ = z.clone(), z.clone()", "a_ += V; a_, b_ = b_, a_", ""),
    ("a_, b_ = [], []", "a_.append(V); a_, b_ = b_, a_", ""),
    ("a_, b_ = [], []", "y_ = F; a_.append(y_); b_.append(y_)", ""),
    ("a_, b_ = [], []", "y_ = F; a_.append(y_); b_.append(y_[:, 0])", ""),
    ("a_ = b_ = []", "a_.append(V); b_.append(F)", ""),
    ("ys_ = []", "ys_.append(X)", ""),
    ("ys_ = []", "ys_.append(z)", ""),
    ("ys_, s_ = [], {}", "s_['y'] = V; ys_.append(s_)", ""),
    ("ys_ = [z.clone()]", "ys_[-1] *= 0.5; ys_.append(ys_[-1] + V)", ""),
    ("ys_, h_ = [], z.clone()", "h_ += 1; h_ = h_ * 0.5 + V; ys_.append(h_)", ""),
    ("ys_ = []", "y_ = V + 1; ys_.append(y_); y_ *= 2", ""),
    ("ys_ = []", "ys_.append(V + 1)", "ys_[K // 2].add_(1); r_ = torch.stack(ys_)"),
    ("ys_ = []", "ys_.append(V)", "ys_[K // 2] = z; ys_.reverse(); r_ = torch.stack(ys_)"),
    ("ys_ = []", "ys_.append(V)", "r_ = torch.stack(ys_); r_ += 1; q_ = torch.stack(ys_)"),
    ("out_, ys_ = x.clone(), []", "out_[t] = V; ys_.append(out_[t])", ""),
    ("out_ = x.clone()", "old_ = out_[t]; out_[t] = V; Y = old_ * 0.5", ""),
    ("out_ = more.clone(); next_ = out_[1:]", "next_[t] = V; Y = out_[t] * 0.5", ""),
    ("out_ = x.clone(); fifth_ = out_[4]", "out_[t] = V; Y = fifth_ * 0.5", ""),
    ("out_ = x.clone()", "out_[t] = V; Y = out_.mean(0)", ""),
    ("out_ = x.clone()", "out_[t] = V; Y = out_[K // 2] * 0.5", ""),
    ("out_ = x.clone()", "out_[t] = V; Y = out_[n - 1 - t] * 0.5", ""),
    ("out_ = x.clone()", "out_[t] = V; out_[t - 1] = F", ""),
    ("out_ = x.clone()", "out_[t % 3] = V; Y = out_[(t + 1) % 3] * 0.5", ""),
    ("out_ = x.clone()", "out_[t // 2] += V", ""),
    ("out_ = more.clone()", "out_[t : t + 2] += V", ""),
    ("out_ = x.clone()", "out_[t].copy_(V)", ""),
    ("out_ = x.clone()", "row_ = out_[t]; row_ *= 2", ""),
    ("out_ = x.clone()", "out_[t, mask[t, :, 0]] = 0.5", ""),
    ("out_ = x.detach().clone()", "out_.data[t] = V.data", ""),
    ("out_ = x.clone()", "with torch.no_grad(): out_[t] = V", ""),
    (
        "out_ = torch.zeros(x.shape, dtype=torch.long)",
        "out_[t] = V * 2.7; Y = V + out_[t - 1] / 9",
        "",
    ),
    ("", "mask[t - 1] = V[:, :1] > 0.1", ""),
    ("", "words[(t + 1) % n] = (V[:, 0] > 0.1).long()", ""),
    ("", "with torch.no_grad(): self.level.mul_(0.5).add_(V[0])\nY = V + self.level", ""),
    # Python's containers and objects.
    ("ys_ = []", "ys_.append(V); Y = V / len(ys_)", ""),
    ("ys_ = []", "ys_.append(V); Y = ys_[0] + ys_[t // 4]", ""),
    ("ys_ = []", "ys_.append(V); Y = sum(ys_[-3:]) / 3", ""),
    ("ys_ = []", "ys_.append(V); Y = torch.stack(ys_).mean(0)", ""),
    ("ys_ = []", "ys_.append(V)\nif len(ys_) > K // 2: Y = ys_.pop(0)\nelse: Y = V", ""),
    ("ys_ = []", "ys_.append(V)\nif C: ys_.clear()", ""),
    ("ys_, all_ = [], []", "ys_.append(V)\nif C: all_.append(ys_); ys_ = []", ""),
    ("ys_ = [Z] * 3", "ys_[t % 3] = F; Y = ys_[(t + 1) % 3]", ""),
    ("q_ = collections.deque([Z] * 2, K // 2 + 2)", "q_.append(F); Y = q_[0]", ""),
    ("d_ = {}", "d_[t] = V; Y = d_.get(t - 2, z)", ""),
    ("d_ = {K: 2.0}", "Y = V * d_.get(t, 1.0)", ""),
    ("d_ = {}", "d_[f'step {t}'] = V", ""),
    ("seen_ = set()", "seen_.add(t // 4); Y = V / len(seen_)", ""),
    ("all_ = z[None]", "all_ = torch.cat([all_, V[None]]); Y = all_[-2] + all_.mean(0)", ""),
    ("all_ = z[None]", "all_ = torch.cat([V[None], all_]); Y = V / len(all_)", ""),
    ("s_ = Slotted(); s_.h, s_.count = Z, 0", "Y = s_.h = (s_.h + X).tanh(); s_.count += 1", ""),
    ("", "Y = remember(V)", ""),
    ("", "LOG.append(t)", ""),
    ("Layers.shared_ = 0", "Layers.shared_ += 1; Y = V / self.shared_", ""),
    ("", "setattr(self, 'kept_', V)", ""),
    ("it_ = iter(more)", "Y = next(it_)", ""),
    ("it_ = itertools.count()", "Y = V * math.sin(next(it_))", ""),
    ("fs_ = []", "fs_.append(lambda: t)", "r_ = [f() for f in fs_]"),
    ("fs_ = []", "fs_.append(lambda t=t, y=V: y * t)", "r_ = [f() for f in fs_]"),
    ("read_ = lambda: x[t]", "Y = read_()", ""),
    ("scale_ = functools.lru_cache(lambda k: k / 9)", "Y = V * scale_(t)", ""),
    # Numbers.
    ("", "print(t, len(V))", ""),
    ("text_ = ''", "text_ += str(t)", ""),
    ("total_ = 0.0", "total_ += V.sum().item()", ""),
    ("", "Y = V * (2 if type(t) is int and isinstance(N, float) else 1)", ""),
    ("", "Y = V + torch.tensor(N) + torch.full([3], t) / 9", ""),
    ("", "Y = V + words[t, :, None] * N / 9", ""),
    ("", "Y = V.roll(t, 1)", ""),
    ("", "Y = V * (torch.arange(3) < t - K)", ""),
    ("", "Y = x[: t + 1].mean(0)", ""),
    ("big_ = 1", "big_ *= 1000; Y = V * (big_ % 7)", ""),
    ("", "Y = V * np.cos(t)", ""),
    ("k_ = 0", "k_ += N; Y = V * math.tanh(k_)", ""),
    ("k_ = -9.0", "k_ = max(k_, N)", ""),
    ("ks_ = [0.0]", "ks_.append(0.5 * ks_[-1] + N)", ""),
    ("a_ = np.zeros(n)", "a_[t] = N; Y = V * a_[t - 1]", ""),
    ("a_ = np.zeros(x.shape)", "a_[t] = V.detach().numpy()", ""),
    ("ys_ = []", "ys_.append(V.detach().numpy())", ""),
    ("a_ = np.arange(n) / n", "Y = V * a_[t]", ""),
    ("a_ = np.zeros(n)", "a_[t] = t", ""),
    ("a_ = np.zeros(1)", "a_ += 1; Y = V / float(a_[0])", ""),
    ("", "Y = V * np.random.rand()", ""),
    ("", "Y = V * random.gauss(0, 1) + random.randint(0, 1)", ""),
    ("", "Y = random.choice([V, X])", ""),
    ("rng_ = random.Random(K)", "Y = V * rng_.random()", "r_ = rng_.random()"),
    ("rng_ = np.random.default_rng(K)", "Y = V * rng_.random()", "r_ = rng_.random()"),
    ("", "random.seed(t % 4); Y = V * random.random()", ""),
    # What an earlier step has left, and writes after the loop.
    ("new_ = Z", "old_ = new_; new_ = F", ""),
    ("h_, ys_ = Z, []", "old_ = h_; Y = h_ = (h_ + X).tanh(); ys_.append(h_)", ""),
    ("w_ = more.clone()", "Y = (V * self.gain + w_[t]).sin()", "w_.zero_()"),
    ("w_ = z.clone()", "Y = (V * self.gain + w_).sin()", "w_.zero_()"),
    ("ys_ = []", "ys_.append(torch.tensor(0.5))", ""),
    ("ys_ = []", "ys_.append(F.t())", "r_ = ys_[K // 2].is_contiguous()"),
    ("", "parts_ = [V, X]; Y = parts_.pop() if C else z; last_ = parts_[-1] + Y", ""),
]

# What changes before one of the calls, whose arguments it may replace.
CHANGES = [
    "self.rate = 0.3",
    "self.rate = self.spare",
    "globals()['RATE'] = 0.2",
    "globals()['RATE'] = torch.ones(3)",
    "globals()['checked'] = lambda t, limit: None",
    "globals()['remember'] = torch.sin",
    "globals()['math'] = types.SimpleNamespace(**vars(math) | {'sin': math.cos})",
    "with torch.no_grad(): self.gain.mul_(0.5); self.mix.weight.mul_(2)",
    "self.gain = nn.Parameter(self.gain * 0.5)",
    "self.gain.data = self.gain.data * 0.5",
    "self.gain = self.spare",
    "self.gain.register_hook(lambda g: None if g is None else g * 2)",
    "self.gain.requires_grad_(False)",
    "self.eval()",
    "self.mix = nn.Sequential(self.mix, nn.Tanh())",
    "self.mix.bias = None",
    "self.mix.forward = torch.cos",
    "self.mix.register_forward_hook(lambda layer, x, y: y * 2)",
    "self.leaky.register_forward_pre_hook(lambda layer, x: LOG.append(1))",
    "Leaky.forward = lambda self, x: x * 2",
    "Meter.mean = property(lambda self: self.total)",
    "State.__post_init__ = lambda self: None; State.age = 3",
    "torch.set_grad_enabled(False)",
    "x = x.detach()",
    "z = z.detach()",
    "more.requires_grad_()",
    "x = xb.transpose(0, 1)",
    "xb = xb.transpose(0, 1).contiguous().transpose(0, 1)",
    "x = more[2:-2]",
    "x = z.expand_as(x)",
    "z = x[5]",
    "z = z[:1].expand_as(z)",
    "more = more[1:]",
    "mask = torch.ones_like(mask)",
    "words = words + 9",
]
