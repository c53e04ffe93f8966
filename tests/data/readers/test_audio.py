import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.speech import write_recordings, write_wave
from torchnerv.data import AudioReader
from torchnerv.data.readers import audio
from torchnerv.data.readers.manifest import read_manifest
from torchnerv.errors import UserError

soundfile = pytest.importorskip("soundfile")


def plain_filterbanks(samples, rate, bins):
    """Kaldi's defaults without dither, in float64."""
    size, padded = rate // 40, 2 ** (rate // 40 - 1).bit_length()
    frames = np.lib.stride_tricks.sliding_window_view(samples, size)[:: rate // 100]
    frames = frames - frames.mean(1, keepdims=True)
    frames = frames - 0.97 * np.c_[frames[:, :1], frames[:, :-1]]
    power = abs(np.fft.rfft(frames * np.hanning(size) ** 0.85, padded)) ** 2
    mels, ends = (
        1127 * np.log1p(f / 700)
        for f in (np.fft.rfftfreq(padded, 1 / rate), np.array([20, rate / 2]))
    )
    centres, step = np.linspace(*ends, bins + 2, retstep=True)
    return np.log(power @ np.maximum(0, 1 - abs(mels[:, None] - centres[1:-1]) / step))


@pytest.mark.real_data
def test_real_recordings_give_kaldis_filterbanks(real_data):
    with tarfile.open(real_data / "speech" / "fsdd.tar.gz") as archive:
        manifest = archive.extractfile("fsdd/manifest.csv").read().decode().splitlines()[:9]
        for row in manifest[1:]:
            archive.extract(f"fsdd/{row.split(',')[0]}", filter="data")
    Path("fsdd/some.csv").write_text("\n".join(manifest))
    reader = AudioReader("fsdd/some.csv")
    assert (len(reader), reader.sample_rate, reader.labels().classes) == (8, 8000, ["0"])
    for key in reader.keys:
        expected = plain_filterbanks(soundfile.read(f"fsdd/{key}")[0] * 32768, 8000, 40)
        np.testing.assert_allclose(reader[key]["inputs"], expected, atol=1e-3)


def test_channels_formats_and_short_recordings():
    write_wave("mono.wav", 500, rate=16000)
    write_wave("stereo.wav", 500, rate=16000, channels=2)
    soundfile.write("same.flac", *soundfile.read("mono.wav", dtype="int16"))
    write_wave("short.wav", 500, 399, rate=16000)
    Path("m.csv").write_text("path\nmono.wav\nshort.wav\nstereo.wav\nsame.flac\n")
    mono, short, stereo, flac = (block["inputs"] for block in AudioReader("m.csv", num_bins=10))
    expected = plain_filterbanks(soundfile.read("mono.wav")[0] * 32768, 16000, 10)
    np.testing.assert_allclose(mono, expected, atol=1e-3)
    np.testing.assert_equal([stereo, flac, short.shape], [mono, mono, (0, 10)])


def test_features_are_computed_again_only_when_the_audio_changes(monkeypatch):
    manifest, compute, calls = write_recordings(), audio.filterbanks, []
    monkeypatch.setattr(audio, "filterbanks", lambda *given: calls.append(1) or compute(*given))
    first = AudioReader(manifest)
    manifest.write_text(manifest.read_text().replace(",low", ",deep"))
    assert (AudioReader(manifest).labels().classes, len(calls)) == (["deep", "high", "mid"], 18)
    write_wave("audio/low0.wav", 300, 4000)
    assert (first.block_sizes[0], AudioReader(manifest).block_sizes[0]) == (16, 48)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            "\ufeffPath;LABEL;Split\r\na b.wav;é, 1;Train\r\n;;\r\n\r\nsub\\c.wav;no;DEV\r\n",
            "utf-8",
        ),
        (
            'My words\n\nsplit, note, label, path\ntrain,, "é, 1", a b.wav\nval,x,no,sub/c.wav',
            "utf-8",
        ),
        ("path\tlabel\tsplit\t\ra b.wav \té, 1\ttrain\t\rsub/c.wav\tno\tvalid\t", "utf-16"),
        ('sep=;\n"path";"label";"split"\n"a b.wav";"é, 1";"train"\nsub/c.wav;no;val\n', "cp1252"),
    ],
)
def test_manifests_as_people_save_them(text, encoding):
    Path("data/sub").mkdir(parents=True)
    for name in ("a b.wav", "sub/c.wav"):
        Path("data", name).touch()
    Path("data/m.csv").write_bytes(text.encode(encoding))
    assert [
        (r.key, r.file.exists(), r.label, r.split) for r in read_manifest("data/m.csv", encoding)
    ] == [
        ("a b.wav", True, "é, 1", "train"),
        ("sub/c.wav", True, "no", "val"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.wav,yes", "no header with a column `path`"),
        ("path,label", "has no utterances"),
        ("path,label\n\nmissing.wav,yes", "line 3: there is no file"),
        ("path,label\n,yes", "line 2 has no path"),
        ("path,label\na.wav,yes,please", "line 2 has more cells than the header"),
        ('path,label\na.wav,"yes\nb.wav,no', "Is a quote left open"),
        ("path,label,split\na.wav,yes,tarin", "split is 'tarin'"),
        ("path,label,label\na.wav,yes,no", "two columns named label"),
        ("path,label\na.wav,é", "is not utf-8: set data.encoding"),
        ("path,label\na.wav,yes\na.wav,no", "the key 'a.wav' 2 times"),
        ("path,label\nm.csv,yes", r"m\.csv cannot be read as audio"),
        ("path,label\na.wav,yes\nb.wav,no", r"b\.wav is sampled at 16000 Hz, but .*a\.wav at 8000"),
        ("path\na.wav", "has no labels"),
    ],
)
def test_bad_manifests(text, message):
    write_wave("a.wav", 500)
    write_wave("b.wav", 500, rate=16000)
    Path("m.csv").write_text(text, "latin-1")
    with pytest.raises(UserError, match=message):
        AudioReader("m.csv").labels()
