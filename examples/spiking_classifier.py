"""A recurrent layer of spiking neurons reads Fashion-MNIST, half a row of pixels at a time.

python examples/spiking_classifier.py [FOLDER]    # by default Debian's dataset-fashion-mnist
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from common import arguments, train
from torch import nn

import torchnerv
from torchnerv.data.readers.idx import read_idx


class Spike(torch.autograd.Function):
    """A step, with the gradient of a smooth one."""

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class SpikingNet(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.enter, self.recur = nn.Linear(14, width), nn.Linear(width, width, bias=False)
        self.decay, self.read = nn.Parameter(torch.rand(width) * 4), nn.Linear(4 * width, 10)

    def step(self, state, pixels):
        v, spikes = state
        v = self.decay.sigmoid() * v + self.enter(pixels) + self.recur(spikes) - spikes.detach()
        spikes = Spike.apply(v - 1)
        return (v, spikes), spikes

    def forward(self, images, loop=torchnerv.scan):
        rest = torch.zeros(len(images), len(self.decay))
        _, spikes = loop(self.step, (rest, rest), images.view(-1, 56, 14).transpose(0, 1) / 128)
        return self.read(spikes.unflatten(0, (4, -1)).mean(1).transpose(0, 1).flatten(1))


def read(folder, split):
    files = (next(folder.glob(f"{split}-{kind}*")) for kind in ("images", "labels"))
    return [torch.tensor(read_idx(file)) for file in files]


if __name__ == "__main__":
    options = arguments(
        __doc__, 5000, nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist"
    )
    (images, labels), model = read(options.data, "train"), SpikingNet()

    def loss_of(loop):
        batch = torch.randint(len(images), [32])
        return F.cross_entropy(model(images[batch], loop), labels[batch].long())

    train(model, loss_of, options.steps, lr=5e-3)
    images, labels = read(options.data, "t10k")
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
    print(f"Test accuracy: {(guesses == labels).float().mean():.1%}")
