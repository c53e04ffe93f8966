"""Machine code on disk: where it goes, and what happens when it is damaged or cannot be kept."""

import os
import shutil
import warnings
from array import array
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.helpers import python
from torchnerv.compiler.backends.cpu.primitives import cache_files, machine_code
from torchnerv.compiler.backends.cpu.primitives.scalars import Int
from torchnerv.compiler.backends.cpu.primitives.vectors import store_number


def was_loaded(factor=3, sources=""):
    """Run a kernel as a new process would, and say whether its code came from a file."""
    written, words = [], array("q", [2, 0])

    def emit(address: Int):
        written.append(True)
        store_number(address + 8, (address.word(0) * factor).value)

    engine = machine_code._engine.__wrapped__()
    with patch.multiple(machine_code, _LOADED={}, _engine=lambda: engine):
        machine_code.native_function(f"times {factor} {sources}", emit)(words.buffer_info()[0])
    assert words[1] == 2 * factor
    return not written


def files(folder="."):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHNERV_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cache_files, "_warned", False)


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
    was_loaded(3), was_loaded(5)
    first, second = files()
    shutil.copy(first, second)
    assert {was_loaded(3), was_loaded(5)} == {False, True}


@pytest.mark.parametrize(
    ("named", "folder"), [("", "home/torchnerv/kernels"), ("ours", "ours/kernels")]
)
@pytest.mark.filterwarnings("error")
def test_the_folder(named, folder, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", named)
    assert [was_loaded(), was_loaded()] == [False, True]
    assert [file.parent for file in files()] == [Path(folder)]


@pytest.mark.parametrize("folder", [__file__, "~no-such-user/cache"])
def test_an_unusable_folder_gives_one_warning(folder, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any([was_loaded(3), was_loaded(5)])
    assert ["Set TORCHNERV_CACHE" in str(warning.message) for warning in caught] == [True]
    assert not files()


def test_an_edit_to_a_primitive_leaves_no_kernel_stale(monkeypatch):
    shutil.copytree(Path(machine_code.__file__).parent, "primitives")
    monkeypatch.setattr(machine_code, "__file__", "primitives/machine_code.py")

    def loads():
        return was_loaded(sources=machine_code.fingerprint.__wrapped__(Path("kernels")))

    assert [loads(), loads()] == [False, True]
    with Path("primitives/functions.py").open("a") as source:
        source.write("# An edit.\n")
    assert not loads()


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
from torchnerv.compiler.backends.cpu.primitives import machine_code
print(len(machine_code._LOADED))
"""


def test_every_kind_of_kernel_runs_without_room(tmp_path):
    pytest.importorskip("resource")
    limited = {"TMPDIR": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    result = python("-c", EVERY_KIND, **limited)
    assert int(result.stdout) >= 3
    assert result.stderr.count("Warning: ") == result.stderr.count("File too large") == 1
    assert not files()


def test_the_folder_is_bounded(monkeypatch):
    monkeypatch.setattr(cache_files, "MAX_BYTES", 2500)
    for age, name in enumerate(["used.o", "unused.o"]):
        cache_files.write(name, bytes(1000))
        os.utime(files()[-1] if age == 0 else files()[0], (age, age))
    (abandoned := files()[0].with_name("killed.partial")).touch()
    os.utime(abandoned, (0, 0))
    assert cache_files.read("used.o")
    cache_files.write("new.o", bytes(1000))
    assert [path.name for path in files()] == ["new.o", "used.o"]


def test_not_every_write_looks_at_all_files(monkeypatch):
    monkeypatch.setattr(cache_files, "MAX_BYTES", 640_000)
    with patch.object(cache_files, "_prune") as prune:
        for number in range(25):
            cache_files.write(f"{number}.o", bytes(1000))
    assert prune.call_count == 3
