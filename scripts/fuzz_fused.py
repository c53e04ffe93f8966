"""Compares fused and split loops with plain ones, for random steps, cells and graphs.

python scripts/fuzz_fused.py --seeds 0 200 [--kind splits] [--backend triton] [--compile]

The kind "splits" is steps with several cycles, any of torch's operations between them, tests in
Python and `until`. A case that fails is shrunk and printed, and the ways in which the cases have
run are counted. The kind "kernels" is steps that must be one kernel, of `scan` or of a `Network`.
They are changed between calls.

Each is called with and without lengths and resets, and with its work divided among threads in
several ways. Each seed takes a second or two. Without a GPU, "triton" runs in Triton's interpreter
with every access checked, and takes ten times as long. "interpreter" compiles nothing, and so
checks all but the backends in less time.
"""

import argparse
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.compiler.backends.interpreting import InterpretingBackend
from tests.loops.cases import call_of, check, divided_as
from tests.loops.random_splits import Case, check_case, random_case, shrunk
from tests.loops.random_steps import fuzz_scan, random_cell
from tests.nn.network.graphs import random_call, random_network, with_backend
from torchnerv import scan
from torchnerv.compiler.backends import registry
from torchnerv.loops.fusing import dispatch


def try_kernel(seed: int, size: int, backend: str) -> None:
    """Every other seed is a step of `scan`, and every fourth a graph of small layers."""
    if seed % 2 == 0:
        fuzz_scan(seed, size, backend=backend)
        return
    rng, graph = random.Random(seed), seed % 4 == 3
    if graph:
        drawn = (random_network(k, future=True, mixing=False) for k in count(100 * seed))
        net = with_backend(next(net for net in drawn if "cycle," in net.plan()), backend)
    else:
        net = with_backend(random_cell(seed, size), backend)
    for masked in (False, True, True, True):
        shape = rng.randint(1, 12), rng.randint(1, 20), masked, masked and rng.random() < 0.7
        with divided_as(*(rng.randint(1, 3) for _ in range(3)), chunk=rng.randint(1, 9)):
            check(net, (random_call if graph else call_of)(net, *shape))
    if not graph:
        ignored = [*(edge.text for edge in net.graph.outputs[1:]), *net.state_shapes(1)]
        check(net, call_of(net, 7, 3, True, True), ignored)


def try_case(case: Case, compiles: bool) -> set[str]:
    if not compiles:
        return check_case(case)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        return check_case(case, torch.compile(scan, backend="aot_eager"))


def fails_with(kind: type, compiles: bool, case: Case) -> bool:
    try:
        try_case(case, compiles)
    except Exception as error:
        return type(error) is kind
    return False


def try_split(seed: int, options: argparse.Namespace) -> set[str]:
    case = random_case(seed, max(1, options.size // 6))
    try:
        return try_case(case, options.compile)
    except Exception as error:
        case = shrunk(case, partial(fails_with, type(error), options.compile))
    print(f"Seed {seed} shrinks to check_case({case})")
    try_case(case, options.compile)
    raise AssertionError("it fails only now and then")


@contextmanager
def setting(backend: str) -> Iterator[None]:
    """Within it, `"auto"` takes that backend."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(registry.BACKENDS, interpreter=InterpretingBackend))
        chosen = partial(registry.backend_for, backend)
        stack.enter_context(patch.object(dispatch, "backend_for", lambda _, device: chosen(device)))
        if backend == "triton" and torch.cuda.is_available():
            stack.enter_context(torch.device("cuda"))
        elif backend == "triton":
            os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
            from tests.compiler.backends.triton.sanitizer import sanitized

            stack.enter_context(sanitized())
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200), metavar=("FROM", "TO"))
    parser.add_argument("--size", type=int, default=16, help="about the most lines in a step")
    parser.add_argument("--kind", choices=["both", "kernels", "splits"], default="both")
    parser.add_argument("--backend", choices=["fused", "triton", "interpreter"], default="fused")
    parser.add_argument("--compile", action="store_true", help="run splits under torch.compile")
    options = parser.parse_args()
    seeds, failed, ways = range(*options.seeds), [], Counter[str]()
    with tempfile.TemporaryDirectory() as folder, setting(options.backend):
        os.environ["TORCHNERV_CACHE"] = folder
        for seed in seeds:
            try:
                if options.kind != "splits":
                    try_kernel(seed, options.size, options.backend.replace("interpreter", "fused"))
                if options.kind != "kernels":
                    ways.update(try_split(seed, options))
            except Exception:
                failed.append(seed)
                print(f"Seed {seed}: {traceback.format_exc(-3)}", flush=True)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} agree")
    for way, cases in ways.most_common():
        print(f"{cases:6} {way}")
    if options.kind != "kernels" and len(seeds) >= 20 and not (ways["fused"] and ways["split"]):
        sys.exit("no case was fused, or none was split, so the comparison shows nothing")
    sys.exit(f"failed: {failed}" if failed else None)


if __name__ == "__main__":
    main()
