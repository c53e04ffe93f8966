"""Sweeps that stand in for spoken words, and the keys that train a spotter on them in a second."""

import csv
from pathlib import Path

import numpy as np
import soundfile

SWEEPS = {"up": (300, 900), "down": (3000, 2000), "other": (1200, 1600)}
TINY_SPOTTER = (
    "experiment=spotter",
    "data.path=manifest.csv",
    "data.batch_size=2",
    "model.hidden_size=8",
    "model.num_layers=1",
    "model.num_bins=12",
    "trainer.accelerator=cpu",
    "output_dir=run",
)


def sweep(name, seconds, rate=8000):
    hertz = np.linspace(*SWEEPS[name], int(seconds * rate))
    return 0.2 * np.sin(2 * np.pi * hertz.cumsum() / rate)


def write_words(rate=8000, labels=None):
    """Five recordings of each sweep, two of them for validation. Some have silence around."""
    with Path("manifest.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for name in SWEEPS:
            for k, split in enumerate(["train", "val", "train", "train", "val"]):
                samples = np.pad(sweep(name, 0.25 + 0.04 * k, rate), k % 2 * rate // 3)
                soundfile.write(f"{name}{k}.wav", samples, rate)
                writer.writerow([f"{name}{k}.wav", (labels or {}).get(name, name), split])
