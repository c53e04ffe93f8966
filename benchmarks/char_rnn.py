"""The whole `torchnerv train` command beside a plain loop over `torch.nn.GRU`, on one text.

python benchmarks/char_rnn.py tinyshakespeare.txt [--tuned]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import print_table, processor, verdict
from torch import Tensor, nn

STEPS, LANES, CHUNK, HIDDEN = 1000, 50, 50, 512


def plain_loop(path: Path) -> float:
    """`experiment=char_rnn` as one would write it without torchnerv. Returns `val/loss`."""
    torch.manual_seed(0)
    text = path.read_text("utf-8")
    numbers = {character: i for i, character in enumerate(sorted(set(text)))}
    ids, split = torch.tensor([numbers[character] for character in text]), int(0.95 * len(text))
    gru, head = nn.GRU(len(numbers), HIDDEN), nn.Linear(HIDDEN, len(numbers))
    gru.bias_hh_l0.requires_grad_(False).zero_()
    parameters = [p for p in (*gru.parameters(), *head.parameters()) if p.requires_grad]
    for parameter in parameters:
        nn.init.uniform_(parameter, -0.08, 0.08)
    optimizer = torch.optim.RMSprop(parameters, lr=0.002, alpha=0.95)

    def lanes(ids: Tensor) -> Tensor:
        return ids[: len(ids) // LANES * LANES].view(LANES, -1).t()

    def loss(tokens: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden, state = gru(F.one_hot(tokens[:-1], len(numbers)).float(), state)
        return F.cross_entropy(head(hidden).flatten(0, 1), tokens[1:].flatten()), state.detach()

    train, state = lanes(ids[:split]), None
    for step in range(STEPS):
        first = step % ((len(train) - 1) // CHUNK) * CHUNK
        value, state = loss(train[first : first + CHUNK + 1], state if first else None)
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_value_(parameters, 5.0)
        optimizer.step()
    with torch.no_grad():
        return float(loss(lanes(ids[split:]), None)[0])


def timed(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    return time.perf_counter() - start, output


def command(path: Path, experiment: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"experiment={experiment}", f"data.path={path}", f"output_dir={folder}"]
        seconds, _ = timed("-m", "torchnerv", "train", "trainer.accelerator=cpu", *keys)
        return seconds, json.loads(Path(folder, "metrics.json").read_text())["val/loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tuned", action="store_true", help="also run char_rnn_tuned")
    parser.add_argument("--plain", action="store_true", help="run only the plain loop, untimed")
    arguments = parser.parse_args()
    if arguments.plain:
        print(plain_loop(arguments.text))
        return

    times = []
    for _ in range(arguments.rounds):
        ours, loss = command(arguments.text, "char_rnn")
        plain, plain_loss = timed(__file__, "--plain", arguments.text)
        times.append((ours, plain))
    ours, plain = map(statistics.median, zip(*times, strict=True))
    goal = f"1.75 {verdict(loss <= 1.75)}; half the loop's time {verdict(ours < plain / 2)}"
    rows = [
        ["plain loop", f"{plain:.0f}", f"{float(plain_loss):.3f}", ""],
        ["char_rnn", f"{ours:.0f}", f"{loss:.3f}", goal],
    ]
    if arguments.tuned:
        seconds, loss = command(arguments.text, "char_rnn_tuned")
        goal = f"1.52 {verdict(loss <= 1.52)}; 600 s {verdict(seconds <= 600)}"
        rows.append(["char_rnn_tuned", f"{seconds:.0f}", f"{loss:.3f}", goal])
    title = f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    print_table(title, ["", "s", "val/loss", "targets"], rows)


if __name__ == "__main__":
    main()
