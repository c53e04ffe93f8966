"""This checkout beside another one, such as the last release, on the workloads of the benchmarks.

python benchmarks/release.py FOLDER [PART_OF_A_NAME ...]

Each checkout serves in a process of its own, and the two take turns. No time may grow by over 5%.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import buffers
import network
import torch
from measure import Work, print_table, processor, verdict
from torch import nn
from workloads import cells, loops

import torchnerv
from torchnerv.data import SequenceBuffer, ShuffleBuffer

TURN = 0.04  # seconds


def training(run: Callable, weights: Iterator, shape: tuple) -> Work:
    x = torch.randn(shape, requires_grad=True)
    leaves, cotangent = [x, *weights], torch.randn_like(run(x))
    return lambda: torch.autograd.grad(run(x), leaves, cotangent)


def loop(name: str) -> Work:
    return partial(loops.run, torchnerv.scan, loops.LOOPS[name]())


def cell(kind: type, way: str, shape: tuple) -> Work:
    own = kind(shape[2])
    if way == "Network":
        net = own.network("auto")
        return training(lambda x: net(x)[0]["cell.0"], own.parameters(), shape)
    run = partial(own.scan, backend="auto")
    if way == "no gradients":
        return torch.no_grad()(partial(run, torch.randn(shape)))
    return training(run, own.parameters(), shape)


def layer(kind: str, learns: bool, shape: tuple) -> Work:
    own = getattr(torchnerv.nn, kind)(*shape[2:])
    if learns:
        return training(lambda x: own(x)[0], own.parameters(), shape[:3])
    return torch.no_grad()(partial(own, torch.randn(shape[:3])))


def frames(model: nn.Module, width: int) -> Work:
    """Stream a hundred frames on one thread."""

    @torch.inference_mode()
    def work() -> None:
        threads, state = torch.get_num_threads(), None
        torch.set_num_threads(1)
        for _ in range(100):
            state = model(x, state)[1]
        torch.set_num_threads(threads)

    x, model = torch.randn(1, 1, width), model.eval()
    return work


def graph(name: str) -> Work:
    make, steps, _ = network.CASES[name]
    net = make()[0]
    return network.training(net, lambda x: net(x)[0]["y"], steps)


def packed(channels: int, batch: int) -> Work:
    conv = torchnerv.nn.pack_binary(torchnerv.nn.Conv2d(channels, channels, 3, binary=True).eval())
    x = torch.randn(batch, channels, 19, 19).contiguous(memory_format=torch.channels_last)
    return torch.no_grad()(partial(conv, x))


def buffer(kind: Callable, rows_a_file: int, folder: Path) -> Work:
    """Drain a buffer of resident rows, or one that reads ten times its size from files."""
    reader = [{"inputs": torch.rand(81_920, 40), "targets": torch.arange(81_920)}]
    if rows_a_file:
        reader = buffers.files(Path(tempfile.mkdtemp(dir=folder)), 40, 819_200, rows_a_file)
    own = kind(reader)
    return lambda: sum(1 for _ in own)


def workloads(folder: Path) -> dict[str, Callable[[], Work]]:
    found = {f"loop {name}": partial(loop, name) for name in loops.LOOPS}
    for kind in (cells.ProjectedLSTM, cells.LayerNormGRU, cells.LeakyRNN):
        for way, shape in [("scan", (256, 16, 64)), ("Network", (256, 16, 64))]:
            found[f"cell {kind.__name__}, {way} {shape}"] = partial(cell, kind, way, shape)
        for shape in ((1000, 1, 128), (100, 32, 256)):
            found[f"cell {kind.__name__}, scan {shape}"] = partial(cell, kind, "scan", shape)
    for kind in (cells.LSTM, cells.Centred):
        for way in ("scan", "no gradients"):
            for steps in (1, 8, 16, 32, 64):
                name = f"short {kind.__name__}, {way}, T={steps}"
                found[name] = partial(cell, kind, way, (steps, 16, 64))
    for kind in ("GRU", "LSTM", "RNN"):
        for shape in ((100, 32, 256, 256), (256, 16, 64, 64), (1000, 1, 64, 256)):
            found[f"layer {kind}, training {shape}"] = partial(layer, kind, True, shape)
            found[f"layer {kind}, inference {shape}"] = partial(layer, kind, False, shape)
        for width, depth in ((16, 1), (96, 2), (400, 2)):
            own = partial(getattr(torchnerv.nn, kind), width, width, depth)
            found[f"frames {kind}, {depth} of {width}"] = lambda o=own, w=width: frames(o(), w)
    found["frames Network, one cell"] = lambda: frames(cells.LayerNormGRU(64).network("auto"), 64)
    found["frames Network, 18 layers"] = lambda: frames(network.peephole_lstm()[0], network.WIDTH)
    found |= {f"network {name}": partial(graph, name) for name in network.CASES}
    for sizes in ((256, 1), (256, 32), (128, 1), (128, 32)):
        found[f"packed {sizes}"] = partial(packed, *sizes)
    shuffle = partial(ShuffleBuffer, batch_size=256, buffer_size=81_920)
    for rows in (0, 8192, 512):
        found[f"buffer, {rows} rows a file"] = partial(buffer, shuffle, rows, folder)
    lanes = partial(SequenceBuffer, batch_size=32, chunk_size=50)
    return found | {"buffer of sequences": partial(buffer, lanes, 512, folder)}


def serve() -> None:
    """For each name that is read, print the seconds of a call."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        known, last = workloads(Path(folder)), None
        for line in sys.stdin:
            if line != last:
                torch.manual_seed(0)
                last, work = line, known[line.strip()]()
            work()
            calls, start = 0, time.perf_counter()
            while time.perf_counter() - start < TURN:
                work()
                calls += 1
            print((time.perf_counter() - start) / calls, flush=True)


def turn(server: subprocess.Popen, name: str) -> float:
    time.sleep(0.01)  # for the other's threads to stop spinning
    print(name, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=9)
    options, here = parser.parse_args(), Path(__file__).resolve().parent
    command = [sys.executable, "-c", "import release; release.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": here}
    ours, theirs = (
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(root)}, **pipes)
        for root in (here.parent, options.folder.resolve())
    )
    rows = []
    with ours, theirs:
        for name in workloads(here):
            if any(part in name for part in options.parts):
                turns = [(turn(ours, name), turn(theirs, name)) for _ in range(options.rounds)]
                times = (statistics.median(own) for own in zip(*turns, strict=True))
                ratio = statistics.median(a / b for a, b in turns)
                rows.append([name, *(f"{1e3 * t:.3f}" for t in times), f"{ratio:.2f}"])
                rows[-1].append(verdict(ratio <= 1.05))
                print(*rows[-1], file=sys.stderr)
    title = f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    print_table(title, ["", "ms", "other ms", "time", "target 1.05"], rows)


if __name__ == "__main__":
    main()
