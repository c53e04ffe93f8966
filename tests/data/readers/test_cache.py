import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torchnerv.data.readers.cache import prepared
from torchnerv.errors import UserError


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
