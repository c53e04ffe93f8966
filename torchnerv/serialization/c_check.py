"""Compiles an export and runs it beside the step, before its files are written."""

import math
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from torchnerv.compiler.backends.c.files import Files
from torchnerv.compiler.backends.c.text import TYPES
from torchnerv.compiler.ir.values import COMPARISONS, Value
from torchnerv.errors import UserError
from torchnerv.loops.standalone import Standalone, frames_like
from torchnerv.serialization.flat_model import REFUSALS

_TOLERANCE = 1e-3  # of the largest value. This looks for wrong code, not for rounding.
_STREAMS, _FRAMES = 9, 8  # short ones, in which even a chaotic step cannot drift far
_JUMPING = {*COMPARISONS, "argsort", "floor", "ceil", "round", "trunc", "fmod"}
_CURE = "To write it all the same, set check to false"

Stream = tuple[list[Tensor], list[Tensor]]
"""The inputs of some frames, and the step's outputs for them."""


def c_compiler() -> str | None:
    """Return the path of this system's own C compiler, if it has one."""
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)


def _stream(own: Standalone, frames: int, generator: torch.Generator) -> Stream:
    xs = [frames_like(x[0], frames, generator) for x in own.call.xs]
    try:
        return xs, own.run_plainly(xs, frames)[0]
    except REFUSALS:  # the step does not take such values
        xs = [x.expand(frames, *x.shape[1:]) for x in own.call.xs]
        return xs, own.run_plainly(xs, frames)[0]


def _main(files: Files, frames: int) -> str:
    """Return a program that runs the streams in the file `inputs`, and writes `outputs`."""
    name, arguments = files.prefix, files.program.arguments
    arrays = (
        f"static {TYPES[x.dtype]} {x.name}[{frames * math.prod(x.shape)}];" for x in arguments
    )
    reads = (
        f"if (!fread({x.name}, sizeof {x.name}, 1, in)) return 1;" for x in arguments if x.is_input
    )
    writes = (f"fwrite({x.name}, sizeof {x.name}, 1, out);" for x in arguments if not x.is_input)
    return f"""
        #include <stdio.h>
        #include "{files.stem}.h"
        static {name}_state state; {" ".join(arrays)}
        int main(void) {{
            FILE *in = fopen("inputs", "rb"), *out = fopen("outputs", "wb");
            for (int k = 0; k < {_STREAMS}; ++k) {{
                {" ".join(reads)}
                {name}_reset(&state);
                {name}_process(&state, {"".join(f"{x.name}, " for x in arguments)}{frames});
                {" ".join(writes)}
            }}
            return fclose(out);
        }}
    """


def _run(command: Sequence[str], folder: Path, failure: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = " ".join(done.stderr.split())[:500] or f"it has ended with {done.returncode}"
        raise UserError(f"{failure}: {cause}. {_CURE}")


def difference(found: Tensor, expected: Tensor) -> float:
    """Return the largest difference that is more than rounding, or 0."""
    largest = expected.double().nan_to_num(0, 0, 0).abs().max().clamp(min=0.01)
    allowed = _TOLERANCE * float(largest) if expected.is_floating_point() else 0
    found, expected = found.double(), expected.double()
    wrong = ~torch.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
    return float((found - expected)[wrong].abs().nan_to_num(math.inf).max()) if wrong.any() else 0


def _may_jump(value: Value) -> bool:
    """Whether rounding could change a value by much, as it could a sign or a spike."""
    is_rounded = value.op == "cast" and not value.dtype.is_floating_point
    return (value.op in _JUMPING or is_rounded) and value.args[0].dtype.is_floating_point


def check_code(files: Files, header: str, source: str, own: Standalone) -> None:
    """Raise a `UserError` unless the compiled code gives the step's outputs on some streams.

    If the step makes choices, rounding may flip a rare one. Most streams must then agree, and
    otherwise all. Without a C compiler nothing is checked.
    """
    if (compiler := c_compiler()) is None:
        return
    frames, generator = _FRAMES if own.loop.carries else 1, torch.Generator().manual_seed(0)
    streams = [_stream(own, frames, generator) for _ in range(_STREAMS)]
    inputs = [x for x in files.program.arguments if x.is_input]
    outputs = files.program.arguments[len(inputs) :]
    with TemporaryDirectory() as name:
        folder = Path(name)
        texts = {f"{files.stem}.h": header, "export.c": source, "main.c": _main(files, frames)}
        for file, text in texts.items():
            (folder / file).write_text(text, "utf-8")
        pairs = (pair for xs, _ in streams for pair in zip(xs, inputs, strict=True))
        (folder / "inputs").write_bytes(
            b"".join(x.to(to.dtype).numpy().tobytes() for x, to in pairs)
        )
        command = [compiler, "-std=c99", "-O1", "export.c", "main.c", "-o", "check", "-lm"]
        _run(command, folder, f"{compiler} cannot compile the export")
        _run([str(folder / "check")], folder, "the compiled export has failed")
        written, at = bytearray((folder / "outputs").read_bytes()), 0
    faults = []
    for _, expected in streams:
        differences = {}
        for y, output in zip(expected, outputs, strict=True):
            found = torch.frombuffer(written, dtype=output.dtype, count=y.numel(), offset=at)
            differences[output.name], at = (
                difference(found.clone().view(y.shape), y),
                at + found.nbytes,
            )
        faults += [f"{name} is off by {by:.3g}" for name, by in differences.items() if by][:1]
    if len(faults) > (_STREAMS // 2 if any(map(_may_jump, own.loop.values())) else 0):
        raise UserError(
            f"the C is not the step: in {len(faults)} of {_STREAMS} trials {faults[0]}. {_CURE}"
        )
