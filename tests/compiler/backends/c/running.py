"""Exports steps, builds them into one program, and compares what it writes with the plain loop."""

import copy
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchnerv import export_c, scan

WARNINGS = "-Wall -Wextra -Werror -pedantic"
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
TOOLCHAINS = {
    "gcc": "gcc -std=c99 -O1 -march=native",
    "gcc -O3": "gcc -std=c99 -O3 -march=native",
    "gcc, sanitized": f"gcc -std=c99 -O1 {SANITIZERS}",
    "g++, plain": "g++ -x c++ -std=c++11 -O2 PLAIN",
    "clang, sanitized, plain": f"clang -std=c99 -O0 {SANITIZERS} PLAIN",
    "clang++": "clang++ -x c++ -std=c++17 -O2 -march=native",
    "clang -Os": "clang -std=c99 -Os",
    "gcc, AVX2": "gcc -std=c99 -O2 -mavx2 -mfma",
    "aarch64": "aarch64-linux-gnu-gcc -std=c99 -O2 -static",
}
TYPES = {torch.float32: "float", torch.float64: "double", torch.int32: "int32_t"}
TYPES |= {torch.uint8: "uint8_t", torch.int8: "int8_t"}


class Case(NamedTuple):
    step: Any
    init: Any
    xs: Any
    length: int | None = None
    tolerance: float = 1e-5


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"needs {program}")


def as_in_c(x):
    if x.is_floating_point() or x.dtype in TYPES:
        return x
    return x.to(torch.uint8 if x.dtype == torch.bool else torch.int32)


def tensors(tree):
    return [x for x in tree_leaves(tree) if x is not None]


def _driver(name, xs, ys, frames):
    """Runs a stream twice, in uneven blocks, on heap memory of the exact size."""
    arrays = [(TYPES[x.dtype], f"a{k}", x[0].numel()) for k, x in enumerate((*xs, *ys))]
    pointers = "".join(f"{array} + done * {size}, " for _, array, size in arrays)
    new = (f"{t} *{a} = ({t} *)malloc({frames * n} * sizeof({t}));" for t, a, n in arrays)
    reads = (
        f"if (!fread({a}, sizeof({t}), {frames * n}, in)) abort();" for t, a, n in arrays[: len(xs)]
    )
    writes = (f"fwrite({a}, sizeof({t}), {frames * n}, out);" for t, a, n in arrays[len(xs) :])
    return f"""
        #include "{name}.c"
        static void run_{name}(FILE *in, FILE *out) {{
            {name}_state *state = ({name}_state *)malloc(sizeof *state);
            {" ".join(new)} (void)in; {" ".join(reads)}
            for (size_t first = 0; first < 2; ++first) {{
                {name}_reset(state);
                for (size_t done = 0, block = first; done < {frames}; done += block++) {{
                    block = done + block > {frames} ? {frames} - done : block;
                    {name}_process(state, {pointers}block);
                }}
            }}
            {" ".join(writes)} fwrite(&state->faults, 4, 1, out);
            {" ".join(f"free({a});" for _, a, _ in arrays)} free(state);
        }}
    """


class Exports:
    """Some cases by their names, which are exported once and may be built in many ways."""

    def __init__(self, folder, cases):
        self.folder, self.cases, self.expected = Path(folder), cases, {}
        self.stems = {name: f"m{k}" for k, name in enumerate(cases)}
        drivers, inputs = [], []
        for name, (step, init, xs, length, _) in cases.items():
            frame, stem = tree_map_only(torch.Tensor, lambda x: x[0], xs), self.stems[name]
            export_c(step, init, frame, self.folder / f"{stem}.c", check=False)
            with torch.no_grad():
                ys = scan(step, copy.deepcopy(init), xs, length=length, backend="stepped")[1]
            self.expected[name] = ys = [*map(as_in_c, tensors(ys))]
            xs = [*map(as_in_c, tensors(xs))]
            drivers.append(_driver(stem, xs, ys, length or len(xs[0])))
            inputs += (x.detach().numpy().tobytes() for x in xs)
        calls = " ".join(f"run_{stem}(in, out);" for stem in self.stems.values())
        (self.folder / "inputs").write_bytes(b"".join(inputs))
        (self.folder / "main.c").write_text(
            f"""#include <stdio.h>\n#include <stdlib.h>\n{"".join(drivers)}
            int main(void) {{
                FILE *in = fopen("inputs", "rb"), *out = fopen("outputs", "wb");
                {calls} fclose(in);
                return fclose(out);
            }}\n"""
        )
        self.outputs = cache(self._outputs)

    def source(self, name):
        return (self.folder / f"{self.stems[name]}.c").read_text()

    def header(self, name):
        return (self.folder / f"{self.stems[name]}.h").read_text()

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        return done.stdout

    def _outputs(self, toolchain):
        """Return each case's outputs and its count of faults."""
        plain = " ".join(f"-D{stem.upper()}_LANES=1" for stem in self.stems.values())
        command = TOOLCHAINS.get(toolchain, toolchain).replace("PLAIN", plain).split()
        emulator = ["qemu-aarch64"] if toolchain == "aarch64" else []
        require(command[0], *emulator)
        if "-mavx2" in command and torch.backends.cpu.get_cpu_capability()[:3] != "AVX":
            pytest.skip("needs AVX2")
        self.run(*command, *WARNINGS.split(), "main.c", "-o", "main", "-lm")
        self.run(*emulator, "./main")
        written, at, found = bytearray((self.folder / "outputs").read_bytes()), 0, {}
        for name, ys in self.expected.items():
            own = []
            for y in (*ys, torch.zeros((), dtype=torch.int32)):
                own.append(
                    torch.frombuffer(written[at : at + y.nbytes], dtype=y.dtype).view(y.shape)
                )
                at += y.nbytes
            found[name] = own[:-1], int(own[-1])
        return found

    def check(self, name, toolchain="gcc"):
        """Compare relative to a tensor's largest value, or to 1 if that is more."""
        found, faults = self.outputs(toolchain)[name]
        for a, b in zip(found, self.expected[name], strict=True):
            tolerance = self.cases[name].tolerance * (1e-7 if b.dtype == torch.float64 else 1)
            scale = max(1, float(b.double().nan_to_num(0, 0, 0).abs().max()))
            atol = tolerance * scale if b.is_floating_point() else 0
            torch.testing.assert_close(a, b, rtol=0, atol=atol, equal_nan=True)
        return faults


def compare(folder, case, toolchain="gcc"):
    """Check one case, and return its source."""
    exports = Exports(folder, {"case": case})
    assert exports.check("case", toolchain) == 0
    return exports.source("case")
