"""The LSTM and the RNN in training, and all three layers a frame at a time, beside their peers.

python benchmarks/layers.py [SECTION ...]
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from typing import Any

import torch
from measure import Work, interleave, peak_bytes, print_table, processor, verdict
from peers.gru import training_step
from torch import Tensor, nn

import torchnerv.nn

SHAPES = (100, 32, 256), (256, 16, 64), (1000, 1, 256)  # T, B and the width of input and state
TRAINING_TARGETS = {"LSTM": (1.6, 1.6, 1.6), "RNN": (2, 5, 8)}
STREAMING_TARGETS = {(1, 16): 1.2, (1, 128): 1.2, (2, 96): 1.2, (2, 400): 1}  # by layers and width


def twins(name: str, *sizes: int, **options: Any) -> tuple[nn.Module, nn.Module]:
    """Return our layer and torch's, with the same weights."""
    ours, stock = (getattr(home, name)(*sizes, **options) for home in (torchnerv.nn, nn))
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def both_passes(layer: nn.Module, x: Tensor, d_output: Tensor) -> Work:
    return training_step(lambda x: layer(x)[0], layer, x, d_output)


def training(rounds: int) -> None:
    rows = []
    for name, targets in TRAINING_TARGETS.items():
        for shape, target in zip(SHAPES, targets, strict=True):
            layers, (x, d_output) = twins(name, shape[2], shape[2]), torch.randn(2, *shape)
            torch.testing.assert_close(*(layer(x) for layer in layers))
            work = {k: both_passes(v, x, d_output) for k, v in zip("ab", layers, strict=True)}
            ours, stock = interleave(work, rounds).values()
            row = [name, str(shape)[1:-1], f"{1e3 * ours:.1f}", f"{1e3 * stock:.1f}"]
            row += [f"{stock / ours:.2f}x", *(f"{peak_bytes(w) / 1e6:.0f}" for w in work.values())]
            rows.append([*row, f"{target}x {verdict(stock / ours >= target)}"])
    header = ["layer", "T, B, width", "ms", "torch ms", "speed", "MB", "torch MB", "target"]
    print_table("Forward and backward", header, rows)


def onnx_runtime(stock: nn.Module, x: Tensor, state: Any) -> Work:
    """Return one frame of the exported layer, on one thread and with its arrays ready."""
    import onnxruntime

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(stock, (x, state), file := io.BytesIO(), dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    given = zip(
        session.get_inputs(), [x, *(state if type(state) is tuple else [state])], strict=True
    )
    return partial(session.run, None, {port.name: value.numpy() for port, value in given})


def streaming(rounds: int) -> None:
    rows, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)
    for name in ("GRU", "LSTM", "RNN"):
        for (count, width), target in STREAMING_TARGETS.items():
            ours, stock = (layer.eval() for layer in twins(name, width, width, count))
            with torch.no_grad():
                state = stock(x := torch.randn(1, 1, width))[1]
            work = {"ours": partial(ours, x, state), "torch": partial(stock, x, state)}
            work["onnx"] = onnx_runtime(stock, x, state)
            with torch.inference_mode():
                torch.testing.assert_close(ours(x, state), stock(x, state))
                times = interleave(work, rounds)
            speed = times["onnx"] / times["ours"]
            row = [name, f"{count} of {width}", *(f"{1e6 * t:.1f}" for t in times.values())]
            rows.append([*row, f"{speed:.2f}x", f"{target}x {verdict(speed >= target)}"])
    torch.set_num_threads(threads)
    header = ["layer", "layers", "µs", "torch µs", "ONNX Runtime µs", "over ONNX Runtime", "target"]
    print_table("One frame of one row, on one thread", header, rows)


def silence(rounds: int) -> None:
    """Without biases, the state decays after the input's end, and the gradient before the loss."""
    rows, (noise, d_noise) = [], torch.randn(2, 2000, 8, 64)
    silent, d_last = torch.zeros(2, *noise.shape)
    silent[:10], d_last[-1] = noise[:10], d_noise[-1]
    for name in ("GRU", "LSTM", "RNN"):
        rows.append([name])
        for layer in twins(name, 64, 64, bias=False):
            work = {"silent": (silent, d_last), "noise": (noise, d_noise)}
            times = interleave(
                {k: both_passes(layer, *v) for k, v in work.items()}, rounds // 3 + 1
            )
            rows[-1].append(f"{times['silent'] / times['noise']:.2f}")
    print_table("Time on 2,000 silent steps, over that on noise", ["layer", "ours", "torch"], rows)


_FIRST_CALL = """
import sys, time, torch
start = time.perf_counter()
import torchnerv.nn
width = int(sys.argv[2])
getattr(torchnerv.nn, sys.argv[1])(width, width)(torch.randn(8, 8, width))[0].sum().backward()
print(time.perf_counter() - start)
"""


def startup(rounds: int) -> None:
    rows = []
    for name in ("GRU", "LSTM", "RNN"):
        with tempfile.TemporaryDirectory() as cache:
            command = sys.executable, "-c", _FIRST_CALL, name
            environment = os.environ | {"TORCHNERV_CACHE": cache}
            first, other, *later = (
                float(subprocess.check_output([*command, str(width)], env=environment))
                for width in (256, 100, 256, 256, 256)
            )
        row = [name, *(f"{seconds:.2f}" for seconds in (first, other, sorted(later)[1]))]
        rows.append([*row, verdict(first < 2 and sorted(later)[1] < 0.3)])
    header = ["layer", "empty cache", "another width", "later processes", "targets 2 and 0.3"]
    print_table("Seconds from importing torchnerv to the first gradients", header, rows)


SECTIONS = {section.__name__: section for section in (training, streaming, silence, startup)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if set(arguments.sections) - set(SECTIONS):
        parser.error(f"the sections are {', '.join(SECTIONS)}")
    torch.manual_seed(0)
    torch.set_num_threads(2)
    print(f"{processor()}, float32, torch {torch.__version__}")
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.rounds)


if __name__ == "__main__":
    main()
