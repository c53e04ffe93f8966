from pathlib import Path

import numpy as np
import pytest

from torchnerv.data import JoinedReader, LabelReader, NumpyReader
from torchnerv.errors import UserError


def joined(labels, **options):
    np.savez("x", a=np.arange(100), b=np.arange(50))
    np.savez("y", **{key: -np.arange(size) for key, size in labels.items()})
    return JoinedReader(NumpyReader("x.npz"), NumpyReader("y.npz", "targets"), **options)


@pytest.mark.parametrize(("labels", "kept"), [(100, 100), (97, 97), (103, 100)])
def test_joins_by_key_and_trims_within_the_tolerance(labels, kept):
    reader = joined({"unused": 5, "b": 50, "a": labels}, tolerance=3)
    assert (reader.keys, reader.block_sizes.tolist()) == (["a", "b"], [kept, 50])
    assert reader.trimmed == (labels != 100)
    np.testing.assert_equal(reader["a"], {"inputs": np.arange(kept), "targets": -np.arange(kept)})


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        ({"a": 97, "b": 50}, "'a' has 100 frames, and 97 rows in y.npz"),
        ({"a": 1, "b": 50}, "'a' has 100 frames, and 1 rows in y.npz"),
        ({"b": 50}, "'a' has 100 frames, and is missing from y.npz"),
    ],
)
def test_a_mismatch_is_an_error_or_a_counted_skip(labels, reason):
    with pytest.raises(UserError, match=f"{reason}. 1 of 2 utterances"):
        joined(labels, tolerance=2)
    with pytest.warns(UserWarning, match=f"skipped 1 of 2 utterances.*{reason}"):
        reader = joined(labels, tolerance=2, on_mismatch="skip")
    assert (reader.keys, reader.skipped) == (["b"], {"a": reason})


def test_skipping_everything_is_an_error():
    with pytest.raises(UserError, match="share no key: one has 'a', and the other 'A'"):
        joined({"A": 100}, on_mismatch="skip")
    with pytest.raises(UserError, match="2 of 2 utterances"):
        joined({"a": 5, "b": 5}, on_mismatch="skip")


def test_one_label_is_repeated_for_its_utterance():
    Path("utt2lang").write_text("b\tfr\r\n\r\na en\r\n", "utf-8-sig")
    reader = JoinedReader(joined({"a": 100, "b": 50}), LabelReader("utt2lang", "language"))
    assert (reader.classes, reader["b"]["language"].tolist()) == (["en", "fr"], [1] * 50)
    with pytest.raises(UserError, match="two readers have a field 'targets'"):
        JoinedReader(reader, LabelReader("utt2lang"))[0]
    for text, message in (
        ("a en\na fr", "line 2: 'a' is 'en' already"),
        ("a", "expected KEY NAME"),
    ):
        Path("utt2lang").write_text(text)
        with pytest.raises(UserError, match=message):
            LabelReader("utt2lang")
