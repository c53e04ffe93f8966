"""The eighteen time loops on a GPU, beside the plain loop, its CUDA graph, and torch's own scan.

python benchmarks/loops_gpu.py [NAME ...] [--torch-scan] [--tf32]

Each runs forward and, if it has anything to train, backward, under `backend="auto"`.
"""

import argparse
import sys
import time
import warnings
from functools import partial

import torch
from loops import compiled_by_torch
from measure import Work, gpu_or_rehearsal, interleave, judged, print_table, surviving
from workloads import loops

import torchnerv
from torchnerv.errors import FusionWarning

TARGETS = {"one kernel": 20, "graph": 3}  # times the plain loop's speed
PEERS = "its graph", "torch's scan"


def as_cuda_graph(work: Work) -> Work | None:
    """Return the replay of some work, unless it waits for the host and so cannot be captured."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            work()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        work()
    return graph.replay


def row(case: loops.Loop, options: argparse.Namespace) -> list[str]:
    backend = "triton" if options.rehearse else "auto"
    way = torchnerv.explain(case.step, case.init, case.xs, **case.options, backend=backend)
    if not way.startswith("fused"):
        raise AssertionError(way)
    way, start = "graph" if "CUDA graph" in way else "one kernel", time.perf_counter()
    work = {"scan": partial(loops.run, partial(torchnerv.scan, backend=backend), case)}
    work["loop"] = partial(loops.run, loops.plain_scan, case)
    work["scan"]()
    first_call = time.perf_counter() - start
    loops.assert_agrees(work["scan"](), case)
    if not options.rehearse and (replay := as_cuda_graph(work["loop"])):
        work[PEERS[0]] = replay
    if options.torch_scan and (torchs := compiled_by_torch(case)):
        work[PEERS[1]] = torchs
    finish = (lambda: None) if options.rehearse else torch.cuda.synchronize
    times = interleave(work, 1 if options.rehearse else options.rounds, finish=finish)
    speed = {name: seconds / times["scan"] for name, seconds in times.items()}
    return [
        way,
        *(f"{1e3 * times[name]:.2f}" for name in ("scan", "loop")),
        judged(speed["loop"], speed["loop"] >= TARGETS[way]),
        *(judged(speed[name], speed[name] > 1) if name in speed else "not run" for name in PEERS),
        f"{first_call:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=loops.GPU_ORDER)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--torch-scan", action="store_true", help="which takes minutes to compile")
    parser.add_argument("--tf32", action="store_true", help="allow it in all products")
    parser.add_argument("--rehearse", action="store_true", help="one tiny loop, on the CPU")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = options.tf32
    warnings.simplefilter("error", FusionWarning)  # or the plain loop would be timed as ours
    rows, failures = [], []
    try:
        for name in options.names[: 1 if options.rehearse else None]:
            torch.manual_seed(0)
            with surviving(failures):
                with torch.device("cpu" if options.rehearse else "cuda"):
                    case = loops.LOOPS[name](**{"steps": 5, "batch": 2} if options.rehearse else {})
                rows.append([name, *row(case, options)])
    finally:  # also if it is interrupted
        setting = f"TF32 {'on' if options.tf32 else 'off'}, torch {torch.__version__}"
        header = ["loop", "runs as", "ms", "loop ms", *(f"over {x}" for x in ("the loop", *PEERS))]
        title = f"Time loops. {gpu_or_rehearsal(options.rehearse)}, {setting}"
        print_table(title, [*header, "first call s"], rows)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
