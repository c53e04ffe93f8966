import gzip
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.speech import utterances, write_kaldi
from torchnerv.data import KaldiReader, open_table
from torchnerv.data.readers import kaldi as kaldi_reader
from torchnerv.data.readers import kaldi_index
from torchnerv.data.speech.survey import survey
from torchnerv.errors import UserError

kaldi = pytest.importorskip("kaldi_native_io")
FEATURES, LABELS = utterances(3)


def contents(reader):
    arrays = {key: block[reader.field] for key, block in zip(reader.keys, reader, strict=True)}
    assert [len(array) for array in arrays.values()] == reader.block_sizes.tolist()
    return arrays


def assert_holds(reader, expected):
    assert reader.keys == list(expected)
    np.testing.assert_equal(contents(reader), expected)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("kind", "decoded"), [("c1", "uc1"), ("c3", "uc3"), ("c5", "uc5"), ("t", "b")]
)
def test_real_archives_and_scripts(real_data, kind, decoded):
    folder = real_data / "speech" / "kaldi"
    expected = contents(KaldiReader(folder / f"feat?_{decoded}.ark"))
    assert [array.shape[1] for array in expected.values()] == [80] * 6
    for name in (f"feat_{kind}.scp", f"feat?_{kind}.ark"):
        reader = open_table(folder / name)
        assert reader.keys == list(expected)
        for key, array in contents(reader).items():
            assert_allclose(array, expected[key], rtol=1e-6 if kind == "t" else 0)  # seven digits
            assert_array_equal(
                reader.read_rows(reader.positions[key], 7, 20)["inputs"], array[7:20]
            )


@pytest.mark.real_data
@pytest.mark.parametrize("kind", ["b", "c1"])
def test_real_ranges(real_data, kind):
    folder = real_data / "speech" / "kaldi"
    script = (folder / f"feat_range_{kind}.scp").read_text().splitlines()
    whole, ranges = (KaldiReader(folder / f"feat_{r}{kind}.scp") for r in ("", "range_"))
    for line, part in zip(script, ranges, strict=True):
        first, last = map(int, line.rpartition("[")[2][:-1].split(":"))
        assert_allclose(part["inputs"], whole[line.split()[0]]["inputs"][first : last + 1], atol=0)


@pytest.mark.real_data
def test_real_alignments(real_data):
    folder = real_data / "speech" / "kaldi"
    lines = map(str.split, (folder / "ali_ascii.ark").read_text().splitlines())
    expected = {key: np.array(ids, np.int64) for key, *ids in lines}
    for name in ("ali.ark", "ali_ascii.ark"):
        assert_holds(open_table(folder / name, "targets"), expected)


def test_one_archive_of_every_kind_and_then_cut_short():
    matrix, parts, methods = FEATURES["u0"], {}, kaldi.CompressionMethod
    for key, writer, *method in (
        ("FM", kaldi.FloatMatrixWriter),
        ("DM", kaldi.DoubleMatrixWriter),
        ("CM", kaldi.CompressedMatrixWriter, methods.kSpeechFeature),
        ("CM2", kaldi.CompressedMatrixWriter, methods.kTwoByteAuto),
        ("CM3", kaldi.CompressedMatrixWriter, methods.kOneByteAuto),
    ):
        with writer("ark:part.ark") as output:
            output.write(key, matrix.astype("d" if key == "DM" else "f"), *method)
        parts[key] = Path("part.ark").read_bytes()
        assert parts[key].startswith(f"{key} \0B{key} ".encode())
    Path("mixed.ark").write_bytes(whole := b"".join(parts.values()))
    for array in contents(KaldiReader("mixed.ark")).values():
        assert array.dtype == np.float32
        assert_allclose(array, matrix, atol=0.03)
    for key, part in parts.items():
        for kept in (len(key) + 1, len(key) + 4, len(key) + 10, len(part) - 1):
            Path("mixed.ark").write_bytes(whole[: whole.index(part) + kept])
            with pytest.raises(UserError, match=rf"mixed\.ark: '{key}' is cut off"):
                KaldiReader("mixed.ark")


@pytest.mark.parametrize(
    ("writer", "method"),
    [
        *[
            (f"{kind}Writer", None)
            for kind in ("FloatMatrix", "DoubleMatrix", "FloatVector", "Int32Vector")
        ],
        *[
            ("CompressedMatrixWriter", m)
            for m in ("kSpeechFeature", "kTwoByteAuto", "kOneByteAuto")
        ],
    ],
)
def test_part_of_a_long_recording_is_decoded_alone(writer, method, monkeypatch):
    values = (
        np.random.default_rng(0)
        .normal(0, 100, (5000, 3))
        .astype("d" if "Double" in writer else "f")
    )
    values = values[:, 0].copy() if "Vector" in writer else values
    with getattr(kaldi, writer)("ark:long.ark") as output:
        given = values.astype(int).tolist() if "Int" in writer else values
        output.write("u", given, *[getattr(kaldi.CompressionMethod, method)] if method else [])
    reader, decode, sizes = KaldiReader("long.ark"), kaldi_reader._whole, []
    whole = reader[0]["inputs"]
    monkeypatch.setattr(
        kaldi_reader, "_whole", lambda *given: sizes.append(len(rows := decode(*given))) or rows
    )
    for start, stop in ((0, 1), (1234, 1300), (4990, 5000)):
        assert_array_equal(
            reader.read_rows(0, start, stop)["inputs"], whole[start:stop], strict=True
        )
    assert sizes == [1, 66, 10]


@pytest.mark.parametrize("options", ["ark", "ark,t"])
@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ("[3:5]", np.s_[3:6]),
        ("[3:5,1:2]", np.s_[3:6, 1:3]),
        ("[:,0:0]", np.s_[:, :1]),
        ("[18:21]", np.s_[18:20]),
    ],
)
def test_ranges_include_their_ends(options, bounds, expected):
    write_kaldi("a.ark", {"u": FEATURES["u0"]}, options)
    Path("part.scp").write_text(f"v a.ark:2{bounds}\n")
    assert_allclose(KaldiReader("part.scp")["v"]["inputs"], FEATURES["u0"][expected], rtol=1e-6)


def test_globs_of_gzipped_alignments():
    for job, (key, ids) in zip((1, 2, 10), LABELS.items(), strict=True):
        archive = Path(write_kaldi("job.ark", {key: ids}, "ark" if job > 1 else "ark,t"))
        Path(f"ali.{job}.gz").write_bytes(gzip.compress(archive.read_bytes().rstrip(b"\n")))
    assert_holds(open_table("ali.*.gz", "targets"), LABELS)
    Path("ali.2.gz").write_bytes(Path("ali.2.gz").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"ali\.2\.gz is cut off"):
        KaldiReader("ali.*.gz")


def test_text_as_people_save_it():
    Path("my feats.ark").write_bytes(
        b"\xef\xbb\xbfa  [\r\n 1 2\r\n 3 4 ]\r\n\r\nb\t[\r\n 5 6 ]\r\ne [ ]"
    )
    assert {k: v.tolist() for k, v in contents(KaldiReader("my feats.ark")).items()} == {
        "a": [[1, 2], [3, 4]],
        "b": [[5, 6]],
        "e": [],
    }
    Path("data").mkdir()
    write_kaldi("data/é.ark", FEATURES)
    script = Path("data/é.scp").read_text("utf-8").replace("data/", "").replace(" ", "\t ")
    Path("data/FEATS.SCP").write_text(f"\n{script}\n", "utf-8-sig", newline="\r\n")
    assert_holds(open_table("data/FEATS.SCP"), FEATURES)
    assert_holds(open_table("scp,p:data/é.scp"), FEATURES)


def test_pipes_run_only_when_switched_on():
    write_kaldi("a.ark", {"u": FEATURES["u0"]})
    Path("p.scp").write_text("u echo ran >> log; tail -c +3 a.ark |\n")
    for path in ("p.scp", "ark:echo ran >> log; cat a.ark |"):
        with pytest.raises(UserError, match=r"is a shell command.*allow_pipes"):
            open_table(path)
        assert not Path("log").exists()
        for _ in range(2):
            assert_holds(open_table(path, allow_pipes=True), {"u": FEATURES["u0"]})
        assert Path("log").read_text() == "ran\n" * 2
        Path("log").unlink()
        with pytest.raises(UserError, match="is a shell command"):
            open_table(path)
    with pytest.raises(UserError, match="ended with status 3"):
        KaldiReader("ark:exit 3 |", allow_pipes=True)


@pytest.mark.parametrize("path", ["p.scp", "ark:cat a.ark |"])
def test_a_pipe_gives_its_inputs_new_features_and_statistics(path):
    Path("p.scp").write_text("u tail -c +3 a.ark |\n")
    readers = []
    for value in (0, 8, 8):
        rows = np.array([[1], [2], [value], [1]], "f")  # the size and the first row stay
        write_kaldi("a.ark", {"u": rows})
        readers.append(reader := KaldiReader(path, allow_pipes=True))
        assert_holds(reader, {"u": rows})
        assert survey(reader, None, None).statistics[0, 0] == rows.mean()
    assert readers[0]["u"]["inputs"][2] == 0
    assert readers[0].files != readers[1].files == readers[2].files


def test_a_file_name_is_never_a_command():
    Path(write_kaldi("a.ark", FEATURES)).rename("touch made |")
    assert_holds(KaldiReader(Path("touch made |")), FEATURES)
    assert not Path("made").exists()


def test_utt2num_frames_spares_the_headers_and_is_checked(monkeypatch):
    write_kaldi("feats.ark", FEATURES)
    Path("utt2num_frames").write_text("u0 20\nu1 24\nu2 30\n")
    monkeypatch.delattr(kaldi_index, "read_header")
    reader = KaldiReader("feats.scp")
    assert_array_equal(reader["u0"]["inputs"], FEATURES["u0"])
    with pytest.raises(UserError, match="'u1' has 25 rows, not 24: utt2num_frames is out of date"):
        reader["u1"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.scp", "u0 missing.ark:3", "line 1: there is no file missing.ark"),
        ("b.scp", "u0 a.ark:3\nu1", "line 2: expected KEY FILE:OFFSET"),
        ("b.scp", "u0 a.ark:3\nu0 a.ark:3", "the key 'u0' 2 times"),
        ("b.scp", "u0 a.ark:999999", "'u0' is cut off"),
        ("b.scp", "u0 a.ark:4", "where Kaldi has numbers"),
        ("b.scp", "u0 a.ark:3[5:3]", "runs backwards"),
        ("b.scp", "u0 a.ark:3[0:30]", "has 20 rows of 4, and its range goes beyond"),
        ("b.scp", "u0 a.ark:3[0:3,2:4]", "its range goes beyond"),
        ("b.scp", "", "has no utterances"),
        ("b.ark", "u [\n 1 2\n 3", "'u' is cut off"),
        ("b.ark", "u [\n 1 2\n 3 ]", "'u' cannot be decoded"),
        ("b.ark", "u hello world", "'u' has 'hello' where Kaldi has numbers"),
        ("b.ark", "1 2 3\r2 4 5", "bare carriage return"),
        ("b.ark", "u RIFF1234WAVE", "'u' is audio"),
        ("b.ark", "\0\1\2", "is no Kaldi archive"),
    ],
)
def test_mistakes(name, text, message):
    write_kaldi("a.ark", FEATURES)
    Path(name).write_text(text)
    with pytest.raises(UserError, match=message):
        list(KaldiReader(name))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "kaldi_native_io", None)
    with pytest.raises(UserError, match=r"torchnerv\[kaldi\]"):
        KaldiReader("a.ark")
