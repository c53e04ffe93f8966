"""Small models of a user's, for the tests of what `fuse` does to an instance."""

import torch
from torch import nn

from torchnerv import fusion_report

STEPS = 256
"""So many that `"auto"` fuses."""


def frames():
    return torch.randn(STEPS, 2, 3)


def fused_in(target):
    """Return the last part of the name of each function in which a loop has fused."""
    lines = [line for line in fusion_report(target).splitlines() if line.startswith("fused")]
    return [line.split(" in ")[1].split(":")[0].split(".")[-1] for line in lines]


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.leak = nn.Parameter(torch.rand(3))

    def forward(self, x):
        h, leak = x[0], self.leak
        for t in range(len(x)):
            h = torch.tanh(leak * h + x[t])
        return h


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), Leaky())

    def forward(self, x, scale: float = 2.0):
        return self.layers(x) * scale


def leaky(x, leak):
    h = x[0]
    for t in range(len(x)):
        h = torch.tanh(leak * h + x[t])
    return h
