"""Machine code on disk: where it goes, and what happens when it is damaged or cannot be kept."""

import functools
import os
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import numba
import pytest
import torch

from tests.helpers import ROOT, python
from torchnerv.compiler.backends.cpu.primitives import cache_files, kernel
from torchnerv.compiler.backends.cpu.primitives.job import Real1
from torchnerv.compiler.backends.cpu.primitives.numba_cache import cached_njit


class Job(NamedTuple):
    x: Real1


def triple(job: Job) -> None:
    job.x[0] *= 3


def increment(x):
    return x + 1


def was_loaded(dtype=torch.float32):
    """Run the kernel as a new process would, and say whether its code came from a file."""
    kernel.compiled.cache_clear()
    kernel._callable.cache_clear()
    kernel.launch(triple, Job(x := torch.tensor([2], dtype=dtype)), dtype, 1)
    assert x.item() == 6
    return bool(kernel.compiled(triple, dtype).cache_hits)


def files(folder="."):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHNERV_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(cache_files, "_warned", False)
    for name in ("compiled", "_callable"):  # the other tests' kernels stay loaded
        monkeypatch.setattr(kernel, name, functools.cache(getattr(kernel, name).__wrapped__))


def flipped_in_the_machine_code(stored):
    at = stored.index(b"\x7fELF") + 70 if b"\x7fELF" in stored else len(stored) // 4
    return stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: b"",
        lambda stored: stored[: len(stored) // 2],
        lambda stored: bytes(len(stored)),
        flipped_in_the_machine_code,
    ],
)
def test_a_damaged_file_is_compiled_again_and_replaced(damage):
    assert [was_loaded(), was_loaded()] == [False, True]
    (file,) = files()
    file.write_bytes(damage(file.read_bytes()))
    assert [was_loaded(), was_loaded()] == [False, True]
    assert files() == [file]


def test_another_kernels_file_is_not_run():
    was_loaded(torch.float32), was_loaded(torch.float64)
    first, second = files()
    shutil.copy(first, second)
    assert {was_loaded(torch.float32), was_loaded(torch.float64)} == {False, True}


@pytest.mark.parametrize(
    ("ours", "numbas", "folder"),
    [
        ("", "", "home/torchnerv/kernels"),
        ("ours", "", "ours/kernels"),
        ("", "numbas", "numbas/torchnerv"),
        ("ours", "numbas", "ours/kernels"),
        (__file__, "numbas", "numbas/torchnerv"),  # unlike permissions, a file also stops root
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_folder(ours, numbas, folder, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", ours)
    monkeypatch.setenv("NUMBA_CACHE_DIR", numbas)
    assert [was_loaded(), was_loaded()] == [False, True]
    assert [file.parent for file in files()] == [Path(folder)]


def test_the_users_own_functions_stay_in_numbas_cache():
    was_loaded()
    assert Path(numba.njit(increment, cache=True).stats.cache_path).name == "__pycache__"


@pytest.mark.parametrize("folder", [__file__, "~no-such-user/cache"])
def test_an_unusable_folder_gives_one_warning(folder, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any([was_loaded(torch.float32), was_loaded(torch.float64)])
    assert ["Set TORCHNERV_CACHE" in str(warning.message) for warning in caught] == [True]
    assert not files()


def test_a_jitted_function_is_kept_for_each_signature_and_fingerprint():
    def loads(fingerprint):
        function = cached_njit(fingerprint)(increment)
        assert (function(1), function(0.5)) == (2, 1.5)
        return function.stats.cache_hits.total()

    assert [loads("a"), loads("a"), loads("b")] == [0, 2, 0]
    assert len(files("ours/kernels")) == 4


def test_an_edit_to_a_primitive_leaves_no_kernel_stale(monkeypatch):
    shutil.copytree(
        ROOT / "torchnerv/compiler/backends/cpu/primitives",
        "cpu",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.setattr(kernel, "__file__", "cpu/kernel.py")
    monkeypatch.setattr(kernel, "fingerprint", kernel.fingerprint.__wrapped__)
    assert [was_loaded(), was_loaded()] == [False, True]
    with Path("cpu/activations.py").open("a") as source:
        source.write("# An edit.\n")
    assert not was_loaded()


EVERY_KIND = """
import resource, warnings
resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
import torch
from tests.loops.cases import looped
from torchnerv.nn import GRU, Conv2d, pack_binary
warnings.simplefilter("always")
with torch.no_grad():
    gru, torchs, x = GRU(2, 3), torch.nn.GRU(2, 3), torch.ones(1, 1, 2)
    gru.load_state_dict(torchs.state_dict())
    torch.testing.assert_close(gru(x), torchs(x))
    conv, x = torch.nn.Sequential(Conv2d(8, 64, 3, binary=True)).eval(), torch.randn(1, 8, 5, 5)
    torch.testing.assert_close(pack_binary(conv)(x), conv(x))
    net = looped(lambda cell, x, h: x - h)
    assert net(torch.ones(2, 1, 3).double())[0]["h"][:, 0, 0].tolist() == [1, 0]
from torchnerv.compiler.backends.cpu.primitives import kernel, machine_code
print(kernel._callable.cache_info().currsize + len(machine_code._LOADED))
"""


def test_every_kind_of_kernel_runs_without_room(tmp_path):
    pytest.importorskip("resource")
    limited = {"TMPDIR": tmp_path, "NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": 1}
    result = python("-c", EVERY_KIND, **limited)
    assert int(result.stdout) >= 3
    assert result.stderr.count("Warning: ") == result.stderr.count("File too large") == 1
    assert not files()


def test_the_folder_is_bounded(monkeypatch):
    monkeypatch.setattr(cache_files, "MAX_BYTES", 2500)
    for age, name in enumerate(["used.o", "unused.nbc"]):
        cache_files.write(name, bytes(1000))
        os.utime(files()[-1] if age == 0 else files()[0], (age, age))
    (abandoned := files()[0].with_name("killed.partial")).touch()
    os.utime(abandoned, (0, 0))
    assert cache_files.read("used.o")
    cache_files.write("new.o", bytes(1000))
    assert [path.name for path in files()] == ["new.o", "used.o"]
