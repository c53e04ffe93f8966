"""Compiles loops' kernels for a GPU that need not be here, and prints a line of JSON for each pass.

python -m tests.compiler.backends.triton.compile_ahead CAPABILITY LOOP[,DTYPE] ...

DTYPE may be tf32. A LOOP is one of the benchmark's, `resetting`, in which a boolean leads to a
product, or `operations`, which has every primitive.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.workloads.loops import LOOPS, Loop
from torchnerv.compiler.backends.triton.backend import TritonBackend
from torchnerv.compiler.backends.triton.chip import Chip
from torchnerv.compiler.backends.triton.replay import Replay
from torchnerv.loops.call import checked
from torchnerv.loops.fusing import dispatch

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # A100, A10 or RTX 3090, and H100


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", f"{folder}/cubin"]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled": stack}


def operations(steps):
    names = "floor ceil trunc round exp expm1 log log1p tanh erf sin cos atan sqrt sigmoid abs neg"
    xs, table = torch.rand(steps, 3, 5000, requires_grad=True), torch.rand(9, 5000).requires_grad_()

    def step(carry, x):
        h, n, flag = carry
        y = sum(getattr(torch, name)(x) for name in names.split()) + h**x + h.fmod(x) + table[n]
        small = (n.to(torch.int8) // 3 % 2).to(torch.uint8).maximum(flag.byte()) ^ 1
        flag = (flag < (y > 0).any(1)) | ~(small == 0)
        return (y.softmax(1).minimum(x), (y.argmax(1) + small).abs() % 9, flag), y

    init = xs[0].detach(), torch.zeros(3, dtype=torch.long), torch.zeros(3, dtype=torch.bool)
    return Loop(step, init, xs, [xs, table])


def resetting(steps):
    mix, xs = torch.rand(32, 32, requires_grad=True), torch.rand(steps, 3, 32, requires_grad=True)

    def step(h, x):
        return (h := (torch.where(x[1][:, None], 0, h) @ mix + x[0]).tanh()), h

    return Loop(step, xs[0].detach(), (xs, xs[..., 0] < 0.1), [xs, mix])


def kernels(name, backend):
    case = (LOOPS | {"operations": operations, "resetting": resetting})[name](steps=8)
    call = checked(case.step, case.init, case.xs, **case.options)._replace(backend=backend)
    lowered, program, _, outside, *_ = dispatch.dry_run(call, [case.step]).fusable.body
    trained = (leaf for leaf, x in zip(lowered.sources, outside, strict=True) if x.requires_grad)
    leaves = [*program.loop.carries, *lowered.inputs, *trained] if case.trained else []
    executable = program.executable(
        frozenset(x for x in leaves if x.dtype.is_floating_point), backend
    )
    yield "forward", executable.forward
    if case.trained:
        yield "backward", executable.backward(frozenset(executable.differentiable)).kernel


def main(capability, *variants):
    triton.runtime.driver.set_active(Driver(int(capability)))
    for variant in variants:
        name, _, dtype = variant.partition(",")
        torch.set_default_dtype(getattr(torch, dtype, torch.float32))
        chip = Chip(SHARED_BYTES[int(capability)], 65_536, dtype == "tf32")
        for way, kernel in kernels(name, TritonBackend(torch.device("cpu"), chip)):
            kind, codes = kernel.stages.strategy.kind, kernel.stages.codes()
            codes += [Replay(kernel.stages).fill] if kind == "graph" else []
            usage = zip(
                ("shared", "registers", "spilled"), *(c.usage() for c in codes), strict=True
            )
            machine_code = "".join(code.compiled().asm["ptx"] for code in codes)
            found = {"variant": variant, "pass": way, "kind": kind, "limit": chip.shared_bytes}
            found |= {"matrix_units": "mma" in machine_code}
            reports = [describe(code.compiled()) for code in codes]
            found["by_cuobjdump"] = [
                max(r[key] for r in reports) for key in ("registers", "spilled")
            ]
            print(json.dumps(found | {key: max(values) for key, *values in usage}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
