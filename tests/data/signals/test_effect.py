from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.effects import circuit, save, shifted, sound, write_manifest, write_pair
from torchnerv.data import EffectDataModule
from torchnerv.data.signals import effect
from torchnerv.errors import UserError

X = sound()
Y = circuit(X)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data_of(x, y, rate=8000, **options):
    save("in.wav", x)
    save("out.wav", y, rate)
    return EffectDataModule("in.wav", "out.wav", **{"warm_up": 8} | options)


def scored(batches, field):
    return np.concatenate([batch[field][batch["mask"]][:, 0] for batch in batches])


@pytest.mark.parametrize("delay", [-70, 0, 70])
def test_every_aligned_sample_is_scored_in_one_split_and_once_in_validation(delay):
    ramp = np.arange(4000, dtype=np.float32) / 4096
    data = data_of(ramp, shifted(-ramp, delay), delay=delay, val_fraction=0.5, batch_size=3)
    train, val = list(data.train_dataloader()), list(data.val_dataloader())
    assert (scored(train + val, "inputs") == -scored(train + val, "targets")).all()
    found = [*np.unique(scored(train, "inputs")), *np.sort(scored(val, "inputs"))]
    assert found == [*ramp[max(0, -delay) + 8 : 4000 - max(0, delay)]]


def test_silence_at_the_end_is_not_all_of_validation():
    data = data_of(np.pad(X, (0, 4000)), np.pad(Y, (0, 4000)))
    assert 3400 < len(data.pairs["train"][0].inputs) < 3800


def test_lengths_and_clipping_are_named():
    assert data_of(X, Y).notes == data_of(30 * X, Y).notes == []
    clipping, lengths = data_of(X, (9 * Y).clip(-1, 1)[:3000]).notes
    assert clipping.startswith("out.wav clips")
    assert "4,000 and 3,000" in lengths


def test_a_doubled_or_an_empty_channel_is_mono():
    stereo = data_of(np.column_stack([0 * X, X]), np.column_stack([Y, Y]))
    assert stereo.state_dict() == data_of(X, Y).state_dict()


def test_stored_delays_hold_for_the_same_recordings_alone():
    stored = data_of(X, Y, delay=-7).state_dict()
    assert data_of(X, Y, stored=stored).delays == [-7]
    assert data_of(X, Y, stored=stored, delay=3).delays == [3]
    assert data_of(X, shifted(Y, 20), stored=stored).delays == [18]


@pytest.mark.parametrize(
    ("x", "y", "options", "cause"),
    [
        (X, Y, {"rate": 16000}, "out.wav has a sample rate of 16000 Hz.*8000"),
        (0 * X, Y, {}, "in.wav is silent"),
        (X, Y[:0], {}, "out.wav has no samples"),
        (X, np.append(Y, np.nan), {}, "NaN"),
        (X, np.column_stack([Y, X]), {}, "channels that differ"),
        (X, sound(1), {}, "out.wav does not follow in.wav"),
        (X[:9], Y[:9], {}, "share only 9 samples"),
        (X, Y, {"delay": 3990}, "share 10 samples"),
        (X, Y, {"delay": 1.5}, "whole number"),
        (X, Y * (np.arange(4000) < 3000), {}, "silent in the val set"),
        (X, Y * (np.arange(4000) > 3800), {"delay": 0}, "silent in the train set"),
        (np.pad(X, (4000, 0)), Y, {"delay": 0}, "silent in the train set"),
    ],
)
def test_refusals(x, y, options, cause):
    with pytest.raises(UserError, match=cause):
        data_of(x, y, **options)


def test_the_size_limit_is_for_all_pairs_together_and_needs_no_reading(monkeypatch):
    write_manifest()
    monkeypatch.setattr(effect, "MAX_SAMPLES", 9000)
    monkeypatch.delattr(effect, "read_mono")
    with pytest.raises(UserError, match="have 12,000 samples"):
        EffectDataModule("pairs.csv")


def test_a_manifest_as_a_spreadsheet_saves_it():
    write_pair("a.wav", "b.wav", delay=30)
    write_pair("c.wav", "d.wav", delay=-200, seed=1)
    rows = [
        "My pedal",
        ";Path;Target;Tone;Take",
        "0;a.wav;b.wav;0,5;1",
        "",
        "1;c.wav;d.wav;\u22122;2",
    ]
    Path("m.csv").write_text("\r\n".join(rows))
    data = EffectDataModule("m.csv")
    assert (data.knobs, data.delays) == (["tone", "take"], [28, -202])
    pieces = EffectDataModule("m.csv", knobs=["Tone"]).pieces("val")
    assert [piece["inputs"][-1, 1:].tolist() for piece in pieces] == [[0.5], [-2]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,target,gain\nin.wav,out.wav,1\nin.wav,out.wav,", "line 3: gain is ''"),
        ("path,target,gain\nin.wav,out.wav,50%", "line 2: gain is '50%'"),
        ("path;target;gain\nin.wav;out.wav;1,000", "fraction or thousands"),
        ("path,target,gain,Gain\nin.wav,out.wav,1,2", "two columns named gain"),
        ("path,target,start\nin.wav,out.wav,1", "are whole files"),
        ("path,label\nin.wav,1", "no column target"),
        ("path,target\nin.wav,gone.wav", "no file gone.wav"),
        ("path,target,split\nin.wav,out.wav,test", "only test rows"),
    ],
)
def test_a_manifests_faults(text, cause):
    write_pair()
    Path("m.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        EffectDataModule("m.csv")


def test_a_stream_that_states_no_length_is_counted():
    soundfile.write("a.flac", X, 8000)
    contents = bytearray(Path("a.flac").read_bytes())
    contents[22:26] = bytes(4)  # the header's count of samples
    Path("a.flac").write_bytes(contents)
    assert effect.header_of(Path("a.flac"), None) == (4000, 1, 8000)
