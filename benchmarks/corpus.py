"""Memory and start-up time on the index of a very large Kaldi corpus.

python benchmarks/corpus.py [--hours 2000]

All keys point at one utterance of 3.6 s, so the index has its full size and the disk holds little.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import kaldi_native_io as kaldi
import numpy as np
import psutil
from measure import print_table, processor

from torchnerv.data import JoinedReader, KaldiReader, SequenceBuffer, ShuffleBuffer

FRAMES = 360


def write(folder: Path, utterances: int) -> None:
    with kaldi.FloatMatrixWriter(f"ark:{folder}/inputs.ark") as writer:
        writer.write("u", np.zeros((FRAMES, 40), np.float32))
    with kaldi.Int32VectorWriter(f"ark:{folder}/targets.ark") as writer:
        writer.write("u", [0] * FRAMES)
    for name in ("inputs", "targets"):
        with (folder / f"{name}.scp").open("w") as script:
            script.writelines(f"speaker-utterance-{i:09} {name}.ark:2\n" for i in range(utterances))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=2000)
    utterances, rows = parser.parse_args().hours * 360_000 // FRAMES, []
    process = psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()

    def done(step: str) -> None:
        nonlocal start
        grown = (process.memory_info().rss - before) / 1e6
        rows.append([step, f"{time.perf_counter() - start:.1f}", f"{grown:.0f}"])
        start = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHNERV_CACHE"] = folder
        write(Path(folder), utterances)
        start = time.perf_counter()
        for step in ("index and join features and labels", "the same from the cache"):
            reader = None
            reader = JoinedReader(
                *(KaldiReader(f"{folder}/{k}.scp", k) for k in ("inputs", "targets"))
            )
            done(step)
        for buffer in (
            ShuffleBuffer(reader, batch_size=256, buffer_size=81_920),
            SequenceBuffer(reader, batch_size=32, chunk_size=50),
        ):
            buffer.load_state_dict(buffer.state_dict() | {"batch": len(buffer) - 1000})
            next(iter(buffer))
            done(f"resume a {type(buffer).__name__} near an epoch's end")
    print_table(f"{processor()}, {utterances:,} utterances", ["", "s", "MB held"], rows)


if __name__ == "__main__":
    main()
