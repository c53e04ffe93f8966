"""A word classifier with a cell of its own, from recordings to a C program that takes samples.

python examples/spoken_words.py manifest.csv    # 16-bit mono WAVs, under a header path,label,split
cc -O3 -march=native -I. examples/spoken_words.c words.c -lm -o words
./words < recording.wav
"""

import csv
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
from common import arguments, train
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import torchnerv

HOP, WINDOW, BANDS, WIDTH = 128, 256, 24, 64


class Classifier(nn.Module):
    def __init__(self, classes):
        super().__init__()
        edges = (WINDOW // 2 + 8) ** torch.linspace(0.45, 1, BANDS + 2) - 8  # wider as they rise
        offsets = torch.arange(WINDOW // 2 + 1)[:, None] - edges[1:-1]
        slopes = torch.where(offsets < 0, edges[:-2] - edges[1:-1], edges[2:] - edges[1:-1])
        self.bands = nn.Buffer((1 - offsets / slopes).relu())
        self.window = nn.Buffer(torch.hann_window(WINDOW))
        self.gates, self.output = nn.Linear(BANDS + WIDTH, 2 * WIDTH), nn.Linear(WIDTH, classes)

    def features(self, samples):
        power = torch.fft.rfft(samples * self.window).abs().square()
        return (power @ self.bands + 1e-5).log() / 4 + 1

    def cell(self, h, frame):
        gate, new = self.gates(torch.cat([frame, h], 1)).chunk(2, 1)
        h = torch.lerp(h, new.tanh(), (gate - 1).sigmoid())
        return h, self.output(h)

    def step(self, carry, samples):
        """Take `HOP` samples, and return the probability of each word so far."""
        past = torch.cat([carry[0][:, HOP:], samples], 1)
        h, logits = self.cell(carry[1], self.features(past))
        return (past, h), logits.softmax(1)

    def forward(self, sequences, loop=torchnerv.scan):
        """Return the logits at the end of each sequence of features."""
        logits = loop(self.cell, torch.zeros(len(sequences), WIDTH), pad_sequence(sequences))[1]
        return logits[[len(own) - 1 for own in sequences], range(len(sequences))]


if __name__ == "__main__":
    options = arguments(__doc__, 3000)
    rows = [*csv.DictReader(Path(options.data).read_text("utf-8").splitlines())]
    words = sorted({row["label"] for row in rows})
    model, splits = Classifier(len(words)), {"train": [], "val": []}
    for row in rows:
        sound, rate = soundfile.read(Path(options.data).parent / row["path"], dtype="float32")
        windows = F.pad(torch.from_numpy(sound), (WINDOW - HOP, 0)).unfold(0, WINDOW, HOP)
        splits[row["split"]].append((model.features(windows), words.index(row["label"])))

    def scored(pairs, loop=torchnerv.scan):
        sequences, labels = zip(*pairs, strict=True)
        return model(sequences, loop), torch.tensor(labels)

    def loss_of(loop):
        batch = [splits["train"][k] for k in torch.randint(len(splits["train"]), [32])]
        return F.cross_entropy(*scored(batch, loop))

    train(model, loss_of, options.steps, lr=0.01)
    logits, labels = scored(splits["val"])
    print(f"Held out: {(logits.argmax(1) == labels).float().mean():.3f} right")

    init, x = (torch.zeros(1, WINDOW), torch.zeros(1, WIDTH)), torch.zeros(1, HOP)
    facts = {"sample_rate": rate, "classes": words}
    torchnerv.export_c(model.step, init, x, "words.c", metadata=facts)
