"""The whole `torchnerv train experiment=effect` command, on speech through simulated circuits.

python benchmarks/effect.py fsdd/manifest.csv
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import torch
from matplotlib.figure import Figure
from measure import print_table, processor, seconds, verdict
from torch import Tensor

import torchnerv
from torchnerv.data import EffectDataModule
from torchnerv.data.readers.manifest import read_manifest

TARGET_ESR, TARGET_SECONDS = 0.01, 300
DELAY = 37


def low_pass(x: Tensor, hertz: float, rate: int) -> Tensor:
    """A resistor and a capacitor."""
    share = 1 - math.exp(-2 * math.pi * hertz / rate)

    def step(v: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        v = v + share * (x - v)
        return v, v

    return torchnerv.scan(step, torch.zeros_like(x[0]), x)[1]


def high_pass(x: Tensor, hertz: float, rate: int) -> Tensor:
    return x - low_pass(x, hertz, rate)


def diodes(volts: Tensor, rate: int) -> Tensor:
    """2.2 kOhm into 47 nF and two opposed diodes, by the backward Euler method and bisection."""
    ohms, farads, leakage, thermal = 2.2e3, 47e-9, 2.52e-9, 45.3e-3

    def step(before: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        v = torch.zeros_like(before)
        for halving in range(1, 25):
            charging = (x - v) / ohms - leakage * ((v / thermal).exp() - (-v / thermal).exp())
            v = v + torch.sign(charging - farads * rate * (v - before)) / 2**halving
        return v, v

    return torchnerv.scan(step, torch.zeros_like(volts[0]), volts)[1]


def clipper(x: Tensor, rate: int) -> Tensor:
    """A gain of 26 dB, a diode clipper and a tone filter."""
    return low_pass(diodes(20 * x, rate), 2000, rate)


def fuzz(x: Tensor, rate: int) -> Tensor:
    """A biased stage, a coupling capacitor, a diode clipper and two filters. It inverts."""
    first = torch.tanh(15 * high_pass(x, 300, rate) + 0.4) - math.tanh(0.4)
    second = diodes(4 * high_pass(first, 30, rate), rate)
    return -low_pass(low_pass(second, 1500, rate), 3000, rate)


CIRCUITS: dict[str, Callable[[Tensor, int], Tensor]] = {"clipper": clipper, "fuzz": fuzz}


def speech(manifest: Path, words: int, rate: int) -> np.ndarray:
    """Some of the manifest's words in a random order, as one recording at that rate."""
    files = [recording.file for recording in read_manifest(manifest)]
    read = [soundfile.read(files[i]) for i in np.random.default_rng(0).permutation(len(files))]
    x, factor = np.concatenate([samples for samples, _ in read[:words]]), rate / read[0][1]
    return np.fft.irfft(np.fft.rfft(x), round(len(x) * factor)) * factor


def plot(folder: Path, file: Path) -> None:
    """Draw 25 ms of the validation set, around the input's peak."""
    data = EffectDataModule(folder / "input.wav", folder / "output.wav")
    x, y = (torch.from_numpy(samples) for samples in data.pairs["val"][0][:2])
    with torch.no_grad():
        found = torchnerv.load(folder / "run")(x[:, None, None])[0].flatten()
    start, count = max(0, int(x.abs().argmax()) - data.sample_rate // 50), data.sample_rate // 40
    shown, times = slice(start, start + count), np.arange(count) * 1000 / data.sample_rate
    axes = (figure := Figure(figsize=(8, 3), layout="constrained")).subplots()
    axes.plot(times, x[shown], color="0.7", linewidth=1, label="input")
    axes.plot(times, y[shown], linewidth=2.5, label="simulated circuit")
    axes.plot(times, found[shown], "--", linewidth=1.2, label="model")
    axes.set(xlabel="time (ms)", ylabel="amplitude (full scale is 1)", xlim=(0, times[-1]))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file, dpi=90)


def row(folder: Path, x: np.ndarray, circuit: str, rate: int, seed: int) -> list[object]:
    y = CIRCUITS[circuit](torch.from_numpy(x)[:, None], rate)[:, 0].numpy()
    soundfile.write(folder / "input.wav", x, rate, "FLOAT")
    soundfile.write(folder / "output.wav", np.pad(y, (DELAY, 0))[: len(x)], rate, "FLOAT")
    command = [sys.executable, "-m", "torchnerv", "train", "experiment=effect", f"seed={seed}"]
    command += ["data.path=input.wav", "data.target=output.wav", "output_dir=run"]
    took = seconds(
        lambda: subprocess.check_output([*command, "trainer.accelerator=cpu"], cwd=folder)
    )
    metrics = json.loads((folder / "run" / "metrics.json").read_text())
    esr, plain = metrics["val/esr"], metrics["val/plain_esr"]
    goal = f"{TARGET_ESR} {verdict(esr <= TARGET_ESR)}; "
    goal += f"{TARGET_SECONDS} s {verdict(took <= TARGET_SECONDS)}"
    return [circuit, rate, seed, f"{took:.0f}", f"{esr:.2g}", f"{plain:.2g}", goal]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--circuits", nargs="+", choices=CIRCUITS, default=["clipper"])
    parser.add_argument("--rates", nargs="+", type=int, default=[8000])
    parser.add_argument("--words", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--plot", type=Path, help="draw the first run into this file")
    given, rows = parser.parse_args(), []
    for rate in given.rates:
        x = speech(given.manifest, given.words, rate)
        for circuit in given.circuits:
            for seed in range(given.seeds):
                with tempfile.TemporaryDirectory() as folder:
                    rows.append(row(Path(folder), x, circuit, rate, seed))
                    if given.plot and len(rows) == 1:
                        plot(Path(folder), given.plot)
    print_table(
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        ["simulated circuit", "Hz", "seed", "s", "val/esr", "val/plain_esr", "targets"],
        rows,
    )


if __name__ == "__main__":
    main()
