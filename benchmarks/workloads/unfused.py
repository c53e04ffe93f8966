"""Models in which `fuse` has nothing to gain, and must cost nothing. All their code is a user's.

Each builder returns a model and its arguments.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2))

    def forward(self, x):
        inner = F.relu(self.norms[0](self.convs[0](x)))
        return F.relu(x + self.norms[1](self.convs[1](inner)))


class Attention(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def by_heads(self, x):
        return x.view(*x.shape[:2], self.heads, -1).transpose(1, 2)

    def forward(self, x):
        q, k, v = [self.by_heads(own) for own in self.project(self.norms[0](x)).chunk(3, -1)]
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Tower(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def resnet(blocks=8):
    return Tower(Residual(16) for _ in range(blocks)), (torch.randn(8, 16, 16, 16),)


def transformer(blocks=12):
    return Tower(Attention(64) for _ in range(blocks)), (torch.randn(4, 32, 64),)


def reads_values(xs):
    """NumPy reads the state at each step."""
    level, levels = xs[0], []
    for x in xs:
        level = 0.9 * level + x / max(1.0, float(level.numpy().max()))
        levels.append(level)
    return torch.stack(levels)


def keeps_flipping(xs):
    """A test of a tensor changes its answer every step or two."""
    level = xs[0]
    for x in xs:
        level = level + x if x.sum() > 0 else 0.5 * level
    return level


def ends_at_once(xs):
    """It could run long, but ends after a few steps."""
    level = xs[0].abs()
    for x in xs:
        level = 0.1 * level + 1e-9 * x
        if (level < 1e-5).all():
            break
    return level


def smooths(xs):
    """It fuses, but is given too few steps to gain."""
    level, levels = xs[0], []
    for t in range(len(xs)):
        level = 0.9 * level + 0.1 * xs[t].tanh()
        levels.append(level)
    return torch.stack(levels)


def walks_back(pointers, last):
    """It has many short loops of tiny steps, whose lengths differ."""
    paths = []
    for length in range(10, len(pointers), 3):
        tag = last
        for pointer in pointers[:length]:
            tag = pointer[tag.item()]
        paths.append(tag)
    return torch.stack(paths)


def counts(words):
    """It has no tensors."""
    seen = {}
    for word in words:
        seen[word] = seen.get(word, 0) + len(word)
    return seen


WITHOUT_LOOPS = {"ResNet": resnet, "transformer": transformer}
PLAIN_LOOPS = {
    "reads values": lambda: (reads_values, (torch.randn(200, 8, 16),)),
    "keeps flipping": lambda: (keeps_flipping, (torch.randn(200, 8, 16),)),
    "ends at once": lambda: (ends_at_once, (torch.randn(200, 8, 16),)),
    "4 steps": lambda: (smooths, (torch.randn(4, 8, 16),)),
    "12 steps": lambda: (smooths, (torch.randn(12, 8, 16),)),
    "many short": lambda: (walks_back, (torch.randint(9, (40, 9)), torch.tensor(0))),
    "no tensors": lambda: (counts, ([str(k % 97) for k in range(2000)],)),
}
