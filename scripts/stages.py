"""Prints what each stage of the compiler makes of one of the benchmark's loops.

python scripts/stages.py LOOP

For a step of your own, call `stages(step, init, xs)`.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.workloads.loops import LOOPS
from torchnerv.compiler.frontend.recording.trace import Slot, Trace
from torchnerv.compiler.ir.printer import text_of
from torchnerv.compiler.ir.schedule import Access, Nest, Schedule, accesses
from torchnerv.compiler.passes.hoist import split_products
from torchnerv.loops.call import Step, checked
from torchnerv.loops.fusing import dispatch


def _argument(value: Any) -> str:
    if isinstance(value, Slot):
        return f"t{value.number}"
    return f"[{', '.join(map(_argument, value))}]" if type(value) is tuple else repr(value)


def _trace_lines(trace: Trace) -> Iterator[str]:
    for operator, args, keywords, _, results in trace.operations:
        given = [*map(_argument, args), *(f"{key}={_argument(x)}" for key, x in keywords)]
        yield f"{', '.join(map(_argument, results))} = {operator.name}({', '.join(given)})"


def _schedule_lines(schedule: Schedule) -> Iterator[str]:
    def places(used: list[Access]) -> str:
        found = (schedule.places[access.array] for access in used)
        names = (f"{b}+{offset}" if b in schedule.widths else b for b, offset in found)
        return ", ".join(dict.fromkeys(names)) or "nothing"

    for phase, segments in schedule.phases.items():
        for work in (work for segment in segments for work in segment.works()):
            if isinstance(work, Nest):
                kind, reads = f"nest {list(work.sizes)}", accesses(work.stores)
                writes = [store.target for store in work.stores]
            else:
                kind, reads, writes = "product", [work.operand], [work.result]
            yield f"{phase.name.lower():<7}{kind}: {places(reads)} -> {places(writes)}"


def stages(step: Step, init: Any, xs: Any = None, **options: Any) -> dict[str, str]:
    """Return the output of each stage as text. No machine code is made.

    The backward pass is the one for the gradients of all weights, from a loss on all results.

    Args:
        options: Those of `scan`, except for `backend`.
    """
    call = checked(step, init, xs, **options)
    call = call._replace(backend=dispatch.check_mode([*call.init, *call.xs], "fused"))
    recorded = dispatch.dry_run(call, [step]).fusable.body
    program, loop = recorded.program, recorded.program.loop
    weights = frozenset(x for x in loop.values() if x.op == "weight" and x.dtype.is_floating_point)
    kernels = program.executable(weights, recorded.backend)
    texts = {
        "record": "\n".join(_trace_lines(recorded.trace)),
        "lower": text_of(loop),
        "split": text_of(split_products(loop)),
    }
    if kernels.differentiable:
        backward = kernels.backward(frozenset(kernels.differentiable))
        texts["differentiate"] = text_of(backward.kernel.schedule.loop)
    texts["schedule"] = "\n".join(_schedule_lines(kernels.forward.schedule))
    return texts | {"emit": kernels.forward.source}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=LOOPS)
    case = LOOPS[parser.parse_args().loop]()
    for name, text in stages(case.step, case.init, case.xs, **case.options).items():
        print(f"== {name}\n{text}\n")


if __name__ == "__main__":
    main()
