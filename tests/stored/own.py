"""A user's own classes, which the stored pickles name."""

from torch import nn


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.potential = 0

    def forward(self, x):
        self.potential = 0.9 * self.potential + x.detach()
        return self.potential


class NamedLSTM(nn.LSTM):
    def title(self):
        return f"{self.hidden_size} wide"
