import gzip
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.speech import utterances, write_htk
from torchnerv.data import HtkReader, MlfReader, open_table
from torchnerv.errors import UserError

FEATURES, _ = utterances(2)


@pytest.mark.real_data
def test_real_features_equal_kaldis_reading(real_data):
    kaldi = pytest.importorskip("kaldi_native_io")
    for name, width in (("test.wav.fbank_htk.1", 23), ("test.wav.fea_htk.1", 39)):
        file = real_data / "speech" / "htk" / name
        Path("a.scp").write_text(f"u {file}\n")
        with kaldi.table_types.SequentialHtkMatrixReader("scp:a.scp") as library:
            (expected,) = [matrix.copy() for _, (matrix, _) in library]
        assert expected.shape == (142, width)
        assert_array_equal(open_table(file)[0]["inputs"], expected)


@pytest.mark.real_data
def test_real_compressed_features_have_their_own_deltas(real_data):
    """HTK computed the deltas before compressing each column with its own scale and offset."""
    reader = open_table(real_data / "speech" / "htk" / "*.mfc")
    assert (reader.keys, reader.block_sizes.tolist()) == (["s1", "s2"], [181, 87])
    for index, block in enumerate(reader):
        rows = block["inputs"]
        assert (rows.dtype, rows.shape[1]) == (np.float32, 39)
        deltas = (rows[3:-1] - rows[1:-3] + 2 * (rows[4:] - rows[:-4])) / 10
        assert_allclose(rows[2:-2, 13:], deltas[:, :26], atol=1e-3)
        assert_array_equal(reader.read_rows(index, 3, 6)["inputs"], rows[3:6])
    damaged = bytearray((real_data / "speech" / "htk" / "s1.mfc").read_bytes())
    damaged[5000] ^= 1
    Path("damaged.mfc").write_bytes(damaged)
    with pytest.raises(UserError, match=r"damaged\.mfc is damaged: its checksum"):
        HtkReader("damaged.mfc")[0]


@pytest.mark.real_data
def test_real_label_files(real_data):
    reader = open_table(real_data / "speech" / "htk" / "recout.mlf", "targets")
    no, thats, all_ = map(reader.classes.index, ("NO", "THATS", "ALL"))
    assert (
        reader["test1"]["targets"].tolist() == [-100] * 9 + [no] * 69 + [thats] * 44 + [all_] * 33
    )
    with pytest.raises(UserError, match=r"aligned\.mlf, line 3: 'sil' has no times"):
        MlfReader(real_data / "speech" / "htk" / "aligned.mlf")


def test_scripts():
    Path("my data").mkdir()
    write_htk("my data/a.fea", rows := FEATURES["u0"], period=50_000)
    lines = ["my data\\a.fea", "", "u=my data/a.fea[3,5]", '"spk/v.mfc=my data/a.fea[0,0]" ']
    Path("train.scp").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    reader = open_table("train.scp")
    assert (reader.keys, reader.frame_period) == (["a", "u", "v"], 50_000)
    np.testing.assert_equal([block["inputs"] for block in reader], [rows, rows[3:6], rows[:1]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("u=a.fea[3,20]", "the range of 'u' is not within the 20 frames"),
        ("u=a.fea[3,2]", "the range of 'u'"),
        ("cut.fea", r"cut\.fea is cut off"),
        ("b.fea", "line 1: there is no file b.fea"),
        ("a.fea\na.fea", "the key 'a' 2 times"),
    ],
)
def test_bad_scripts(line, message):
    write_htk("a.fea", FEATURES["u0"])
    Path("cut.fea").write_bytes(Path("a.fea").read_bytes()[:-1])
    Path("train.scp").write_text(line)
    with pytest.raises(UserError, match=message):
        open_table("train.scp")


def test_labels_by_frame_and_by_utterance():
    text = """#!MLF!#
        "*/a.lab"
        0 199999 s10 -3.5 phone
        199999 199999 sp

        300000 400000 2
        ///
        0 400000 other
        .
        "C:\\data\\b.rec"
        0\t100000\t10
        ."""
    Path("a.mlf.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")))
    reader = open_table("a.mlf.gz", "targets")
    assert (reader.keys, reader.classes) == (["a", "b"], ["2", "10", "s10"])
    assert [block["targets"].tolist() for block in reader] == [[2, 2, -100, 0], [1]]
    assert MlfReader("a.mlf.gz", frame_period=50_000).block_sizes.tolist() == [8, 2]
    Path("words.mlf").write_text('#!MLF!#\n"*/a.lab"\nyes\n.\n"*/b.lab"\nno\n.\n')
    assert [block["targets"].tolist() for block in MlfReader("words.mlf")] == [[1], [0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"*/a.lab"\n0 100000 x', "is cut off: 'a'"),
        ('"*/a.lab"\n0 300000 x\n100000 400000 y\n.', "line 4: its times overlap"),
        ('"*/a.lab"\n0.0 0.3 x\n.', "line 3: '0.0' has no times"),
        ('"*/one.*.lab"\none\n.', "line 2: expected one utterance's name"),
        ('"*" -> "/labels"', "line 2: expected one utterance's name"),
    ],
)
def test_bad_labels(text, message):
    Path("a.mlf").write_text(f"#!MLF!#\n{text}\n")
    with pytest.raises(UserError, match=message):
        MlfReader("a.mlf")
