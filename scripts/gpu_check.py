"""Runs every GPU test of the project and then the GPU benchmarks, and prints their tables.

python scripts/gpu_check.py

It needs torch, Triton, Lightning, Numba, pytest, pytest-xdist and Hypothesis, but not Hydra,
data or an installed torchnerv. TorchRL is timed if it is there.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from measure import print_table

ROOT = Path(__file__).parents[1]
TESTS = ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", "--ignore", "tests/cli"]
TESTS += ["--ignore", "tests/data/test_images.py", "-p", "no:hydra_pytest"]
BENCHMARKS = {
    "GRU, float32": ["scripts/benchmark_gru_gpu.py"],
    "GRU, bfloat16": ["scripts/benchmark_gru_gpu.py", "--dtype", "bfloat16"],
    "Buffers": ["scripts/benchmark_buffers.py", "--device", "cuda"],
    "Recipes, float32": ["scripts/benchmark_recipes.py"],
    "Recipes, bfloat16": ["scripts/benchmark_recipes.py", "--precision", "bf16-mixed"],
}
TEST_SECONDS, ALL_SECONDS = 220, 540  # the benchmarks share what the tests leave


def outcome(arguments: list[str], seconds: float, environment: dict[str, str]) -> str:
    """Run a stage. One that is late gets a moment to report, and is then ended with its workers."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(12)
            return "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: collect the tests, and run tiny benchmarks in Triton's interpreter",
    )
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU. --rehearse tries the script itself without one.")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(rehearse)),
        "OMP_NUM_THREADS": "2",
    }
    # Several processes, because most of the tests' time goes to compiling kernels.
    parallel = ["-n", "auto", "--maxprocesses", "8"]
    stages = {"tests": TESTS + (["--collect-only", "-q"] if rehearse else parallel)}
    stages |= {name: command + ["--rehearse"] * rehearse for name, command in BENCHMARKS.items()}

    deadline, rows = time.monotonic() + ALL_SECONDS, []
    for name, arguments in stages.items():
        start = time.monotonic()
        share = TEST_SECONDS if name == "tests" else (deadline - start) / (len(stages) - len(rows))
        result = outcome(arguments, share, environment)
        rows.append([name, result, f"{time.monotonic() - start:.0f}"])
    card = "No GPU (a rehearsal)" if rehearse else torch.cuda.get_device_name()
    print_table(f"{card}, torch {torch.__version__}", ["", "result", "s"], rows)
    sys.exit(any(result != "ok" for _, result, _ in rows))


if __name__ == "__main__":
    main()
