"""Image files for the tests."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 30, 30), "grün": (30, 200, 30), "=blue": (30, 30, 200)}


def write_classes(folder, each=8, size=(10, 10), seed=0):
    noise = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        Path(folder, name).mkdir(parents=True)
        for i in range(each):
            pixels = (colour + noise.integers(-30, 30, (*size, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{i}.png"))
    return Path(folder)


def write_idx(file, array):
    contents = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    contents += array.astype(np.uint8).tobytes()
    file.write_bytes(gzip.compress(contents) if file.suffix.lower() == ".gz" else contents)
