"""Audio files that are unfinished, state no length or cannot seek."""

from pathlib import Path

import numpy as np
import pytest

from torchnerv.data.readers.segments import Segment
from torchnerv.data.readers.sound import Sound
from torchnerv.errors import UserError

soundfile = pytest.importorskip("soundfile")

FILE = Path("sound.mp3")  # libsndfile goes by the contents
NOISE = np.random.default_rng(0).normal(0, 0.05, 40_000)
SIGNAL = NOISE + 0.3 * np.sin(0.01 * np.arange(40_000) ** 1.3)


def written(form, subtype=None, **options):
    """Write the file, and return its bytes and its samples."""
    soundfile.write(FILE, SIGNAL, 8000, subtype, format=form, **options)
    return bytearray(FILE.read_bytes()), read()


def read(*segment):
    with Sound.open(FILE) as sound:
        return np.concatenate([np.empty(0, "f"), *sound.samples(Segment(*segment))])


def assert_segments_are_slices(whole):
    for start in (0, 777, 20_001, 38_000, 39_000):
        np.testing.assert_allclose(read(start / 8000, 0.1), whole[start : start + 800], atol=1e-6)
    np.testing.assert_allclose(read(4.5), whole[36_000:], atol=1e-6)
    for segment in [(5.5,), (4.9, 1.0)]:
        with pytest.raises(UserError, match=r"end of sound.mp3, which is 5(\.0\d+)? s long"):
            read(*segment)


@pytest.mark.parametrize(
    "form", ["WAV GSM610", "AU G721_32", "WAV IMA_ADPCM", "AIFF DWVW_16", "OGG VORBIS", "MP3"]
)
def test_a_segment_is_a_slice_of_the_whole(form):
    whole = written(*form.split())[1]
    assert np.corrcoef(whole[:40_000], SIGNAL)[0, 1] > 0.5
    assert_segments_are_slices(whole)


def test_a_flac_file_of_unknown_length():
    contents, whole = written("FLAC")
    contents[22:26] = bytes(4)  # the total in its STREAMINFO
    FILE.write_bytes(contents)
    np.testing.assert_equal(read(), whole)
    assert_segments_are_slices(whole)


def test_a_format_without_a_header_is_known_by_its_suffix():
    soundfile.write("a.gsm", SIGNAL, 8000, "GSM610", format="RAW")
    with Sound.open(Path("a.gsm")) as sound:
        (samples,) = sound.samples(Segment(1, 0.5))
    np.testing.assert_equal(samples, soundfile.read("a.gsm", 12_000, dtype="float32")[0][8000:])


@pytest.mark.parametrize("size", [0, 4000, 2**32 - 1])
@pytest.mark.parametrize(
    ("form", "endian"), [("WAV PCM_16", "little"), ("WAV FLOAT", "big"), ("WAVEX PCM_24", "little")]
)
def test_an_unfinished_wave_file_gives_all_its_samples(form, endian, size):
    contents, whole = written(*form.split(), endian=endian if endian == "big" else None)
    at = contents.index(b"data") + 4
    contents[at : at + 4] = size.to_bytes(4, endian)
    for total in (0, min(size + at - 4, 2**32 - 1), len(contents) - 8):
        contents[4:8] = total.to_bytes(4, endian)
        FILE.write_bytes(contents)
        np.testing.assert_equal(read(), whole)
        np.testing.assert_equal(read(1, 1), whole[8000:16_000])
        assert FILE.read_bytes() == contents


@pytest.mark.parametrize("after", [b"LIST\4\0\0\0INFO", b"TAG" + b"x" * 125, bytes(512)])
def test_what_follows_the_samples_of_a_finished_file_is_no_audio(after):
    contents, whole = written("WAV")
    FILE.write_bytes(contents + after)
    np.testing.assert_equal(read(), whole)


@pytest.mark.parametrize("form", ["AIFF", "AU", "CAF", "RF64", "MP3"])
def test_other_unfinished_files_are_refused(form):
    with soundfile.SoundFile(FILE, "w", 8000, 1, format=form) as sound:
        sound.write(np.tile(SIGNAL, 2))
        unfinished = FILE.read_bytes()
    FILE.write_bytes(unfinished)
    with pytest.raises(UserError, match=r"^sound.mp3 .*(counts no samples|gives its length)"):
        read()


@pytest.mark.parametrize("form", ["WAV", "AIFF", "CAF", "OGG"])
def test_an_empty_recording_has_no_samples(form):
    soundfile.write(FILE, SIGNAL[:0], 8000, format=form)
    assert not len(read())
