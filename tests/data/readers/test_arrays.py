import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from torchnerv.data import NumpyReader
from torchnerv.errors import UserError

ARRAYS = {
    "a1": np.arange(12, dtype=np.float16).reshape(4, 3),
    "a2": np.asfortranarray(np.arange(24, dtype=">i4").reshape(4, 3, 2)),
    "a10": np.array(7),
    "b": np.zeros((0, 3)),
}


@pytest.mark.parametrize("save", [None, np.savez, np.savez_compressed])
def test_arrays_keep_their_values_and_dtype(save):
    if save:
        save("all.npz", **ARRAYS)
    else:
        for key, array in ARRAYS.items():
            np.save(key, array)
    reader = pickle.loads(pickle.dumps(NumpyReader("*.np?")))
    assert (reader.keys, reader.block_sizes.tolist()) == (list(ARRAYS), [4, 4, 1, 0])
    for key, array in ARRAYS.items():
        assert_array_equal(reader[key]["inputs"], np.atleast_1d(array), strict=True)
    assert_array_equal(reader[1:].read_rows(0, 1, 3)["inputs"], ARRAYS["a2"][1:3])


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_large_files_are_mapped(name):
    (np.save if name == "a.npy" else np.savez)(name, np.zeros(2**20, np.uint8))
    rows = NumpyReader(name)[0]["inputs"]
    with Path(name).open("r+b") as file:
        file.seek(5000)
        file.write(b"\7")
    assert rows.sum() == 7


def test_shards_with_an_array_for_each_field():
    for i in range(2):
        np.savez(f"shard{i}", x=np.full((3, 2), i), y=np.arange(3))
    reader = NumpyReader("shard*.npz", "features", array="x")
    assert reader["shard1"]["features"].tolist() == [[1, 1]] * 3
    with pytest.raises(UserError, match="the key 'x' 2 times"):
        NumpyReader("shard*.npz")
    with pytest.raises(UserError, match=r"no array 'z', but \['x', 'y'\]"):
        NumpyReader("shard*.npz", array="z")


def test_bad_files():
    np.save("objects", np.array([{}]))
    for name, save in (("cut.npy", np.save), ("cut.npz", np.savez)):
        save(name, np.zeros(100))
        Path(name).write_bytes(Path(name).read_bytes()[:-8])
    for name, message in (
        ("objects.npy", "holds object"),
        ("cut.npy", "is cut off"),
        ("cut.npz", "is cut off"),
        ("none*.npy", "there is no file none"),
        (".", "but a folder"),
    ):
        with pytest.raises(UserError, match=message):
            NumpyReader(name)


def test_a_file_that_is_written_anew_is_not_read_by_its_old_shape(tmp_path):
    np.save(file := tmp_path / "rows.npy", np.zeros((4, 2)))
    reader = NumpyReader(file)
    np.save(file, np.ones((6, 3)))
    with pytest.raises(UserError, match="has changed while it was in use"):
        reader[0]
    assert NumpyReader(file)[0]["inputs"].shape == (6, 3)
