"""JSON Lines and wav.scp, against the same recordings in a CSV manifest."""

import csv
import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.speech import write_recordings, write_wave
from torchnerv.data import AudioReader, KaldiReader, SpeechDataModule, open_table
from torchnerv.data.readers.kaldi import write_archive
from torchnerv.data.readers.manifest import read_manifest
from torchnerv.errors import UserError

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("kaldi_native_io")

PATHS = ["data/a b.wav", "data/c.wav"]


@pytest.fixture(autouse=True)
def _recordings(_in_an_empty_folder):
    Path("data").mkdir()
    write_wave("data/a b.wav", 500, 8000)
    write_wave("data/c.wav", 900, 4000)


def write_json(path, *rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def features(table):
    return [block["inputs"] for block in table]


def cut(*bounds):
    """Return the features of parts of `a b.wav`, each saved as a file of its own."""
    samples, rate = soundfile.read("data/a b.wav", dtype="int16")
    for i, (start, stop) in enumerate(bounds):
        soundfile.write(f"{i}.wav", samples[start:stop], rate)
    Path("cut.csv").write_text("path\n" + "".join(f"{i}.wav\n" for i in range(len(bounds))))
    return features(AudioReader("cut.csv"))


def test_all_three_formats_give_the_same_data():
    rows = read_manifest(write_recordings())
    fields = [{"audio_filepath": r.key, "label": r.label, "split": r.split} for r in rows]
    for split in ("train", "val"):
        Path(split).mkdir()
        lines = [f"{r.file.stem} {r.key}\n" for r in rows if r.split == split]
        Path(split, "wav.scp").write_text("".join(lines))
    Path("text").write_text("".join(f"{r.file.stem} {r.label}\n" for r in rows))
    expected = SpeechDataModule("manifest.csv")
    for data in (
        SpeechDataModule(write_json("m.jsonl", *fields)),
        SpeechDataModule("train/wav.scp", "text", "scp:val/wav.scp"),
    ):
        assert data.facts.classes == ["high", "low", "mid"]
        np.testing.assert_equal(list(data.train), list(expected.train))
        np.testing.assert_equal(list(data.val), list(expected.val))
    with pytest.raises(UserError, match=r"wav\.scp has no labels: .* set data\.labels"):
        SpeechDataModule("train/wav.scp")
    more = write_json("more.json", *({"path": p, "label": "low"} for p in PATHS))
    assert SpeechDataModule(["m.jsonl", more]).train.keys == expected.train.keys + PATHS


@pytest.mark.parametrize(
    ("name", "encoding"), [("m.json", "utf-8-sig"), ("M.JSONL", "utf-16"), ("m.ndjson.gz", "utf-8")]
)
def test_json_lines_as_people_save_them(name, encoding):
    text = (
        '{"audio_filepath": "a b.wav", "duration": 1.0, "text": "é", "label": 1, "split": "Train"}'
        "\r\n\r\n\t"
        '{"Path":"..\\\\data\\\\c.wav","offset":null,"label":1.0,"split":"dev","x":[{}]} \r\n'
    ).encode(encoding)
    Path("data", name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    table = open_table(f"data/{name}", encoding=encoding)
    assert (table.keys, table.block_sizes.tolist()) == (["a b.wav", "../data/c.wav"], [98, 48])
    assert table.splits == {"train": [0], "val": [1]}
    assert open_table(f"data/{name}", "targets", encoding=encoding).classes == ["1"]


@pytest.mark.parametrize(
    ("value", "label"),
    [(0, "0"), (False, "false"), (2.5, "2.5"), (" no ", "no"), (None, None), (np.nan, None)],
)
def test_json_labels(value, label):
    assert read_manifest(write_json("m.json", {"path": PATHS[0], "label": value}))[0].label == label


def test_all_relative_paths_of_json_lines_start_from_one_folder():
    assert len(open_table(write_json("data/m.json", *({"path": p} for p in PATHS)))) == 2
    with pytest.raises(UserError, match="line 2: there is no file"):
        open_table(write_json("data/m.json", {"path": "c.wav"}, {"path": PATHS[0]}))


def test_offsets_and_durations_pick_the_samples():
    times = [{"duration": 0.3}, {"offset": 0.25, "duration": "0.5"}, {"offset": 0.6}]
    times += [{"offset": 0.7, "duration": 0.4}]
    table = open_table(write_json("m.json", *({"path": PATHS[0]} | time for time in times)))
    assert table.keys == [PATHS[0] + end for end in ("", "@0.25", "@0.6", "@0.7")]
    np.testing.assert_equal(
        features(table), cut((0, 2400), (2000, 6000), (4800, None), (5600, None))
    )
    for time, bounds in [
        ({"duration": 0}, (0, None)),
        ({"duration": 9}, (0, None)),
        ({"offset": 0.1, "duration": 0.5}, (800, 4800)),
        ({"offset": 0.2, "duration": 0.5}, (1600, 5600)),  # the cache must not serve the last one
    ]:
        table = open_table(write_json("m.json", {"path": PATHS[0]} | time))
        np.testing.assert_equal(features(table), cut(bounds))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'path': 'c.wav'}", "column 2 is not JSON"),
        ('{"path": "c.wav"},', "column 18 is not JSON"),
        ('[{"path": "c.wav"}]', "is not an object"),
        ('{"file": "c.wav"}', "has no field audio_filepath or path"),
        ('{"path": "c.wav", "audio_filepath": "d.wav"}', "audio_filepath and path differ"),
        ('{"path": ["c.wav"]}', "path must be one value"),
        ('{"path": "new\\name.wav"}', "there is no file"),
        ('{"path": "m.json"}', "cannot be read as audio"),
        ('{"path": "a b.wav"}', "the key 'a b.wav' 2 times"),
        ('{"path": "c.wav", "label": [1, 2]}', "label must be one value"),
        ('{"path": "c.wav", "label": 1, "label": 2}', "two fields named label"),
        ('{"path": "c.wav", "split": "tarin"}', "split is 'tarin'"),
        ('{"path": "c.wav", "split": "val"}', "either every line has a split"),
        ('{"path": "c.wav", "offset": -1}', "offset is -1, not a number of seconds"),
        ('{"path": "c.wav", "duration": "0:01"}', "duration is '0:01'"),
        ('{"path": "c.wav", "offset": 0.1, "duration": 0}', "duration is 0"),
        ('{"path": "c.wav", "offset": 0.5}', "from 0.5 s passes the end"),
        ('{"path": "c.wav", "offset": 0.1, "duration": 300}', "to 300.1 s passes the end"),
        ('{"path": "c.wav", "start_sample": 800}', "start_sample is not in seconds"),
        ('{"path": "c.wav", "channel": 0}', "the field channel is not supported"),
    ],
)
def test_bad_json_lines(line, message):
    Path("data/m.json").write_text('{"path": "a b.wav"}\n\n' + line)
    with pytest.raises(UserError, match=rf"^.*m\.json, line 3\b.*{message}.*$"):
        open_table("data/m.json")


def test_two_labels_for_one_recording_are_refused():
    write_json("m.json", *({"path": PATHS[0], "label": label} for label in "ab"))
    with pytest.raises(UserError, match=r"line 2: .* has the label 'a' already"):
        open_table("m.json", "targets")


@pytest.mark.parametrize(
    "text",
    [
        "path,offset,duration\nF,0,0.3\nF,0.25,0.5\nF,0.6,",
        "path,start,length\nF,0,0.3\nF,0.25,0.5\nF,0.6,",
        "path,clip_start,clip_end\nF,0,0.3\nF,0.25,0.75\nF,0.6,",
        "path,start_timestamp_us,finish\nF,0,0.3\nF,250000,0.75\nF,600000,",
        "path,start,end,clip_start,length\nF,0,0.3,70,9\nF,0.25,0.75,70,9\nF,0.6,-1,70,9",
        "path,start,end\nF,,0.3\nF,0.25,0.75\nF,0.6,-1",
        "path,begin,stop,duration\nF,0,0.3,0.3\nF,0.25,0.75,0.5\nF,0.6,1.2,0.6",
        "Path;Start Time (s);End Time (s)\nF;0;0,3\nF;0,25;0,75\nF;0,6;1",
        "path,start_ms,duration_ms\nF,0,300\nF,250,500\nF,600,400",
        "path\tonset\toffset\nF\t0\t0.3\nF\t0.25\t0.75\nF\t0.6\t1",
        "path,startTime,endTime\nF,0:00:00,0:00.3\nF,00:00:00.250,0:00.75\nF,0:00.6,0:00:01",
    ],
)
def test_segments_under_any_of_their_names_in_csv_and_json_lines(text):
    Path("m.csv").write_text(text := text.replace("F", PATHS[0]))
    separator = re.search("[,;\t]", text)[0]
    rows = csv.DictReader(re.sub(r"(?<=;0),", ".", text).splitlines(), delimiter=separator)
    for table in (open_table("m.csv"), open_table(write_json("m.json", *rows))):
        assert table.keys == [PATHS[0] + end for end in ("", "@0.25", "@0.6")]
        np.testing.assert_equal(features(table), cut((0, 2400), (2000, 6000), (4800, None)))


@pytest.mark.parametrize(
    ("cell", "stop"), [("0.25", 2000), ("0.9", None), ("0.90", 7200), ("1 s", None), ("9", None)]
)
def test_a_lone_duration_in_csv_cuts_unless_it_is_the_files_own(cell, stop):
    write_wave(PATHS[0], 500, 7500)
    Path("m.csv").write_text(f"path,duration\n{PATHS[0]},{cell}")
    np.testing.assert_equal(features(open_table("m.csv")), cut((0, stop)))


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("start;stop", "0;4000", "to 4000 s passes the end.*Times are in seconds"),
        ("offset;duration", "0;400", "to 400 s passes the end"),
        ("start;stop;duration", "0;4000;0.5", "is not the duration"),
        ("start;end", "0.3;0.2", "is not after the start"),
        ("start;offset", "0.1;0.3", "start and offset give two starts"),
        ("start;end", "0;1,250", "may be a fraction or thousands"),
        ("start;end", "0,5;1.250", "may be a fraction or thousands"),
        ("start_frame;end_frame", "1;20", "is not in seconds"),
        ("start", "1e300", "passes the end"),
        ("channel", "1", "the column channel is not supported"),
    ],
)
def test_times_and_channels_in_csv_that_cannot_be_followed(columns, cells, message):
    write_wave("two.wav", 500, 4000, channels=2)
    Path("m.csv").write_text(f"path;{columns}\ntwo.wav;{cells}")
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        open_table("m.csv")


def test_labels_that_differ_only_in_case_must_be_named_as_classes():
    manifest = write_recordings()
    manifest.write_text(manifest.read_text().replace("0.wav,low", "0.wav,Low"))
    with pytest.raises(UserError, match=r"'Low' and 'low': spell them alike, or .* data\.classes"):
        SpeechDataModule(manifest)
    data = SpeechDataModule(manifest, classes=["Low", "low", "mid", "high"])
    assert data.facts.class_counts[0] == 16


def test_overlapping_windows_are_held_out_together():
    def validated_and_trained(hop):
        rows = [f"{path},{i * hop:g},0.1,{i % 2}" for path in PATHS for i in range(4)]
        Path("m.csv").write_text("\n".join(["path,offset,duration,label", *rows]))
        data = SpeechDataModule("m.csv", val_fraction=0.4)
        return [{key.partition("@")[0] for key in part.keys} for part in (data.val, data.train)]

    assert sorted(map(sorted, validated_and_trained(0.05))) == [[path] for path in PATHS]
    assert set.intersection(*validated_and_trained(0.09))


def test_whole_numbers_with_a_point_are_the_same_labels():
    text = write_recordings().read_text()
    text = text.replace(",low,", ",2.0,").replace(",mid,", ",10.0,").replace(",high,", ",0.0,")
    Path("m.csv").write_text(text)
    counts = SpeechDataModule("m.csv", num_classes=11).facts.class_counts
    assert counts.nonzero()[:, 0].tolist() == [0, 2, 10]
    Path("m.csv").write_text(text.replace(",2.0,", ",2,", 1))
    with pytest.raises(UserError, match=r"'2' and '2\.0': spell them alike"):
        SpeechDataModule("m.csv")


@pytest.mark.parametrize("name", ["wav.scp", "train.scp", "feats.scp"])
def test_a_wav_scp_as_people_save_it(name):
    Path("data/c.wav").rename("data/no suffix")
    text = f"\r\nu2\tno suffix \r\n\r\n u1   data/a b.wav\r\nu3 {Path(PATHS[0]).absolute()}"
    Path("data", name).write_bytes(text.encode("utf-8-sig"))
    table = open_table(f"data/{name}")
    assert (table.keys, table.block_sizes.tolist()) == (["u2", "u1", "u3"], [48, 98, 98])


@pytest.mark.parametrize("name", ["feats.scp", "wav.scp"])
def test_a_script_of_features_is_not_audio(name):
    write_archive(Path("a.wav.ark"), [("u", np.ones((2, 3)))])
    Path(name).write_text("u a.wav.ark:2\n")
    assert open_table(name)["u"]["inputs"].tolist() == [[1] * 3] * 2
    Path(name).write_text("u a.wav.ark:2[1:1]\n")
    assert open_table(name)["u"]["inputs"].tolist() == [[1] * 3]


@pytest.mark.parametrize("read", [open_table, KaldiReader])
@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("wav.scp", "u touch ran |", 1),
        ("wav.1.scp", "u touch ran|\r\n", 1),
        ("wav.scp", "a data/c.wav\nu | touch ran", 2),
        ("list.scp", "u touch ran |\na data/c.wav", 1),
    ],
)
def test_a_command_in_a_wav_scp_is_never_run(read, allowed, name, text, line):
    Path(name).write_text(text)
    for path in (name, f"scp:{name}"):
        with pytest.raises(UserError, match=f"{name}, line {line} is a shell command.*never run"):
            read(path, allow_pipes=allowed)
    assert not Path("ran").exists()


def test_segments_cut_the_recordings_of_a_wav_scp():
    Path("wav.scp").write_text("a data/a b.wav\nunused data/c.wav")
    Path("segments").write_text("u1 a 0.25 0.75\nu0 a 0 0.3\nu2\ta\t0.6\t-1\n")
    table = open_table("wav.scp")
    assert (table.keys, Path("segments").absolute() in table.files) == (["u1", "u0", "u2"], True)
    np.testing.assert_equal(features(table), cut((2000, 6000), (0, 2400), (4800, None)))


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("wav.scp", "b", "expected KEY FILE"),
        ("wav.scp", "b gone.wav", "there is no file gone.wav"),
        ("wav.scp", "b wav.ark:12", "lies in an archive"),
        ("wav.scp", "a data/a b.wav", "the key 'a' comes twice"),
        ("segments", "v b 0 1", "has no recording 'b'"),
        ("segments", "v a 0 1 0", "and no channel"),
        ("segments", "v a 0,1 1", "start is '0,1'"),
        ("segments", "v a 0.2 0.2", "is not after the start"),
        ("segments", "v a 100 200", "passes the end"),
        ("segments", "u a 0.1 0.2", "the key 'u' 2 times"),
    ],
)
def test_bad_kaldi_folders(name, line, message):
    for file, first in {"wav.scp": "a data/c.wav\n", "segments": "u a 0 0.1\n"}.items():
        Path(file).write_text(first + line * (file == name))
    with pytest.raises(UserError, match=f"{name}, line 2: .*{message}"):
        open_table("wav.scp")


def test_kaldis_text_gives_labels_of_several_words():
    for name in ("text", "utt2label", "other"):
        Path(name).write_text("a turn  left\nb\t[noise]\nempty\nc 2 up\nd turn left\n")
    for name in ("text", "utt2label"):
        labels = open_table(name, "targets")
        assert labels.keys == ["a", "b", "c", "d"]
        names = [labels.classes[i] for i in labels.ids]
        assert names == ["turn left", "[noise]", "2 up", "turn left"]
    with pytest.raises(UserError, match="other, line 1: expected KEY NAME"):
        open_table("other", "targets")
    Path("text").write_text("a 3 3 4\n")
    assert open_table("text", "targets")["a"]["targets"].tolist() == [3, 3, 4]
