"""A user's models, data and losses, for the commands to train and use."""

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchnerv.data import (
    ImageDataModule,
    SequenceBufferDataModule,
    ShuffleBuffer,
    ShuffleBufferDataModule,
)
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.models import CharRNN, GoNet, SpeechDNN
from torchnerv.nn import GRU

X = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
SIZES = [7, 1, 0, 13, 4, 4, 2, 9, 3, 7]
TARGETS = {
    "classes": lambda x: x.argmax(-1),
    "values": lambda x: x.flip(-1),
    "flags": lambda x: (x > 0).float(),
}


def _block(x, targets):
    return {"inputs": x} | ({"targets": TARGETS[targets](x)} if targets else {})


def rows(targets, path=None):
    """The file at `path` is a test set without targets."""
    test = path and [{"inputs": np.load(path)}]
    reader = [_block(X, targets)]
    return ShuffleBufferDataModule(reader, reader, test, batch_size=16, buffer_size=32)


def with_knobs():
    reader = [_block(X, "classes") | {"knobs": X}]
    return ShuffleBufferDataModule(reader, reader, batch_size=16, buffer_size=32)


def sequences(targets, batch_size=3, chunk_size=4):
    reader = [_block(x, targets) for x in X.split(SIZES)]
    return SequenceBufferDataModule(reader, reader, batch_size=batch_size, chunk_size=chunk_size)


class Buffered(BufferDataModule):
    def _buffer(self, stage, **options):
        options |= {"batch_size": 8, "buffer_size": 64}
        return None if stage == "test" else ShuffleBuffer([_block(X, "classes")], **options)


class Plain(lightning.LightningDataModule):
    """Shuffles, drops rows, sets up only for fitting, and scales by what it has saved."""

    def __init__(self, options):
        super().__init__()
        self.options, self.scale = options, options["scale"]

    def setup(self, stage):
        if stage == "fit":
            self.items = [_block(x, "classes") for x in X]

    def train_dataloader(self):
        if self.options["loader"] == "buffer":
            return ShuffleBuffer(
                [_block(X, "classes")], batch_size=8, buffer_size=64, drop_last=True
            )
        return DataLoader(self.items, 8, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return self.train_dataloader()

    def predict_dataloader(self):
        return [DataLoader(TensorDataset(X[:5]), 2)] if self.options["loader"] == "bare" else []

    def on_after_batch_transfer(self, batch, _):
        return (
            batch | {"inputs": self.scale * batch["inputs"]}
            if "inputs" in map(str, batch)
            else batch
        )

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def tokens():
    ids = torch.randint(5, (12, 6), dtype=torch.int32)
    reader = [{"inputs": ids, "targets": ids[:, 0].long()}]
    return ShuffleBufferDataModule(reader, reader, batch_size=4, buffer_size=12)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 5)

    def forward(self, ids):
        return self.table(ids).mean(1)


class Linear(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)


class Conditioned(Linear):
    def forward(self, x, knobs=None):
        return super().forward(x) * (1 if knobs is None else 2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = GRU(3, 3, backend="reference")

    def forward(self, x, state=None, lengths=None, resets=None):
        return self.gru(x, state, lengths=lengths, resets=resets)


class Looped(Linear):
    def forward(self, x):
        h = torch.zeros_like(x)
        for _ in range(256):
            h = torch.tanh(0.5 * super().forward(h) + x)
        return h


class Backwards(Linear):
    def forward(self, x):
        return super().forward(x).flip(0).cumsum(0).flip(0)


class Loss(nn.Module):
    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)


class Text(CharRNN):
    pass


class Speech(SpeechDNN):
    pass


class Go(GoNet):
    pass


class Images(ImageDataModule):
    pass


class Board(nn.Linear):
    def __init__(self, **_):
        super().__init__(361, 361)

    def forward(self, positions):
        return super().forward(positions.flatten(1) / 255)
