"""Each example trains for a few steps with its loop fused, and the benchmark's loops are right."""

import csv
import re
import runpy
import shutil
import struct
import subprocess
from functools import partial

import numpy as np
import pytest

from tests.compiler.backends.c.running import WARNINGS, require
from tests.forks import forked_python
from tests.helpers import ROOT
from tests.speech import write_recordings, write_wave
from torchnerv import scan

BENCHMARK = runpy.run_path(ROOT / "benchmarks" / "workloads" / "loops.py")


def images(folder):
    for split in ("train", "t10k"):
        pixels = np.zeros((40, 28, 28), np.uint8)
        pixels[np.arange(40), :, np.arange(40) % 10] = 255  # the label is the bright column
        (folder / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, *pixels.shape) + pixels.tobytes()
        )
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, 40) + bytes(range(10)) * 4
        )
    return folder


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("spiking_classifier", images),
        ("hmm_text", lambda _: ROOT / "README.md"),
        ("kalman_speech", write_recordings),
    ],
)
def test_an_example(name, data, tmp_path):
    result = forked_python(ROOT / "examples" / f"{name}.py", data(tmp_path), "--steps", 10)
    assert "FusionWarning" not in result.stderr
    assert "times as fast" in result.stdout
    first, *_, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < first
    if name == "spiking_classifier":  # its batches are random, so it could gain a little by chance
        assert last < 0.9 * first


def named_in_c(manifest, steps, folder):
    """Train and export the example, and return the share that it and its C program get right."""
    require("cc")
    result = forked_python(
        ROOT / "examples" / "spoken_words.py", manifest, "--steps", steps, cwd=folder
    )
    sources = [ROOT / "examples" / "spoken_words.c", "words.c"]
    flags = ["-O2", "-I.", *WARNINGS.split(), "-lm", "-o", "words"]
    subprocess.run(["cc", *sources, *flags], cwd=folder, check=True)

    def is_right(row):
        sound = (manifest.parent / row["path"]).read_bytes()
        answer = subprocess.check_output([folder / "words"], input=sound, env={})
        return answer.decode().split()[0] == row["label"]

    rows = csv.DictReader(manifest.read_text().splitlines())
    in_c = np.mean([is_right(row) for row in rows if row["split"] == "val"])
    return float(re.search(r"Held out: (\S+)", result.stdout)[1]), in_c


def test_from_recordings_to_a_c_program(tmp_path):
    assert named_in_c(write_recordings(tmp_path), 30, tmp_path) == (1, 1)
    write_wave(tmp_path / "other.wav", 300, rate=16000)
    sound = (tmp_path / "other.wav").read_bytes()
    assert (
        b"8000 Hz" in subprocess.run([tmp_path / "words"], input=sound, capture_output=True).stderr
    )


@pytest.mark.real_data
def test_the_c_program_names_spoken_digits(real_data, tmp_path):
    shutil.unpack_archive(real_data / "speech" / "fsdd.tar.gz", tmp_path, filter="data")
    in_torch, in_c = named_in_c(tmp_path / "fsdd" / "manifest.csv", 600, tmp_path)
    assert in_torch > 0.85
    assert in_c == pytest.approx(in_torch, abs=0.004)


@pytest.mark.parametrize("name", BENCHMARK["LOOPS"])
def test_a_loop_of_the_benchmark(name):
    build = BENCHMARK["LOOPS"][name]
    limit = 5 if build(steps=1).random else 1e-9
    assert BENCHMARK["error"](partial(scan, backend="fused"), build) < limit
