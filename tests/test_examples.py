"""Each example trains for a few steps with its loop fused, and the benchmark's loops are right."""

import re
import runpy
import struct
from functools import partial

import numpy as np
import pytest

from tests.forks import forked_python
from tests.helpers import ROOT
from tests.speech import write_recordings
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


@pytest.mark.parametrize("name", BENCHMARK["LOOPS"])
def test_a_loop_of_the_benchmark(name):
    build = BENCHMARK["LOOPS"][name]
    limit = 5 if build(steps=1).random else 1e-9
    assert BENCHMARK["error"](partial(scan, backend="fused"), build) < limit
