"""The operations of which `random_splits` makes its steps, by name.

Each takes the step's module `m` and two values `[B, width]`, and returns a third. It keeps moderate
values moderate. Before anything is sorted, `m.tilt` breaks ties, whose order torch leaves open.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.loops.cases import Sloped
from torchnerv.nn import GRU


def members(width):
    """The modules that the operations use."""
    return {
        "mix": nn.Linear(width, width),
        "conv1": nn.Conv1d(2, 2, 3, padding=1),
        "dilated": nn.Conv1d(2, 2, 3, padding=2, dilation=2, groups=2, bias=False),
        "conv2": nn.Conv2d(2, 1, (2, 3), padding=(1, 1)),
        "strided": nn.Conv2d(1, 4, 3, stride=2, padding=1),
        "up": nn.ConvTranspose1d(2, 1, 2, stride=2),
        "norm1": nn.BatchNorm1d(width, eps=0.1),
        "norm2": nn.BatchNorm2d(2, eps=0.1, momentum=0.3),
        "frozen": nn.BatchNorm1d(width, eps=0.1).eval(),
        "cell": nn.GRUCell(width, width),
        "lstm": nn.LSTM(width, width),
        "rnn": nn.RNN(width, width, 2, batch_first=True),
        "gru": GRU(width, width),
        "table": nn.Embedding(5, width),
    }


def _channels(a):
    return a.reshape(len(a), 2, -1)


def _image(a):
    return a.reshape(len(a), 1, 2, -1)


def _widened(a, like):
    a = a.flatten(1)
    return a.repeat(1, -(-like.shape[1] // a.shape[1]))[:, : like.shape[1]]


def _classes(a, count):
    return (a.detach()[:, 0] * 9.1 + 0.37).abs().long() % count


def _spectrum(a):
    return torch.fft.irfft(torch.fft.rfft(a) * 0.7, a.shape[1]).roll(1, 1)


def _written_through_a_view(m, a, b):
    c = a * 0.5
    view = c[:, ::2]
    view += _spectrum(b)[:, 1::2]
    return (c + view.sum(1, keepdim=True)).tanh()


def _read_before_a_write(m, a, b):
    c = a + m.gain
    before, view = _spectrum(c + b), c.t()
    c.mul_(0.5).add_(b)
    return (before + view.t()).tanh()


def _filled(m, a, b):
    c = torch.zeros_like(a)
    c[:, 1:] = b[:, :-1]
    c[:, 0] = a.mean(1)
    return c


def _filled_by_mask(m, a, b):
    c = a.clone()
    c[b > 0.217] = -0.3
    return c


def _assigned_by_rows(m, a, b):
    c, mask = a.clone(), b[:, 0] > 0.0123
    c[mask] = m.mix(b[mask]).tanh()
    return c


def _assigned_by_elements(m, a, b):
    c, mask = a.clone(), b > 0.0123
    c[mask] = b[mask].sin() * 0.5
    return c


def _without_gradients(m, a, b):
    with torch.no_grad():
        c = (b * m.gain).tanh()
    return a * c


def _averaged(m, a, b):
    m.average.lerp_(b.detach().mean(0), 0.2)
    return a - m.average


def _remembered(m, a, b):
    m.memory = (0.6 * m.memory + b).tanh()
    return a * m.memory


def _best(m, a, b):
    values, places = (a + m.tilt).topk(2)
    return _widened(values * b.gather(1, places).tanh(), a)


def _eigenvalues(m, a, b):
    rows = _channels(a.tanh() + m.tilt)
    return _widened(torch.linalg.eigvalsh(rows @ rows.mT + m.gap), a).sin()


ROWWISE = {
    "tanh": lambda m, a, b: a.tanh(),
    "mean": lambda m, a, b: (a + b) / 2,
    "gate": lambda m, a, b: a * b.sigmoid(),
    "linear": lambda m, a, b: (m.mix(a) + b).tanh(),
    "tied": lambda m, a, b: (a @ F.normalize(m.mix.weight) + b).tanh(),
    "gain": lambda m, a, b: a * m.gain.tanh() - 0.1,
    "own rows": lambda m, a, b: (a + m.own).sin(),
    "relu in place": lambda m, a, b: (a - b * 0.9 + 0.0123).relu_().tanh(),
    "softmax": lambda m, a, b: (a + b).softmax(1),
    "layer norm": lambda m, a, b: F.layer_norm(a, a.shape[1:], m.gain, eps=0.1),
    "detach": lambda m, a, b: a * b.detach().tanh(),
    "without gradients": _without_gradients,
    "function": lambda m, a, b: Sloped.apply(a + b, lambda: 2.0),
    "function of a weight": lambda m, a, b: a * Sloped.apply(m.gain, lambda: 3.0),
    "embedding": lambda m, a, b: (a + m.table(_classes(b, 5))).tanh(),
    "transposed": lambda m, a, b: (m.mix.weight @ a.t()).tanh().t(),
    "layers": lambda m, a, b: torch.stack([a, b]).cumsum(0).sin().mean(0),
    "expanded": lambda m, a, b: a[:, :1].expand_as(a),
    "same": lambda m, a, b: a,
    "filled": _filled,
    "filled by mask": _filled_by_mask,
    "assigned by rows": _assigned_by_rows,
    "assigned by elements": _assigned_by_elements,
}
STRUCTURED = {
    "conv1d": lambda m, a, b: (m.conv1(_channels(a)).flatten(1) + b).tanh(),
    "dilated": lambda m, a, b: m.dilated(_channels(a)).flatten(1),
    "conv2d": lambda m, a, b: _widened(m.conv2(torch.cat([_image(a), _image(b)], 1))[:, :, 1:], a),
    "strided": lambda m, a, b: _widened(m.strided(_image(a)).tanh(), a),
    "max pool 1d": lambda m, a, b: F.max_pool1d((a + m.tilt)[:, None], 3, 1, 1)[:, 0],
    "max pool 2d": lambda m, a, b: _widened(F.max_pool2d(_image(a + m.tilt), 2, ceil_mode=True), a),
    "average pool": lambda m, a, b: _widened(
        F.avg_pool2d(_image(a), 2, 1, 1, count_include_pad=False), a
    ),
    "adaptive pool": lambda m, a, b: _widened(F.adaptive_avg_pool1d(a[:, None], 3), a),
    "sort": lambda m, a, b: (a + m.tilt).sort(descending=True).values,
    "argsort": lambda m, a, b: a.gather(1, (b + m.tilt).argsort()),
    "topk": _best,
    "median": lambda m, a, b: a - (b + m.tilt).median(1, keepdim=True).values.tanh(),
    "cummax": lambda m, a, b: (a + m.tilt).cummax(1).values,
    "lgamma": lambda m, a, b: (1.5 + a.tanh()).lgamma() + b / 2,
    "digamma": lambda m, a, b: (2 + a.tanh()).digamma(),
    "cell": lambda m, a, b: m.cell(a, b),
    "lstm": lambda m, a, b: m.lstm(a[None], (b[None].contiguous(), a[None].tanh()))[1][1][0],
    "rnn": lambda m, a, b: m.rnn(a[:, None], torch.stack([a, b]))[1].mean(0),
    "gru": lambda m, a, b: m.gru(a[None], b[None].contiguous())[0][0],
    "frozen norm": lambda m, a, b: m.frozen(a).tanh(),
}
TORCH_ONLY = {
    "fft": lambda m, a, b: _spectrum(a),
    "complex": lambda m, a, b: (torch.fft.fft(a) * torch.fft.fft(b.tanh())).real.div(9).tanh(),
    "function of an fft": lambda m, a, b: Sloped.apply(_spectrum(a), lambda: 0.5),
    "eigenvalues": _eigenvalues,
    "transposed conv": lambda m, a, b: m.up(_channels(a))[:, 0],
    "bessel": lambda m, a, b: torch.special.i0e(a * m.gain + 4),
    "interpolate": lambda m, a, b: F.interpolate(a[:, None, ::2], a.shape[1], mode="linear")[:, 0],
    "written through a view": _written_through_a_view,
    "read before a write": _read_before_a_write,
}
ACROSS_ROWS = {
    "centre": lambda m, a, b: a - b.mean(0).tanh(),
    "whole norm": lambda m, a, b: a / (1 + (b + m.tilt).norm() / 4),
    "variance": lambda m, a, b: a * (0.5 + b.var(0, unbiased=False)).rsqrt().tanh(),
    "softmax over rows": lambda m, a, b: a.softmax(0),
    "rolled rows": lambda m, a, b: (a + b.roll(1, 0)) / 2,
    "gram": lambda m, a, b: (a @ b.t()).softmax(1) @ a,
    "cross entropy": lambda m, a, b: a * F.cross_entropy(a, _classes(b, 3)).cos(),
    "squared error": lambda m, a, b: a + F.mse_loss(a, b).tanh() / 2 - 0.2,
    "batch norm": lambda m, a, b: m.norm1(a).tanh(),
    "batch norm 2d": lambda m, a, b: m.norm2(a.reshape(len(a), 2, 1, -1)).flatten(1).tanh(),
}
TESTS = {
    "rare branch": lambda m, a, b: a.cos() if (b > 0.9).all(1).any() or b.max() > 2.4 else a,
    "branch on a mean": lambda m, a, b: a * m.gain if b.mean() > 0.25 else (a + b).tanh(),
    "branch to torch": lambda m, a, b: _spectrum(a) if b[0, 0] < -1.1 else a.sin(),
}
STATEFUL = {"averaged": _averaged, "remembered": _remembered}

OPERATIONS = ROWWISE | STRUCTURED | TORCH_ONLY | ACROSS_ROWS | TESTS | STATEFUL
