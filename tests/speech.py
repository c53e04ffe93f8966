"""Small speech data in each format."""

import struct
import wave
from pathlib import Path

import numpy as np

TONES = {"low": 300, "mid": 1000, "high": 2800}


def write_wave(path, hertz, samples=1400, rate=8000, channels=1):
    noise = np.random.default_rng(samples).normal(0, 300, samples)
    signal = 8000 * np.sin(2 * np.pi * hertz * np.arange(samples) / rate) + noise
    with wave.open(str(path), "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes(signal.astype("<i2").repeat(channels).tobytes())


def write_recordings(folder=Path()):
    """Six recordings of each tone, 16 frames and up, the last two for validation."""
    (folder / "audio").mkdir(exist_ok=True)
    rows = ["path,label,split"]
    for label, hertz in TONES.items():
        for i in range(6):
            write_wave(folder / "audio" / f"{label}{i}.wav", hertz + 10 * i, 1400 + 170 * i)
            rows.append(f"audio/{label}{i}.wav,{label},{'train' if i < 4 else 'val'}")
    (folder / "manifest.csv").write_text("\n".join(rows) + "\n")
    return folder / "manifest.csv"


def utterances(count=12, width=4, seed=0):
    """Features whose first three columns show their frames' classes, and those classes."""
    rng = np.random.default_rng(seed)
    labels = {f"u{i}": rng.integers(3, size=4 + i % 3).repeat(5) for i in range(count)}
    features = {
        key: (3 * np.eye(3, width)[ids] + rng.normal(10, 0.3, (len(ids), width))).astype("f")
        for key, ids in labels.items()
    }
    return features, labels


def write_kaldi(path, arrays, options="ark"):
    """Also a script beside it."""
    import kaldi_native_io as kaldi

    floats = next(iter(arrays.values())).dtype.kind == "f"
    kind = kaldi.FloatMatrixWriter if floats else kaldi.Int32VectorWriter
    with kind(f"{options},scp:{path},{Path(path).with_suffix('.scp')}") as writer:
        for key, array in arrays.items():
            writer.write(key, array if floats else array.tolist())
    return path


def write_htk(path, rows, period=100_000):
    header = struct.pack(">iihH", len(rows), period, 4 * rows.shape[1], 9)
    Path(path).write_bytes(header + rows.astype(">f4").tobytes())


def write_mlf(path, labels, period=100_000):
    lines = ["#!MLF!#"]
    for key, ids in labels.items():
        lines.append(f'"*/{key}.lab"')
        lines += [f"{i * period} {(i + 1) * period} s{label}" for i, label in enumerate(ids)]
        lines.append(".")
    Path(path).write_text("\n".join(lines) + "\n")
