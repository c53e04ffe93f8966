"""Counts each recipe's launches and waits in one ordinary update, on a stand-in for a GPU.

python scripts/count_launches.py [--json] [RECIPE ...] [KEY=VALUE ...]
python scripts/count_launches.py [--json] --loops [LOOP ...]

The recipes run through `torchnerv train` on made-up data. Overrides apply to the recipes named
just before them, as in `char_rnn data.chunk_size=100`. An ordinary update is one that neither
logs, validates, saves nor starts an epoch. `stand_in.py` says what a launch and a wait are.

With `--loops` it counts both passes of the benchmark's time loops instead, at two lengths.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import stand_in
import torch
from lightning import Callback, Trainer

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.measure import print_table, verdict
from benchmarks.workloads import loops
from torchnerv import scan
from torchnerv.cli.main import main as torchnerv
from torchnerv.tasks.updates import is_logging_step

WARM_UP, UPDATES = 2, 7
MOST_LAUNCHES = {"char_rnn": 149, "speech_lstm": 199}
LENGTHS = 20, 40


def text(folder: Path, rng: np.random.Generator) -> list[str]:
    (folder / "text.txt").write_bytes(rng.integers(48, 113, 1_000_000, np.uint8).tobytes())
    return [f"data.path={folder / 'text.txt'}"]


def speech(folder: Path, rng: np.random.Generator) -> list[str]:
    sizes = {f"u{i}": size for i, size in enumerate(rng.integers(20, 80, 600))}
    np.savez(folder / "x.npz", **{k: rng.random((n, 40), np.float32) for k, n in sizes.items()})
    np.savez(folder / "y.npz", **{k: rng.integers(10, size=n) for k, n in sizes.items()})
    return [f"data.path={folder / 'x.npz'}", f"data.labels={folder / 'y.npz'}"]


def images(folder: Path, rng: np.random.Generator) -> list[str]:
    (folder := folder / "idx").mkdir()
    for name, shape, values in (("images-idx3", [4000, 28, 28], 256), ("labels-idx1", [4000], 10)):
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        contents = rng.integers(values, size=shape, dtype=np.uint8).tobytes()
        (folder / f"train-{name}-ubyte").write_bytes(header + contents)
    return [f"data.path={folder}"]


def games(folder: Path, rng: np.random.Generator) -> list[str]:
    (folder := folder / "games").mkdir()
    for number in range(100):
        points = [divmod(int(point), 19) for point in rng.permutation(361)[:40]]
        moves = (f";{'BW'[i % 2]}[{chr(97 + x)}{chr(97 + y)}]" for i, (x, y) in enumerate(points))
        (folder / f"{number}.sgf").write_text(f"(;GM[1]{''.join(moves)})")
    return [f"data.path={folder}"]


RECIPES = {
    "char_rnn": text,
    "speech_dnn": speech,
    "speech_lstm": speech,
    "binary_cnn": images,
    "go": games,
}


class Counted(BaseException):
    """Ends a run once its updates are counted. It holds their launches and waits."""


class Count(Callback):
    """Takes all that happens from the start of one update to the start of the next."""

    def __init__(self) -> None:
        self.step, self.ordinary, self.others = 0, [], []
        self.special = False

    def on_validation_start(self, *_: Any) -> None:
        self.special = True

    on_train_epoch_end = on_save_checkpoint = on_validation_start

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.step:
            return
        self.step = trainer.global_step
        special = self.special or is_logging_step(trainer, self.step)
        if self.step > WARM_UP:
            (self.others if special else self.ordinary).append(
                (+stand_in.launches, +stand_in.waits)
            )
        self.special = False
        stand_in.launches.clear()
        stand_in.waits.clear()
        if self.step == WARM_UP + UPDATES:
            self.on_train_end()

    def on_train_end(self, *_: Any) -> None:
        raise Counted(self.ordinary or self.others)


def count(recipe: str, overrides: list[str]) -> tuple[int, Counter[str]]:
    """Return the median launches of the ordinary updates, and the waits of the one with most."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.environ["TORCHNERV_CACHE"] = folder
        sys.argv = ["torchnerv", "train", f"experiment={recipe}", f"output_dir={folder}/run"]
        sys.argv += RECIPES[recipe](Path(folder), np.random.default_rng(0))
        sys.argv += [f"trainer.{key}={stand_in.NAME}" for key in ("accelerator", "strategy")]
        try:
            sys.argv += [f"+callbacks.count._target_={__name__}.Count", *overrides]
            torchnerv()
        except Counted as counted:
            (updates,) = counted.args
    if not updates:
        sys.exit(f"error: {recipe} needs more than {WARM_UP + 1} updates to be counted")
    launches = statistics.median_high(each.total() for each, _ in updates)
    return launches, max((waits for _, waits in updates), key=Counter.total)


def count_loop(name: str, steps: int) -> tuple[int, Counter[str]]:
    """Return the launches and the waits of a call whose kernels have been checked before."""
    with torch.device(stand_in.DEVICE):
        case = loops.LOOPS[name](steps=steps, batch=2)
    for _ in range(2):
        stand_in.launches.clear()
        stand_in.waits.clear()
        loops.run(scan, case)
    return stand_in.launches.total(), +stand_in.waits


def print_loops(names: list[str], as_json: bool) -> None:
    if unknown := set(names) - set(loops.LOOPS):
        sys.exit(f"error: {min(unknown)} is no loop: choose from {', '.join(loops.LOOPS)}")
    found = {name: [count_loop(name, n) for n in LENGTHS] for name in names or loops.LOOPS}
    counts = {
        name: {"launches": [n for n, _ in own], "waits": max(w.total() for _, w in own)}
        for name, own in found.items()
    }
    if as_json:
        print(json.dumps(counts))
        return
    rows = [
        [name, *own["launches"], own["waits"], verdict(len(set(own["launches"])) == 1)]
        for name, own in counts.items()
    ]
    header = ["loop", *(f"launches at T={n}" for n in LENGTHS), "waits", "target: no more"]
    print_table("Forward and backward", header, rows)
    for name, own in found.items():
        for place, times in own[-1][1].items():
            print(f"{name} waits {times} times for {place}")


def chosen(arguments: list[str]) -> dict[str, list[str]]:
    """Return each recipe's overrides. Those that follow no recipe are for all."""
    common, recipes, latest = [], {}, []
    for before, argument in pairwise(["", *arguments]):
        if argument in RECIPES:
            recipes[argument] = list(common)
            latest = [*latest, argument] if before in RECIPES else [argument]
        elif "=" in argument or argument.startswith("~"):
            for overrides in [recipes[name] for name in latest] or [common]:
                overrides.append(argument)
        else:
            sys.exit(f"error: {argument} is no recipe: choose from {', '.join(RECIPES)}")
    return recipes or dict.fromkeys(RECIPES, common)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only the counts, as JSON")
    parser.add_argument("arguments", nargs="*", metavar="RECIPE or KEY=VALUE")
    parser.add_argument("--loops", action="store_true", help="count time loops, not recipes")
    options = parser.parse_intermixed_args()
    if options.loops:
        print_loops(options.arguments, options.json)
        return
    found = {name: count(name, keys) for name, keys in chosen(options.arguments).items()}
    if options.json:
        print(json.dumps({k: {"launches": n, "waits": w.total()} for k, (n, w) in found.items()}))
        return
    rows = [
        [name, n, waits.total(), verdict(not waits and n <= MOST_LAUNCHES.get(name, n))]
        for name, (n, waits) in found.items()
    ]
    print_table("One ordinary update", ["recipe", "launches", "waits", "target"], rows)
    for name, (_, waits) in found.items():
        for place, times in waits.items():
            print(f"{name} waits {times} times for {place}")


if __name__ == "__main__":
    main()
