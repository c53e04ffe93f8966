"""Exported C on one core, beside RTNeural's compile-time layers and ONNX Runtime.

python benchmarks/exported_c.py RTNEURAL [--flags "-O3 -march=native"] [--compiler gcc]

RTNEURAL is a checkout of RTNeural with its Eigen and JSON modules.
"""

import argparse
import ctypes
import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from measure import interleave, judged, print_table, processor
from torch import Tensor, nn

from torchnerv import export_c
from torchnerv.serialization import export_onnx

LAYERS = (nn.LSTM, 1, 16), (nn.LSTM, 1, 40), (nn.GRU, 64, 128)
BLOCKS, FRAMES, TARGET = (1, 64), 512, 1.3

DRIVER = """
#include "layer.h"
static layer_state state;
void reset(void) { layer_reset(&state); }
void run(const float *x, float *y, size_t frames, size_t block) {
    for (size_t done = 0; done < frames; done += block)
        layer_process(&state, x + done * LAYER_X_SIZE, y + done * LAYER_Y_SIZE, block);
}
"""

Run = Callable[[int], Tensor]
"""Runs all frames from a reset, in blocks of that size."""


def built(command: list[str], library: Path) -> ctypes.CDLL:
    subprocess.run([*command, "-shared", "-fPIC", "-o", library], cwd=library.parent, check=True)
    return ctypes.CDLL(str(library))


def runner(library: ctypes.CDLL, x: Tensor, outputs: int) -> Run:
    y = torch.empty(len(x), 1, outputs)
    library.run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t] * 2

    def run(block: int) -> Tensor:
        library.reset()
        library.run(x.data_ptr(), y.data_ptr(), len(x), block)
        return y

    return run


def exported(layer: nn.RNNBase, x: Tensor, compiler: list[str], folder: Path) -> Run:
    def step(state, frame):
        y, state = layer(frame[None], state)
        return state, y[0]

    zeros = torch.zeros(1, 1, layer.hidden_size)
    export_c(step, (zeros, zeros) if layer.mode == "LSTM" else zeros, x[0], folder / "layer.c")
    (folder / "driver.c").write_text(DRIVER)
    library = built([*compiler, "layer.c", "driver.c"], folder / "ours.so")
    return runner(library, x, layer.hidden_size)


def rtneural(layer: nn.RNNBase, x: Tensor, compiler: list[str], folder: Path, home: Path) -> Run:
    macros = {"LAYER": f"{layer.mode}LayerT", "LOAD": f"load{layer.mode}"}
    macros |= {"INPUTS": layer.input_size, "OUTPUTS": layer.hidden_size, "NDEBUG": 1}
    macros |= {"RTNEURAL_USE_EIGEN": 1, "RTNEURAL_DEFAULT_ALIGNMENT": 32}
    macros |= {"EIGEN_STACK_ALLOCATION_LIMIT": 0}
    options = ["-std=c++17", "-w", f"-I{home}", f"-I{home / 'modules' / 'Eigen'}"]
    options += [f"-D{name}={value}" for name, value in macros.items()]
    source = Path(__file__).resolve().parent / "peers" / "rtneural.cpp"
    library = built([*compiler, *options, str(source), "-lstdc++"], folder / "peer.so")
    library.load(json.dumps({k: v.tolist() for k, v in layer.state_dict().items()}).encode())
    return runner(library, x, layer.hidden_size)


def onnx_runtime(layer: nn.RNNBase, x: Tensor, folder: Path) -> Run:
    """It is called from Python, which adds some microseconds to each block."""
    export_onnx(layer, x[:4], folder / "layer.onnx", axes={0: "time", 1: "batch"}, batch_size=1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "layer.onnx", options)
    names, frames = [own.name for own in session.get_inputs()], x.numpy()

    def run(block: int) -> Tensor:
        state, y = [torch.zeros(1, 1, layer.hidden_size).numpy()] * (len(names) - 1), None
        for done in range(0, len(x), block):
            y, *state = session.run(
                None, dict(zip(names, [frames[done : done + block], *state], strict=True))
            )
        return torch.from_numpy(y)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rtneural", type=Path)
    parser.add_argument("--compiler", default="gcc")
    parser.add_argument("--flags", default="-O3 -march=native")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    compiler, rows = [arguments.compiler, *arguments.flags.split()], []
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for kind, inputs, width in LAYERS:
        layer, x = kind(inputs, width).requires_grad_(False), torch.randn(FRAMES, 1, inputs)
        with tempfile.TemporaryDirectory() as name:
            runs = {"ours": exported(layer, x, compiler, Path(name))}
            runs["peer"] = rtneural(layer, x, compiler, Path(name), arguments.rtneural.resolve())
            runs["onnx"] = onnx_runtime(layer, x, Path(name))
        for block in BLOCKS:
            for run in runs.values():
                y = run(block)
                torch.testing.assert_close(y, layer(x)[0][-len(y) :], rtol=0, atol=1e-5)
            times = interleave(
                {k: partial(run, block) for k, run in runs.items()}, arguments.rounds
            )
            ours, theirs = times["ours"], times["peer"]
            each = (f"{own / FRAMES * 1e9:,.0f}" for own in (ours, theirs, times["onnx"]))
            ratio = judged(theirs / ours, theirs / ours >= TARGET)
            rows.append([f"{kind.__name__} {inputs} to {width}", block, *each, ratio])
    print_table(
        f"Nanoseconds for a frame on {processor()}, with {' '.join(compiler)}",
        ["Layer", "Block", "Exported C", "RTNeural", "ONNX Runtime", f"Over RTNeural ({TARGET})"],
        rows,
    )


if __name__ == "__main__":
    main()
