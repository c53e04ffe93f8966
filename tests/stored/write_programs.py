"""Stores exported programs and TorchScript files, each with a call of it.

python -m tests.stored.write_programs FOLDER [NAME ...]

Run it on the released commit, and never edit what an earlier release wrote.
"""

import io
import sys
import zipfile
from pathlib import Path

import torch

import torchnerv
from torchnerv import nn


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(5, 3, proj_size=2), nn.GRU(2, 2, backend="stepped")

    def forward(self, ids):
        frames, _ = self.lstm(ids, lengths=(ids > 0).sum(0), resets=ids == 2)
        return self.gru(frames)


class Scan(torch.nn.Linear):
    def forward(self, xs):
        def step(h, x):
            return (h := (h @ self.weight + x).tanh()), h

        return torchnerv.scan(step, xs[0] * 0, xs)


def frames(steps):
    return torch.randn(steps, 2, 2)


def network():
    layers = {"sum": nn.Add(), "h": torch.nn.Linear(2, 2)}
    return nn.Network({"x": 2}, layers, {"sum": ["x", "h@-1"], "h": "sum"}, "h")


def packed():
    return nn.pack_binary(torch.nn.Sequential(nn.Conv2d(2, 3, 3, binary=True)).eval())


PROGRAMS = {  # what makes the model, and what makes its input of a given length
    "gru.pt2": (lambda: nn.GRU(2, 3, reset_after=False, bidirectional=True), frames),
    "layers.pt2": (Layers, lambda steps: torch.randint(5, (steps, 2))),
    "scan.pt2": (lambda: Scan(2, 2, bias=False), frames),
    "network.pt2": (network, frames),
    "packed.pt2": (packed, lambda rows: torch.randn(rows, 2, 4, 4)),
    "traced.jit": (lambda: nn.GRU(2, 3, bias="input"), frames),
}


def export(model, x, file):
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # which has the paths of the source files
    torch.export.save(program, file)


def trace(model, x, file):
    torch.jit.save(torch.jit.trace(model, x), whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # likewise
                target.writestr(name, source.read(name))


if __name__ == "__main__":
    for name in sys.argv[2:] or PROGRAMS:
        torch.manual_seed(0)
        (make, example), file = PROGRAMS[name], Path(sys.argv[1], name)
        (export if file.suffix == ".pt2" else trace)(model := make(), example(5), file)
        with torch.no_grad():
            torch.save((x := example(7), model(x)), file.with_name(f"{file.stem}_call.pt"))
