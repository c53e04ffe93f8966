"""Stores what a release's programs depend on: its public names, and its objects pickled whole.

python -m tests.stored.write_pickles FOLDER

Run it on the released commit, and never edit what an earlier release wrote.
"""

import ast
import contextlib
import json
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import torch

import torchnerv
from tests.stored.write import examples
from torchnerv import nn
from torchnerv.data import SequenceBuffer, ShuffleBuffer, ShuffleBufferDataModule, TextDataModule
from torchnerv.tasks import Checkpoints, FrameClassifier, ImageClassifier, LanguageModel


def _defined(tree):
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)]
            yield from ast.literal_eval(node.value) if names == ["__all__"] else names


def public_names():
    package, found = Path(torchnerv.__file__).parent, {}
    for file in sorted(package.rglob("*.py")):
        parts = file.relative_to(package.parent).with_suffix("").parts
        if not (module := ".".join(parts).removesuffix(".__init__")).count("._"):
            names = _defined(ast.parse(file.read_text("utf-8")))
            found[module] = sorted({name for name in names if not name.startswith("_")})
    return found


def modules(folder):
    """Each with an input, and the output that it gave."""
    inputs = examples()
    found = {name: (torchnerv.load(folder / f"{name}.ckpt"), x) for name, x in inputs.items()}
    found["packed"] = nn.pack_binary(found["images"][0]), inputs["images"]
    found["gru"] = nn.GRU(8, 3, 2, "input", bidirectional=True), inputs["network"]
    found["cell"] = nn.GRUCell(8, 3, reset_after=False), inputs["network"][0]
    with torch.no_grad():
        return {name: (module, x, module(x)) for name, (module, x) in found.items()}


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
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in public_names().items())
    (folder / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        stored = {"modules": (models := modules(folder)), "buffers": buffers()}
        torch.save(stored | {"training": training(models)}, folder / "pickles.pt")
