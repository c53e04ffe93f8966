"""Kernels with other vector widths and tile shapes than this processor's, which run here."""

import pytest

from tests.compiler.backends.cpu.processors import NARROWER
from tests.forks import forked_python
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.target import Processor

COMPARE = """
import torch
from torchnerv.compiler.backends.cpu.primitives import target
{patch}
from tests.compiler.backends.cpu.ports import workloads
from tests.rnn_case import Case
masked = dict(bidirectional=True, lengths=True, resets=True)
for reset_after in (True, False):
    for case in (
        Case(20, 37, 21, 53, reset_after=reset_after, **masked),
        Case(40, 2, 300, 133, reset_after=reset_after, tokens=True, **masked),
        Case(80, 1, 16, 208, reset_after=reset_after, kind="LSTM" if reset_after else "GRU"),
        Case(3, 1, 5, 1, reset_after=reset_after),
        Case(1, 2, 19, 37, reset_after=reset_after),
    ):
        case.check("auto", torch.float32)
workloads.convolution()
print(target.CPU.vector_bytes, target.CPU.tile_rows)
"""

OTHER_TILES = """
class With{width}Bytes(target.Processor):
    vector_bytes, tile_rows = {width}, 8
target.CPU = With{width}Bytes(*target.CPU[:2], target.CPU.features.replace("+avx512", "-avx512"))
"""

each_narrower = pytest.mark.parametrize("processor", NARROWER, ids=lambda processor: processor.name)


@pytest.mark.parametrize(
    ("triple", "features", "shape"),
    [
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f", (64, 8)),
        ("x86_64-pc-windows-msvc", "+avx,-avx512f", (32, 4)),
        ("x86_64-apple-darwin23.0.0", "-avx", (16, 4)),
        ("arm64-apple-darwin23.0.0", "", (16, 8)),
    ],
)
def test_vector_width_and_tile_rows(triple, features, shape):
    processor = Processor(triple, features=features)
    assert (processor.vector_bytes, processor.tile_rows) == shape


@each_narrower
def test_narrower_processors(processor):
    result = forked_python("-c", COMPARE.format(patch=""), TORCHNERV_CPU_TARGET=" ".join(processor))
    assert result.stdout.split() == [str(processor.vector_bytes), "4"]


@pytest.mark.parametrize("width", [64, 16], ids=["avx512", "neon"])
def test_the_tile_shapes_of_other_processors(width):
    """LLVM splits or widens the vectors into whatever instructions this processor has."""
    if (target.CPU.vector_bytes, target.CPU.tile_rows) == (width, 8):
        pytest.skip("this processor's")
    code = COMPARE.format(patch=OTHER_TILES.format(width=width))
    assert forked_python("-c", code).stdout.split() == [str(width), "8"]


@each_narrower
def test_fused_cells_on_narrower_processors(processor):
    tests = ["tests/compiler/backends/cpu/test_functions.py", "tests/loops/test_loops.py"]
    tests += [
        "tests/compiler/frontend/lowering/test_sorting.py::test_the_routine_orders_as_torch_does"
    ]
    options = ["-m", "pytest", "-q", "-k", "not random_ or 0 or 6", *tests]
    assert " passed" in forked_python(*options, TORCHNERV_CPU_TARGET=" ".join(processor)).stdout
