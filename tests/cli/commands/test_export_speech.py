"""An export of a speech model says all that a program needs to get the model's answers."""

import json
import re
from pathlib import Path

import kaldi_native_fbank as kaldi
import numpy as np
import onnxruntime
import soundfile
import torch

import torchnerv
from tests.cli.commands.test_export_c import Compiled
from tests.cli.commands.test_export_onnx import assert_agrees, streamed
from tests.cli.tiny import TINY_LSTM, TINY_SPEECH
from tests.speech import utterances, write_kaldi, write_recordings
from torchnerv.nn import Filterbank

WORD = "audio/mid5.wav"


def by_kaldi(samples, facts):
    options, rate = kaldi.FbankOptions(), facts["sample_rate"]
    options.frame_opts.samp_freq, options.frame_opts.dither = rate, 0
    options.mel_opts.num_bins = facts["num_bins"]
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(rate, samples * facts["sample_scale"])
    bank.input_finished()
    return np.array([bank.get_frame(k) for k in range(bank.num_frames_ready)])


def by_the_layer(samples, facts):
    return Filterbank(facts["sample_rate"], facts["num_bins"])(torch.from_numpy(samples)).numpy()


def by_the_words(samples, facts):
    """Follows the text under `features`, and takes its constants from there."""

    def number(pattern):
        return float(re.search(pattern.replace("#", r"(-?[\d.]+\d)"), facts["features"])[1])

    def mel(hertz):
        return number("# ln") * np.log(1 + hertz / number("Hz / #"))

    size, rate = facts["frame_size"], facts["sample_rate"]
    x = np.lib.stride_tricks.sliding_window_view(samples.astype(float), size)[:: facts["hop"]]
    x = facts["sample_scale"] * (x - x.mean(1, keepdims=True))
    x = x - number(r"- # x\[n-1\]") * np.roll(x, 1, 1)
    x *= (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / (size - 1))) ** number(r"\)\^#")
    padded = 2 ** int(np.ceil(np.log2(size)))
    corners = np.linspace(mel(number("from # Hz")), mel(rate / 2), facts["num_bins"] + 2)
    at = mel(np.fft.rfftfreq(padded, 1 / rate))
    triangles = [np.interp(at, corners[k : k + 3], [0, 1, 0]) for k in range(facts["num_bins"])]
    sums = abs(np.fft.rfft(x, padded)) ** 2 @ np.transpose(triangles)
    return np.log(sums.clip(min=2 ** number(r" 2\^#"))).astype(np.float32)


def answers(cli, keys):
    """Return a recording's samples, and the log posteriors that `predict` gives its frames."""
    write_recordings()
    cli("train", *keys, "trainer.max_steps=2")
    Path("one.csv").write_text(f"path\n{WORD}\n")
    cli("predict", "checkpoint=run", "data.path=one.csv", "output=a.npy", "level=frame")
    return soundfile.read(WORD, dtype="float32")[0], torch.from_numpy(np.load("a.npy"))


def test_features_made_from_the_metadata_give_the_models_answers(cli):
    samples, expected = answers(cli, TINY_SPEECH)
    said = cli("export", "checkpoint=run", "output=m.onnx").err
    session = onnxruntime.InferenceSession("m.onnx")
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert "reset_state" not in facts
    assert "spotter" not in said
    for make in (by_kaldi, by_the_layer, by_the_words):
        x = torch.from_numpy(np.pad(make(samples, facts), (facts["context"], (0, 0)), "edge"))
        (logits,) = streamed(session, facts, [x.unfold(0, 11, 1).mT.contiguous()])
        assert_agrees(logits.log_softmax(1), expected)


def test_a_header_defines_the_features_and_says_when_to_reset(cli):
    samples, expected = answers(cli, TINY_LSTM)
    said = cli("export", "checkpoint=run", "output=m.c").err
    assert re.search("anew at each utterance.*experiment=spotter", said)
    code = Compiled()
    assert '#define M_RESET_STATE "at the start of each utterance"' in code.header
    names = "sample_rate", "sample_scale", "frame_size", "hop", "num_bins", "label_delay"
    facts = {name: code.number(name.upper()) for name in names}
    facts["features"], delay = re.search('M_FEATURES "(.*)"', code.header)[1], facts["label_delay"]
    for make in (by_kaldi, by_the_layer, by_the_words):
        x = torch.from_numpy(np.pad(make(samples, facts), ((0, delay), (0, 0)), "edge"))[:, None]
        code.check(x, logits := torchnerv.load("run")(x)[0]["logits"])
        assert_agrees(logits[delay:, 0].log_softmax(1), expected)


def test_features_from_elsewhere_get_no_definition(cli):
    for name, arrays in zip(("x.ark", "y.ark"), utterances(), strict=True):
        write_kaldi(name, arrays)
    cli("train", *TINY_SPEECH, "data.path=x.ark", "data.labels=y.ark", "trainer.max_steps=1")
    assert "filterbanks" not in cli("export", "checkpoint=run", "output=m.c", "check=false").err
    assert not re.search("M_FEATURES|M_SAMPLE_SCALE", Path("m.h").read_text())
