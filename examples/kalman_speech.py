"""A linear state-space model of speech, fitted through its Kalman filter.

python examples/kalman_speech.py manifest.csv    # recordings, under the header path,label
"""

import math

import torch
from common import arguments, train
from torch import nn

import torchnerv
from torchnerv.data import AudioReader

BANDS, STATES = 4, 6


class StateSpaceModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.move = nn.Parameter(0.9 * torch.eye(STATES))
        self.look = nn.Parameter(torch.randn(BANDS, STATES) / 3)
        self.noise = nn.Parameter(torch.zeros(STATES + BANDS))

    def step(self, belief, frame):
        drift, blur = (torch.diag(own.exp() + 1e-3) for own in self.noise.split([STATES, BANDS]))
        mean, cov = self.move @ belief[0], self.move @ belief[1] @ self.move.T + drift
        error, spread = frame[..., None] - self.look @ mean, self.look @ cov @ self.look.T + blur
        gain = torch.linalg.solve(spread, self.look @ cov).mT
        cov = cov - gain @ self.look @ cov
        surprise = spread.logdet() + (error.mT @ torch.linalg.solve(spread, error)).flatten()
        return (mean + gain @ error, (cov + cov.mT) / 2), surprise

    def forward(self, frames, loop=torchnerv.scan):
        """Return the nats for each frame of `frames`, which is `[T, B, BANDS]`."""
        rows = frames.shape[1]
        prior = torch.zeros(rows, STATES, 1), torch.eye(STATES).repeat(rows, 1, 1)
        return (loop(self.step, prior, frames)[1].mean() + BANDS * math.log(2 * math.pi)) / 2


if __name__ == "__main__":
    options = arguments(__doc__, 4000)
    reader, model = AudioReader(options.data, num_bins=BANDS), StateSpaceModel()
    frames = torch.cat([torch.as_tensor(block["inputs"]) for block in reader])
    frames, cut = (frames - frames.mean(0)) / frames.std(0), len(frames) * 9 // 10

    def loss_of(loop):
        return model(frames[torch.randint(cut - 100, [32]) + torch.arange(100)[:, None]], loop)

    train(model, loss_of, options.steps, lr=0.02)
    with torch.no_grad():
        print(f"Held out: {model(frames[cut:, None]):.3f} nats per frame")
