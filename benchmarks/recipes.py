"""Each recipe's updates a second, beside a plain loop over torch's layers of the same sizes.

python benchmarks/recipes.py [--device cpu] [--precision bf16-mixed]

Ours is the recipe's model in its task, under Lightning, fed by its buffer. The plain loop has one
batch that is on the device already, and logs nothing. Its LSTM has no peepholes, and its
convolutions are not binary. The data is made up, and Hydra is not needed.
"""

import argparse
import logging
import re
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import yaml
from lightning import Callback, Trainer
from measure import print_table, processor
from torch import Tensor, nn

from torchnerv.data import SequenceBufferDataModule, ShuffleBufferDataModule
from torchnerv.serialization.specs import build
from torchnerv.tasks import Task

CONF = Path(__file__).parents[1] / "conf"


def model_of(name: str, names: dict[str, Any] | None = None, **options: Any) -> nn.Module:
    """Build the model of `conf/model`, with values for its `$names`, and further options."""
    text = (CONF / "model" / f"{name}.yaml").read_text()
    sizes = yaml.safe_load(text).get("sizes")
    text = re.sub(r'"\$\{model\.sizes\.(\w+)\}"', lambda found: str(sizes[found[1]]), text)
    spec = yaml.safe_load(re.sub(r"\$(\w+)", lambda found: str(names[found[1]]), text))
    return build(spec | options)


class Recurrent(nn.Module):
    def __init__(self, front: Callable[[Tensor], Tensor], rnn: nn.RNNBase, classes: int) -> None:
        super().__init__()
        self.front, self.rnn, self.state = front, rnn, None
        self.output = nn.Linear(rnn.proj_size or rnn.hidden_size, classes)

    def forward(self, x: Tensor) -> Tensor:
        y, state = self.rnn(self.front(x), self.state)
        self.state = state.detach() if isinstance(state, Tensor) else [s.detach() for s in state]
        return self.output(y).flatten(0, 1)


class TimeDelay(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x.permute(1, 2, 0), (10, 0))).permute(2, 0, 1)


def convolutions(widths: list[int], *after: Callable[[], nn.Module]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        layers += [make() for make in after]
    return layers


class Recipe(NamedTuple):
    ours: nn.Module
    data: Any
    plain: nn.Module
    batch: Tensor  # for the plain loop
    optimizer: Any = partial(torch.optim.AdamW, lr=1e-4)


def blocks(inputs: Tensor, classes: int, rows: int) -> list[dict[str, Tensor]]:
    return [{"inputs": x, "targets": torch.randint(classes, [len(x)])} for x in inputs.split(rows)]


def char_rnn() -> Recipe:
    text = blocks(torch.randint(65, [1_000_000]), 65, 20_000)
    return Recipe(
        model_of("char_rnn", vocab_size=65, bias="input"),
        SequenceBufferDataModule(text, batch_size=50, chunk_size=50),
        Recurrent(lambda ids: F.one_hot(ids, 65).float(), nn.GRU(65, 512), 65),
        torch.randint(65, (50, 50)),
        partial(torch.optim.RMSprop, lr=1e-4),
    )


def speech_dnn() -> Recipe:
    frames, sizes = blocks(torch.randn(80_000, 40), 10, 50), {"buffer_size": 81_920}
    hidden = [nn.Linear(440, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
    return Recipe(
        model_of("speech_dnn", input_size=40, output_size=10, frames=11),
        ShuffleBufferDataModule(frames, batch_size=256, context={"inputs": 5}, **sizes),
        nn.Sequential(*hidden, nn.Linear(512, 10)),
        torch.randn(256, 440),
    )


def speech_lstm() -> Recipe:
    frames = blocks(torch.randn(80_000, 40), 10, 50)
    front = TimeDelay(nn.Conv1d(40, 128, 5), nn.ReLU(), nn.Conv1d(128, 128, 3, 1, 0, 3), nn.ReLU())
    return Recipe(
        model_of("speech_lstm", {"width": 40, "outputs": 10}),
        SequenceBufferDataModule(frames, batch_size=32, chunk_size=20),
        Recurrent(front, nn.LSTM(128, 192, proj_size=96), 10),
        torch.randn(20, 32, 40),
    )


def binary_cnn() -> Recipe:
    images = blocks(torch.randint(256, (20_000, 1, 28, 28), dtype=torch.uint8), 10, 100)
    layers = convolutions([1, 32, 64, 128], nn.ReLU, partial(nn.MaxPool2d, 2, ceil_mode=True))
    return Recipe(
        model_of("binary_cnn", {"shape": [1, 28, 28], "channels": 1, "outputs": 10}),
        ShuffleBufferDataModule(images, batch_size=64, buffer_size=20_000),
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10)),
        torch.randn(64, 1, 28, 28),
    )


def go() -> Recipe:
    positions = blocks(torch.randint(5, (20_000, 19, 19), dtype=torch.uint8), 361, 200)
    layers = convolutions([24, *[32] * 5], partial(nn.LeakyReLU, 0.1))
    return Recipe(
        model_of("go"),
        ShuffleBufferDataModule(positions, batch_size=64, buffer_size=20_000),
        nn.Sequential(*layers, nn.Conv2d(32, 1, 1, bias=False), nn.Flatten()),
        torch.randn(64, 24, 19, 19),
    )


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Turns(Callback):
    """After each stretch of our updates, times as many of the plain loop's."""

    def __init__(self, recipe: Recipe, device: str, precision: str, updates: int) -> None:
        self.model, self.batch = recipe.plain.to(device), recipe.batch.to(device)
        self.optimizer = recipe.optimizer(self.model.parameters())
        self.autocast = torch.autocast(device, torch.bfloat16, enabled=precision == "bf16-mixed")
        self.device, self.updates, self.started = device, updates, now(device)
        self.seconds: list[tuple[float, float]] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % self.updates:
            return
        turn = now(self.device)
        for _ in range(self.updates):
            with self.autocast:
                logits = self.model(self.batch)
                loss = F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        self.seconds.append((turn - self.started, (end := now(self.device)) - turn))
        self.started = end


def rates(recipe: Recipe, device: str, precision: Any, updates: int, rounds: int) -> list[float]:
    """Return the median updates a second of ours and of the plain loop, without the first round."""
    turns = Turns(recipe, device, precision, updates)
    Trainer(
        accelerator=device,
        devices=1,
        precision=precision,
        max_steps=updates * (rounds + 1),
        callbacks=[turns],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Task(recipe.ours, recipe.optimizer), recipe.data)
    return [updates / statistics.median(each) for each in zip(*turns.seconds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true")
    parser.add_argument("--updates", type=int, default=30, help="in each turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rehearse", action="store_true", help="two updates each, on the CPU")
    options = parser.parse_args()
    if options.rehearse:
        options.device, options.updates, options.rounds = "cpu", 1, 1
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    rows = []
    for make in (char_rnn, speech_dnn, speech_lstm, binary_cnn, go):
        ours, plain = rates(
            make(), options.device, options.precision, options.updates, options.rounds
        )
        rows.append([make.__name__, f"{ours:.1f}", f"{plain:.1f}", f"{ours / plain:.2f}"])
    card = torch.cuda.get_device_name() if options.device == "cuda" else processor()
    header = ["recipe", "ours", "plain loop", "ratio"]
    print_table(f"Updates a second, {options.precision}, {card}", header, rows)


if __name__ == "__main__":
    main()
