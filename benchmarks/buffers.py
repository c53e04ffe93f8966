"""`ShuffleBuffer` beside `DataLoader(TensorDataset)` and a bare permute-and-gather loop.

python benchmarks/buffers.py [--device cuda]
"""

import argparse
import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from measure import Work, interleave, print_table, processor, verdict
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from torchnerv.data import JoinedReader, NumpyReader, SequenceBuffer, ShuffleBuffer

BATCH, WIDTHS = 256, (40, 440)


def drain(batches: Iterable[object]) -> None:
    deque(batches, maxlen=0)


def bare_loop(x: Tensor, y: Tensor, select: bool) -> Iterator[tuple[Tensor, Tensor]]:
    for rows in torch.randperm(len(x), device=x.device).split(BATCH):
        yield (x.index_select(0, rows), y.index_select(0, rows)) if select else (x[rows], y[rows])


def data_loader(x: Tensor, y: Tensor, device: torch.device) -> Iterator[list[Tensor]]:
    loader = DataLoader(TensorDataset(x, y), BATCH, shuffle=True, pin_memory=device.type == "cuda")
    for batch in loader:
        yield [tensor.to(device, non_blocking=True) for tensor in batch]


def files(folder: Path, width: int, rows: int, rows_each: int) -> JoinedReader:
    for kind in ("inputs", "targets"):
        (folder / kind).mkdir(parents=True)
    for i in range(rows // rows_each):
        np.save(folder / "inputs" / f"{i}.npy", torch.rand(rows_each, width).numpy())
        np.save(folder / "targets" / f"{i}.npy", np.arange(rows_each))
    return JoinedReader(*(NumpyReader(folder / k / "*.npy", k) for k in ("inputs", "targets")))


def peak_growth(reader: JoinedReader, epochs: int, options: dict[str, Any]) -> int:
    """On the host: the process's own memory without mapped files, sampled each millisecond."""
    drain(ShuffleBuffer(reader[:4], **options))  # loads what libraries load late

    def work() -> None:
        buffer = ShuffleBuffer(reader, **options)
        for _ in range(epochs):
            drain(buffer)

    if options["device"].type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def own() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watch() -> None:
        while not done.wait(0.001):
            peak[0] = max(peak[0], own())

    process, done = psutil.Process(), threading.Event()
    peak = [before := own()]
    (watcher := threading.Thread(target=watch)).start()
    work()
    done.set()
    watcher.join()
    return peak[0] - before


class Benchmark:
    def __init__(self, device: torch.device, size: int, rounds: int, folder: Path) -> None:
        self.device, self.size, self.rounds = device, size, rounds
        self.options = {"batch_size": BATCH, "buffer_size": size, "device": device}
        # Shards of a tenth of the buffer, and utterances of about five seconds.
        self.streams = {
            (width, each): files(folder / f"{width}-{each}", width, 10 * size, each)
            for width in WIDTHS
            for each in (size // 10, size // 160)
        }

    def rates(self, work: dict[str, tuple[Work, int]]) -> dict[str, float]:
        """Millions of rows a second, from each candidate's call and the rows that it gives."""
        finish = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        calls = {name: call for name, (call, _) in work.items()}
        times = interleave(calls, self.rounds, finish=finish)
        return {name: rows / times[name] / 1e6 for name, (_, rows) in work.items()}

    def peer(self, x: Tensor, y: Tensor) -> tuple[Work, int]:
        return lambda: drain(data_loader(x, y, self.device)), len(x)

    def resident(self, width: int) -> list[object]:
        x, y = torch.rand(self.size, width), torch.arange(self.size)
        buffer = ShuffleBuffer([{"inputs": x, "targets": y}], **self.options)
        there = x.to(self.device), y.to(self.device)
        rate = self.rates(
            {
                "ours": (lambda: drain(buffer), self.size),
                "loader": self.peer(x, y),
                "indexed": (lambda: drain(bare_loop(*there, select=False)), self.size),
                "selected": (lambda: drain(bare_loop(*there, select=True)), self.size),
            }
        )
        ours, loader, bare = rate["ours"], rate["loader"], max(rate["indexed"], rate["selected"])
        return [
            *(width, f"{ours:.2f}", f"{loader:.2f}", f"{bare:.2f}"),
            f"{ours / loader:.1f}x {verdict(ours >= 12 * loader)}",
            f"{ours / bare:.0%} {verdict(ours >= 0.7 * bare)}",
        ]

    def streamed(self, width: int, each: int) -> list[object]:
        buffer = ShuffleBuffer(self.streams[width, each], **self.options)
        peer = self.peer(torch.rand(self.size, width), torch.arange(self.size))
        ours, loader = self.rates(
            {"ours": (lambda: drain(buffer), 10 * self.size), "loader": peer}
        ).values()
        ratio = f"{ours / loader:.1f}x {verdict(ours >= 8 * loader)}"
        return [width, each, f"{ours:.2f}", f"{loader:.2f}", ratio]

    def memory(self, width: int, context: int, apart: bool) -> list[object]:
        """`apart` measures in new processes, which have no freed memory to use again."""
        reader = self.streams[width, self.size // 160]
        options = self.options | {"context": {"inputs": context} if context else None}
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            found = (pool.map if apart else map)(peak_growth, [reader] * 2, (1, 5), [options] * 2)
            shares = [grown / (self.size * (4 * width + 8)) for grown in found]
        return [width, context, *(f"{share:.2f}" for share in shares), verdict(max(shares) < 2.2)]

    def others(self) -> list[list[object]]:
        reader, rows = self.streams[40, self.size // 160], 10 * self.size
        resident = reader[:160]
        spliced = {"context": {"inputs": 5}} | self.options
        buffers = {
            "context of ±5, resident": (ShuffleBuffer(resident, **spliced), self.size),
            "context of ±5, from files": (ShuffleBuffer(reader, **spliced), rows),
            "SequenceBuffer, 32 lanes of 50 steps, from files": (
                SequenceBuffer(reader, batch_size=32, chunk_size=50, device=self.device),
                rows,
            ),
        }
        rates = self.rates({k: (lambda b=b: drain(b), n) for k, (b, n) in buffers.items()})
        return [[name, f"{rate:.2f}"] for name, rate in rates.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on the CPU")
    arguments = parser.parse_args()
    device = torch.device("cpu") if arguments.rehearse else arguments.device
    size, rounds = (320, 1) if arguments.rehearse else (81_920, arguments.rounds)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    print(f"\n{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHNERV_CACHE"] = folder
        run = Benchmark(device, size, rounds, Path(folder))
        apart = device.type == "cpu" and not arguments.rehearse
        print_table(
            "Peak memory over the buffer's nominal size",
            ["width", "context", "one epoch", "five epochs", "target 2.2"],
            [run.memory(width, context, apart) for width, context in ((40, 0), (40, 5), (440, 0))],
        )
        print_table(
            "Resident data, in millions of rows a second",
            ["width", "buffer", "DataLoader", "bare loop", "target 12x", "target 70%"],
            [run.resident(width) for width in WIDTHS],
        )
        print_table(
            "Ten times the buffer, from memory-mapped files",
            ["width", "rows a file", "buffer", "DataLoader", "target 8x"],
            [run.streamed(*stream) for stream in run.streams],
        )
        print_table("Rows 40 wide", ["", "millions of rows a second"], run.others())


if __name__ == "__main__":
    main()
