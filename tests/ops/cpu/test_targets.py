"""The kernels compiled for other processors than this one, and their cache on disk."""

import platform
import shutil

import pytest

from tests.helpers import ROOT, python
from torchnerv.ops.cpu import target

NARROWER = [("x86-64", "+sse2"), ("haswell", "+avx,+avx2,+fma")]

COMPARE = """
import torch
from torchnerv.ops.cpu import target
{patch}
from tests.gru_case import Case
masked = dict(bidirectional=True, lengths=True, resets=True)
for reset_after in (True, False):
    for case in (
        Case(20, 37, 21, 53, reset_after=reset_after, **masked),
        Case(40, 2, 300, 133, reset_after=reset_after, tokens=True, **masked),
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
        "-c", COMPARE.format(patch=""), NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features
    )
    assert result.stdout.split() == [str(width), "4"]


@pytest.mark.parametrize("width", [other_tiles(64, "avx512"), other_tiles(16, "neon")])
def test_the_tile_shapes_of_other_processors(width):
    """LLVM splits or widens the vectors into whatever instructions this processor has."""
    patch = f"target.VECTOR_BYTES, target.TILE_ROWS = {width}, 8"
    assert python("-c", COMPARE.format(patch=patch)).stdout.split() == [str(width), "8"]


@pytest.mark.parametrize(("name", "features"), [narrower(*entry) for entry in NARROWER])
def test_fused_cells_on_narrower_processors(name, features):
    tests = ["tests/ops/cpu/test_functions.py", "tests/ops/fused/test_loops.py"]
    options = ["-m", "pytest", "-q", "-k", "not (random_cells or random_graphs) or 0 or 6", *tests]
    result = python(*options, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert " passed" in result.stdout


STEP = """
import torch, torchnerv.nn
with torch.no_grad():
    print(torchnerv.nn.GRU(2, 3)(torch.ones(1, 1, 2))[0].isfinite().all().item())
"""


@pytest.mark.skipif(platform.system() != "Linux", reason="relies on XDG_CACHE_HOME")
def test_the_cache_of_a_read_only_install(tmp_path):
    package = tmp_path / "torchnerv"
    shutil.copytree(ROOT / "torchnerv", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "ops/gru/cpu/__pycache__").touch()  # unlike permissions, this also stops root

    def run(home):
        environment = {"XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": "", "NUMBA_DEBUG_CACHE": 1}
        result = python("-c", STEP, cwd=tmp_path, **environment)
        assert result.stdout.endswith("True\n")
        return result

    assert f"data saved to '{tmp_path / 'home'}" in run(tmp_path / "home").stdout
    assert "data loaded" in run(tmp_path / "home").stdout
    with (package / "ops/cpu/activations.py").open("a") as source:
        source.write("# An edit to a primitive must not leave a kernel stale.\n")
    assert "data loaded" not in run(tmp_path / "home").stdout
    assert "Set NUMBA_CACHE_DIR" in run(package / "py.typed").stderr
