"""Runs the project's GPU tests and benchmarks, in parts that each end within eight minutes.

python scripts/gpu_check.py [PART ...] [--list]

Without a name it runs all parts, the most telling first. Each benchmark prints its own tables.

It needs torch, Triton, Lightning, llvmlite, pytest, pytest-xdist and Hypothesis, but not Hydra,
data or an installed torchnerv. TorchRL is timed if it is there.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.measure import gpu_or_rehearsal, print_table
from benchmarks.workloads.loops import GPU_ORDER

ROOT = Path(__file__).parents[1]
TESTS = ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", "--ignore", "tests/cli"]
TESTS += ["--ignore", "tests/data/images/test_images.py", "-p", "no:hydra_pytest"]
OF_SCAN = "tests/compiler/backends/triton"
FIRST = [f"{OF_SCAN}/test_{name}.py" for name in ("gpu", "check", "tf32")]
LOOPS, GRU, RECIPES = ([f"benchmarks/{x}.py"] for x in ("loops_gpu", "gru_gpu", "recipes"))
PARTS = {
    "loops": [[*LOOPS, *GPU_ORDER[:9]]],
    "graphs-and-streams": [[*TESTS, *FIRST]],
    "more-loops": [[*LOOPS, *GPU_ORDER[9:]]],
    "scan-tests": [[*TESTS, OF_SCAN, *(f"--ignore={file}" for file in FIRST)]],
    "other-tests": [[*TESTS, "--ignore", OF_SCAN]],
    "recipes": [
        RECIPES,
        [*RECIPES, "--precision", "bf16-mixed"],
        ["benchmarks/buffers.py", "--device", "cuda"],
    ],
    "gru": [GRU, [*GRU, "--dtype", "bfloat16"]],
    **{f"torch-scan-{k + 1}": [[*LOOPS, "--torch-scan", *GPU_ORDER[k::3]]] for k in range(3)},
    "loops-tf32": [[*LOOPS, "--tf32"]],
}
"""The commands of each part, which share its time."""
SECONDS = 450  # for a part, which leaves a late command time to report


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


def run_part(name: str, rehearse: bool) -> Iterator[list[str]]:
    """Run a part's commands, and yield a row for each."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(rehearse)),
        "OMP_NUM_THREADS": "2",
    }
    # Several processes, because most of the tests' time goes to compiling kernels.
    for_tests = ["--collect-only"] if rehearse else ["-n", "auto", "--maxprocesses", "12"]
    for_benchmarks = ["--rehearse"] if rehearse else []
    deadline = time.monotonic() + SECONDS
    for done, command in enumerate(PARTS[name]):
        start, is_test = time.monotonic(), "pytest" in command
        more = for_tests if is_test else for_benchmarks
        share = (deadline - start) / (len(PARTS[name]) - done)
        result = outcome(command + more, share, environment)
        label = "tests" if is_test else " ".join([Path(command[0]).stem, *command[1:3]])
        yield [name, label, result, f"{time.monotonic() - start:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--list", action="store_true", help="print the parts' names")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: collect the tests, and run tiny benchmarks in Triton's interpreter",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        sys.exit(f"error: {min(unknown)} is no part: choose from {', '.join(PARTS)}")
    if options.list:
        print(*PARTS, sep="\n")
        return
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU. --rehearse tries the script itself without one.")
    rows = [row for name in options.parts for row in run_part(name, options.rehearse)]
    title = f"{gpu_or_rehearsal(options.rehearse)}, torch {torch.__version__}"
    print_table(title, ["part", "command", "result", "s"], rows)
    sys.exit(any(result != "ok" for *_, result, _ in rows))


if __name__ == "__main__":
    main()
