"""A hidden Markov model of a text's characters, trained through the forward algorithm.

python examples/hmm_text.py book.txt
"""

from pathlib import Path

import torch
from common import arguments, train
from torch import nn

import torchnerv


class HiddenMarkovModel(nn.Module):
    def __init__(self, characters, states=48):
        super().__init__()
        self.moves = nn.Parameter(torch.randn(states, states))
        self.emits = nn.Parameter(torch.randn(characters, states))

    def forward(self, ids, loop=torchnerv.scan):
        """Return the nats for each character of `ids`, which is `[T, B]`."""
        moves, emits = self.moves.log_softmax(1), self.emits.log_softmax(0)

        def step(belief, character):
            joint = (belief[:, :, None] + moves).logsumexp(1) + emits[character]
            evidence = joint.logsumexp(1, keepdim=True)
            return joint - evidence, evidence

        return -loop(step, torch.zeros(ids.shape[1], len(moves)).log_softmax(1), ids)[1].mean()


if __name__ == "__main__":
    options = arguments(__doc__, 6000, type=Path)
    text = torch.tensor([*map(ord, options.data.read_text("utf-8"))])
    characters, ids = text.unique(return_inverse=True)
    model, cut = HiddenMarkovModel(len(characters)), len(ids) * 9 // 10

    def loss_of(loop):
        return model(ids[torch.randint(cut - 128, [16]) + torch.arange(128)[:, None]], loop)

    train(model, loss_of, options.steps, lr=0.05)
    with torch.no_grad():
        print(f"Held out: {model(ids[cut:, None]):.3f} nats per character")
