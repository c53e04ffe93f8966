"""Compiles the Triton kernels for a GPU that need not be here, and prints a line of JSON for each.

python -m tests.ops.rnn.compile_ahead CAPABILITY DTYPE,HIDDEN,BATCH,OPTIONS ...

The real launch code runs on CPU tensors, so each kernel is specialised as it would be in use.
DTYPE may be tf32. OPTIONS is "plain", "masked" or "before" (masked, with the reset before).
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

from torchnerv.ops.gru.triton import launch
from torchnerv.ops.gru.triton.plan import Chip
from torchnerv.utils.masks import Masks

# A100, A10 or RTX 3090, and H100.
CHIPS = {80: Chip(108, 163 * 1024), 86: Chip(72, 99 * 1024), 90: Chip(132, 227 * 1024)}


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
    return {
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "matrix_units": "mma" in kernel.asm["ptx"],
        "tf32": ".tf32" in kernel.asm["ptx"],
        "cooperative": kernel.metadata.launch_cooperative_grid,
        "hash": kernel.hash,
    }


def main(capability, *variants):
    triton.runtime.driver.set_active(Driver(int(capability)))
    launch._chip = lambda device: CHIPS[int(capability)]
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        name = f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}"
        found = describe(run(kernel, *args, warmup=True, **options))
        print(json.dumps({"variant": variant, "kernel": name} | found), flush=True)

    triton.JITFunction.run = compile_only
    for variant in variants:
        kind, hidden, batch, options = variant.split(",")
        hidden, batch = int(hidden), int(batch)
        steps = 1 + batch % 7
        torch.backends.cudnn.allow_tf32 = kind == "tf32"
        dtype = torch.float32 if kind == "tf32" else getattr(torch, kind)
        w_hh, hx = (torch.empty(rows, hidden, dtype=dtype) for rows in (3 * hidden, batch))
        mask = None if options == "plain" else torch.empty(steps, batch, dtype=torch.bool)
        b_hh = None if options == "plain" else hx.new_empty(3 * hidden)
        masks, after = Masks(mask, mask, batch % 2 == 1), options != "before"
        projected = hx.new_empty(steps, batch, 3 * hidden)
        output, _, saved = launch.forward(projected, hx, w_hh, b_hh, masks, after, True)
        launch.backward(output, hx, saved, w_hh, masks, after)
        if options == "plain":
            launch.forward(projected, hx, w_hh, b_hh, masks, after, False)


if __name__ == "__main__":
    main(*sys.argv[1:])
