"""Fused cells beside step loops, built-in kernels and `jax.lax.scan`, forward plus backward.

python benchmarks/fused.py
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from hydra.utils import instantiate
from measure import Work, interleave, peak_bytes, print_table, processor, verdict
from omegaconf import OmegaConf
from torch import Tensor, nn
from workloads import cells, loops

from torchnerv import scan
from torchnerv.cli.main import config_folder
from torchnerv.models import CharRNN, sampling
from torchnerv.models.vocabulary import Vocabulary
from torchnerv.nn import GRU

SHAPES = {(256, 16, 64): 8, (1000, 1, 128): 10, (100, 32, 256): 3}  # each with its target
CELLS = {
    "LSTM, peepholes, projection": cells.ProjectedLSTM,
    "LayerNorm GRU": cells.LayerNormGRU,
    "light GRU": cells.LightGRU,
    "leaky integrator": cells.LeakyRNN,
}
BUILT_IN = {"torch.nn.LSTM": (cells.LSTM, nn.LSTM, 1), "torchnerv.nn.GRU": (cells.GRU, GRU, 1.3)}
SMALL_LOOPS = "advantages", "backtrace", "viterbi", "biquad"

START = """
import time, torch
start = time.perf_counter()
from workloads import cells
cells.{}(64).scan(torch.ones(8, 2, 64), "fused").sum().backward()
print(time.perf_counter() - start)
"""


def training(run: Callable[[Tensor], Tensor], weights: Iterable[Tensor], shape: tuple) -> Work:
    x, cotangent = torch.randn(2, *shape)
    leaves = [x.requires_grad_(), *weights]
    return lambda: torch.autograd.grad(run(x), leaves, cotangent)


def in_network(cell: cells.Cell, backend: str, shape: tuple) -> Work:
    net, x = cell.network(backend), torch.randn(5, *shape[1:])
    torch.testing.assert_close(net(x)[0]["cell.0"], cell.loop(x), rtol=1e-4, atol=1e-4)
    return training(lambda x: net(x)[0]["cell.0"], cell.parameters(), shape)


def in_scan(cell: cells.Cell, backend: str, shape: tuple) -> Work:
    x = torch.randn(5, *shape[1:])
    torch.testing.assert_close(cell.scan(x, backend), cell.loop(x), rtol=1e-4, atol=1e-4)
    return training(partial(cell.scan, backend=backend), cell.parameters(), shape)


def beside_loops(rounds: int) -> None:
    rows = []
    for shape, (name, kind) in itertools.product(SHAPES, CELLS.items()):
        cell = kind(shape[2])
        work = {
            "scan": in_scan(cell, "fused", shape),
            "Network": in_network(cell, "fused", shape),
            "loop": training(cell.loop, cell.parameters(), shape),
        }
        if find_spec("jax"):
            from peers.jax_cells import scanned

            work["JAX"] = scanned(cell, shape)
        times = interleave(work, rounds, settle=0.02)
        speed = times["loop"] / times["scan"]
        rows.append([", ".join(map(str, shape)), name, *(f"{t * 1e3:.1f}" for t in times.values())])
        rows[-1] += [f"{speed:.1f}x", f"{SHAPES[shape]}x {verdict(speed >= SHAPES[shape])}"]
    header = ["T, B, width", "cell", *(f"{name} ms" for name in work), "speed", "target"]
    title = f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    print_table(title, header, rows)


def beside_kernels(rounds: int) -> None:
    rows = []
    for name, (kind, built_in, limit) in BUILT_IN.items():
        for shape in SHAPES:
            peer = built_in(shape[2], shape[2])
            work = {
                "fused": in_network(kind(shape[2]), "fused", shape),
                "peer": training(lambda x, peer=peer: peer(x)[0], peer.parameters(), shape),
            }
            own, other = interleave(work, rounds).values()
            rows.append(
                [name, ", ".join(map(str, shape)), f"{own * 1e3:.1f}", f"{other * 1e3:.1f}"]
            )
            rows[-1] += [f"{own / other:.2f}", f"{limit} {verdict(own / other <= limit)}"]
            rows[-1] += [f"{peak_bytes(function) / 1e6:.0f}" for function in work.values()]
    header = ["peer", "T, B, width", "ms", "peer ms", "time", "target", "MB", "peer MB"]
    print_table("The same cell as a module, beside a kernel", header, rows)


def fixed_cost(rounds: int) -> None:
    """Time calls of so few steps that their kernels take next to no time."""

    def leaky(**options: Any) -> loops.Loop:
        step = lambda h, x: (h := 0.9 * h + x, h)  # noqa: E731
        return loops.Loop(step, torch.zeros(4, 8), torch.randn(4, 4, 8), [], options)

    cell = nn.GRUCell(8, 8)
    cases = {
        "leaky integrator": leaky(),
        "with resets": leaky(resets=torch.rand(4, 4) < 0.2),
        "with lengths": leaky(lengths=torch.tensor([4, 1, 3, 2])),
        "nn.GRUCell": leaky()._replace(step=lambda h, x: (h := cell(x, h), h), trained=[cell]),
    }
    cases |= {name: loops.LOOPS[name](steps=4) for name in SMALL_LOOPS}
    rows, small = [], torch.ones(4, 8)
    for name, case in cases.items():
        call = partial(scan, case.step, case.init, case.xs, **case.options, backend="fused")
        with torch.no_grad():
            own, addition = interleave(
                {"scan": call, "add": lambda: small + small}, rounds
            ).values()
        trained = f"{interleave({'scan': call}, rounds)['scan'] * 1e6:.0f}" if case.trained else ""
        rows.append([name, f"{own * 1e6:.0f}", f"120 {verdict(own <= 120e-6)}", trained])
        rows[-1].append(f"{own / addition:.0f}")
    header = ["step", "us", "target", "us with gradients", "time in small additions"]
    print_table("The fixed cost of a call, forward", header, rows)


def short_calls(rounds: int) -> None:
    """Time "auto" at every length, where it may take 1.1 times the loop's time.

    Under 16 steps it may take 50 us more.
    """
    rows, lengths = [], (1, 2, 4, 8, 16, 32, 64, 256)
    kinds = {"LSTM": cells.LSTM, "leaky": cells.LeakyRNN, "not fusable": cells.Centred}
    for (name, kind), (batch, width), learning in itertools.product(
        kinds.items(), ((1, 128), (16, 64), (32, 256)), (True, False)
    ):
        rows.append([name, f"{batch}, {width}", "yes" if learning else "no"])
        for steps in lengths:
            cell, shape = kind(width), (steps, batch, width)
            runs = {"auto": partial(cell.scan, backend="auto"), "loop": cell.loop}
            x = torch.randn(shape)
            work = {
                k: training(run, cell.parameters(), shape) if learning else partial(run, x)
                for k, run in runs.items()
            }
            with torch.set_grad_enabled(learning), warnings.catch_warnings(action="ignore"):
                own, loop = interleave(work, rounds // 3).values()
            is_slow = own > 1.1 * loop + (50e-6 if steps < 16 else 0)
            rows[-1].append(f"{own / loop:.2f}{' MISSED' if is_slow else ''}")
    header = ["cell", "B, width", "gradients", *(f"T={steps}" for steps in lengths)]
    print_table('The time of "auto" over the plain loop\'s', header, rows)


def scaling(rounds: int) -> None:
    rows = []
    for name, kind in CELLS.items():
        work = {steps: in_scan(kind(64), "fused", (steps, 16, 64)) for steps in (256, 2560)}
        (short, long), (small, large) = (
            interleave(work, rounds).values(),
            map(peak_bytes, work.values()),
        )
        rows.append([name, *(f"{r:.1f} {verdict(r <= 11)}" for r in (long / short, large / small))])
    print_table("At ten times the length", ["cell", "time", "memory"], rows)


def speech_lstm(rounds: int) -> None:
    """The recipe's whole model on one of its batches."""
    text = (config_folder() / "model" / "speech_lstm.yaml").read_text()
    config = OmegaConf.create(text.replace("$width", "40").replace("$outputs", "10"))
    net, x = instantiate({"model": config}, _convert_="all")["model"], torch.randn(20, 32, 40)
    resets = torch.rand(20, 32) < 0.02

    def step(backend: str) -> None:
        net.backend = backend
        torch.autograd.grad(net(x, resets=resets)[0]["logits"].sum(), list(net.parameters()))

    own, stepped = interleave({k: partial(step, k) for k in ("fused", "stepped")}, rounds).values()
    row = [f"{own * 1e3:.1f}", f"{stepped * 1e3:.1f}", f"{stepped / own:.1f}x"]
    print_table("speech_lstm's model", ["ms", "stepped ms", "speed"], [row])


def sampler(rounds: int) -> None:
    """Time 500 characters from each character recipe's model, through scan and one at a time."""
    vocabulary, rows = Vocabulary("".join(map(chr, range(32, 97)))), []

    def text(model: CharRNN, chunk: int) -> str:
        with patch.object(sampling, "_CHUNK", chunk):
            return "".join(sampling.sample(model, vocabulary, seed=0))

    for name, sizes in {"char_rnn": (512,), "char_rnn_tuned": (256, 2, 64)}.items():
        model = CharRNN(len(vocabulary), *sizes).eval()
        own, single = interleave({n: partial(text, model, n) for n in (250, 1)}, rounds).values()
        rows.append([name, f"{own * 1e3:.0f}", f"{single * 1e3:.0f}", f"{single / own:.1f}x"])
    print_table("Sampling", ["model", "ms", "one at a time, ms", "speed"], rows)


def start_up() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TORCHNERV_CACHE": folder}

        def seconds(cell: str) -> float:
            command = [sys.executable, "-c", START.format(cell)]
            return float(
                subprocess.check_output(command, cwd=Path(__file__).parent, env=environment)
            )

        times = {
            "empty cache": (seconds("LayerNormGRU"), 2),
            "another cell": (seconds("ProjectedLSTM"), 2),
            "later processes": (sorted(seconds("LayerNormGRU") for _ in range(3))[1], 0.3),
        }
    rows = [
        [name, f"{s:.2f}", f"{limit} {verdict(s < limit)}"] for name, (s, limit) in times.items()
    ]
    print_table("From importing torchnerv to the first gradients", ["", "s", "target"], rows)


def main() -> None:
    parts = {"loops": beside_loops, "kernels": beside_kernels, "short": short_calls}
    parts |= {
        "fixed": fixed_cost,
        "scaling": scaling,
        "speech": speech_lstm,
        "sample": sampler,
        "start": lambda _: start_up(),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.rounds)


if __name__ == "__main__":
    main()
