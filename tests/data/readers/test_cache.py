import errno
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from torchnerv.data.readers import cache, kaldi
from torchnerv.data.readers.cache import prepared
from torchnerv.errors import UserError

FEATURES = bytes(range(1, 256)) * 40
DAMAGE = {
    "emptied": lambda stored: b"",
    "cut": lambda stored: stored[: len(stored) // 2],
    "zeroed": lambda stored: bytes(len(stored)),
    "a hole": lambda stored: stored[: (at := len(stored) // 2)] + bytes(9) + stored[at + 9 :],
}


@pytest.fixture(autouse=True)
def _cache_here(_own_cache, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", "cache")


def test_one_of_many_prepares_and_a_change_prepares_again():
    calls, file = [], Path("data")

    def value(settings=None):
        def prepare(folder):
            calls.append(folder)
            time.sleep(0.1)
            return {"value": len(calls)}

        return int(prepared("test", settings, [file], prepare)[0]["value"])

    file.write_text("a")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(value, [None] * 4)) == [1] * 4
    assert value("other") == 2
    file.write_text("ab")
    assert (value(), value()) == (3, 3)


def test_an_interrupted_preparation_leaves_no_entry():
    def interrupted(folder):
        (folder / "features").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepared("test", None, [], interrupted)
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]
    _, folder = prepared("test", None, [], lambda folder: {"value": 1})
    folder.rename(folder.with_suffix(".partial"))  # as if killed just before the end
    assert prepared("test", None, [], lambda folder: {"value": 2})[0]["value"] == 2


def test_a_cache_that_cannot_be_written_is_named():
    Path("cache").touch()
    with pytest.raises(UserError, match="set TORCHNERV_CACHE"):
        prepared("test", None, [], lambda folder: {})


def counted_entry(calls):
    def prepare(folder):
        calls.append(folder)
        (folder / "features").write_bytes(FEATURES)
        return {"rows": np.arange(3000)}

    arrays, folder = prepared("test", None, [], prepare)
    assert arrays["rows"].tolist() == list(range(3000))
    assert (folder / "features").read_bytes() == FEATURES
    return folder


@pytest.mark.parametrize("name", ["index.npz", "features", "checksums.json"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_prepared_again_once(name, damage):
    file = counted_entry(calls := []) / name
    file.write_bytes(damage(file.read_bytes()))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(counted_entry, [calls] * 3))
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["index.npz", "features"])
def test_an_entry_that_lost_a_file_is_prepared_again(name):
    (counted_entry(calls := []) / name).unlink()
    counted_entry(calls)
    assert len(calls) == 2


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_an_entry_without_checksums_serves_until_its_index_is_damaged(damage):
    folder = counted_entry(calls := [])
    (folder / "checksums.json").unlink()
    counted_entry(calls)
    assert len(calls) == 1
    (folder / "index.npz").write_bytes(damage((folder / "index.npz").read_bytes()))
    counted_entry(calls)
    assert len(calls) == 2


@pytest.mark.parametrize("lost", [slice(0, 1), slice(3000, 6000), slice(-1, None)])
def test_a_large_file_is_checked_from_end_to_end(lost, monkeypatch):
    monkeypatch.setattr(cache, "_BLOCK_BYTES", 4)
    damaged = bytearray(FEATURES)
    damaged[lost] = bytes(len(damaged[lost]))
    (counted_entry(calls := []) / "features").write_bytes(damaged)
    counted_entry(calls)
    assert len(calls) == 2


def test_a_full_disk_is_named_and_leaves_no_entry():
    def full(folder):
        (folder / "features").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"No space left on device.*set TORCHNERV_CACHE"):
        prepared("test", None, [], full)
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]


def test_kaldi_rows_are_read_without_a_temporary_file(monkeypatch):
    pytest.importorskip("kaldi_native_io")
    rows = np.arange(4000, dtype=np.float32).reshape(-1, 2)
    kaldi.write_archive(Path("a.ark"), [("u", rows)])
    monkeypatch.setattr(tempfile, "tempdir", "a.ark")
    kaldi._warn_of_no_room.cache_clear()
    with pytest.warns(UserWarning, match="Set TMPDIR") as caught:
        found = [kaldi.KaldiReader("a.ark").read_rows(0, i, i + 2)["inputs"] for i in (5, 900)]
    np.testing.assert_equal(found, [rows[5:7], rows[900:902]])
    assert len(caught) == 1
