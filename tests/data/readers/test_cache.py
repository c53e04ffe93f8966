import copy
import errno
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.speech import write_recordings, write_wave
from torchnerv.data import AudioReader
from torchnerv.data.readers import cache, eviction, kaldi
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


def test_a_file_that_is_replaced_with_its_size_and_time_is_read_again():
    file = Path("data")
    for text in "ab":
        time.sleep(0.02)  # a file's times move in ticks
        file.write_text(text)
        os.utime(file, (0, 0))
        assert prepared("test", None, [file], lambda _: {"t": file.read_text()})[0]["t"] == text


def test_changed_recordings_leave_one_copy_beside_those_in_use():
    manifest = write_recordings()
    in_use = copy.deepcopy(AudioReader(manifest))
    expected = in_use[0]
    for i in range(5):
        write_wave("audio/low0.wav", 300, 2000 + i)
        AudioReader(manifest)
    assert len(list(Path("cache").glob("fbank-*/features"))) == 2
    np.testing.assert_equal(in_use[0], expected)
    del in_use
    prepared("test", None, [], lambda folder: {})
    assert len(list(Path("cache").glob("fbank-*/features"))) == 1


def test_past_the_limit_the_entries_unused_for_longest_go(monkeypatch):
    monkeypatch.setattr(eviction, "MAX_BYTES", 35_000)

    def use(name, size=10_000):
        def prepare(folder):
            (folder / "features").write_bytes(bytes(size))
            return {}

        time.sleep(0.02)
        prepared(name, None, [], prepare)
        return "".join(sorted(f.parent.name[0] for f in Path("cache").glob("*/features")))

    for folder in ("cache/kernels", "cache/mine.partial", f"cache/killed-{'0' * 32}.partial"):
        Path(folder).mkdir(parents=True)
    assert [use(name) for name in "abcad"] == ["a", "ab", "abc", "abc", "acd"]
    assert [use("e", 100_000), use("f")] == ["acde", "acdef"]  # a large one widens the limit
    assert [use("g", 100_000), use("h")] == ["fg", "fgh"]
    assert Path("cache/kernels").exists()
    assert list(Path("cache").glob("*.partial")) == [Path("cache/mine.partial")]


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


@pytest.mark.parametrize("name", ["index.npz", "features", "checksums.json"])
def test_an_entry_that_lost_a_file_is_prepared_again(name):
    (counted_entry(calls := []) / name).unlink()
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
