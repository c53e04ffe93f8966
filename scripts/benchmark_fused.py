"""Fused cells beside step loops, built-in kernels and `jax.lax.scan`, forward plus backward.

python scripts/benchmark_fused.py
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cells
import torch
from hydra.utils import instantiate
from measure import Work, interleave, peak_bytes, print_table, processor, verdict
from omegaconf import OmegaConf
from torch import Tensor, nn

from torchnerv.cli.main import config_folder
from torchnerv.nn import GRU

SHAPES = {(256, 16, 64): 8, (1000, 1, 128): 10, (100, 32, 256): 3}  # each with its target
CELLS = {
    "LSTM, peepholes, projection": cells.ProjectedLSTM,
    "LayerNorm GRU": cells.LayerNormGRU,
    "light GRU": cells.LightGRU,
    "leaky integrator": cells.LeakyRNN,
}
BUILT_IN = {"torch.nn.LSTM": (cells.LSTM, nn.LSTM, 1), "torchnerv.nn.GRU": (cells.GRU, GRU, 1.3)}

START = """
import time, torch
start = time.perf_counter()
import cells
net = cells.{}(64).network("fused")
net(torch.ones(8, 2, 64))[0]["cell.0"].sum().backward()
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


def beside_loops(rounds: int) -> None:
    rows = []
    for shape, target in SHAPES.items():
        for name, kind in CELLS.items():
            cell = kind(shape[2])
            work = {
                "fused": in_network(cell, "fused", shape),
                "loop": training(cell.loop, cell.parameters(), shape),
            }
            if find_spec("jax"):
                from jax_cells import scanned

                work["jax"] = scanned(cell, shape)
            own, loop, *scan = interleave(work, rounds, settle=0.02).values()
            rows.append([", ".join(map(str, shape)), name, f"{own * 1e3:.1f}", f"{loop * 1e3:.0f}"])
            rows[-1] += [f"{loop / own:.1f}x", f"{target}x {verdict(loop / own >= target)}"]
            rows[-1] += [f"{scan[0] * 1e3:.1f}", f"{scan[0] / own:.1f}x"] if scan else ["", ""]
    header = ["T, B, width", "cell", "ms", "loop ms", "speed", "target", "scan ms", "over scan"]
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


def short_calls(rounds: int) -> None:
    """Where "auto" should begin to fuse."""
    rows = []
    for batch, width in ((1, 128), (16, 64), (32, 256)):
        rows.append([f"{batch}, {width}"])
        for steps in (1, 2, 4, 8):
            cell, shape = cells.LSTM(width), (steps, batch, width)
            work = {backend: in_network(cell, backend, shape) for backend in ("fused", "stepped")}
            own, stepped = interleave(work, rounds).values()
            rows[-1].append(f"{stepped / own:.2f}x")
    print_table("An LSTM's speed over stepped", ["B, width", "T=1", "T=2", "T=4", "T=8"], rows)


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


def start_up() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "TORCHNERV_CACHE"), folder)

        def seconds(cell: str) -> float:
            command = [sys.executable, "-c", START.format(cell)]
            return float(
                subprocess.check_output(command, cwd=Path(__file__).parent, env=environment)
            )

        times = {
            "empty cache": (seconds("LayerNormGRU"), 30),
            "another cell": (seconds("ProjectedLSTM"), 30),
            "later processes": (sorted(seconds("LayerNormGRU") for _ in range(3))[1], 2),
        }
    rows = [
        [name, f"{s:.1f}", f"{limit} {verdict(s < limit)}"] for name, (s, limit) in times.items()
    ]
    print_table("From importing torchnerv to the first gradients", ["", "s", "target"], rows)


def main() -> None:
    parts = {"loops": beside_loops, "kernels": beside_kernels, "short": short_calls}
    parts |= {"speech": speech_lstm, "start": lambda _: start_up()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.rounds)


if __name__ == "__main__":
    main()
