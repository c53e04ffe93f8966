"""Every entry of the table of operations, in a kernel and against the reference."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ops.fused.cases import call_of, check
from torchnerv.nn import GRUCell, Network
from torchnerv.ops.fused import operations

WIDTH = 6


def written_into(a, b):
    c = torch.empty_like(a)
    c[:, :2], c[:, 2:] = b[:, 4:], a[:, 2:]
    c[:, 3] = 0.25
    c[:, 4:5].zero_()
    c[:, :2].mul_(a[:, 1:3])
    return c


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


# Each takes two rows a and b, and a matrix w.
GROUPS = {
    "arithmetic": [
        lambda a, b, w: torch.add(a, b, alpha=2) - torch.sub(a, w[0], alpha=0.3) * (2.5 - b),
        lambda a, b, w: -a / (b.abs() + 1) + (a * a + 1).reciprocal() + (b**2 + 1).rsqrt(),
        lambda a, b, w: a**3 + (b**2 + 1) ** -0.5 + (a**2 + 1) ** 1.7 + 2**b,
        lambda a, b, w: (a**2 + 1) ** w[1],
        lambda a, b, w: a.addcmul(b, w[0], value=0.5).addcdiv(a, b**2 + 1),
        lambda a, b, w: a.lerp(b, 0.3) + a.lerp(b, w[2]),
        lambda a, b, w: (a**2 + 1).sqrt().log() + b.exp().log1p() + a.expm1() + b.erf(),
        lambda a, b, w: a.sin() * b.cos() + a.floor() + b.ceil() * a.round() + a.sign(),
        lambda a, b, w: a.atan() + b.exp2() + (a**2 + 1).log2() + (a / 9).tan() + (2 * b).trunc(),
        lambda a, b, w: a.sinh() * b.cosh() + a.logaddexp(b),
        lambda a, b, w: F.linear(a.view(-1, 2, 3), w[:, :3], w[0]).flatten(1),
        lambda a, b, w: F.linear(a, w, w[0]) + b @ w + (a @ w[1])[:, None],
        lambda a, b, w: torch.addmm(b, a, w.softmax(0), beta=0.5, alpha=2),
        lambda a, b, w: StraightThrough.apply(a) * b.detach(),
    ],
    "activations": [
        lambda a, b, w: a.tanh() + b.sigmoid() + F.relu(a) + F.relu6(b * 5) + F.hardtanh(a),
        lambda a, b, w: F.elu(a, 0.7) + F.selu(b) + F.celu(a, 0.5) + F.threshold(b, 0.1, 2),
        lambda a, b, w: F.leaky_relu(a, 0.2) + F.prelu(b, w[0]) + F.softsign(a),
        lambda a, b, w: F.gelu(a) + F.gelu(b, approximate="tanh") + F.silu(a) + F.mish(b),
        lambda a, b, w: F.softplus(a, 2, 1) + F.logsigmoid(b),
        lambda a, b, w: F.hardsigmoid(a * 3) + F.hardswish(b * 3),
        lambda a, b, w: F.glu(a),
        lambda a, b, w: F.hardshrink(a, 0.3) + F.softshrink(b, 0.2),
    ],
    "choices and moves": [
        lambda a, b, w: torch.where((a < b) & (a >= 0) | ~(b <= w[0]), a, 0.5) * (a != b),
        lambda a, b, w: a.masked_fill((a > 0) ^ (b > 0), -2) + (a.relu() == 0).double() * b,
        lambda a, b, w: a * (a > 0).logical_and(b > 0).logical_or(a < -1).logical_not(),
        lambda a, b, w: b * (a > 0).logical_xor(b.isnan()),
        lambda a, b, w: torch.max(a, b) * torch.min(a, w[0]) + a.clamp(-0.3, 0.4),
        lambda a, b, w: a.clamp_min(0.1) + b.clamp_max(0.2) + a.clamp(b - 1, b + 0.1),
        lambda a, b, w: torch.cat([*a.split(4, 1)[::-1], *b.split([1, 5], 1)[::-1]], -1),
        lambda a, b, w: torch.cat(
            [a.unsafe_chunk(2, 1)[1], b.unsafe_split_with_sizes([2, 4], 1)[0]], 1
        ),
        lambda a, b, w: torch.stack([a, b], 1).transpose(1, 2).flatten(1)[:, 1::3],
        lambda a, b, w: a.view(-1, 2, 3).unbind(1)[1] * b[:, 0, None] * b[:, None, :3].squeeze(1),
        lambda a, b, w: (
            a.unflatten(1, (2, 3)).permute(0, 2, 1).reshape(-1, 6) + b[:, :2].repeat(1, 3)
        ),
        lambda a, b, w: a.roll(2, 1) * b.flip(1) + a[:, :1].expand(-1, 6) + a[...].t().t(),
        lambda a, b, w: F.pad(a, (2, -1), value=0.5),
        lambda a, b, w: written_into(a, b),
        lambda a, b, w: a * a.new_full(a.shape, 2) + a.new_ones(6) + b.new_empty(a.shape).fill_(3),
        lambda a, b, w: a * torch.full_like(a, 2) + torch.ones_like(a) + torch.zeros_like(a),
        lambda a, b, w: (
            a * torch.ones(a.shape) + torch.zeros(a.shape) + torch.empty(a.shape).zero_()
        ),
    ],
    "reductions": [
        lambda a, b, w: torch.stack([a.sum(1), a.mean(-1), b.amax(1), b.amin(1), a.norm(dim=1)], 1),
        lambda a, b, w: torch.stack([a.var(1), b.std(1, correction=0), a.logsumexp(1)], 1),
        lambda a, b, w: torch.stack([*torch.var_mean(a, 1), b.norm(1, 1)], 1),
        lambda a, b, w: F.layer_norm(a, [6], w[0], w[1]) + F.rms_norm(b, [6], w[2]),
        lambda a, b, w: (
            F.layer_norm(a.view(-1, 2, 3), [3], w[0, :3]).flatten(1) * F.layer_norm(w[0], [6], w[1])
        ),
        lambda a, b, w: F.batch_norm(a, w[0].detach(), w[1].detach().exp(), w[2], w[3]),
        lambda a, b, w: a.softmax(1) * b.log_softmax(-1) + F.normalize(a),
        lambda a, b, w: torch.cat([a.view(-1, 2, 3).amax(2), b.view(-1, 2, 3).sum(1)], 1),
    ],
}


class Many(nn.Module):
    """Each function's result is an output, and also reaches the next step."""

    def __init__(self, functions):
        super().__init__()
        self.functions, self.w = functions, nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)

    def forward(self, x, h):
        a, b = 0.5 * x + h, h - 0.3 * x
        found = [function(a, b, self.w) for function in self.functions]
        return (x + 0.1 * sum(rows[:, :1] for rows in found)).tanh(), *found


def network(group):
    outputs = [f"many.{k}" for k in range(len(GROUPS[group]) + 1)]
    layers, connections = {"many": Many(GROUPS[group])}, {"many": ["x", "many.0@-1"]}
    return Network(
        {"x": WIDTH}, layers, connections, outputs, {"many.0": WIDTH}, backend="fused"
    ).double()


@pytest.mark.parametrize("group", GROUPS)
def test_outputs_state_and_gradients(group):
    net = network(group)
    check(net, call_of(net, 5, 9, lengths=True, resets=True))


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell, GRUCell])
def test_ready_made_cells_can_be_fused(kind):
    ports = ["c.0", "c.1"] if kind is nn.LSTMCell else ["c"]
    sources = {"c": ["x", *(f"{port}@-1" for port in ports)]}
    net = Network({"x": 3}, {"c": kind(3, 4)}, sources, ports)
    assert "fused, with 1 product in the loop, 1 before it" in net.plan()


def test_the_examples_use_the_whole_table():
    class Noting(dict):
        def get(self, op):
            unused.discard(op)
            return super().get(op)

    unused = set(operations.OPERATIONS)
    with patch.object(operations, "OPERATIONS", Noting(operations.OPERATIONS)):
        for group in GROUPS:
            assert "cycle, forwards, fused" in network(group).plan()
    assert not unused
