from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.speech import utterances, write_htk, write_kaldi, write_mlf, write_recordings, write_wave
from torchnerv.data import JoinedReader, NumpyReader, SpeechDataModule
from torchnerv.data.speech.delay import DelayedLabels
from torchnerv.errors import UserError

FEATURES, LABELS = utterances()


@pytest.fixture(autouse=True)
def _with_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x", **FEATURES)
    np.savez("y", **LABELS)


def joined(arrays, keys):
    return np.concatenate([arrays[key] for key in keys])


@pytest.mark.parametrize("features", ["x.npz", "x.scp", "u*.fea"])
@pytest.mark.parametrize("labels", ["y.npz", "y.ark", "y.mlf"])
def test_any_features_with_any_labels(features, labels):
    write_kaldi("x.ark", FEATURES)
    write_kaldi("y.ark", dict(reversed(LABELS.items())))
    period = 50_000 if "fea" in features else 100_000
    write_mlf("y.mlf", LABELS, period)
    for key, rows in FEATURES.items():
        write_htk(f"{key}.fea", rows, period)
    data = SpeechDataModule(features, labels, val_fraction=0.25, context=(2, 1), batch_size=1000)
    assert (len(data.val), sorted(data.train.keys + data.val.keys)) == (3, sorted(FEATURES))
    rows, facts = joined(FEATURES, data.train.keys).astype("d"), data.facts
    np.testing.assert_allclose([facts.mean, facts.std], [rows.mean(0), rows.std(0)], rtol=1e-12)
    assert facts.class_counts.tolist() == np.bincount(joined(LABELS, data.train.keys)).tolist()
    assert facts.classes == (["s0", "s1", "s2"] if "mlf" in labels else None)
    (batch,) = data.val_dataloader()
    assert (batch.keys(), batch["inputs"].shape[1:]) == ({"inputs", "targets"}, (4, 4))
    np.testing.assert_equal(batch["inputs"][:, 2].numpy(), joined(FEATURES, data.val.keys))
    np.testing.assert_equal(batch["targets"].numpy(), joined(LABELS, data.val.keys))


@pytest.mark.parametrize("labels", ["utt2class", "one.npz", "one.ark"])
def test_a_label_for_each_utterance(labels):
    classes = {key: i % 3 for i, key in enumerate(FEATURES)}
    Path("utt2class").write_text("".join(f"{key} {label}\n" for key, label in classes.items()))
    np.savez("one", **classes)
    write_kaldi("one.ark", {key: np.array([label]) for key, label in classes.items()})
    data = SpeechDataModule("x.npz", labels, val_path="x.npz")
    assert (data.facts.per_utterance, data.facts.outputs) == (True, 3)
    assert data.val["u4"]["targets"].tolist() == [1] * 25
    assert data.val["u4"]["utterances"].tolist() == [[4, 25]] * 25


def test_delayed_labels_in_any_part():
    delayed = DelayedLabels(JoinedReader(NumpyReader("x.npz"), NumpyReader("y.npz", "targets")), 2)
    whole = delayed["u0"]
    np.testing.assert_equal(whole["inputs"], np.pad(FEATURES["u0"], ((0, 2), (0, 0)), "edge"))
    np.testing.assert_equal(whole["targets"][2:], LABELS["u0"])
    assert whole["mask"].tolist() == [False] * 2 + [True] * 20
    for start, stop in combinations(range(23), 2):
        np.testing.assert_equal(
            delayed.read_rows(0, start, stop), {k: v[start:stop] for k, v in whole.items()}
        )


def test_speakers_keep_their_training_statistics_and_new_ones_get_their_own():
    speakers = {key: f"s{i % 2}" for i, key in enumerate(FEATURES)} | {"known": "s1", "new": "s9"}
    Path("utt2spk").write_text("".join(f"{key} {name}\n" for key, name in speakers.items()))
    np.savez("val", known=FEATURES["u0"] + 1, new=FEATURES["u0"] * 5)
    np.savez("val_y", known=LABELS["u0"], new=LABELS["u0"])
    data = SpeechDataModule("x.npz", "y.npz", "val.npz", "val_y.npz", utt2spk="utt2spk")
    assert (list(data.facts.speakers), data.facts.mean.tolist()) == (["s0", "s1"], [0] * 4)
    own = joined(FEATURES, list(FEATURES)[1::2]).astype("d")
    for found, rows, basis in (
        (data.train["u3"], FEATURES["u3"], own),
        (data.val["known"], FEATURES["u0"] + 1, own),
        (data.val["new"], FEATURES["u0"] * 5, FEATURES["u0"].astype("d") * 5),
    ):
        np.testing.assert_allclose(
            found["inputs"], (rows - basis.mean(0)) / basis.std(0), atol=1e-5
        )
    with pytest.raises(UserError, match=r"was normalised by speaker: set data\.utt2spk"):
        SpeechDataModule(None, "y.npz", "x.npz", facts=data.facts)


def test_classes_can_be_ordered_counted_and_taken_as_ids():
    Path("utt2class").write_text("".join(f"u{i} {[10, 2][i % 2]}\n" for i in range(12)))
    Path("order").write_text("10\r\nunused\r\n2\r\n")
    for options, classes, outputs, label in (
        ({}, ["2", "10"], 2, 1),
        ({"classes": "order"}, ["10", "unused", "2"], 3, 0),
        ({"classes": [2, 10], "num_classes": 4}, ["2", "10"], 4, 1),
        ({"num_classes": 12}, None, 12, 10),
    ):
        data = SpeechDataModule("x.npz", "utt2class", "x.npz", **options)
        found = data.facts.classes, data.facts.outputs, data.train["u0"]["targets"][0]
        assert found == (classes, outputs, label)
    shares = data.facts.log_priors.exp()
    torch.testing.assert_close(shares[[0, 2, 10]], torch.tensor([1, 0.5, 0.5]).double())


def test_a_manifests_splits_and_sample_rate():
    manifest = write_recordings()
    manifest.write_text(manifest.read_text().replace("0.wav,low,train", "0.wav,low,test"))
    data = SpeechDataModule(manifest, num_bins=8)
    assert (len(data.train), len(data.val), data.facts.classes) == (11, 6, ["high", "low", "mid"])
    write_wave("fast.wav", 300, rate=16000)
    Path("fast.csv").write_text("path,label\nfast.wav,low")
    with pytest.raises(
        UserError, match="sampled at 16000 Hz, and the model's training data at 8000"
    ):
        SpeechDataModule(manifest, val_path="fast.csv", num_bins=8)
    manifest.write_text(manifest.read_text().replace("5.wav,low", "5.wav,lwo"))
    with pytest.warns(UserWarning, match=r"only validation has the labels \['lwo'\]"):
        SpeechDataModule(manifest, num_bins=8)
    with pytest.raises(UserError, match=r"'audio/low5\.wav' has the label 'lwo', which is none"):
        SpeechDataModule(manifest, num_bins=8, facts=data.facts)


@pytest.mark.parametrize(
    ("features", "labels", "options", "message"),
    [
        ({"u1": np.full((25, 4), np.nan)}, {}, {}, "'u1' has a feature that is NaN"),
        (
            {"u1": np.zeros((25, 5))},
            {},
            {},
            r"'u1' has features of shape \[25, 5\], not \[frames, 4\]",
        ),
        ({}, {"u1": np.full(25, -1)}, {}, "'u1' has the label -1"),
        ({}, {"u1": np.full(25, 2**40)}, {}, "ids are from 0 to 1,048,575"),
        ({}, {"u1": np.full(25, 0.5)}, {}, "'u1' has labels of another width or type"),
        ({}, {"u1": np.zeros((25, 2), int)}, {}, "2 integers for each frame"),
        ({}, {"u1": np.zeros(22, int)}, {}, "'u1' has 25 frames, and 22 rows"),
        ({}, {}, {"num_classes": 2}, "need 3 classes, and the model has 2.*ali-to-pdf"),
        ({}, {}, {"labels": None}, r"set data\.labels"),
        ({}, {}, {"val_path": None, "val_fraction": 1}, "val_fraction must be above 0 and under 1"),
        ({}, {}, {"utt2spk": {"u0": "a"}}, r"no speaker for 'u1' \(11 of 12"),
    ],
)
def test_faults_show_before_training(features, labels, options, message):
    np.savez("x", **FEATURES | features)
    np.savez("y", **LABELS | labels)
    with pytest.raises(UserError, match=message):
        SpeechDataModule("x.npz", **{"labels": "y.npz", "val_path": "x.npz"} | options)


@pytest.mark.parametrize("last", ["7", "oh 7", ""])
def test_transcripts_of_digits_are_no_alignments(last):
    keys = [f"u{number}" for number in range(120)]
    np.savez("x", **dict.fromkeys(keys, np.random.default_rng(0).random((9, 2), "f")))
    spoken = dict(zip(keys, ["0 0", "1", "0 1 2"] * 40, strict=True))
    Path("text").write_text("".join(f"{k} {v}\n" for k, v in (spoken | {"z": last}).items()))
    facts = SpeechDataModule("x.npz", "text").facts
    assert facts.per_utterance
    assert set(facts.classes) - {last} == set(spoken.values())

    Path("text").write_text("".join(f"{key}{' 1 0 2' * 3}\n" for key in keys))
    assert not SpeechDataModule("x.npz", "text").facts.per_utterance
