"""The kernels compiled for other processors than this one."""

import platform

import pytest

from tests.helpers import python
from torchnerv.compiler.backends.cpu.primitives import target

NARROWER = [("x86-64", "+sse2"), ("haswell", "+avx,+avx2,+fma")]

COMPARE = """
import torch
from torchnerv.compiler.backends.cpu.primitives import target
{patch}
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
print(target.VECTOR_BYTES, target.TILE_ROWS)
"""


@pytest.mark.parametrize(
    ("features", "registers"),
    [("+avx,+avx2,+avx512f", (64, 32)), ("+avx,-avx512f", (32, 16)), ("+neon", (16, 32))],
)
def test_register_file(features, registers):
    assert target.register_file(features) == registers


def narrower(name, features):
    wide = target.register_file(features)[0] >= target.VECTOR_BYTES
    marks = [
        pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors"),
        pytest.mark.skipif(wide, reason="not narrower than this processor"),
    ]
    return pytest.param(name, features, marks=marks, id=name)


def other_tiles(width, name):
    own = (width, 8) == (target.VECTOR_BYTES, target.TILE_ROWS)
    return pytest.param(width, marks=pytest.mark.skipif(own, reason="this processor's"), id=name)


@pytest.mark.parametrize(("name", "features"), [narrower(*entry) for entry in NARROWER])
def test_narrower_processors(name, features):
    width = target.register_file(features)[0]
    result = python(
        "-c", COMPARE.format(patch=""), TORCHNERV_CPU_NAME=name, TORCHNERV_CPU_FEATURES=features
    )
    assert result.stdout.split() == [str(width), "4"]


@pytest.mark.parametrize("width", [other_tiles(64, "avx512"), other_tiles(16, "neon")])
def test_the_tile_shapes_of_other_processors(width):
    """LLVM splits or widens the vectors into whatever instructions this processor has."""
    patch = f"target.VECTOR_BYTES, target.TILE_ROWS = {width}, 8"
    assert python("-c", COMPARE.format(patch=patch)).stdout.split() == [str(width), "8"]


@pytest.mark.parametrize(("name", "features"), [narrower(*entry) for entry in NARROWER])
def test_fused_cells_on_narrower_processors(name, features):
    tests = ["tests/compiler/backends/cpu/test_functions.py", "tests/loops/test_loops.py"]
    options = ["-m", "pytest", "-q", "-k", "not random_ or 0 or 6", *tests]
    result = python(*options, TORCHNERV_CPU_NAME=name, TORCHNERV_CPU_FEATURES=features)
    assert " passed" in result.stdout
