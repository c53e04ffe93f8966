"""Timing, memory and tables for the benchmarks."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch

import torchnerv
from torchnerv.nn import pack_binary
from torchnerv.utils.cache import cache_folder

Work = Callable[[], object]


def interleave(
    work: Mapping[str, Work], rounds: int, settle: float = 0.0, finish: Work = lambda: None
) -> dict[str, float]:
    """The median seconds per call of each candidate, taking turns so that noise hits all alike.

    A turn is a pause of `settle` seconds for another library's threads to stop spinning, one
    untimed call, and then calls for about 30 ms. `finish` waits for a device.
    """

    def timed(function: Work, calls: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        finish()
        return (time.perf_counter() - start) / calls

    for function in work.values():
        function()
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, function in work.items():
            time.sleep(settle)
            times[name].append(timed(function, max(1, round(0.03 / timed(function, 1)))))
    return {name: statistics.median(values) for name, values in times.items()}


def seconds(function: Work) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def cold_speed(function: Work, baseline: Work, rounds: int) -> float:
    """The median speed of single calls over a baseline, whose call before each cools the caches."""
    return statistics.median(seconds(baseline) / seconds(function) for _ in range(rounds))


def contenders(work: Mapping[str, Work], finish: Work = lambda: None) -> dict[str, Work]:
    """The candidates that a first look finds within twice the time of the fastest."""
    times = interleave(work, 1, finish=finish)
    return {name: work[name] for name in work if times[name] <= 2 * min(times.values())}


def peak_bytes(function: Work) -> int:
    """The most host memory that torch's allocator holds during a call, beyond what it had."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def gpu_or_rehearsal(rehearsal: bool) -> str:
    return (
        "No GPU (a rehearsal: figures mean nothing)" if rehearsal else torch.cuda.get_device_name()
    )


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def judged(ratio: float, met: bool) -> str:
    return f"{ratio:.2f}x {verdict(met)}"


@contextmanager
def surviving(failures: list[Exception]) -> Iterator[None]:
    """Report an error and go on, so that it costs one row and not the table."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(error)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print Markdown that also lines up in a terminal."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def trained(*keys: str) -> tuple[float, dict[str, float]]:
    """The seconds of a whole `torchnerv train` on the CPU, and its metrics and packed `bytes`.

    Its data is prepared anew, but it finds the kernels that earlier runs have compiled.
    """
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torchnerv", "train", "trainer.accelerator=cpu", *keys]
        (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
        Path(folder, "kernels").symlink_to(kernels)
        start = time.perf_counter()
        subprocess.check_output(
            [*command, f"output_dir={folder}"], env=os.environ | {"TORCHNERV_CACHE": folder}
        )
        seconds = time.perf_counter() - start
        metrics = json.loads(Path(folder, "metrics.json").read_text())
        weights = pack_binary(torchnerv.load(folder)).state_dict().values()
        return seconds, metrics | {"bytes": sum(tensor.nbytes for tensor in weights)}
