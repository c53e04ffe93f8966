from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.words import sweep, write_words
from torchnerv.data import SpotterDataModule
from torchnerv.data.signals.word_streams import Streams
from torchnerv.errors import UserError
from torchnerv.models.spotter import NO_WORD, find_words


@pytest.fixture(autouse=True)
def _in_a_folder_with_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_words()


def add_row(row):
    Path("manifest.csv").write_text(f"{Path('manifest.csv').read_text()}{row}\n")


def test_training_streams_follow_from_the_seed_and_the_epoch():
    def two_epochs(seed):
        data = SpotterDataModule("manifest.csv", batch_size=1, chunk_size=2048, seed=seed)
        return [batch["inputs"] for _ in range(2) for batch in data.train_dataloader()]

    (first, second), again, other = map(two_epochs, (0, 0, 1))
    assert torch.equal(torch.cat([first, second]), torch.cat(again))
    assert not torch.equal(first, second)
    assert not torch.equal(first, other[0])


def test_validation_has_each_word_once_also_where_the_clips_are_the_longest():
    for k in range(30):
        soundfile.write(f"long{k}.wav", np.pad(sweep("up", 2.9), 9000), 8000)
        add_row(f"long{k}.wav,up,val")
    streams = Streams(SpotterDataModule("manifest.csv", keywords=["up", "down"]).val)
    words = [w for s in streams for w in find_words(np.eye(4)[s["targets"]].tolist(), 0.5)]
    assert sorted(word.label for word in words) == [2] * 32 + [3] * 2
    lengths = sorted((word.end - word.start) * 0.02 for word in words)
    np.testing.assert_allclose(lengths, [0.29] * 2 + [0.41] * 2 + [2.9] * 30, rtol=0, atol=0.06)


def test_a_word_is_found_among_noise_and_a_click_and_keeps_a_pause():
    phrase = np.concatenate([sweep("up", 0.3), np.zeros(2800), sweep("down", 0.3)])
    samples = np.pad(phrase, 4000) + np.random.default_rng(0).normal(0, 0.005, len(phrase) + 8000)
    samples[100] = 0.5
    soundfile.write("a.wav", samples, 8000)
    add_row("a.wav,up,val")
    _, first, start, end, _ = SpotterDataModule("manifest.csv").val.rows[-1]
    np.testing.assert_allclose([end - start, start - first], [7600, 4000], rtol=0, atol=400)


def test_a_long_recording_is_used_whole_as_no_word_and_refused_as_a_word():
    soundfile.write("a.wav", sweep("other", 10), 8000)
    add_row("a.wav,other,train")
    rows = SpotterDataModule("manifest.csv", keywords=["up"]).train.rows[-4:]
    assert (set(rows[:, 0]), (rows[:, 4] - rows[:, 1]).sum()) == ({NO_WORD}, 80_000)
    with pytest.raises(UserError, match=r"line 17: the sound lasts 10.0 s.*data.keywords"):
        SpotterDataModule("manifest.csv")


def test_segments_of_a_wav_scp_take_their_labels_from_a_file():
    soundfile.write("a.wav", np.tile(sweep("up", 0.5), 4), 8000)
    Path("wav.scp").write_text("a a.wav\n")
    Path("segments").write_text("".join(f"w{k} a {k / 2} {k / 2 + 0.5}\n" for k in range(4)))
    Path("text").write_text("".join(f"w{k} go up\n" for k in range(4)))
    data = SpotterDataModule("wav.scp", "text", val_fraction=0.25)
    assert (data.words, len(data.train.rows), len(data.val.rows)) == (["go up"], 3, 1)


@pytest.mark.parametrize(
    ("row", "keywords", "cause"),
    [
        ("", ["left"], "there is no 'left' in the train rows"),
        ("", "up", "is a list of labels"),
        ("", [*range(1001)], "at most 1,000 words"),
        ("a.wav,,train", None, "has no label for 'a.wav'"),
        ("a.wav,Up,train", ["up"], "spell them alike"),
        ("a.wav,up,train", None, "the sound lasts 0.0 s"),
    ],
)
def test_bad_data_is_refused(row, keywords, cause):
    soundfile.write("a.wav", np.zeros(4000), 8000)
    add_row(row)
    with pytest.raises(UserError, match=cause):
        SpotterDataModule("manifest.csv", keywords=keywords)


@pytest.mark.parametrize("offset", [0.0, -(2**-15), 0.01])
def test_a_muted_background_is_neither_magnified_nor_silences_the_noise(offset):
    soundfile.write("muted.wav", np.full(8000, offset), 8000)
    for split in ("train", "val"):
        Path(f"{split}.wav").write_bytes(Path("muted.wav").read_bytes())
        add_row(f"{split}.wav,background,{split}")
    data = SpotterDataModule("manifest.csv", keywords=["up", "down", "other"])
    samples = np.concatenate([block["inputs"] for block in Streams(data.train, 6)])
    assert (abs(samples) == 1).mean() < 0.02
    assert (samples.std(1) == 0).mean() < 0.35


def test_validation_on_recordings_of_training_is_refused():
    Path("plain.csv").write_text("path,label\nup0.wav,up\ndown0.wav,down\n")
    with pytest.raises(UserError, match="keep the two apart"):
        SpotterDataModule("plain.csv", val_path="plain.csv")


def test_a_label_that_only_a_test_row_has_is_no_keyword():
    soundfile.write("new.wav", sweep("up", 0.3), 8000)
    add_row("new.wav,new,test")
    assert SpotterDataModule("manifest.csv").words == ["down", "other", "up"]
