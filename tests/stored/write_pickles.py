"""Stores modules, tasks and buffers, pickled whole, beside the runs that `write` has stored.

python -m tests.stored.write_pickles FOLDER

Run it on the released commit, and never edit what an earlier release wrote.
"""

import contextlib
import sys
import tempfile
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch.ao.quantization import quantize_dynamic

import torchnerv
from tests.stored.own import Leaky, NamedLSTM
from tests.stored.write import examples
from torchnerv import nn
from torchnerv.data import SequenceBuffer, ShuffleBuffer, ShuffleBufferDataModule, TextDataModule
from torchnerv.tasks import Checkpoints, FrameClassifier, ImageClassifier, LanguageModel


def _network():
    """With a cycle, a look ahead, shared weights, ids, a sequence layer and an inner network."""
    inner = nn.Network({"x": 3}, {"sum": nn.Add()}, {"sum": ["x", "sum@-2"]}, "sum", fill=0.5)
    layers = {"hot": nn.OneHot(5), "all": nn.Concat(), "h": torch.nn.Linear(8, 3), "again": "h"}
    layers |= {"wide": nn.Concat(), "lstm": nn.LSTM(3, 3), "inner": inner}
    connections = {"hot": "ids", "all": ["hot", "h@-1"], "h": "all", "wide": ["hot@+1", "h"]}
    connections |= {"again": "wide", "lstm": "again", "inner": "lstm"}
    return nn.Network({"ids": None}, layers, connections, ["inner", "h"], sizes={"h": 3})


def modules(folder):
    """Each has run, and comes with an input and the output that its next call gives."""
    inputs = examples()
    found = {name: (torchnerv.load(folder / f"{name}.ckpt"), x) for name, x in inputs.items()}
    frames, pixels = inputs["network"], torch.randn(2, 2, 5, 5)
    found["packed"] = nn.pack_binary(found["images"][0]), inputs["images"]
    found["conv"] = nn.Conv2d(2, 3, 3, binary=True, dot=0.1, batch_norm=True).eval(), pixels
    found["graph"] = _network(), inputs["text"]
    loop = {"sum": nn.Add(), "leaky": Leaky()}, {"sum": ["x", "leaky@-1"], "leaky": "sum"}
    found["stateful"] = (
        nn.Network({"x": 8}, *loop, "leaky", {"leaky": 8}, backend="stepped"),
        frames,
    )
    loop[0]["leaky"].potential = 0
    layers = {
        "gru": nn.GRU(8, 3, 2, "input", bidirectional=True, backend="stepped"),
        "lstm": nn.LSTM(8, 3, proj_size=2),
        "rnn": nn.RNN(8, 3, nonlinearity="relu"),
        "replaced": nn.replace_rnns(torch.nn.GRU(8, 3)),
        "subclass": nn.replace_rnns(NamedLSTM(8, 3)),
        "fused": torchnerv.fuse(torch.nn.GRU(8, 3)),
        "scale": torch.nn.Sequential(nn.Scale(8), nn.Normalize(8), nn.Split([3, 5])),
        "duplicate": nn.DuplicateLayer(2),
    }
    for kind in (nn.GRU, nn.LSTM):
        layers[f"quantised {kind.__name__}"] = quantize_dynamic(torch.nn.Sequential(kind(8, 3)))
    found |= {name: (layer, frames) for name, layer in layers.items()}
    found["cell"] = nn.GRUCell(8, 3, reset_after=False), frames[0]
    found["quantised cell"] = quantize_dynamic(torch.nn.Sequential(nn.GRUCell(8, 3))), frames[0]
    with torch.no_grad():
        for module, x in found.values():
            module(x)
        return {name: (module, x, deepcopy(module)(x)) for name, (module, x) in found.items()}


def training(models):
    """Tasks with their data, and a callback."""
    (text, *_), (speech, x, _), (images, pixels, _) = map(models.get, ("text", "speech", "images"))
    Path("text.txt").write_text(text.vocabulary.characters * 4, "utf-8")

    def rows(inputs):
        blocks = [{"inputs": inputs, "targets": torch.arange(2)}]
        return ShuffleBufferDataModule(blocks, blocks, batch_size=2, buffer_size=2)

    optimizer = partial(torch.optim.SGD, lr=0.1)
    tasks = [
        (LanguageModel(text, text.vocabulary), TextDataModule("text.txt", 2, 3)),
        (FrameClassifier(speech, speech.facts, optimizer=optimizer), rows(x)),
        (ImageClassifier(images, images.facts), rows(pixels)),
    ]
    return tasks, Checkpoints(every_steps=1)


def buffers():
    """Each with its state after two batches, and the rest of that epoch."""
    blocks, found = [{"row": rows} for rows in torch.arange(40).split(5)], []
    for buffer in (
        ShuffleBuffer(blocks, batch_size=4, buffer_size=16),
        SequenceBuffer(blocks, batch_size=2, chunk_size=4),
    ):
        list(islice(batches := iter(buffer), 2))
        found.append((buffer, buffer.state_dict(), list(batches)))
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        stored = {"modules": (models := modules(folder)), "buffers": buffers()}
        torch.save(stored | {"training": training(models)}, folder / "pickles.pt")
