"""The default `spotter` run, scored by `torchnerv predict` on recordings that are built here.

python benchmarks/spotter.py fsdd/manifest.csv --plot docs/spotter.png

The recordings join the manifest's `val` words. They share no code with the training streams.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import soundfile
import torch
from measure import print_table, processor, seconds, verdict

import torchnerv
from torchnerv.models.spotter import LATENCY

FOUND, SECONDS = 0.95, 300
MAIN = "gaps of 0.3 to 1.5 s, white noise at -55 dB"
COLOURS = ("white", "pink", "brown", "hum")
Span = tuple[float, float, str]
rng = np.random.default_rng(0)


def noise(colour: str, size: int, rate: int, decibels: float) -> np.ndarray:
    """Steady noise with that root mean square, relative to full scale."""
    if colour == "hum":
        turns = 2j * np.pi * rng.choice([50, 60]) * np.arange(rate) / rate
        x = np.resize(sum(np.exp(k * turns).imag / k for k in range(1, 8)), size)
    else:
        slope, padded = COLOURS.index(colour) / 2, 1 << size.bit_length()
        weights = np.fft.rfftfreq(padded, 1 / rate).clip(min=5) ** -slope
        x = np.fft.irfft(np.fft.rfft(rng.standard_normal(padded)) * weights)[:size]
    return x / x.std() * 10 ** (decibels / 20)


def joined(words: list, rate: int, low: float, high: float) -> tuple[np.ndarray, list[Span]]:
    """The words with digital silence between them. The first and the last touch the ends."""
    parts, spans, at = [], [], 0
    for samples, label in words:
        parts += [samples, gap := np.zeros(int(rng.uniform(low, high) * rate))]
        spans.append((at / rate, (at + len(samples)) / rate, label))
        at += len(samples) + len(gap)
    return np.concatenate(parts[:-1]), spans


def recordings(words: list, rate: int) -> Iterator[tuple[str, np.ndarray, list[Span]]]:
    mixed = [words[k] for k in rng.permutation(len(words))]
    x, spans = joined(mixed, rate, 0.3, 1.5)
    yield MAIN, x + noise("white", len(x), rate, -55), spans
    for colour, decibels in zip(COLOURS, (-50, -46, -35, -40), strict=True):
        yield f"{colour} noise at {decibels} dB", x + noise(colour, len(x), rate, decibels), spans
    yield "digital silence", x, spans
    yield (
        "noise at -40 dB in the gaps alone",
        x + (x == 0) * noise("pink", len(x), rate, -40),
        spans,
    )
    yield "20 dB quieter", x / 10, spans
    yield "12 dB louder, clipped", 4 * x, spans
    yield "gaps of 0.1 s", *joined(mixed, rate, 0.1, 0.1)
    by_label = sorted(words, key=lambda word: word[1])
    yield "each word repeated, gaps of 0.1 s", *joined(by_label, rate, 0.1, 0.1)
    yield "back to back", *joined(mixed, rate, 0, 0)
    yield "each word repeated, back to back", *joined(by_label, rate, 0, 0)
    x, spans = joined(mixed, rate, 2, 22)
    yield "gaps of 2 to 22 s, pink noise at -55 dB", x + noise("pink", len(x), rate, -55), spans
    yield "no words: silence", np.zeros(600 * rate), []
    for colour in COLOURS:
        levels = [noise(colour, 120 * rate, rate, dB) for dB in (-70, -10, -55, -25, -40)]
        yield f"no words: {colour} noise, -70 to -10 dB", np.concatenate(levels), []
    bursts = [noise(c, rate, rate, rng.uniform(-70, -10)) for c in COLOURS * 75]
    yield "no words: 300 onsets of noise", np.pad(bursts, ((0, 0), (rate, 0))).ravel(), []


def scored(name: str, length: float, spans: list[Span], reports: list[Span]) -> list[object]:
    """A word is found by a report with its label, whose middle lies within the word's recording."""
    errors, left = [], list(reports)
    for start, end, label in spans:
        if hit := next((r for r in left if r[2] == label and start <= sum(r[:2]) / 2 <= end), None):
            left.remove(hit)
            errors.append([abs(hit[0] - start), abs(hit[1] - end)])
    row = [name, f"{length / 60:.0f}", len(left)]
    if not spans:
        return [*row, "", "", f"no alarm {verdict(not left)}"]
    found, times = len(errors) / len(spans), 1000 * np.median(errors or [[np.nan] * 2], 0)
    return [
        *row,
        f"{found:.3f}",
        "{:.0f}, {:.0f}".format(*times),
        f"{FOUND} {verdict(found >= FOUND)}",
    ]


def plot(file: Path, run: Path, recording: Path, reports: list[Span]) -> None:
    model, length = torchnerv.load(run), 8
    x, rate = soundfile.read(recording, length * model.sample_rate, dtype="float32")
    with torch.no_grad():
        outputs = model(torch.from_numpy(x).unfold(0, model.hop, model.hop)[:, None])[0][:, 0]
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 3.6), layout="constrained")
    top.plot(np.arange(len(x)) / rate, x, color="0.3", linewidth=0.4)
    for start, end, label in reports:
        if end < length:
            top.axvspan(start, end, color="C0", alpha=0.2, linewidth=0)
            top.text(
                (start + end) / 2,
                1.03,
                label,
                ha="center",
                parse_math=False,
                transform=top.get_xaxis_transform(),
            )
    times = (np.arange(len(outputs)) - LATENCY) * model.hop / rate
    bottom.plot(times, outputs[:, 1], color="C1", label="word begun")
    bottom.plot(times, outputs[:, 2:].amax(1), color="C0", label="likeliest word")
    top.set(ylabel="sample")
    bottom.set(xlabel="seconds, less the latency", ylabel="probability", xlim=(0, length))
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    figure.savefig(file, dpi=90)


def command(*keys: str) -> None:
    subprocess.check_output([sys.executable, "-m", "torchnerv", *keys, "trainer.accelerator=cpu"])


def measure(given: argparse.Namespace, folder: Path) -> None:
    title = f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    if (run := given.run) is None:
        run, data = folder / "run", f"data.path={given.manifest}"
        keys = "train", "experiment=spotter", data, f"seed={given.seed}", f"output_dir={run}"
        taken = seconds(lambda: command(*keys))
        title += f". Training: {taken:.0f} s, {SECONDS} s {verdict(taken <= SECONDS)}"
    words, made, reports = [], {}, defaultdict(list)
    for row in csv.DictReader(given.manifest.read_text("utf-8").splitlines()):
        if row["split"] == "val":
            samples, rate = soundfile.read(given.manifest.parent / row["path"])
            words.append((samples, row["label"]))
    for number, (name, x, spans) in enumerate(recordings(words, rate)):
        soundfile.write(file := folder / f"{number}.wav", x.clip(-1, 1), rate)
        made[file] = name, len(x) / rate, spans
    command("predict", f"checkpoint={run}", f"data.path={folder}/*.wav", f"output={folder}/a.csv")
    for row in csv.DictReader((folder / "a.csv").read_text("utf-8").splitlines()):
        reports[Path(row["key"])].append((float(row["start"]), float(row["end"]), row["label"]))
    print_table(
        title,
        ["recording", "minutes", "false alarms", "found", "ms off at start, end", "target"],
        [scored(*facts, reports[file]) for file, facts in made.items()],
    )
    if given.plot:
        plot(given.plot, run, folder / "0.wav", reports[folder / "0.wav"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run", type=Path, help="score this run folder, and train none")
    parser.add_argument("--plot", type=Path, help="the picture to write")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
